"""Conversion of JAX keys to integer seeds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def convert_to_seed(seed_or_key: ArrayLike) -> ArrayLike:
    """Return an integer seed as it is, and the seed of a JAX key, typed or from `PRNGKey`.

    The seed of the Threefry key `jax.random.key(n)` is n.
    """
    if not isinstance(seed_or_key, jax.Array | np.ndarray):
        return seed_or_key
    key = jnp.asarray(seed_or_key)
    if key.dtype == np.uint32 and key.shape == (2,):
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return seed_or_key
    if key.shape:
        raise ValueError(f"seed has {key.size} keys. Pass one, or map over them with jax.vmap.")
    words = jax.random.key_data(key)
    if words.shape != (2,):
        return jax.random.bits(key, dtype=jnp.uint64)
    return (words[0].astype(jnp.uint64) << 32) | words[1]
