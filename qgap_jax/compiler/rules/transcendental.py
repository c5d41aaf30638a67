"""Rules for transcendental functions.

`exp`, `log` and `log2` are expanded into the lane's own arithmetic, so they give the same bits on
every backend. Most others call the C math library.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from qgap_jax.compiler.ir import FLOAT, Node, Op, apply_op, make_convert
from qgap_jax.compiler.rules.elementwise import call_library_function, register_elementwise
from qgap_jax.compiler.rules.registry import DEFAULT_ACCURACY, LoweringContext, register_rule
from qgap_jax.compiler.rules.values import NodeArray, map_nodes, to_node_array
from qgap_jax.lane import elementary
from qgap_jax.lane.arithmetic import LIBRARY_FUNCTIONS
from qgap_jax.utils.jax_compat import ClosedJaxpr

# The library functions whose primitive has the parameter `accuracy`.
_WITH_ACCURACY = {"cbrt", "cos", "erfc", "exp2", "expm1", "log1p", "sin", "tan", "tanh"}
_ERF_INV_SERIES_RADIUS = 0.01


def _register_library_functions() -> None:
    for name in LIBRARY_FUNCTIONS:
        parameters = DEFAULT_ACCURACY if name in _WITH_ACCURACY else None
        lower_call = functools.partial(call_library_function, name)
        register_elementwise(name, parameters=parameters)(lower_call)


_register_library_functions()


@register_elementwise("pow")
def _lower_pow(base: Node, exponent: Node) -> Node:
    exponent = make_convert(exponent, base.dtype)
    if base.value == 2:
        return call_library_function("exp2", exponent)
    if base.value == 0.5:  # as in a schedule that halves
        return call_library_function("exp2", apply_op(Op.NEG, exponent))
    return call_library_function("pow", base, exponent)


@register_rule(*elementary.FUNCTIONS, parameters=DEFAULT_ACCURACY)
def _lower_elementary_function(context: LoweringContext, operand: NodeArray) -> NodeArray:
    closed_jaxpr = _trace_scalar_function(elementary.FUNCTIONS[context.primitive_name])

    def lower_element(x: Node) -> Node:
        (result,) = context.lower_jaxpr(closed_jaxpr, [np.array(make_convert(x, FLOAT), object)])
        return make_convert(to_node_array(result).item(), context.output.dtype)

    return map_nodes(lower_element, operand)


@functools.cache
def _trace_scalar_function(function: Callable[[jax.Array], jax.Array]) -> ClosedJaxpr:
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), FLOAT))


@register_rule("logistic", parameters=DEFAULT_ACCURACY)
def _lower_logistic(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return context.lower_function(lambda x: 1 / (1 + jnp.exp(-x)), operand)


@register_rule("erf_inv")
def _lower_erf_inv(context: LoweringContext, operand: NodeArray) -> NodeArray:
    return context.lower_function(_compute_erf_inv, operand)


def _compute_erf_inv(x: jax.Array) -> jax.Array:
    """Use the normal quantile function, or a Maclaurin series where 1 - |x| would lose digits."""
    y = x.astype(jnp.float64)
    from_quantile = -jnp.sign(y) * jax.scipy.special.ndtri((1 - abs(y)) / 2) * 0.5**0.5
    z = math.pi * y * y
    from_series = math.pi**0.5 / 2 * y * (1 + z * (1 / 12 + z * (7 / 480 + z * 127 / 40320)))
    return jnp.where(abs(y) < _ERF_INV_SERIES_RADIUS, from_series, from_quantile).astype(x.dtype)
