"""The runs on which `tune` selected an agent, so that it is not evaluated on the same runs."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

from qgap_jax.agents.base import Agent
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.mdp.model import MDP

# Not a hyperparameter: it is part of neither the agent's pytree nor its identity.
_RECORD_ATTRIBUTE = "_tuning_record"
_MAX_SEEDS_IN_MESSAGE = 5


class TuningRun(NamedTuple):
    """The lanes of one call of `tune`.

    Attributes:
        instance_digests: the digest of each MDP instance, by instance index. The order matters,
            because a lane's random numbers depend on its instance index and its seed.
        seeds: the tuning seeds.
    """

    instance_digests: tuple[str, ...]
    seeds: frozenset[int]


def get_tuning_record(agent: Agent) -> tuple[TuningRun, ...]:
    """Return one item for each call of `tune` that selected `agent` among several candidates."""
    return getattr(agent, _RECORD_ATTRIBUTE, ())


def copy_with_tuning_record(agent: Agent, record: tuple[TuningRun, ...]) -> Agent:
    """Copy an agent, and replace the copy's tuning record.

    Args:
        agent: the agent, which is not modified.
        record: the runs on which it was selected.

    Returns:
        An agent that equals `agent`.
    """
    agent_copy = copy.copy(agent)
    vars(agent_copy)[_RECORD_ATTRIBUTE] = record
    return agent_copy


def check_tuning_overlap(agents: Iterable[Agent], mdp: MDP, seeds: Iterable[int]) -> None:
    """Reject a run that repeats a lane on which one of its agents was selected.

    Args:
        agents: the agents as the user passed them, before `resolve`.
        mdp: the MDP of the run.
        seeds: the seeds of the run.

    Raises:
        ValueError: an agent was tuned on one of these instances with one of these seeds.
    """
    tuning_runs = [(agent, run) for agent in agents for run in get_tuning_record(agent)]
    if not tuning_runs:
        return
    seed_set = {int(seed) for seed in seeds}
    for agent, tuning_run in tuning_runs:
        shared_seeds = sorted(seed_set & tuning_run.seeds)
        if shared_seeds and _shares_instance(mdp, tuning_run):
            first_unused_seed = 1 + max(max(run.seeds) for _, run in tuning_runs)
            raise ValueError(
                f"tune selected {agent.label or agent.name} on this MDP with the seeds "
                f"{_format_seeds(shared_seeds)}, so its regret on them is biased low. Pass other "
                f"seeds, such as seeds=range({first_unused_seed}, "
                f"{first_unused_seed + len(seed_set)}). To repeat the tuning runs deliberately, "
                "pass dataclasses.replace(agent)"
            )


def _shares_instance(mdp: MDP, tuning_run: TuningRun) -> bool:
    """Return whether `mdp` and `tuning_run` have an equal instance at the same index."""
    digest_pairs = zip(compute_instance_digests(mdp), tuning_run.instance_digests, strict=False)
    return any(digest == tuning_digest for digest, tuning_digest in digest_pairs)


def _format_seeds(seeds: list[int]) -> str:
    text = ", ".join(map(str, seeds[:_MAX_SEEDS_IN_MESSAGE]))
    return f"{text}, ..." if len(seeds) > _MAX_SEEDS_IN_MESSAGE else text
