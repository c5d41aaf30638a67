"""Rewrite rules that make XLA round an agent's arithmetic as written, like NumPy and the kernels.

Depending on the surrounding program, XLA replaces a division by a constant with a multiplication,
reassociates constants, and fuses a multiplication with an addition. A result would then depend on
the backend and on the batch size. The rules here pass values through `select` operations that
change no number, but that XLA cannot optimise away. Unlike `lax.optimization_barrier`, they still
allow loop fusion. Both rules also prevent the truncation of a Python callback's float64 values.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.lane import elementary
from qgap_jax.utils import host_callback, jaxpr_utils
from qgap_jax.utils.jax_compat import JaxprEqn

# A longer sum or product is left to XLA, because unrolling it would make compilation slow.
MAX_ORDERED_TERMS = 32

# The primitives that a maths library computes. Their last bits depend on the backend.
LIBRARY_FUNCTIONS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf",
    "erfc", "exp2", "expm1", "lgamma", "log1p", "sin", "sinh", "tan", "tanh",
)  # fmt: skip


def round_divisions(equation: JaxprEqn, inputs: list[Array]) -> Array | list[Array] | None:
    """Rewrite a float division as an IEEE division. A rule for `jaxpr_utils.rewrite_function`."""
    if equation.primitive.name == "pure_callback":
        return host_callback.rewrite_callback(equation, inputs)
    if equation.primitive.name == "div" and _has_float_output(equation):
        return _divide_exactly(*inputs)
    return None


def round_all_operations(equation: JaxprEqn, inputs: list[Array]) -> Array | list[Array] | None:
    """Round each float operation separately. A rule for `jaxpr_utils.rewrite_function`."""
    name = equation.primitive.name
    if name == "pure_callback":
        return host_callback.rewrite_callback(equation, inputs)
    if not _has_float_output(equation):
        return None
    dtype = jaxpr_utils.get_shape_dtype(equation.outvars[0]).dtype
    if name in ("add", "add_any", "sub", "mul", "sqrt"):
        return _make_opaque(jaxpr_utils.bind_equation(equation, inputs))
    if name == "div":
        return _make_opaque(_divide_exactly(*inputs))
    if name in elementary.FUNCTIONS:
        return _ELEMENTARY_FUNCTIONS[name](jnp.asarray(inputs[0], jnp.float64)).astype(dtype)
    if name in (*LIBRARY_FUNCTIONS, "erf_inv", "pow"):  # the kernels compute these in float64
        float64_inputs = [jnp.asarray(operand, jnp.float64) for operand in inputs]
        return _make_opaque(jaxpr_utils.bind_equation(equation, float64_inputs)).astype(dtype)
    if name in ("reduce_sum", "reduce_prod"):
        combine = lax.add if name == "reduce_sum" else lax.mul
        return _reduce_pairwise(combine, inputs[0], equation.params["axes"])
    if name in _EXPANSIONS:
        expansion = functools.partial(_EXPANSIONS[name], **equation.params)
        return jaxpr_utils.rewrite_function(expansion, round_all_operations)(*inputs)
    return None


def combine_pairwise[T](combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """Reduce one or more `terms` as a balanced binary tree. Every backend sums in this order."""
    if len(terms) == 1:
        return terms[0]
    middle = (len(terms) + 1) // 2
    left = combine_pairwise(combine, terms[:middle])
    right = combine_pairwise(combine, terms[middle:])
    return combine(left, right)


def _has_float_output(equation: JaxprEqn) -> bool:
    """Return whether the equation has a single output, of dtype float32 or float64."""
    dtypes = [getattr(variable.aval, "dtype", None) for variable in equation.outvars]
    return dtypes in ([jnp.float64], [jnp.float32])


def _make_opaque(x: Array) -> Array:
    """Return x, such that XLA cannot combine the operation that produced it with its consumers."""
    return lax.select(_is_sentinel_nan(x), lax.full_like(x, jnp.nan), x)


def _is_sentinel_nan(x: Array) -> Array:
    """Return whether x is the NaN with all payload bits set.

    `isnan` would be optimised away where LLVM can prove that x is not NaN, as for an integer times
    a constant.
    """
    integer_type = np.dtype(f"uint{8 * x.dtype.itemsize}")
    magnitude_bits = lax.shift_left(lax.bitcast_convert_type(x, integer_type), integer_type.type(1))
    return lax.eq(magnitude_bits, ~integer_type.type(1))


def _divide_exactly(x: Array, y: Array) -> Array:
    """Return x / y. Each operand is made to depend on both, so that neither is a constant."""
    x, y = jnp.broadcast_arrays(x, y)
    has_nan = _is_sentinel_nan(x) | _is_sentinel_nan(y)
    nan = lax.full_like(x, jnp.nan)
    return lax.div(lax.select(has_nan, nan, x), lax.select(has_nan, nan, y))


def _reduce_pairwise(combine: Callable[..., Array], x: Array, axes: Sequence[int]) -> Array | None:
    """Reduce x over `axes` by `combine_pairwise`. Return None to leave the reduction to XLA."""
    terms = jnp.moveaxis(x, axes, range(len(axes)))
    if not axes or terms.size == 0:
        return None
    terms = lax.collapse(terms, 0, len(axes))
    if len(terms) > MAX_ORDERED_TERMS:
        return None
    return combine_pairwise(
        lambda left, right: _make_opaque(combine(left, right)), jnp.unstack(terms)
    )


def _expand_integer_power(x: Array, y: int) -> Array:
    """Return x^y by repeated squaring. `y` is the name of the parameter of `integer_pow`."""
    if y < 0:
        return 1 / _expand_integer_power(x, -y)
    result = jnp.ones_like(x)
    while y:
        if y & 1:
            result = result * x
        x = x * x
        y >>= 1
    return result


def _expand_polynomial(x: Array, *coefficients: Array, **_: object) -> Array:
    """Return sum(coefficients[i] * x^i), by Horner's rule."""
    return functools.reduce(
        lambda total, coefficient: total * x + coefficient, reversed(coefficients)
    )


def _make_elementary_function(
    name: str, jvp: Callable[[Array, Array, Array], Array]
) -> Callable[[Array], Array]:
    """Return a function of `elementary`, with rounding guards and `jvp(tangent, output, input)`.

    The explicit rule is required because the implementations use bit operations.
    """
    rounded = jaxpr_utils.rewrite_function(elementary.FUNCTIONS[name], round_all_operations)
    function = jax.custom_jvp(jax.jit(rounded))
    function.defjvps(jvp)
    return function


_ELEMENTARY_FUNCTIONS = {
    "exp": _make_elementary_function("exp", lambda tangent, output, x: tangent * output),
    "log": _make_elementary_function("log", lambda tangent, output, x: tangent / x),
    "log2": _make_elementary_function(
        "log2", lambda tangent, output, x: tangent / (x * jnp.log(2.0))
    ),
}

# The primitives that XLA would expand into several operations, which must each be rounded.
_EXPANSIONS: dict[str, Callable[..., Array]] = {
    "square": lambda x: x * x,
    "integer_pow": _expand_integer_power,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": _expand_polynomial,
}
