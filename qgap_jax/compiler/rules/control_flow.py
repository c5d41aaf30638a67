"""Rules for calls, conditionals and loops. Calls are inlined, and most scans are unrolled."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qgap_jax.agents.blocks import BLOCK_LOOP_SCOPE
from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.ir import Node, Op, apply_op
from qgap_jax.compiler.rules.registry import (
    LoweringContext,
    OperandMode,
    allow_any,
    allow_values,
    register_rule,
)
from qgap_jax.compiler.rules.values import (
    LoweredValue,
    NodeArray,
    make_constant_array,
    make_node_array,
    to_node_array,
)
from qgap_jax.utils import jaxpr_utils

_MAX_SCAN_LENGTH = 256

_JIT_PARAMETERS = (
    allow_any("jaxpr", "name", "inline", "keep_unused", "donated_invars", "ctx_mesh")
    | allow_any("in_shardings", "out_shardings", "in_layouts", "out_layouts")
    | allow_values("compiler_options_kvs", ())
)
# A kernel is never differentiated, so custom derivatives are ignored.
_CUSTOM_CALL_PARAMETERS = allow_any("call_jaxpr", "num_consts", "symbolic_zeros")


@register_rule("jit", parameters=_JIT_PARAMETERS, operand_mode=OperandMode.UNCHANGED)
@register_rule(
    "closed_call", parameters=allow_any("call_jaxpr"), operand_mode=OperandMode.UNCHANGED
)
@register_rule(
    "custom_jvp_call",
    parameters=_CUSTOM_CALL_PARAMETERS | allow_any("jvp_jaxpr_fun"),
    operand_mode=OperandMode.UNCHANGED,
)
@register_rule(
    "custom_vjp_call",
    parameters=_CUSTOM_CALL_PARAMETERS | allow_any("fwd_jaxpr_thunk", "bwd", "out_trees"),
    operand_mode=OperandMode.UNCHANGED,
)
def _lower_call(context: LoweringContext, *operands: LoweredValue) -> list[LoweredValue]:
    jaxpr_parameter = jaxpr_utils.CALL_JAXPR_PARAMETERS[context.primitive_name]
    return context.lower_jaxpr(context.params[jaxpr_parameter], operands)


@register_rule(
    "call_hi_primitive", parameters=allow_any("_prim"), operand_mode=OperandMode.UNCHANGED
)
def _lower_high_level_primitive(
    context: LoweringContext, *operands: LoweredValue
) -> list[LoweredValue]:
    return context.lower_jaxpr(jaxpr_utils.expand_primitive(context.equation), operands)


@register_rule("copy", "stop_gradient", "optimization_barrier", operand_mode=OperandMode.UNCHANGED)
@register_rule(
    "device_put",
    parameters=allow_any("devices", "srcs", "copy_semantics"),
    operand_mode=OperandMode.UNCHANGED,
)
def _lower_identity(
    context: LoweringContext, *operands: LoweredValue
) -> LoweredValue | list[LoweredValue]:
    return list(operands) if context.equation.primitive.multiple_results else operands[0]


def _takes_default_branch(platforms: Sequence[Sequence[str] | None] | None) -> bool:
    """Return whether a platform-dependent `cond` takes its default branch on CPUs and GPUs."""
    if platforms is None:
        return True
    named_platforms = {name for names in platforms if names is not None for name in names}
    return None in platforms and named_platforms.isdisjoint({"cpu", "cuda", "gpu"})


@register_rule("platform_index", parameters={"platforms": _takes_default_branch})
def _lower_platform_index(context: LoweringContext) -> NodeArray:
    return make_constant_array(context.params["platforms"].index(None), context.output.dtype)


@register_rule(
    "cond",
    parameters=allow_any("branches") | {"branches_platforms": _takes_default_branch},
    operand_mode=OperandMode.UNCHANGED,
)
def _lower_cond(
    context: LoweringContext, index_array: NodeArray, *operands: LoweredValue
) -> Sequence[LoweredValue]:
    index = index_array.item()
    branches = context.params["branches"]
    if index.is_constant:
        return context.lower_jaxpr(branches[index.value], operands)

    branch_results = [
        _flatten_values(context.lower_jaxpr(branch, operands, apply_op(Op.EQ, index, i)))
        for i, branch in enumerate(branches)
    ]
    is_from_boolean = index.op is Op.CONVERT and index.operands[0].dtype == ir.BOOL
    results = branch_results[0]
    for i in range(1, len(branches)):
        condition = index.operands[0] if is_from_boolean and i == 1 else apply_op(Op.LE, i, index)
        results = ir.make_branch(condition, branch_results[i], results)
    return _unflatten_results(context, results)


@register_rule(
    "while",
    parameters=allow_any("cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"),
    operand_mode=OperandMode.UNCHANGED,
)
def _lower_while(context: LoweringContext, *operands: LoweredValue) -> list[NodeArray]:
    condition_jaxpr = context.params["cond_jaxpr"]
    body_jaxpr = context.params["body_jaxpr"]
    condition_constants, body_constants, initial_carry = jaxpr_utils.split_while_inputs(
        context.equation, operands
    )
    if condition_jaxpr.out_avals[0].shape:
        raise UnsupportedProgramError("lax.while_loop under vmap has no lowering rule")

    def build_body(carry_nodes: list[Node]) -> tuple[Node, list[Node]]:
        carry = _unflatten_results(context, carry_nodes)
        (condition,) = context.lower_jaxpr(condition_jaxpr, [*condition_constants, *carry])
        should_continue = apply_op(Op.AND, context.is_reached, to_node_array(condition).item())
        next_carry = context.lower_jaxpr(body_jaxpr, [*body_constants, *carry], should_continue)
        return should_continue, _flatten_values(next_carry)

    return _unflatten_results(context, ir.make_loop(_flatten_values(initial_carry), build_body))


@register_rule(
    "scan",
    parameters=allow_any("jaxpr", "length", "reverse", "unroll", "ft_in", "ft_out"),
    operand_mode=OperandMode.UNCHANGED,
)
def _lower_scan(context: LoweringContext, *operands: LoweredValue) -> list[LoweredValue]:
    constants, carry, scanned_values = jaxpr_utils.split_scan_inputs(context.equation, operands)
    length = context.params["length"]
    has_only_carry = not scanned_values and len(carry) == len(context.equation.outvars)
    if context.is_in_scope(BLOCK_LOOP_SCOPE) and has_only_carry and length > 1:
        return [*_lower_counted_loop(context, constants, carry)]
    if not 0 < length <= _MAX_SCAN_LENGTH:
        raise UnsupportedProgramError(
            f"lax.scan has length={length}, but only lengths from 1 to {_MAX_SCAN_LENGTH} can be "
            "unrolled"
        )
    scanned_arrays = [to_node_array(value) for value in scanned_values]
    direction = -1 if context.params["reverse"] else 1
    iteration_outputs = []
    for i in range(length)[::direction]:
        slices = [array[i, ...] for array in scanned_arrays]
        results = context.lower_jaxpr(context.params["jaxpr"], [*constants, *carry, *slices])
        carry = results[: len(carry)]
        iteration_outputs.append([to_node_array(value) for value in results[len(carry) :]])
    outputs = zip(*iteration_outputs[::direction], strict=True)
    return [*carry, *map(np.stack, outputs)]


def _lower_counted_loop(
    context: LoweringContext, constants: list[LoweredValue], initial_carry: list[LoweredValue]
) -> list[NodeArray]:
    """Lower a scan that has no scanned inputs or outputs to a loop."""

    def build_body(carry_nodes: list[Node]) -> tuple[Node, list[Node]]:
        iteration, *value_nodes = carry_nodes
        carry = _unflatten_results(context, value_nodes)
        should_continue = apply_op(Op.LT, iteration, context.params["length"])
        next_carry = context.lower_jaxpr(context.params["jaxpr"], [*constants, *carry])
        return should_continue, [apply_op(Op.ADD, iteration, 1), *_flatten_values(next_carry)]

    initial_nodes = [ir.make_constant(0, ir.INDEX), *_flatten_values(initial_carry)]
    _, *result_nodes = ir.make_loop(initial_nodes, build_body)
    return _unflatten_results(context, result_nodes)


def _flatten_values(values: Sequence[LoweredValue]) -> list[Node]:
    return [node for value in values for node in to_node_array(value).flat]


def _unflatten_results(context: LoweringContext, nodes: Sequence[Node]) -> list[NodeArray]:
    """Split `nodes` into arrays with the shapes of the equation's results."""
    remaining_nodes = iter(nodes)
    avals: list[Any] = [variable.aval for variable in context.equation.outvars]
    return [
        make_node_array(list(itertools.islice(remaining_nodes, aval.size)), aval.shape)
        for aval in avals
    ]
