"""Random linear MDPs with features on the simplex: Example 2.2 of Jin et al. (2020)."""

import math
from typing import Unpack

import jax
import numpy as np

from qgap_jax.mdp.generators.sampling import sample_uniform, transform_to_simplex
from qgap_jax.mdp.model import MDP, MDPOptions
from qgap_jax.utils import validation

_PEAK_BYTES_PER_TRANSITION = 32


def sample_linear_parameters(
    seed: int | jax.Array, instances: int | None, shape: tuple[int, int, int, int]
) -> np.ndarray:
    """Sample the uniform numbers of `build_linear_mdp`, whose `shape` is (L, S, A, d).

    Returns:
        S A (d - 1) samples for the features, and then S for each layer and feature: (N,), or
        (instances, N).

    Raises:
        MemoryError: if the MDP does not fit in memory.
    """
    layer_count, state_count, action_count, dimension = shape
    instance_count = 1 if instances is None else validation.validate_integer("instances", instances)
    validation.check_memory(
        _PEAK_BYTES_PER_TRANSITION * instance_count * math.prod(shape[:3]) * state_count,
        "this MDP",
        "use fewer instances or states",
    )
    sample_count = state_count * (action_count * (dimension - 1) + layer_count * dimension)
    return sample_uniform(seed, instances, (sample_count,))


def build_linear_mdp(
    uniforms: np.ndarray,
    *,
    shape: tuple[int, int, int, int],
    horizon: int,
    **options: Unpack[MDPOptions],
) -> MDP:
    """Transform a result of `sample_linear_parameters` to an MDP with features."""
    layer_count, state_count, action_count, dimension = shape
    batch_shape = uniforms.shape[:-1]
    feature_samples, layer_samples = np.split(
        uniforms, [state_count * action_count * (dimension - 1)], axis=-1
    )
    features = transform_to_simplex(
        feature_samples.reshape(*batch_shape, state_count, action_count, dimension - 1)
    )
    layer_samples = layer_samples.reshape(*batch_shape, layer_count, dimension, state_count)
    theta = layer_samples[..., 0]  # (L, d)
    mu = transform_to_simplex(layer_samples[..., 1:])  # (L, d, S)

    # Unlike a matrix product, a running sum is rounded identically on every machine.
    rewards = np.zeros((*batch_shape, layer_count, state_count, action_count))
    transitions = np.zeros((*rewards.shape, state_count))
    for j in range(dimension):
        weights = features[..., None, :, :, j]
        rewards += weights * theta[..., j, None, None]
        transitions += weights[..., None] * mu[..., j, None, None, :]
    reward_axes = "ihsa"[-rewards.ndim :]
    mdp = MDP.from_arrays(
        rewards,
        transitions,
        axes=reward_axes + "n",
        reward_axes=reward_axes,
        horizon=horizon,
        **options,
    )
    return mdp.with_features(features, check_linearity=False)
