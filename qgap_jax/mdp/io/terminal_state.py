"""The absorbing state that an importer adds for transitions that end the episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qgap_jax.mdp.labels import to_initial_probabilities, to_state_values

_NAME = "(terminated)"


def append_terminal_state(options: Mapping[str, Any], state_names: np.ndarray) -> dict[str, Any]:
    """Extend the options that list all states by one state, in which no episode starts.

    Args:
        options: keyword arguments of `MDP`, which refer to the user's states.
        state_names: the names of those states, (S,).

    Returns:
        `options`, with `state_names`, `initial` and `terminal_rewards` for S + 1 states.
    """
    name = state_names.max() + 1 if state_names.dtype.kind in "iu" else _NAME
    extended = {
        "state_names": np.append(state_names, name),
        "initial": _append_zero(to_initial_probabilities(options.get("initial"), state_names)),
    }
    if options.get("terminal_rewards") is not None:
        rewards = to_state_values("terminal_rewards", options["terminal_rewards"], state_names)
        extended["terminal_rewards"] = _append_zero(rewards)
    return {**options, **extended}


def _append_zero(values: np.ndarray) -> np.ndarray:
    return np.insert(values, values.shape[-1], 0, axis=-1)
