"""Lets a stored run keep its tie rule and its rewards, whatever the current defaults are."""

import warnings
from collections.abc import Sequence

from qgap_jax.mdp import digest
from qgap_jax.mdp.model import MDP
from qgap_jax.runner.description import Description


def choose_tie_rule(ties: str | None, stored_runs: Sequence[Description]) -> str:
    """Return `ties` unless it is None; otherwise the rule of `stored_runs`, or else "random"."""
    if ties is not None:
        return ties
    if stored_runs:
        return stored_runs[0]["ties"]
    return "random"


def choose_rewards(mdps: Sequence[MDP], stored_runs: Sequence[Description]) -> list[MDP]:
    """Switch to mean rewards, with a warning, if a stored run was made on them.

    Args:
        mdps: the MDPs of all the jobs that write to one directory.
        stored_runs: the descriptions of the runs in that directory.

    Returns:
        The MDPs. If a stored run matches one of them only with mean rewards, then every MDP that
        matches no stored run is replaced by its `with_mean_rewards()`.
    """
    mean_reward_mdps = {
        index: mdp.with_mean_rewards()
        for index, mdp in enumerate(mdps)
        # `Job` reports an argument that is not an MDP.
        if isinstance(mdp, MDP) and mdp.outcomes is not None and not _matches_any(mdp, stored_runs)
    }
    if not mean_reward_mdps:
        return list(mdps)
    unmatched_runs = [
        run for run in stored_runs if not any(_matches_any(mdp, [run]) for mdp in mdps)
    ]
    names = [mdp.name for mdp in mean_reward_mdps.values() if _matches_any(mdp, unmatched_runs)]
    if not names:
        return list(mdps)
    warnings.warn(
        f"the stored run on {names[0]} gave agents the mean reward over the next states, and is "
        "resumed with it. For the reward of each transition, choose another directory",
        stacklevel=2,
    )
    return [mean_reward_mdps.get(index, mdp) for index, mdp in enumerate(mdps)]


def _matches_any(mdp: MDP, runs: Sequence[Description]) -> bool:
    return any(not digest.list_mdp_differences(mdp, run["mdp"]) for run in runs)
