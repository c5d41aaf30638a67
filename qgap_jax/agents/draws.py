"""Fast, exact samplers in float64, for agents.

Each function takes a JAX PRNG key, such as `visit.key`. The same key gives the same samples, so
split it for each call. A parameter that is negative or NaN gives NaN. Outside 64-bit mode, each
function raises `RuntimeError`.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qgap_jax.agents.array_ops import (
    EXPONENT_BIAS,
    FUSABLE_SCOPE,
    MANTISSA_BITS,
    bitcast_to_float64,
    bitcast_to_uint64,
)
from qgap_jax.utils import jax_compat

Shape = int | Sequence[int]

# Each iteration of the rejection loop tests one proposal in every group of this many samples.
_GROUP_SIZE = 32


def normal(key: Array, shape: Shape = ()) -> Array:
    """Sample from the standard normal distribution, by the Box-Muller transform.

    Args:
        key: a PRNG key.
        shape: the shape of the result.

    Returns:
        Independent float64 samples.
    """
    shape = _normalize_shape(shape)
    size = math.prod(shape)
    u, angle_fraction = _sample_uniform(key, (2, (size + 1) // 2))
    radius = _compute_radius(u)
    sine, cosine = _compute_sine_cosine(angle_fraction)
    return jnp.concatenate([radius * sine, radius * cosine])[:size].reshape(shape)


def get_normal_element(read_bits: Callable[[Array], Array], index: Array, size: int) -> Array:
    """Compute one element of `normal(key, size)` alone, up to rounding.

    Args:
        read_bits: returns the element at an index of the uint64 `jax.random.bits` of the key.
        index: the element's index, () uint64.
        size: the size of the whole array.

    Returns:
        A float64 sample.
    """
    half_size = (size + 1) // 2
    is_sine = index < half_size
    radius_index = jnp.where(is_sine, index, index - half_size)
    return _compute_normal(read_bits, radius_index, half_size, is_sine)


def get_normal_pair(read_bits: Callable[[Array], Array], index: Array, size: int) -> list[Array]:
    """Return `get_normal_element` at `index` and `index + ceil(size / 2)`, which share a radius."""
    half_size = (size + 1) // 2
    return [_compute_normal(read_bits, index, half_size, is_sine) for is_sine in (True, False)]


def _compute_normal(
    read_bits: Callable[[Array], Array], radius_index: Array, half_size: int, is_sine: Array | bool
) -> Array:
    u = _convert_to_uniform(read_bits(radius_index))
    angle_fraction = _convert_to_uniform(read_bits(radius_index + half_size))
    # A sine is a shifted cosine, and cos(2 pi phase) = sin(2 pi t) for a t from -1/4 to 1/4.
    turns = angle_fraction - 0.5
    phase = jnp.where(is_sine, turns - 0.25, turns)
    t = abs(abs(phase) - 0.5) - 0.25
    coefficients = [
        (-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)
    ]
    return _compute_radius(u) * t * _evaluate_polynomial(coefficients, t * t)


def gamma(key: Array, a: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample from the Gamma(a) distribution with scale 1.

    Args:
        key: a PRNG key.
        a: the shape parameter, broadcastable to `shape`.
        shape: the shape of the result. Defaults to that of `a`.

    Returns:
        Independent float64 samples.
    """
    factor, exponent = _sample_gamma_factors(key, a, shape)
    return factor * jnp.exp(exponent)


