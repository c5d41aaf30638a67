"""The models of reward noise, and the reward range that Gaussian noise requires."""

import numpy as np

from qgap_jax.mdp.outcomes import Outcomes
from qgap_jax.utils import validation

NOISE_MODELS = (None, "bernoulli", "gaussian")
DEFAULT_NOISE_STD = 0.5  # the largest standard deviation of a reward in [0, 1]


def resolve_noise_std(noise: str | None, noise_std: float | None) -> float | None:
    """Validate a noise model, and return its `noise_std`, which is None unless it is Gaussian.

    Raises:
        TypeError: if `noise_std` is traced.
        ValueError: if `noise` is unknown, or `noise_std` is not positive or does not apply.
    """
    validation.validate_choice("noise", noise, NOISE_MODELS)
    if noise_std is None:
        return DEFAULT_NOISE_STD if noise == "gaussian" else None
    if validation.is_tracer(noise_std):
        raise TypeError("noise_std is traced, but must be a concrete number")
    if noise != "gaussian":
        raise ValueError(
            f'noise_std is {noise_std!r}, but noise is {noise!r}. Set noise="gaussian", or omit '
            "noise_std"
        )
    if validation.is_number(noise_std) and noise_std <= 0:
        raise ValueError(f"noise_std must be positive, not {noise_std}. For no noise, omit noise")
    return validation.validate_float("noise_std", noise_std)


def widen_reward_ranges(
    reward_ranges: np.ndarray, noise_std: float | None, outcomes: Outcomes | None
) -> np.ndarray:
    """Raise the upper limits until each normalised reward is 1/2-sub-Gaussian, like one in [0, 1].

    By Hoeffding's lemma, a reward that varies over a span w with the transition, plus Gaussian
    noise, has the variance proxy w^2 / 4 + noise_std^2. A range must therefore have a width of at
    least sqrt(w^2 + 4 noise_std^2). Widening a range twice changes nothing.

    Args:
        reward_ranges: (I, 2).
        noise_std: the standard deviation of Gaussian noise, or None.
        outcomes: the reward of each transition, or None if w = 0.

    Returns:
        The read-only ranges, (I, 2).

    Raises:
        ValueError: if a limit overflows.
    """
    if noise_std is None:
        return reward_ranges
    span = 0 if outcomes is None else np.ptp(outcomes.rewards, axis=-1).max(axis=(1, 2, 3))
    low, high = reward_ranges.T
    with np.errstate(over="ignore"):
        # Unlike `hypot`, these operations are rounded identically on every machine.
        min_width = np.sqrt(np.square(span) + np.square(2 * noise_std))
    if not np.isfinite(min_width).all():
        raise ValueError(f"noise_std is {noise_std:g}, whose square overflows. Rescale the rewards")
    widened = np.stack([low, np.maximum(high, low + min_width)], axis=1)
    widened.flags.writeable = False
    return widened
