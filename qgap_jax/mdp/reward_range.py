"""The reward range of each instance: the interval that is mapped to [0, 1] for the agents."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.validation import AXIS_NAMES, raise_if_any, to_float_array

_RELATIVE_TOLERANCE = 1e-12  # a mean of rewards in a range may exceed that range by rounding
# A reward that is further below the others than this multiple of their span may be a sentinel.
_SENTINEL_RATIO = 1e4


def resolve_reward_ranges(rewards: np.ndarray, reward_range: ArrayLike | None) -> np.ndarray:
    """Validate the user's reward range, or compute the default.

    Args:
        rewards: the unnormalised rewards, (I, L, S, A).
        reward_range: (low, high), one such pair for each instance, or None for the default.

    Returns:
        The lower and upper limits, (I, 2), or (1, 2) if `reward_range` is one pair.

    Raises:
        ValueError: if `reward_range` is malformed or does not contain all rewards.
    """
    if reward_range is None:
        return _compute_default_ranges(rewards)
    limits = to_float_array("reward_range", reward_range)
    if (
        limits.shape not in ((2,), (len(rewards), 2))
        or not np.isfinite(limits).all()
        or (limits[..., 0] >= limits[..., 1]).any()
    ):
        raise ValueError(
            "reward_range must be (low, high) with low < high, or one such pair per instance, "
            f"not {reward_range!r:.200}"
        )
    low, high = limits.T.reshape(2, -1, 1, 1, 1)
    tolerance = _RELATIVE_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
    is_outside = (rewards < low - tolerance) | (rewards > high + tolerance)
    template = "the reward {value}{location} is outside reward_range"
    raise_if_any(is_outside, rewards, template, AXIS_NAMES)
    return limits.reshape(-1, 2)


def resolve_outcome_ranges(rewards: np.ndarray, reward_range: ArrayLike | None) -> np.ndarray:
    """Apply `resolve_reward_ranges` to rewards that depend on the transition.

    Args:
        rewards: the reward of each outcome, (I, L, S, A, C).
        reward_range: (low, high), one such pair for each instance, or None for the default.

    Returns:
        The lower and upper limits, (I, 2), or (1, 2) if `reward_range` is one pair.

    Raises:
        ValueError: if `reward_range` does not contain the reward of every outcome.
    """
    minima = rewards.min(axis=-1)
    maxima = rewards.max(axis=-1)
    if reward_range is None:
        return _compute_default_ranges(np.concatenate([minima, maxima], axis=-1))
    try:
        resolve_reward_ranges(minima, reward_range)
        return resolve_reward_ranges(maxima, reward_range)
    except ValueError as error:
        raise ValueError(
            f"{error}, which must contain the reward of every transition, and not only the means. "
            "Widen or omit it. For mean rewards, omit it and call "
            "with_mean_rewards(reward_range=...); in an experiment file, set mean_rewards = true"
        ) from None


def warn_about_sentinel(rewards: np.ndarray, reward_ranges: np.ndarray) -> None:
    """Warn if the lowest reward may stand for a missing action, as -1e6 often does.

    Args:
        rewards: the user's rewards, of any shape.
        reward_ranges: the default ranges, (I, 2).
    """
    if reward_ranges.min() >= 0:
        return
    minimum = rewards.min()
    maximum = rewards.max()
    next_minimum = rewards.min(where=rewards > minimum, initial=maximum)
    if 0 < maximum - next_minimum < (next_minimum - minimum) / _SENTINEL_RATIO:
        warnings.warn(
            f"the reward {minimum:g} is far below all others, which are from {next_minimum:g} to "
            f"{maximum:g}, so agents will hardly distinguish those. If it marks a missing action, "
            "replace it by -inf. If it is a real reward, pass "
            f"reward_range=[{reward_ranges.min()}, {reward_ranges.max()}]",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


def _compute_default_ranges(rewards: np.ndarray) -> np.ndarray:
    """Return each instance's range, (I, 2), which does not depend on the other instances.

    It is [0, 1] if that contains the rewards, and otherwise spans from their minimum to their
    maximum. For a constant reward it is extended to 0, so that it is not a single point.
    """
    minimum = rewards.min(axis=(1, 2, 3))
    maximum = rewards.max(axis=(1, 2, 3))
    in_unit_interval = (minimum >= -_RELATIVE_TOLERANCE) & (maximum <= 1 + _RELATIVE_TOLERANCE)
    is_constant = minimum == maximum
    low = np.select([in_unit_interval, is_constant], [0, np.minimum(minimum, 0)], minimum)
    high = np.select([in_unit_interval, is_constant], [1, np.maximum(maximum, 0)], maximum)
    return np.stack([low, high], axis=1)
