"""Random MDPs with uniformly distributed rewards and transitions."""

import functools
from collections.abc import Callable
from typing import Any, Unpack, cast

import jax
import numpy as np

from qgap_jax.mdp.generators.linear import build_linear_mdp, sample_linear_parameters
from qgap_jax.mdp.generators.sampling import (
    sample_uniform,
    transform_to_simplex,
    transform_to_subsets,
    validate_seed,
    validate_shape,
)
from qgap_jax.mdp.model import MDP, MDPOptions
from qgap_jax.mdp.traced import TracedMDP
from qgap_jax.utils import validation


def random_mdp(
    horizon: int,
    states: int,
    actions: int,
    instances: int | None = None,
    seed: int | jax.Array = 0,
    *,
    successors: int | None = None,
    stationary: bool = False,
    noise: str | None = None,
    noise_std: float | None = None,
    feature_dimension: int | None = None,
) -> MDP:
    """Sample the paper's MDPs: rewards uniform on [0, 1], and transitions uniform on the simplex.

    Args:
        horizon: H.
        states: S.
        actions: A.
        instances: the number of MDPs to sample. By default one, without an instance axis.
            Instance i does not depend on this number.
        seed: an integer, or a JAX key; `jax.random.key(n)` gives seed n. If it is traced, so is
            the MDP, which `Lane` and `solve` accept.
        successors: restricts each (h, s, a) to this many next states, chosen uniformly.
        stationary: whether all steps have the same rewards and transitions.
        noise: "bernoulli" or "gaussian" for noisy rewards; see `MDP`.
        noise_std: the standard deviation of Gaussian noise; 0.5 by default.
        feature_dimension: d, to sample a linear MDP with its `features`. Each phi(s, a), and each
            of the d components of mu_h, is then uniform on its simplex, and theta_h is uniform on
            [0, 1]^d. The transitions are phi . mu_h, and the rewards phi . theta_h.

    Returns:
        An MDP whose initial state is uniformly distributed.

    Raises:
        ValueError: if an argument is out of range.
        MemoryError: if the MDP does not fit in memory.
    """
    horizon, states, actions = validate_shape(horizon, states, actions)
    validation.validate_choice("value of stationary", stationary, [False, True])
    successor_count = states
    if successors is not None:
        successor_count = validation.validate_integer("successors", successors, maximum=states)
    seed = validate_seed(seed)

    layer_count = 1 if stationary else horizon
    options: dict[str, Any] = {"horizon": horizon, "noise": noise, "noise_std": noise_std}
    build_mdp: Callable[..., MDP]
    if feature_dimension is None:
        # Each row uses 1 sample for its reward, B - 1 for its probabilities and, if it is sparse,
        # B for its successors.
        samples_per_row = successor_count if successor_count == states else 2 * successor_count
        uniforms = sample_uniform(seed, instances, (layer_count, states, actions, samples_per_row))
        build_mdp = functools.partial(_build_mdp, successor_count=successor_count, **options)
        name = "random MDP"
    else:
        if successor_count != states:
            raise ValueError(
                f"successors is {successor_count}, but an MDP with a feature_dimension has all "
                f"{states} states as successors. Omit one of them"
            )
        dimension = validation.validate_integer("feature_dimension", feature_dimension)
        shape = (layer_count, states, actions, dimension)
        uniforms = sample_linear_parameters(seed, instances, shape)
        build_mdp = functools.partial(build_linear_mdp, shape=shape, **options)
        name = "random linear MDP"
    if isinstance(seed, int):
        return build_mdp(uniforms, name=f"{name} (seed {seed})")

    # With distinct samples, the template's rows have all their successors.
    build_mdp = functools.partial(build_mdp, name=name)
    distinct_samples = (np.arange(uniforms.shape[-1]) + 0.5) / uniforms.shape[-1]
    template = build_mdp(np.broadcast_to(distinct_samples, uniforms.shape))
    arrays = {"uniforms": uniforms[None] if instances is None else uniforms}
    return cast(MDP, TracedMDP(build_mdp, arrays, template))


def _build_mdp(
    uniforms: np.ndarray, *, successor_count: int, horizon: int, **options: Unpack[MDPOptions]
) -> MDP:
    """Transform uniform samples, (L, S, A, samples per row) or (I, L, ...), to an MDP."""
    state_count = uniforms.shape[-3]
    rewards = uniforms[..., 0]
    probabilities = transform_to_simplex(uniforms[..., 1:successor_count])
    if successor_count == state_count:
        reward_axes = "ihsa"[-rewards.ndim :]
        return MDP.from_arrays(
            rewards,
            probabilities,
            axes=reward_axes + "n",
            reward_axes=reward_axes,
            horizon=horizon,
            **options,
        )
    next_states = transform_to_subsets(uniforms[..., successor_count:], state_count)
    return MDP.from_successors(rewards, next_states, probabilities, horizon=horizon, **options)
