"""The registry of lowering rules.

A rule has the signature `rule(context, *operands)`, and returns a value, or a list of values if its
primitive has multiple results. It is registered together with the parameters that it handles:

    @register_rule("transpose", parameters=allow_any("permutation"))
    def _lower_transpose(context: LoweringContext, operand: NodeArray) -> NodeArray:
        return operand.transpose(context.params["permutation"])
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from qgap_jax.compiler import ir
from qgap_jax.compiler.rules.values import AbstractArray, LoweredValue, NodeArray, to_node_array
from qgap_jax.utils.jax_compat import ClosedJaxpr, JaxprEqn

type ParameterChecks = dict[str, Callable[[Any], bool]]  # whether a value is handled, by name
type RuleFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class LoweringContext:
    """The equation that a rule lowers.

    Attributes:
        equation: the equation.
        is_reached: whether JAX would execute it. A node may be computed speculatively where JAX
            would not. A loop must then exit at once, because it might not terminate.
        interpreter: `jaxpr_lowering.lower_jaxpr`, which the rules cannot import.
    """

    equation: JaxprEqn
    is_reached: ir.Node
    interpreter: Callable[[ClosedJaxpr, Sequence[LoweredValue], ir.Node], list[LoweredValue]]

    @property
    def primitive_name(self) -> str:
        """The name of the equation's primitive."""
        return self.equation.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        """The equation's parameters."""
        return self.equation.params

    @property
    def output(self) -> AbstractArray:
        """The shape and dtype of the equation's first result."""
        return self.equation.outvars[0].aval  # type: ignore[return-value]

    def is_in_scope(self, scope_name: str) -> bool:
        """Return whether the equation was traced inside `jax.named_scope(scope_name)`."""
        return scope_name in str(self.equation.source_info.name_stack)

    def lower_jaxpr(
        self,
        closed_jaxpr: ClosedJaxpr,
        arguments: Sequence[LoweredValue],
        condition: ir.Node = ir.TRUE,
    ) -> list[LoweredValue]:
        """Lower a nested jaxpr, which JAX would execute on `arguments` if `condition` is true."""
        is_reached = ir.apply_op(ir.Op.AND, self.is_reached, condition)
        return self.interpreter(closed_jaxpr, arguments, is_reached)

    def lower_function(self, function: Callable[..., jax.Array], *operands: NodeArray) -> NodeArray:
        """Trace a JAX function that has one result, and lower it on `operands`."""
        shapes = [jax.ShapeDtypeStruct(array.shape, array.flat[0].dtype) for array in operands]
        (result,) = self.lower_jaxpr(jax.make_jaxpr(function)(*shapes), operands)
        return to_node_array(result)


class OperandMode(enum.Enum):
    """The form in which a rule receives its operands."""

    NODE_ARRAYS = enum.auto()  # all are arrays of nodes, and the result's type is checked
    INDEXED = enum.auto()  # the first may be a buffer, and the others are arrays of nodes
    UNCHANGED = enum.auto()  # any values of any dtype, which the rule only passes on


class LoweringRule(NamedTuple):
    """An entry of the registry. See `register_rule`."""

    lower: RuleFunction
    parameters: ParameterChecks
    operand_mode: OperandMode


RULES: dict[str, LoweringRule] = {}  # by the name of the primitive


def register_rule[F: RuleFunction](
    *primitive_names: str,
    parameters: ParameterChecks | None = None,
    operand_mode: OperandMode = OperandMode.NODE_ARRAYS,
) -> Callable[[F], F]:
    """Return a decorator that registers a lowering rule.

    Args:
        *primitive_names: the primitives that the rule lowers.
        parameters: the parameters that it handles, from `allow_any` and `allow_values`, combined
            with `|`. An equation with any other parameter or value is unsupported.
        operand_mode: the form in which it receives its operands.

    Raises:
        ValueError: from the decorator, if a primitive already has a rule.
    """

    def register_function(function: F) -> F:
        for name in primitive_names:
            if name in RULES:
                raise ValueError(f"the primitive {name} already has a lowering rule")
            RULES[name] = LoweringRule(function, dict(parameters or {}), operand_mode)
        return function

    return register_function


def allow_any(*names: str) -> ParameterChecks:
    """Accept every value of the parameters `names`.

    This is correct for a parameter that the rule reads, that the result's shape and dtype imply, or
    that is a hint which cannot change a value, such as a sharding.
    """
    return dict.fromkeys(names, lambda value: True)


def allow_values(name: str, *allowed_values: object) -> ParameterChecks:
    """Accept only `allowed_values` for the parameter `name`."""
    return {name: lambda value: value in allowed_values}


DEFAULT_ACCURACY = allow_values("accuracy", None)
