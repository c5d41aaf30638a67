"""Converts the state of a run to its result, or to a partial result while it is unfinished."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from qgap_jax.mdp.solution import compute_policy_values
from qgap_jax.results import dataset, partial
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import Plan
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils import devices

if TYPE_CHECKING:
    import xarray as xr


def build_result(run_state: RunState, remote: bool) -> "xr.Dataset":
    """Assemble the records of a finished run.

    Args:
        run_state: a run in which all work items are finished.
        remote: whether the workers were other processes, whose GPU model is unknown.

    Returns:
        The Dataset that `run` returns.
    """
    plan = run_state.plan
    job = plan.job
    tables = run_state.tables.copy()
    if job.record_options.policy and "policy" in tables:
        policies = tables["policy"].reshape(*job.shape, *job.task.shape[:2])
        tables["policy_value"] = _evaluate_policies(plan, policies).ravel()
    metadata = make_metadata(plan, remote)
    return dataset.assemble_result(metadata, job.record_episodes, run_state.curves, tables)


class PartialResultBuilder:
    """Takes snapshots of a run in progress. The arguments are those of `build_result`.

    It refers only to the run's curves, so retaining it does not retain the lanes' states.
    """

    def __init__(self, run_state: RunState, remote: bool) -> None:
        self.plan = run_state.plan
        self._curves = run_state.curves
        self._completed_episodes = run_state.completed_episodes
        self._remote = remote

    @property
    def has_started(self) -> bool:
        """Whether any lane has completed an episode."""
        return bool(self._completed_episodes.any())

    @functools.cached_property
    def _live_result(self) -> "xr.Dataset":
        """A result whose curves are the arrays that the workers write to."""
        metadata = make_metadata(self.plan, self._remote)
        return dataset.assemble_result(metadata, self.plan.job.record_episodes, self._curves, {})

    def build_result(self) -> "xr.Dataset":
        """Return the partial result. Workers may continue meanwhile, and do not change it."""
        from qgap_jax.results.lazy_curve import make_lazy_curve  # imports xarray

        completed_episodes = self._completed_episodes.reshape(self.plan.job.shape).copy()
        result = self._live_result.sel(episode=slice(completed_episodes.max()))
        curves = {name: make_lazy_curve(result[name], completed_episodes) for name in self._curves}
        return partial.attach_progress(result.assign(curves), completed_episodes.copy())


def make_metadata(plan: Plan, remote: bool) -> dataset.ResultMetadata:
    """Collect all that the result of `plan` has besides its records. See `build_result`."""
    job = plan.job
    gpus = devices.list_gpus() if plan.gpu and not remote else []
    return dataset.ResultMetadata(
        experiment=job.description,
        hyperparameters=_list_reported_hyperparameters(job),
        mdp_arrays=dataset.get_mdp_arrays(job.mdp, plan.gap),
        attributes={
            "mdp_name": job.mdp.name,
            "device": plan.device,
            "gpu_model": gpus[0].device_kind if gpus else "",
            "backend": plan.describe_backends(),
            "versions": dataset.format_package_versions(),
        },
    )


def _list_reported_hyperparameters(job: Job) -> list[dict[str, object]]:
    """Return each agent's resolved hyperparameters, or the input where `resolve` has set None.

    For example, `failure_probability` is reported although it has been converted to `iota`.
    """
    reported = []
    for inputs, agent in zip(job.input_hyperparameters, job.description["agents"], strict=True):
        resolved = {name: value for name, value in agent["settings"].items() if value is not None}
        reported.append(inputs | resolved)
    return reported


def _evaluate_policies(plan: Plan, policies: np.ndarray) -> np.ndarray:
    """Return the value of each policy, given shape (agents, instances, seeds, H, S).

    The value is NaN if the policy has an unavailable action, in a state that it never visited.
    """
    is_available = ~np.isnan(plan.gap)[None, :, None]
    clipped = policies.clip(0, plan.job.task.actions - 1)
    is_valid = np.take_along_axis(is_available, clipped[..., None], -1)[..., 0]
    is_valid &= clipped == policies
    valid_policies = np.where(is_valid, policies, is_available.argmax(axis=-1))
    values = compute_policy_values(plan.job.mdp, valid_policies)
    return np.where(is_valid.all(axis=(-2, -1)), values, np.nan)
