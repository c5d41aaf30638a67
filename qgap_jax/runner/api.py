"""`run`, the entry point that runs agents on an MDP and returns a result."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING

from qgap_jax.agents.base import Agent
from qgap_jax.lane.probes import Probe
from qgap_jax.mdp.model import MDP
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.job import Job
from qgap_jax.runner.resume.checkpoint_directory import read_newest_header
from qgap_jax.runner.resume.migrations.headers import migrate_description
from qgap_jax.runner.resume.stored_defaults import choose_rewards, choose_tie_rule
from qgap_jax.utils import atomic_io, signals

if TYPE_CHECKING:
    import xarray as xr


@signals.handle_signals()
def run(
    agents: Agent | Iterable[Agent],
    mdp: MDP,
    episodes: int,
    seeds: int | Iterable[int] = 10,
    *,
    regret: str = "gaps",
    record: str | Probe | Iterable[str | Probe] = ("visits",),
    ties: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    checkpoint: atomic_io.PathLike | None = None,
    checkpoint_every: float = atomic_io.CHECKPOINT_SECONDS,
    progress: bool = True,
    callback: Callable[["xr.Dataset"], object] | None = None,
) -> "xr.Dataset":
    """Run each agent on each instance of the MDP with each seed.

    A lane's result depends only on its agent, MDP, instance index and seed. Agents with the same
    seed use common random numbers, so comparisons between them are paired.

    Args:
        agents: one agent, or a list of agents and sweeps.
        mdp: the MDP, which may contain several instances.
        episodes: the number K of episodes of each lane.
        seeds: the seeds, or a count n for the seeds 0..n-1.
        regret: "gaps" sums the gaps of the actions taken. "policy" sums V*(s_1) - V^pi(s_1), as
            the paper does. "realised" sums V*(s_1) minus the rewards. All have the same mean.
        record: what to record besides regret: "visits", "switches", "policy", the names of
            built-in probes, or `Probe` objects.
        ties: "random" breaks ties between actions by an order that each lane samples for each
            state, so that results do not depend on how actions are numbered. "first" selects the
            lowest action. The default is "random", or the rule of the run in `checkpoint`.
        device: "cpu", "gpu", or "auto", which times both if the job is long.
        workers: the number of cores to use, by default all; with `executor`, its number of workers.
        executor: a `concurrent.futures.Executor`, such as Dask's, on which to run the lanes.
        checkpoint: a directory in which to save progress. Pass it again to resume, or to add
            episodes, seeds, instances or agents. It retains the lanes and episodes that a later run
            omits, and `load` reads it at any time.
        checkpoint_every: the minimum number of seconds between checkpoints.
        progress: whether to show a progress bar or, in a log file, occasional lines.
        callback: is called with a partial result, like that of `load(checkpoint)`: every two
            seconds, at the end, and after Ctrl-C. An exception in it stops the run as Ctrl-C does.

    Returns:
        A Dataset with cumulative `regret` (agent, instance, seed, episode), final `visits`
        (agent, instance, seed, step, state, action), `gap`, the probes' outputs and the MDP.

    Raises:
        TypeError: if an argument has the wrong type.
        ValueError: if an argument is invalid, if `checkpoint` contains an incompatible run, or if
            an agent computes a NaN or selects an unavailable action.
        MemoryError: if the run cannot fit in memory.
        KeyboardInterrupt: after Ctrl-C. `get_interrupted_result` then returns the curves so far,
            and the same call continues the run, even without `checkpoint`.
    """
    options = ExecutionOptions(
        device=device,
        workers=workers,
        executor=executor,
        checkpoint_every=checkpoint_every,
        progress=progress,
        callback=callback,
    )
    header = None if checkpoint is None else read_newest_header(Path(checkpoint))
    stored_descriptions = [migrate_description(header["experiment"])] if header else []
    (mdp,) = choose_rewards([mdp], stored_descriptions)
    ties = choose_tie_rule(ties, stored_descriptions)
    job = Job(agents, mdp, episodes, seeds, regret=regret, record=record, ties=ties)
    ((_, result),) = options.run_jobs([job], [checkpoint])
    return result
