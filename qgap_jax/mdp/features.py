"""The features of a linear MDP: their validation, and a test that the MDP is linear in them."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.validation import raise_if_any, to_float_array

_AXIS_NAMES = ("instance", "s", "a", "feature")
_NORM_TOLERANCE = 1e-6  # covers features that were normalised in float32
_RESIDUAL_TOLERANCE = 1e-5  # covers an MDP that was computed in float32


def normalize_features(features: ArrayLike, shape: tuple[int, int, int]) -> np.ndarray:
    """Validate a feature table, and convert it to canonical form.

    Args:
        features: (S, A, d), or (I or 1, S, A, d).
        shape: (I, S, A).

    Returns:
        A read-only copy, (I, S, A, d), float64.

    Raises:
        ValueError: if the shape is wrong, an entry is not finite, or a norm exceeds 1.
    """
    table = to_float_array("features", features)
    input_shape = table.shape
    if table.ndim == 3:
        table = table[None]
    instance_count, state_count, action_count = shape
    if table.shape[:-1] not in (shape, (1, state_count, action_count)):
        raise ValueError(
            f"features must have the shape (S, A, d) = ({state_count}, {action_count}, d), with or "
            f"without a leading instance axis of length {instance_count}, not {input_shape}"
        )
    raise_if_any(~np.isfinite(table), table, "features contains {value}{location}", _AXIS_NAMES)
    with np.errstate(over="ignore"):
        norms = np.linalg.norm(table, axis=-1)
    template = (
        "features must have a Euclidean norm of at most 1, but the norm{location} is {value}. "
        "Divide them by np.linalg.norm(features, axis=-1).max()"
    )
    raise_if_any(norms > 1 + _NORM_TOLERANCE, norms, template, _AXIS_NAMES)
    return np.broadcast_to(table, (*shape, table.shape[-1]))


def warn_if_not_linear(
    features: np.ndarray,
    rewards: np.ndarray,
    availability: np.ndarray | None,
    compute_expectation: Callable[[int, np.ndarray], np.ndarray],
) -> None:
    """Warn if the rewards or the transitions are not linear in the features.

    The transitions are tested by the expectation of one pseudorandom value function, which costs
    as much as one pass of value iteration. That finds any nonlinearity with probability 1.

    Args:
        features: (I, S, A, d).
        rewards: the normalised mean rewards, (I, L, S, A).
        availability: (I, L, S, A), or None. Missing actions are ignored.
        compute_expectation: see `MDP.compute_expectation`.
    """
    instance_count, layer_count, state_count, _ = rewards.shape
    values = np.tile(np.random.default_rng(0).random(state_count), (instance_count, 1))
    next_values = np.stack([compute_expectation(h, values) for h in range(layer_count)], axis=1)
    targets = np.stack([rewards, next_values], axis=-1)
    reward_residual, value_residual = _compute_max_residuals(features, targets, availability)
    if max(reward_residual, value_residual) > _RESIDUAL_TOLERANCE:
        warnings.warn(
            "the MDP is not linear in its features: a least-squares fit leaves residuals of up to "
            f"{reward_residual:.2g} in the normalised rewards, and {value_residual:.2g} in the "
            "expectation of a test function of the next state with values in [0, 1]. An agent "
            "that uses the features may have linear regret",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


def _compute_max_residuals(
    features: np.ndarray, targets: np.ndarray, availability: np.ndarray | None
) -> np.ndarray:
    """Regress `targets`, (I, L, S, A, N), on the features, and return N maximum residuals."""
    target_count = targets.shape[-1]
    if availability is None and features.strides[0] == 0:  # one regression covers all instances
        targets = targets.reshape(1, -1, *targets.shape[2:])
    maxima = np.zeros(target_count)
    for i, instance_targets in enumerate(targets):
        if availability is None:
            problems = [(np.ones(features.shape[1:3], bool), instance_targets)]
        else:
            problems = list(zip(availability[i], instance_targets[:, None], strict=True))
        for mask, layers in problems:
            x = features[i][mask]
            y = np.moveaxis(layers, 0, 2)[mask].reshape(len(x), -1)
            residuals = np.abs(y - x @ np.linalg.lstsq(x, y)[0])
            maxima = np.maximum(maxima, residuals.reshape(-1, target_count).max(axis=0))
    return maxima
