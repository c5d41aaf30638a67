"""MDPs with chosen gaps.

For any transitions P and any values V*, the rewards r_h = V*_h - gap_h - P_h V*_(h+1) give an MDP
with those optimal values and gaps.
"""

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp.generators.sampling import sample_uniform, transform_to_simplex, validate_shape
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.validation import AXIS_NAMES, raise_if_any, to_float_array
from qgap_jax.utils import validation

_MIN_GAP = 1e-10  # a smaller gap cannot be distinguished from a tie with rounding error


def mdp_from_gaps(
    gaps: ArrayLike, seed: int = 0, *, noise: str | None = None, noise_std: float | None = None
) -> MDP:
    """Build an MDP with the given gaps, random transitions, and rewards in [0, 1].

    V* varies randomly between states, over the widest range that the largest gap permits.

    Args:
        gaps: (H, S, A) or (instances, H, S, A). Each is 0 or from 1e-10 to 1.
        seed: the PRNG seed of the transitions and the values.
        noise: "bernoulli" or "gaussian" for noisy rewards; see `MDP`.
        noise_std: the standard deviation of Gaussian noise; 0.5 by default.

    Returns:
        The MDP, with an instance axis if `gaps` has one.

    Raises:
        ValueError: if a gap is out of range, or a state has no gap of 0.
    """
    gaps = to_float_array("gaps", gaps)
    if gaps.ndim not in (3, 4):
        raise ValueError(f"gaps must have the shape (H, S, A), not {gaps.shape}")
    instance_index = slice(None) if gaps.ndim == 4 else 0
    gaps = gaps.reshape(-1, *gaps.shape[-3:])
    _validate_gaps(gaps)

    instance_count, horizon, states, actions = gaps.shape
    uniforms = sample_uniform(seed, instance_count, (horizon, states, actions, states))
    transitions = transform_to_simplex(uniforms[..., 1:])
    # V*_h(s) = (H - h + 1) (1 - scale) + scale offset_h(s), which keeps the rewards in [0, 1].
    offsets = uniforms[..., 0, 0]
    scale = (1 - gaps.max(axis=(1, 2, 3), keepdims=True)) / 2
    next_offsets = np.pad(offsets[:, 1:], [(0, 0), (0, 1), (0, 0)])
    expected_next_offsets = (transitions * next_offsets[:, :, None, None, :]).sum(axis=-1)
    rewards = 1 - scale + scale * (offsets[..., None] - expected_next_offsets) - gaps
    rewards = rewards.clip(0, 1)
    return MDP(
        rewards[instance_index],
        transitions[instance_index],
        noise=noise,
        noise_std=noise_std,
        name="chosen gaps",
    )


def mdp_with_gaps(
    horizon: int,
    states: int,
    actions: int,
    *,
    min_gap: float,
    small_gaps: int = 1,
    other_gap: float = 0.5,
    tied_states: int = 0,
    instances: int | None = None,
    seed: int = 0,
    noise: str | None = None,
    noise_std: float | None = None,
) -> MDP:
    """Build an MDP with two distinct positive gaps, which are assigned to actions at random.

    Args:
        horizon: H.
        states: S.
        actions: A, at least 2.
        min_gap: the smallest positive gap.
        small_gaps: the number of triples (h, s, a) whose gap is `min_gap`.
        other_gap: the gap of all other suboptimal triples.
        tied_states: the number of pairs (h, s) with two optimal actions. The others have one.
        instances: the number of MDPs to sample. By default one, without an instance axis.
        seed: the PRNG seed of the assignment of the gaps. It is also passed to `mdp_from_gaps`.
        noise: "bernoulli" or "gaussian" for noisy rewards; see `MDP`.
        noise_std: the standard deviation of Gaussian noise; 0.5 by default.

    Returns:
        The result of `mdp_from_gaps` for these gaps.

    Raises:
        ValueError: if an argument is out of range, or `small_gaps` exceeds the number of
            suboptimal triples.
    """
    horizon, states, actions = validate_shape(horizon, states, actions)
    validation.validate_integer("actions", actions, minimum=2)
    validation.validate_float("min_gap", min_gap, minimum=_MIN_GAP, maximum=1)
    validation.validate_float(
        "other_gap (which is at least min_gap)", other_gap, minimum=min_gap, maximum=1
    )
    step_state_count = horizon * states
    tied_states = validation.validate_integer(
        "tied_states (which is at most H S)", tied_states, minimum=0, maximum=step_state_count
    )
    suboptimal_count = step_state_count * (actions - 1) - tied_states
    if validation.validate_integer("small_gaps", small_gaps) > suboptimal_count:
        raise ValueError(
            f"small_gaps is {small_gaps}, but with tied_states={tied_states} this shape has "
            f"only {suboptimal_count} suboptimal triples"
        )

    # The entries with the k lowest ranks among random keys are a uniformly random subset.
    instance_count = 1 if instances is None else instances
    uniforms = sample_uniform(seed, instance_count, (3, step_state_count, actions), stream=1)
    state_keys, action_keys, gap_keys = uniforms.swapaxes(0, 1)
    is_tied = _compute_ranks(state_keys[..., 0]) < tied_states
    is_optimal = (_compute_ranks(action_keys) <= is_tied[..., None]).reshape(len(uniforms), -1)
    gap_keys = np.where(is_optimal, np.inf, gap_keys.reshape(is_optimal.shape))
    has_min_gap = _compute_ranks(gap_keys) < small_gaps
    gaps = np.where(is_optimal, 0, np.where(has_min_gap, min_gap, other_gap))
    gaps = gaps.reshape(-1, horizon, states, actions)
    return mdp_from_gaps(
        gaps[0] if instances is None else gaps, seed, noise=noise, noise_std=noise_std
    )


def _validate_gaps(gaps: np.ndarray) -> None:
    is_valid = (gaps == 0) | ((gaps >= _MIN_GAP) & (gaps <= 1))
    template = f"gaps must be 0 or from {_MIN_GAP} to 1, not {{value}}{{location}}"
    raise_if_any(~is_valid, gaps, template, AXIS_NAMES)
    minima = gaps.min(axis=-1)
    template = "each state needs a gap of 0, but the minimum of gaps{location} is {value}"
    raise_if_any(minima > 0, minima, template, AXIS_NAMES)


def _compute_ranks(keys: np.ndarray) -> np.ndarray:
    """Return the index of each key in the sorted order of the last axis."""
    return keys.argsort(axis=-1).argsort(axis=-1)
