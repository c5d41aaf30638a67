"""Calls an agent's `resolve`, with the checks that a subclass must not be able to override."""

import warnings

from qgap_jax.agents.base import Agent, Task
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.mixins import LogFactorMixin


def resolve_agent(agent: Agent, task: Task, episodes: int) -> Agent:
    """Return `agent.resolve(task, episodes)`.

    Raises:
        ValueError: if a `LinearAgent` has an invalid `ridge`, or the MDP has no features for it.
        TypeError: if `resolve` does not return an agent.
    """
    if isinstance(agent, LinearAgent):
        LinearAgent.__post_init__(agent)
        _require_features(agent, task)
    resolved = agent.resolve(task, episodes)
    if not isinstance(resolved, Agent):
        raise TypeError(f"{agent.name}.resolve() must return an agent, not {resolved!r}")
    if isinstance(resolved, LogFactorMixin) and resolved.failure_probability is not None:
        warnings.warn(
            f"{agent.name}.resolve() does not call super().resolve(task, episodes), so "
            f"failure_probability={resolved.failure_probability} does not set iota.",
            stacklevel=1,
        )
    return resolved


def _require_features(agent: Agent, task: Task) -> None:
    if task.feature_dimension is not None:
        return
    _, states, actions = task.shape
    raise ValueError(
        f"{agent.name} needs an MDP with features, but the MDP with (H, S, A) = {task.shape} has "
        "none. Give a random MDP a feature_dimension, store an array named feature_table in an "
        "npz file, or add one-hot features with "
        f"mdp.with_features(np.eye({states * actions}).reshape({states}, {actions}, -1))"
    )
