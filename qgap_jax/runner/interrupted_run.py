"""Retains the last interrupted run in memory, so that a notebook can read it or continue it."""

from typing import TYPE_CHECKING, NamedTuple

from qgap_jax.runner.plan import Plan
from qgap_jax.runner.result_assembly import PartialResultBuilder
from qgap_jax.runner.run_state import RunState

if TYPE_CHECKING:
    import xarray as xr


class _RetainedRun(NamedTuple):
    builder: PartialResultBuilder
    run_state: RunState | None  # None if the run continues from its checkpoint instead


_retained_run: _RetainedRun | None = None


def get_interrupted_result() -> "xr.Dataset":
    """Return the partial result of the last call of `run` that Ctrl-C or its `callback` stopped.

    Returns:
        The curves so far, and `completed_episodes` (agent, instance, seed).

    Raises:
        ValueError: if no run has been interrupted, or the interrupted one has been continued.
    """
    if _retained_run is None:
        raise ValueError(
            "this process has no interrupted run. To read a run with checkpoints, call "
            "load(directory)"
        )
    return _retained_run.builder.build_result().compute()


def retain_run(run_state: RunState, builder: PartialResultBuilder, error: BaseException) -> None:
    """Replace the retained run with `run_state`, and say so in a note on `error`."""
    global _retained_run
    _retained_run = _RetainedRun(builder, None if run_state.keep_states else run_state)
    error.add_note(
        "qg.get_interrupted_result() returns the curves so far. Repeat the call to continue."
    )


def continue_run(run_state: RunState) -> None:
    """Copy the retained run's progress to the empty `run_state`, if both compute the same."""
    interrupted = _retained_run and _retained_run.run_state
    if interrupted and _computes_same_records(interrupted.plan, run_state.plan):
        run_state.copy_progress(interrupted)


def release_run(run_state: RunState) -> None:
    """Discard the retained run, if the restored `run_state` supersedes it."""
    global _retained_run
    if _retained_run and _computes_same_records(_retained_run.builder.plan, run_state.plan):
        _retained_run = None


def _computes_same_records(first: Plan, second: Plan) -> bool:
    """Compare the backends too, since a kernel may have failed verification in between."""
    return (
        first.job.description == second.job.description
        and first.table_names == second.table_names
        and first.describe_backends() == second.describe_backends()
        and not any(family.fingerprint.has_callbacks for family in second.job.families)
    )
