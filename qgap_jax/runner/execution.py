"""Executes jobs: plans them, resumes them from checkpoints, runs them, and yields their results."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from qgap_jax.runner import cost_model, interrupted_run, remote, scheduler
from qgap_jax.runner.callback import Callback, PartialResultPublisher
from qgap_jax.runner.device_selection import plan_on_device
from qgap_jax.runner.executable_cache import KernelMismatchError
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import Plan
from qgap_jax.runner.progress import NullProgress, Progress, show_progress
from qgap_jax.runner.result_assembly import build_result
from qgap_jax.runner.resume.checkpoint import CheckpointManager
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils import atomic_io, locking, resources, validation

if TYPE_CHECKING:
    import xarray as xr

_MAX_CONCURRENT_JOBS = 32  # each holds a directory lock, and the memory of its result


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    """The arguments of `run` that do not affect a result. See `run` for their meaning."""

    device: str = "auto"
    workers: int | None = None
    executor: Executor | None = None
    checkpoint_every: float = atomic_io.CHECKPOINT_SECONDS
    progress: bool = True
    callback: Callback | None = None
    # A module that is needed only for the results, and is imported while the workers compile.
    preload_module: str = "xarray"

    def __post_init__(self) -> None:
        validation.validate_float("checkpoint_every", self.checkpoint_every)
        if self.executor is not None:
            remote.validate_executor(self.executor)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(
                f"callback must be callable, not {type(self.callback).__name__}. Pass a function "
                "that takes a partial result"
            )

    def plan_job(self, job: Job, keep_states: bool, core_fraction: float = 1.0) -> Plan:
        """Plan a job for these options' device and workers.

        Args:
            job: what to run.
            keep_states: whether to retain the states of finished lanes, for checkpoints.
            core_fraction: the job's fraction of the cores, if other jobs run concurrently.

        Returns:
            The plan.

        Raises:
            MemoryError: if the job cannot fit in memory.
            ValueError: if the executor is remote, and an executable cannot be sent to it.
        """
        workers = self.workers
        if workers is None and self.executor is not None and self.device != "gpu":
            workers = remote.count_workers(self.executor)
        is_remote = remote.is_remote(self.executor)
        plan = plan_on_device(
            job,
            self.device,
            workers,
            remote=is_remote,
            keep_states=keep_states,
            core_fraction=core_fraction,
        )
        if is_remote:  # fail now, before any work has started
            for family_plan in plan.family_plans:
                remote.pickle_executable(family_plan)
        if keep_states or self.callback is not None:  # so that partial results cover all lanes
            plan.max_active_items = plan.max_items_in_memory
        return plan

    def run_jobs(
        self, jobs: Sequence[Job], checkpoint_directories: Sequence[atomic_io.PathLike | None]
    ) -> Generator[tuple[int, "xr.Dataset"], None, None]:
        """Run jobs, concurrently where possible. Closing the generator stops them.

        Args:
            jobs: what to run.
            checkpoint_directories: for each job, where to resume from and save to, or None.

        Yields:
            Each job's index in `jobs` and its result, in order of completion.
        """
        unfinished_jobs = dict(enumerate(jobs))
        while unfinished_jobs:  # repeats after a kernel has failed verification
            with contextlib.suppress(KernelMismatchError):
                for plans in self._group_concurrent_jobs(
                    unfinished_jobs.copy(), checkpoint_directories
                ):
                    results = self._run_concurrently(plans, checkpoint_directories)
                    with contextlib.closing(results):
                        for index, result in results:
                            del unfinished_jobs[index]
                            yield index, result

    def _group_concurrent_jobs(
        self, jobs: dict[int, Job], checkpoint_directories: Sequence[atomic_io.PathLike | None]
    ) -> Iterator[dict[int, Plan]]:
        """Yield the plans, by job index, of each set of jobs that can run concurrently."""
        keep_states = [directory is not None for directory in checkpoint_directories]
        for items in itertools.batched(jobs.items(), _MAX_CONCURRENT_JOBS):
            remaining_jobs = dict(items)
            while plans := self._plan_concurrent_jobs(remaining_jobs, keep_states):
                yield plans
                for index in plans:
                    del remaining_jobs[index]
            for index, job in remaining_jobs.items():
                yield {index: self.plan_job(job, keep_states[index])}

    def _plan_concurrent_jobs(
        self, jobs: dict[int, Job], keep_states: Sequence[bool]
    ) -> dict[int, Plan]:
        """Plan those of `jobs` that use a GPU or, if none does, divide the cores among all.

        Returns:
            The plans by job index. There are none if memory is low, or for a single job.
        """
        if len(jobs) <= 1:
            return {}
        seconds = {index: cost_model.estimate_job_seconds(job) for index, job in jobs.items()}
        total_seconds = sum(seconds.values())
        available_bytes = resources.get_available_memory() // 2
        plans = {}
        for index, job in jobs.items():
            plan = self.plan_job(job, keep_states[index], seconds[index] / total_seconds)
            available_bytes -= plan.peak_bytes
            if available_bytes < 0:
                return {}
            plans[index] = plan
        gpu_plans = {index: plan for index, plan in plans.items() if plan.gpu}
        return gpu_plans or plans

    def _run_concurrently(
        self, plans: dict[int, Plan], checkpoint_directories: Sequence[atomic_io.PathLike | None]
    ) -> Generator[tuple[int, "xr.Dataset"], None, None]:
        """Run `plans` on one pool of workers, and yield each job's index and result."""
        is_remote = remote.is_remote(self.executor)
        if self.executor is not None and is_remote:
            remote.check_worker_versions(self.executor)
        job_indices = {RunState(plan): index for index, plan in plans.items()}
        run_states = list(job_indices)

        with contextlib.ExitStack() as stack:
            managers: dict[RunState, CheckpointManager] = {}
            publishers: dict[RunState, PartialResultPublisher] = {}
            for run_state, index in job_indices.items():
                publisher = PartialResultPublisher(run_state, self.callback, is_remote)
                publishers[run_state] = publisher
                stack.enter_context(publisher.retain_on_interrupt())
                directory = checkpoint_directories[index]
                if directory is not None:
                    managers[run_state] = self._restore_checkpoint(run_state, directory, stack)
                if not run_state.items:  # no checkpoint has supplied a lane
                    interrupted_run.continue_run(run_state)
                run_state.schedule_remaining_lanes()
                publisher.is_restored = True
                interrupted_run.release_run(run_state)
            progress = stack.enter_context(self._open_progress(run_states))

            def report_progress(episode_count: int) -> None:
                progress.update(episode_count)
                for manager in managers.values():
                    manager.save_if_due()
                for publisher in publishers.values():
                    publisher.publish_if_due()

            finished_runs = scheduler.run_to_completion(
                run_states, self.executor, report_progress, self.preload_module
            )
            stack.callback(finished_runs.close)
            for run_state in finished_runs:
                if run_state in managers:
                    managers[run_state].save()
                result = build_result(run_state, is_remote)
                publishers[run_state].publish_result()
                if len(run_states) == 1:  # release the lock before yielding to the caller
                    stack.close()
                progress.clear()
                yield job_indices[run_state], result

    def _restore_checkpoint(
        self, run_state: RunState, directory: atomic_io.PathLike, stack: contextlib.ExitStack
    ) -> CheckpointManager:
        """Lock `directory` and load its lanes. When `stack` closes, save and unlock."""
        locked_directory = stack.enter_context(locking.lock_directory(directory))
        manager = CheckpointManager(
            locked_directory, self.checkpoint_every, run_state, self.executor
        )
        manager.restore()
        stack.callback(manager.save)  # also after Ctrl-C, or the loss of a cluster
        return manager

    def _open_progress(
        self, run_states: list[RunState]
    ) -> contextlib.AbstractContextManager[Progress]:
        if not self.progress:
            return contextlib.nullcontext(NullProgress())
        if len(run_states) == 1:
            title = "H={}, S={}, A={}".format(*run_states[0].plan.job.task.shape)
        else:
            title = f"{len(run_states)} MDPs"
        completed, requested = zip(*(state.count_episodes() for state in run_states), strict=True)
        return show_progress(title, sum(requested), sum(completed))
