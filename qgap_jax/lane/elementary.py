"""exp, log and log2 in basic float64 operations, accurate to about one unit in the last place.

A `StepAgent` uses these implementations on every backend. Unlike the functions of a maths library,
they can be vectorised, and they round identically on a CPU and a GPU.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qgap_jax.agents.array_ops import (
    EXPONENT_BIAS,
    FUSABLE_SCOPE,
    MANTISSA_BITS,
    bitcast_to_float64,
    bitcast_to_uint64,
)

_MIN_NORMAL = 2.0**-1022  # the smallest positive float64 that is not subnormal
_SUBNORMAL_SHIFT = 54.0  # a subnormal number times 2^54 is normal

# exp overflows above the maximum, and underflows to 0 below the minimum.
_MAX_EXP_ARGUMENT = 710.0
_MIN_EXP_ARGUMENT = -746.0

# log(2) as a sum of two parts. The first has so few bits that its integer multiples are exact.
_LOG2_HIGH = float.fromhex("0x1.62e42feep-1")
_LOG2_LOW = float.fromhex("0x1.a39ef35793c76p-33")

# Adding this rounds a number to an integer, which is then in the low bits of the sum's mantissa.
_ROUNDING_OFFSET = 1.5 * 2.0**MANTISSA_BITS

# The Taylor coefficients of (exp(r) - 1 - r) / r^2 in r, and of (2 atanh(s) - 2 s) / s^3 in s^2.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(i) for i in range(2, 14))
_ATANH_COEFFICIENTS = tuple(2 / i for i in range(3, 23, 2))


def exp(x: Array) -> Array:
    """Compute exp(x) = 2^n exp(r), where |r| <= log(2) / 2, from the Taylor series of exp(r)."""
    x = jnp.where(x > _MAX_EXP_ARGUMENT, _MAX_EXP_ARGUMENT, x)
    x = jnp.where(x < _MIN_EXP_ARGUMENT, _MIN_EXP_ARGUMENT, x)
    n = _round_to_integer(x * (1 / math.log(2)))
    r = x - n * _LOG2_HIGH - n * _LOG2_LOW
    series = _evaluate_polynomial(r, _EXP_COEFFICIENTS)
    result = 1.0 + (r + r * r * series)
    # 2^n is applied as two factors, because it may be out of range itself.
    half_n = _round_to_integer(n * 0.5)
    for exponent in (half_n, n - half_n):
        result = result * _compute_power_of_two(exponent)
    return result


def log(x: Array) -> Array:
    """Compute log(x) = n log(2) + log(1 + f), where x = 2^n (1 + f)."""
    n, f = _split_exponent(x)
    return _fill_special_values(x, n * _LOG2_HIGH + _add_log1p(n * _LOG2_LOW, f))


def log2(x: Array) -> Array:
    """Compute log2(x) = n + log(1 + f) / log(2), which is exact at powers of two."""
    n, f = _split_exponent(x)
    return _fill_special_values(x, n + _add_log1p(0.0, f) * (1 / math.log(2)))


# The implementations, by the name of the JAX primitive that each replaces.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {"exp": exp, "log": log, "log2": log2}


def _round_to_integer(x: Array) -> Array:
    return x + _ROUNDING_OFFSET - _ROUNDING_OFFSET


def _compute_power_of_two(exponent: Array) -> Array:
    """Return 2^exponent, for a float that is an integer in the range of normal exponents."""
    biased_exponent = bitcast_to_uint64(exponent + (_ROUNDING_OFFSET + EXPONENT_BIAS))
    return bitcast_to_float64(biased_exponent << MANTISSA_BITS)


def _split_exponent(x: Array) -> tuple[Array, Array]:
    """Return n and f, where x = 2^n (1 + f), and 1 + f is between sqrt(1/2) and sqrt(2)."""
    is_subnormal = x < _MIN_NORMAL
    normal_x = jnp.where(is_subnormal, x * 2.0**_SUBNORMAL_SHIFT, x)
    # The offset makes the exponent field increment at sqrt(2), instead of at 2.
    one_bits, sqrt_half_bits = np.array([1, 0.5**0.5]).view(np.uint64)
    bits = bitcast_to_uint64(normal_x) + (one_bits - sqrt_half_bits)

    # The exponent field is converted to a float by inserting it into the mantissa of 2^52.
    two_to_52_bits = np.uint64((EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS)
    offset_exponent = bitcast_to_float64((bits >> MANTISSA_BITS) | two_to_52_bits)
    n = offset_exponent - (2.0**MANTISSA_BITS + EXPONENT_BIAS)

    mantissa = bits & np.uint64(2**MANTISSA_BITS - 1)
    f = bitcast_to_float64(mantissa + sqrt_half_bits) - 1.0
    return jnp.where(is_subnormal, n - _SUBNORMAL_SHIFT, n), f


def _add_log1p(offset: Array | float, f: Array) -> Array:
    """Return a small `offset` plus log(1 + f) = 2 atanh(s), where s = f / (2 + f)."""
    s = f / (2.0 + f)
    s_squared = s * s
    half_f_squared = 0.5 * (f * f)
    remainder = s_squared * _evaluate_polynomial(s_squared, _ATANH_COEFFICIENTS)
    return f - (half_f_squared - (s * (half_f_squared + remainder) + offset))


def _fill_special_values(x: Array, logarithm: Array) -> Array:
    """Correct `logarithm` where x is infinite, NaN, zero or negative."""
    logarithm = jnp.where(x < math.inf, logarithm, x)
    logarithm = jnp.where(x == 0.0, -math.inf, logarithm)
    return jnp.where(x < 0.0, math.nan, logarithm)


@jax.named_scope(FUSABLE_SCOPE)
def _evaluate_polynomial(x: Array, coefficients: Sequence[Array | float]) -> Array:
    """Return sum(coefficients[i] * x^i), by Estrin's scheme, which has short dependency chains."""
    while len(coefficients) > 1:
        pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
        unpaired = coefficients[-1:] if len(coefficients) % 2 else []
        coefficients = [*(low + high * x for low, high in pairs), *unpaired]
        x = x * x
    return jnp.asarray(coefficients[0])
