"""Array operations that the agents and the lane share."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The float64 format.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023

# The named scope of this package's additions that a kernel may fuse with their multiplications.
# It does so only in a `PlanningAgent`'s backup, whose last bits XLA does not reproduce anyway.
FUSABLE_SCOPE = "fusable additions"


def mask_scores(allowed: Array | None, scores: Array) -> Array:
    """Return `scores` with -inf where `allowed` is false. `allowed=None` masks nothing."""
    return scores if allowed is None else jnp.where(allowed, scores, -np.inf)


def broadcast_tree[Tree](tree: Tree, leading_shape: tuple[int, ...]) -> Tree:
    """Return `tree` with each array repeated along new leading axes of `leading_shape`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leading_shape, *leaf.shape)), tree)


def contains_nan(tree: object) -> Array:
    """Return whether any element of any leaf of `tree` is NaN."""
    return functools.reduce(operator.or_, (jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree)))


def bitcast_to_uint64(values: Array) -> Array:
    """Reinterpret float64 `values` as uint64."""
    return lax.bitcast_convert_type(values, jnp.uint64)


def bitcast_to_float64(bits: Array) -> Array:
    """Reinterpret uint64 `bits` as float64."""
    return lax.bitcast_convert_type(bits, jnp.float64)


@jax.custom_jvp
def sqrt_variance(variance: Array) -> Array:
    """Return the square root of an empirical variance, with a derivative of 0, not NaN, at 0."""
    return jnp.sqrt(variance)


@sqrt_variance.defjvp
def _differentiate_sqrt_variance(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    std = sqrt_variance(*primals)
    return std, tangents[0] * jnp.where(std > 0, 0.5 / jnp.where(std > 0, std, 1), 0)