def log_gamma(key: Array, a: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample the logarithm of a Gamma(a) variable with scale 1.

    Args:
        key: a PRNG key.
        a: the shape parameter, broadcastable to `shape`.
        shape: the shape of the result. Defaults to that of `a`.

    Returns:
        The logarithms of the samples of `gamma`. They are finite where those underflow to 0.
    """
    factor, exponent = _sample_gamma_factors(key, a, shape)
    return jnp.log(factor) + exponent


def beta(key: Array, a: ArrayLike, b: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample from the Beta(a, b) distribution.

    Samples near 0 have full relative precision, so sample Beta(b, a) instead of 1 - Beta(a, b).

    Args:
        key: a PRNG key.
        a: the first shape parameter, broadcastable to `shape`.
        b: the second shape parameter, broadcastable to `shape`.
        shape: the shape of the result. Defaults to the broadcast shape of `a` and `b`.

    Returns:
        Independent float64 samples.
    """
    a, b = jax_compat.cast_varying_like(_broadcast_parameters(shape, a, b), key)
    gamma_key, a_key, b_key = (jax.random.fold_in(key, i) for i in range(3))
    x, y = _sample_boosted_gamma(gamma_key, jnp.stack([a, b]))

    def undo_boost(x: Array, y: Array) -> tuple[Array, Array]:
        # Only x / y matters, so scale just one of them, and they cannot both underflow.
        exponent = _sample_boost_exponent(a_key, a) - _sample_boost_exponent(b_key, b)
        ratio = jnp.exp(-abs(exponent))
        return jnp.where(exponent <= 0, x * ratio, x), jnp.where(exponent <= 0, y, y * ratio)

    is_boosted = (a < 1) | (b < 1)
    x, y = lax.cond(is_boosted.any(), undo_boost, lambda x, y: (x, y), x, y)
    return x / (x + y)


def _sample_gamma_factors(key: Array, a: ArrayLike, shape: Shape | None) -> tuple[Array, Array]:
    """Return (factor, exponent) such that factor * exp(exponent) is Gamma(a)."""
    (a,) = _broadcast_parameters(shape, a)
    factor_key, exponent_key = jax.random.split(key)
    return _sample_boosted_gamma(factor_key, a), _sample_boost_exponent(exponent_key, a)


def _sample_boost_exponent(key: Array, a: Array) -> Array:
    """Return log(U) / a where a < 1, else 0. Gamma(a) is Gamma(a + 1) times exp(log(U) / a)."""

    def sample_exponent() -> Array:
        return jnp.where(a < 1, _compute_log(_sample_uniform(key, a.shape)) * (1 / a), 0)

    return lax.cond(
        (a < 1).any(),
        sample_exponent,
        lambda: jax_compat.cast_varying_like(jnp.zeros(a.shape), key, a),
    )


def _sample_boosted_gamma(key: Array, a: Array) -> Array:
    """Sample Gamma(a), or Gamma(a + 1) where a < 1, by the method of Marsaglia and Tsang (2000).

    With d = a - 1/3 and y normal with variance 1 / (9 d), the proposal d (1 + y)^3 is accepted with
    probability exp(3 d (log(1 + y) - y + y^2/2 - y^3/3)). That is 95% at a = 1, and rises with a.
    """
    if a.size == 0:
        return a
    group_count = math.ceil(a.size / _GROUP_SIZE)
    padding = -a.size % group_count
    boosted_a = jnp.where(a >= 1, a, jnp.where(a >= 0, a + 1, np.nan))
    d = (boosted_a - 1 / 3).ravel()
    if padding:
        d = jnp.concatenate([d, jnp.ones(padding)])
    d = d.reshape(group_count, -1)
    index_in_group = lax.broadcasted_iota(jnp.int32, d.shape, 1)

    def has_pending(carry: tuple[Array, Array, Array]) -> Array:
        _, _, pending_uniform = carry
        return (pending_uniform > 0).any()

    def resample_rejected(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Apply the exact test to each group's first pending proposal; replace it if rejected."""
        attempt, y, pending_uniform = carry
        pending_indices = jnp.where(pending_uniform > 0, index_in_group, _GROUP_SIZE)
        is_tested = index_in_group == pending_indices.min(axis=1, keepdims=True)
        tested_d, tested_y, u = (
            jnp.where(is_tested, values, 0).sum(axis=1) for values in (d, y, pending_uniform)
        )
        is_accepted = (tested_y > -1) & (
            _compute_log(u) < 3 * tested_d * _compute_log_remainder(tested_y)
        )
        new_y, new_uniform = _sample_proposals(jax.random.fold_in(key, attempt), tested_d)
        y = jnp.where(is_tested, jnp.where(is_accepted, tested_y, new_y)[:, None], y)
        new_uniform = jnp.where(is_accepted, 0, new_uniform)
        pending_uniform = jnp.where(is_tested, new_uniform[:, None], pending_uniform)
        return attempt + 1, y, pending_uniform

    initial_carry = (jnp.uint32(1), *_sample_proposals(jax.random.fold_in(key, 0), d))
    _, y, _ = lax.while_loop(has_pending, resample_rejected, initial_carry)
    return (d * (1 + y) ** 3).ravel()[: a.size].reshape(a.shape)


def _sample_proposals(key: Array, d: Array) -> tuple[Array, Array]:
    """Return proposals y and the uniforms of their tests, with 0 where the squeeze test accepts.

    The squeeze is 1 - 3 d y^4 / (4 min(1, 1 + y)), a lower bound on the acceptance probability
    that needs no logarithm.
    """
    normal_key, uniform_key = jax.random.split(key)
    y = normal(normal_key, d.shape) * (1 / jnp.sqrt(9 * d))
    u = _sample_uniform(uniform_key, d.shape)
    needs_exact_test = 0.75 * d * y**4 >= (1 - u) * jnp.minimum(1, 1 + y)
    return y, jnp.where(needs_exact_test, u, 0)


def _compute_log_remainder(y: Array) -> Array:
    """Return log(1 + y) - y + y^2/2 - y^3/3, by its series for small y to avoid cancellation."""
    series = y**4 * _evaluate_polynomial([(-1) ** (k + 1) / k for k in range(4, 14)], y)
    return jnp.where(abs(y) < 0.03, series, _compute_log(1 + y) - y + y**2 / 2 - y**3 / 3)


def _compute_log(x: Array) -> Array:
    """Return log(x) for positive, normal x. It is faster than `jnp.log`, which handles any x.

    With x = 2^n m and m in [sqrt(1/2), sqrt(2)), log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)).
    """
    one_bits, sqrt_half_bits = np.array([1, 0.5**0.5]).view(np.uint64)
    shifted_bits = bitcast_to_uint64(x) + (one_bits - sqrt_half_bits)
    n = (shifted_bits >> MANTISSA_BITS).astype(jnp.int64).astype(float) - EXPONENT_BIAS
    m = bitcast_to_float64((shifted_bits & (2**MANTISSA_BITS - 1)) + sqrt_half_bits)
    s = (m - 1) / (m + 1)
    return n * math.log(2) + s * _evaluate_polynomial([2 / k for k in range(1, 23, 2)], s * s)


def _compute_radius(u: Array) -> Array:
    """Return the radius of the Box-Muller transform, for a uniform sample `u`."""
    return jnp.sqrt(-2 * _compute_log(u))


def _compute_sine_cosine(angle_fraction: Array) -> tuple[Array, Array]:
    """Return the sine and cosine of 2 pi (angle_fraction - 1/2).

    Short Taylor series give them for a quarter of the angle, which is then doubled twice.
    """
    sine_coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
    cosine_coefficients = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
    x = (angle_fraction - 0.5) * (math.pi / 2)
    sine = x * _evaluate_polynomial(sine_coefficients, x * x)
    cosine = _evaluate_polynomial(cosine_coefficients, x * x)
    for _ in range(2):
        sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
    return sine, cosine


@jax.named_scope(FUSABLE_SCOPE)
def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Apply Horner's rule. The constant coefficient is first."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _sample_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample from the open interval (0, 1), with 52 random bits."""
    if jnp.result_type(float) != np.float64:
        raise RuntimeError(
            "qgap_jax.draws requires float64. Call it inside `with jax.enable_x64(True):`"
        )
    return _convert_to_uniform(jax.random.bits(key, shape, jnp.uint64))


def _convert_to_uniform(bits: Array) -> Array:
    mantissa = bits >> (64 - MANTISSA_BITS)
    one_to_two = bitcast_to_float64(mantissa | np.uint64(EXPONENT_BIAS << MANTISSA_BITS))
    return one_to_two - (1 - 2.0**-53)


def _normalize_shape(shape: Shape) -> tuple[int, ...]:
    return np.broadcast_shapes(shape)


def _broadcast_parameters(shape: Shape | None, *parameters: ArrayLike) -> list[Array]:
    arrays = [jnp.asarray(parameter, float) for parameter in parameters]
    if shape is None:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return [jnp.broadcast_to(array, _normalize_shape(shape)) for array in arrays]
