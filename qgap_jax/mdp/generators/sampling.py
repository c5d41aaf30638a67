"""Reproducible random numbers for the generators, from JAX's Threefry PRNG."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qgap_jax.mdp.normalization import MAX_STATES
from qgap_jax.utils import jax_compat, seeds, validation
from qgap_jax.utils.jax_config import require_float64, use_float64, use_host_float64

_MAX_SEED = 2**64 - 1
_STREAM_STRIDE = 2**31  # the stream and the instance are folded into a key as one 32-bit integer
_MANTISSA_BITS = 52
_PEAK_BYTES_PER_SAMPLE = 40  # including the MDP that is built from the samples


def validate_shape(horizon: int, states: int, actions: int) -> tuple[int, int, int]:
    """Check that a generator's (H, S, A) are positive integers, and return them as ints."""
    return (
        validation.validate_integer("horizon", horizon),
        validation.validate_integer("states", states, maximum=MAX_STATES),
        validation.validate_integer("actions", actions),
    )


def validate_seed(seed: ArrayLike) -> int | jax.Array:
    """Convert an integer or a JAX key to an int or, if it is traced, to a uint64 scalar.

    Raises:
        RuntimeError: if `seed` is traced, and float64 is disabled.
        ValueError: if it is neither one integer nor one key, or is concrete and out of range.
    """
    if not isinstance(seed, jax_compat.Tracer):
        with jax.ensure_compile_time_eval(), use_host_float64():
            seed = seeds.convert_to_seed(seed)
            return validation.validate_integer("seed", seed, minimum=0, maximum=_MAX_SEED)
    require_float64()
    traced_seed = jnp.asarray(seeds.convert_to_seed(seed))
    if traced_seed.ndim or not jnp.issubdtype(traced_seed.dtype, jnp.integer):
        raise ValueError(f"seed must be an integer scalar or a key, not {jax.typeof(seed)}")
    return traced_seed.astype(jnp.uint64)


def sample_uniform(
    seed: int | jax.Array, instances: int | None, shape: tuple[int, ...], stream: int = 0
) -> np.ndarray:
    """Sample uniformly from the open interval (0, 1), with one key per instance and stream.

    Args:
        seed: a non-negative integer, or a traced result of `validate_seed`.
        instances: the number of instances, or None for one without an instance axis. The samples
            of an instance do not depend on this number.
        shape: the shape of one instance's samples.
        stream: 0 or 1. The two streams are independent.

    Returns:
        A float64 array, (instances, *shape), or `shape` if `instances` is None. It is traced
        only if `seed` is.

    Raises:
        ValueError: if `seed` or `instances` is invalid.
        MemoryError: if an MDP with this many entries does not fit in memory.
    """
    is_traced = validation.is_tracer(seed)
    if not is_traced:
        seed = validation.validate_integer("seed", seed, minimum=0, maximum=_MAX_SEED)
    instance_count = 1 if instances is None else validation.validate_integer("instances", instances)
    validation.check_memory(
        _PEAK_BYTES_PER_SAMPLE * instance_count * np.prod(shape, dtype=float),
        "this MDP",
        "use fewer instances or states, or successors=",
    )
    arguments = (stream, instance_count, int(np.prod(shape)))
    samples: Any
    if is_traced:
        with use_float64():
            samples = _sample_instances(seed, *arguments)
    else:
        with jax.ensure_compile_time_eval(), use_host_float64():
            samples = np.asarray(_sample_concrete_instances(np.uint64(seed), *arguments))
    return samples.reshape(shape if instances is None else (instance_count, *shape))


def transform_to_simplex(uniforms: np.ndarray) -> np.ndarray:
    """Transform uniform samples to distributions that are uniform on the simplex.

    The probabilities are the spacings of the sorted samples. Unlike normalised exponential
    variates they need no logarithm, so they are bit-identical on every machine.

    Args:
        uniforms: samples from (0, 1), (..., N - 1).

    Returns:
        Probabilities, (..., N).
    """
    return np.diff(np.sort(uniforms, axis=-1), axis=-1, prepend=0, append=1)


def transform_to_subsets(uniforms: np.ndarray, state_count: int) -> np.ndarray:
    """Transform uniform samples to uniformly random subsets of the states, by Floyd's algorithm.

    Args:
        uniforms: samples from (0, 1), (..., B).
        state_count: S, which is at least B.

    Returns:
        B distinct states in each row, (..., B), int32.
    """
    subsets = np.empty(uniforms.shape, np.int32)
    for b, max_state in enumerate(range(state_count - uniforms.shape[-1], state_count)):
        candidate = (uniforms[..., b] * (max_state + 1)).astype(np.int32)
        is_duplicate = (subsets[..., :b] == candidate[..., None]).any(axis=-1)
        subsets[..., b] = np.where(is_duplicate, max_state, candidate)
    return subsets


def _sample_instances(seed: ArrayLike, stream: int, instance_count: int, size: int) -> jax.Array:
    def sample_instance(instance: jax.Array) -> jax.Array:
        root_key = jax.random.key(seed, impl="threefry2x32")
        key = jax.random.fold_in(root_key, _STREAM_STRIDE * stream + instance)
        mantissas = jax.random.bits(key, (size,), jnp.uint64) >> (64 - _MANTISSA_BITS)
        return (mantissas + 0.5) * 2.0**-_MANTISSA_BITS  # midpoints, so never 0 or 1

    return jax.vmap(sample_instance)(jnp.arange(instance_count))


_sample_concrete_instances = jax.jit(
    _sample_instances,
    static_argnums=(2, 3),
    compiler_options={"xla_backend_optimization_level": 1},
)
