"""Import of Gymnasium's toy-text environments from their transition tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qgap_jax.mdp.io.transition_list import TransitionList, build_mdp
from qgap_jax.mdp.model import MDP
from qgap_jax.utils import validation

# Gymnasium is optional, and any object with `P` and `initial_state_distrib` is accepted.
GymnasiumEnv = Any

# Gymnasium's classes whose `step` and `reset` are known to follow the transition table exactly.
_SUPPORTED_CLASSES = (
    "Env",
    "CliffWalkingEnv",
    "FrozenLakeEnv",
    "TaxiEnv",
    "Wrapper",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)
# The time limits with which these environments are registered. The horizon overrides them.
_DEFAULT_TIME_LIMITS = {"FrozenLake": 100, "FrozenLake8x8": 200, "Taxi": 200}


def from_gymnasium(
    env: GymnasiumEnv,
    horizon: int,
    *,
    discount: float = 1.0,
    terminal_rewards: Mapping[Any, float] | Sequence[Any] | np.ndarray | None = None,
    **make_options: Any,
) -> MDP:
    """Build the MDP of a Gymnasium environment from its table `env.unwrapped.P`.

    Terminating transitions lead to one additional state, which is absorbing with the reward 0.

    Args:
        env: an environment, or its id.
        horizon: the number of steps. It overrides the environment's default time limit.
        discount: see `MDP`.
        terminal_rewards: see `MDP`. An episode that terminates earlier receives none.
        **make_options: passed to `gymnasium.make`, if `env` is an id.

    Returns:
        The MDP, which is stationary without `discount` and `terminal_rewards`.

    Raises:
        ValueError: if the environment has no table or may deviate from it, or if a time limit set
            by the user is shorter than `horizon`.
        TypeError: if there are `make_options`, but `env` is not an id.
        ImportError: if `env` is an id, and Gymnasium is not installed.
    """
    horizon = validation.validate_integer("horizon", horizon)
    if isinstance(env, str):
        gymnasium = validation.import_optional("gymnasium", extra="gymnasium")
        try:
            env = gymnasium.make(env, **make_options)
        except gymnasium.error.Error as error:
            raise ValueError(str(error)) from error
    elif make_options:
        raise TypeError(f"the options {list(make_options)} require env to be an environment's id")

    base_env = getattr(env, "unwrapped", env)
    name = getattr(getattr(base_env, "spec", None), "id", type(base_env).__name__)
    if not (hasattr(base_env, "P") and hasattr(base_env, "initial_state_distrib")):
        raise ValueError(
            f"{name} has no table: it needs the attributes P and initial_state_distrib, as in "
            "FrozenLake, CliffWalking and Taxi"
        )
    if getattr(base_env, "fickle_passenger", False):
        raise ValueError("with fickle_passenger=True, Taxi is not described by its table")
    layers = [env]  # from the outermost wrapper to the base environment
    while layers[-1] is not base_env:
        layers.append(layers[-1].env)
    for layer in layers:
        _check_methods(layer)
    _check_time_limits(layers, horizon, has_explicit_limit="max_episode_steps" in make_options)
    return build_mdp(
        _read_transitions(base_env, name),
        horizon=horizon,
        name=name,
        initial=base_env.initial_state_distrib,
        discount=discount,
        terminal_rewards=terminal_rewards,
    )


def _read_transitions(base_env: GymnasiumEnv, name: str) -> TransitionList:
    rows = [
        (state, action, *outcome)
        for state, outcomes_by_action in base_env.P.items()
        for action, outcomes in outcomes_by_action.items()
        for outcome in outcomes
    ]
    columns = map(np.array, zip(*rows, strict=True))
    states, actions, probabilities, next_states, rewards, terminated = columns
    terminated = terminated.astype(bool)
    state_names = range(len(base_env.P))
    if not np.isin(np.append(states, next_states[~terminated]), state_names).all():
        raise ValueError(f"the states of {name} must be numbered from 0 to {len(state_names) - 1}")
    return TransitionList(
        instances=np.zeros(len(rows), int),
        steps=np.zeros(len(rows), int),
        states=states,
        actions=actions,
        next_states=next_states,
        probabilities=probabilities,
        rewards=rewards,
        terminated=terminated,
        state_names=state_names,
        action_names=range(actions.max() + 1),
    )


def _check_methods(layer: GymnasiumEnv) -> None:
    """Reject a wrapper or an environment whose behaviour may deviate from the table."""
    for method_name in ("step", "reset"):
        method = getattr(layer, method_name, None)
        if method is None:
            continue
        class_name = getattr(method, "__qualname__", "").partition(".")[0]
        if class_name not in _SUPPORTED_CLASSES or not method.__module__.startswith("gymnasium."):
            raise ValueError(
                f"{type(layer).__name__} overrides {method_name}. If that changes rewards, actions "
                "or states, the table P does not describe the environment. To use the table "
                "regardless, pass types.SimpleNamespace(P=..., initial_state_distrib=...)"
            )


def _check_time_limits(
    layers: Sequence[GymnasiumEnv], horizon: int, has_explicit_limit: bool
) -> None:
    """Reject a time limit below the horizon, unless it is the environment's default."""
    limits = [
        vars(layer)["_max_episode_steps"] for layer in layers if "_max_episode_steps" in vars(layer)
    ]
    registered_name = getattr(getattr(layers[-1], "spec", None), "name", "")
    default_limit = _DEFAULT_TIME_LIMITS.get(registered_name)
    if not has_explicit_limit and default_limit in limits:
        limits.remove(default_limit)
    limit = min(limits, default=horizon)
    if limit < horizon:
        raise ValueError(
            f"the environment's time limit ends an episode after {limit} steps, but the "
            f"horizon is {horizon}: pass horizon={limit}, or raise max_episode_steps"
        )
