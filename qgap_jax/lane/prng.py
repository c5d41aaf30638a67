"""Random numbers as a pure function of (seed, instance, stream, step, episode).

Each (seed, instance, stream, step) has its own SplitMix64 sequence (Steele, Lea and Flood 2014),
whose k-th output is used in episode k. No generator state is carried between episodes, so batching
and chunking cannot change a run, and agents with the same seed use common random numbers. An output
costs two multiplications, a small fraction of the cost of JAX's generators.

Keys and random bits are uint64 arrays, except for the result of `make_jax_key`.
"""

import enum
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qgap_jax.utils import jax_compat

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2^64 / golden ratio
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)

# `split`, `fold_in` and `random_bits` use separate subkeys, so their outputs never overlap.
_SPLIT_INDEX = 0
_FOLD_IN_INDEX = 1
_RANDOM_BITS_INDEX = 2


class StreamId(enum.IntEnum):
    """The independent random streams of a lane."""

    TRANSITIONS = 1
    REWARDS = 2
    EXPLORATION = 3
    AGENT = 4
    TIES = 5


@jax.jit
def splitmix64(key: Array, index: ArrayLike) -> Array:
    """Return output number `index` of the SplitMix64 sequence with the seed `key`."""
    z = key + (jnp.asarray(index).astype(jnp.uint64) + 1) * _GOLDEN_GAMMA
    z = (z ^ (z >> 30)) * _FIRST_MULTIPLIER
    z = (z ^ (z >> 27)) * _SECOND_MULTIPLIER
    return z ^ (z >> 31)


def make_lane_key(seed: ArrayLike, instance: ArrayLike) -> Array:
    """Return the key of the lane with this seed and this index in the complete MDP."""
    return splitmix64(splitmix64(jnp.uint64(0), seed), instance)


def invert_lane_key(lane_key: Array) -> tuple[Array, Array]:
    """Return a uint64 seed and instance that `make_lane_key` maps to `lane_key`.

    A kernel takes those two, whereas a state has only the key. The seed is always 0.
    """

    def undo_xorshift(z: Array, shift: int) -> Array:
        return z ^ (z >> shift) ^ (z >> 2 * shift)  # exact, since 3 * shift >= 64

    def undo_multiplication(z: Array, factor: np.uint64) -> Array:
        return z * np.uint64(pow(int(factor), -1, 2**64))

    z = undo_multiplication(undo_xorshift(lane_key, 31), _SECOND_MULTIPLIER)
    z = undo_multiplication(undo_xorshift(z, 27), _FIRST_MULTIPLIER)
    seed = jnp.uint64(0)
    offset = undo_xorshift(z, 30) - splitmix64(jnp.uint64(0), seed)
    return seed, undo_multiplication(offset, _GOLDEN_GAMMA) - 1


def generate_bits(
    lane_key: Array, stream_id: StreamId, step: Array | int, episode: Array | int
) -> Array:
    """Return the 64 random bits of one of a lane's streams, at one step of one episode."""
    stream_key = splitmix64(lane_key, stream_id.value)
    step_key = splitmix64(stream_key, step)
    return splitmix64(step_key, episode)


def sample_integer(bits: Array, count: Array | int) -> Array:
    """Return a uniform uint32 in [0, count), from the high half of `bits`."""
    return (((bits >> 32) * jnp.asarray(count, jnp.uint64)) >> 32).astype(jnp.uint32)


def sample_bernoulli(bits: Array, probability: Array) -> Array:
    """Return a boolean that is true with `probability`, from the low half of `bits`."""
    uniform = (bits.astype(jnp.uint32) + jnp.float64(0.5)) * 2.0**-32
    return uniform < probability


@functools.partial(jax.jit, static_argnames="count")
def sample_ranks(key: Array, count: int) -> Array:
    """Return a uniform permutation of range(count), int32: the ranks of the key's first outputs."""
    outputs = splitmix64(key, jnp.arange(count, dtype=jnp.uint64))  # distinct, so there are no ties

    def compare_output(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, ranks = carry
        return index + 1, ranks + (splitmix64(key, index) < outputs)

    initial_carry = (jnp.int32(0), jax_compat.cast_varying_like(jnp.zeros(count, jnp.int32), key))
    _, ranks = lax.while_loop(lambda carry: carry[0] < count, compare_output, initial_carry)
    return ranks


def make_jax_key(key: Array, threefry: bool = False) -> Array:
    """Convert a uint64 key to a `jax.random` key for SplitMix64, or for Threefry if requested."""
    implementation = "threefry2x32" if threefry else _SPLITMIX_IMPLEMENTATION
    return jax.random.wrap_key_data(split_uint64(key), impl=implementation)


def split_uint64(key: Array) -> Array:
    """Return the high and the low 32 bits of `key`, along a new last axis."""
    return jnp.stack([key >> 32, key], axis=-1).astype(jnp.uint32)


def join_uint32(halves: Array) -> Array:
    """Return the uint64 whose high and low 32 bits are `halves`, (2,)."""
    return (halves[0].astype(jnp.uint64) << 32) | halves[1]


def split(key: Array, shape: tuple[int, ...]) -> Array:
    """Implement `jax.random.split`: return an array of new keys."""
    return _generate_sequence(splitmix64(key, _SPLIT_INDEX), shape)


def fold_in(key: Array, data: Array | int) -> Array:
    """Implement `jax.random.fold_in`: return a new key that depends on the integer `data`."""
    return splitmix64(splitmix64(key, _FOLD_IN_INDEX), data)


def random_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    """Implement `jax.random.bits`: return an array of unsigned integers with `bit_width` bits."""
    return _generate_sequence(splitmix64(key, _RANDOM_BITS_INDEX), shape).astype(f"uint{bit_width}")


def get_random_word(key: Array, index: Array) -> Array:
    """Return the element at the flat `index` of `random_bits(key, 64, shape)`, for any shape."""
    return splitmix64(splitmix64(key, _RANDOM_BITS_INDEX), index)


def _generate_sequence(key: Array, shape: tuple[int, ...]) -> Array:
    """Return the first outputs of the key's sequence, as an array of `shape`."""
    return splitmix64(key, jnp.arange(math.prod(shape), dtype=jnp.uint64)).reshape(shape)


# The name and the tag appear in jaxprs, and therefore affect fingerprints.
_SPLITMIX_IMPLEMENTATION = jax_compat.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: split_uint64(splitmix64(jnp.uint64(0), seed)),
    split=lambda key, shape: split_uint64(split(join_uint32(key), shape)),
    fold_in=lambda key, data: split_uint64(fold_in(join_uint32(key), data)),
    random_bits=lambda key, bit_width, shape: random_bits(join_uint32(key), bit_width, shape),
    name="splitmix64",
    tag="splitmix",
)
