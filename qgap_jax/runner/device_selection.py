"""Implements `device="auto"`: a long job is timed on the CPU and on the GPUs."""

import functools

from qgap_jax.runner import cost_model, timing
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import Plan, make_plan
from qgap_jax.utils import devices, validation

# A job is not timed if the cost model gives it less than this on one core.
_MIN_TIMED_JOB_SECONDS = 1.0
# The GPUs are not timed if the CPU takes less than this for each family that they would compile.
_MIN_CPU_SECONDS_PER_FAMILY = 3.0


def plan_on_device(
    job: Job,
    device: str,
    workers: int | None,
    *,
    remote: bool = False,
    keep_states: bool = False,
    core_fraction: float = 1.0,
) -> Plan:
    """Call `make_plan` with the same arguments, but also accept `device="auto"`.

    Returns:
        For "auto", the plan for the faster device; or for the CPU, if the workers are remote.
    """
    validation.validate_choice("device", device, ["auto", "cpu", "gpu"])
    make_device_plan = functools.partial(
        make_plan,
        job,
        workers=workers,
        remote=remote,
        keep_states=keep_states,
        core_fraction=core_fraction,
    )
    if device != "auto":
        return make_device_plan(device)

    cpu_plan = make_device_plan("cpu")
    is_short = cost_model.estimate_job_seconds(job) < _MIN_TIMED_JOB_SECONDS
    if remote or is_short or not devices.list_gpus():
        return cpu_plan
    cpu_seconds = timing.measure_run_seconds(cpu_plan)
    if cpu_seconds < _MIN_CPU_SECONDS_PER_FAMILY * len(job.families):
        return cpu_plan
    gpu_plan = make_device_plan("gpu", alternative_plan=cpu_plan)
    return gpu_plan if timing.measure_run_seconds(gpu_plan) < cpu_seconds else cpu_plan
