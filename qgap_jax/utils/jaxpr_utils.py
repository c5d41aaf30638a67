"""Interprets, inspects and rewrites jaxprs.

An interpreter chooses its own representation of values, such as JAX arrays or the compiler's IR
nodes. The type parameter `Value` stands for it.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from qgap_jax.utils import jax_compat
from qgap_jax.utils.jax_compat import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

# Maps an equation and its inputs to its output, or to a list if the primitive has several.
type Rule = Callable[[JaxprEqn, list[Any]], Any]

# The primitives that only call a jaxpr, and the name of the parameter that contains it.
CALL_JAXPR_PARAMETERS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def rewrite_function(
    function: Callable[..., Any], rule: Rule, scan: Callable[..., Any] = lax.scan
) -> Callable[..., Any]:
    """Apply a rewrite rule to every equation of a function, including those in nested jaxprs.

    Args:
        function: a function of pytrees of arrays.
        rule: returns the outputs of an equation, or None to leave the equation unchanged.
        scan: the replacement for `lax.scan`.

    Returns:
        A function with the same positional arguments, which traces `function` at every call.
    """

    def rewritten_function(*arguments: Any) -> Any:
        # The lambda is a new object, so JAX cannot return a cached trace of `function`.
        trace = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
        closed_jaxpr, output_shapes = trace(*arguments)
        outputs = _Rewriter(rule, scan).evaluate_jaxpr(closed_jaxpr, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return rewritten_function


class _Rewriter:
    """Evaluates jaxprs with a rewrite rule.

    `vmap` runs both branches of a `cond`, and runs a loop's body until all lanes have finished. A
    loop nested in such code may never terminate for a lane that should not have reached it. So
    `is_reached` is added to the condition of each loop: it is true if the lane would run the code
    without `vmap`, and None if it always would.
    """

    def __init__(
        self, rule: Rule, scan: Callable[..., Any], is_reached: Array | None = None
    ) -> None:
        self.rule = rule
        self.scan = scan
        self.is_reached = is_reached

    def evaluate_jaxpr(self, closed_jaxpr: ClosedJaxpr, *arguments: Array) -> list[Array]:
        """Return the outputs of the rewritten jaxpr."""
        return interpret_jaxpr(closed_jaxpr, arguments, self._apply_equation)

    def _apply_equation(self, equation: JaxprEqn, inputs: list[Array]) -> Array | list[Array]:
        match equation.primitive.name:
            case "jit" | "closed_call" as name:
                return self.evaluate_jaxpr(equation.params[CALL_JAXPR_PARAMETERS[name]], *inputs)
            case "custom_jvp_call" | "custom_vjp_call":
                return self._apply_custom_derivative(equation, inputs)
            case "scan":
                return self._apply_scan(equation, inputs)
            case "while":
                return self._apply_while(equation, inputs)
            case "cond" if equation.params.get("branches_platforms") is None:
                return self._apply_cond(equation, inputs)
        outputs = self.rule(equation, inputs)
        return bind_equation(equation, inputs) if outputs is None else outputs

    def _apply_custom_derivative(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        """Rewrite the body but keep the call, so that `grad` still finds the custom rule."""
        # The body cannot close over tracers, so `is_reached` is not passed on.
        rewriter = _Rewriter(self.rule, self.scan)
        body = functools.partial(rewriter.evaluate_jaxpr, equation.params["call_jaxpr"])
        params = equation.params | {"call_jaxpr": jax.make_jaxpr(body)(*inputs)}
        return bind_equation(equation.replace(params=params), inputs)

    def _apply_scan(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        params = equation.params
        constants, carry, xs = split_scan_inputs(equation, inputs)

        def run_body(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs = self.evaluate_jaxpr(params["jaxpr"], *constants, *carry, *x)
            return outputs[: len(carry)], outputs[len(carry) :]

        carry, ys = self.scan(run_body, carry, xs, params["length"], params["reverse"])
        return [*carry, *ys]

    def _apply_while(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        condition = equation.params["cond_jaxpr"]
        body = equation.params["body_jaxpr"]
        if condition.out_avals[0].shape:
            # `vmap` has already batched the condition, which `lax.while_loop` cannot express.
            return bind_equation(equation, inputs)
        condition_constants, body_constants, carry = split_while_inputs(equation, inputs)

        def should_continue(carry: list[Array]) -> Array:
            (predicate,) = self.evaluate_jaxpr(condition, *condition_constants, *carry)
            return predicate if self.is_reached is None else predicate & self.is_reached

        def run_body(carry: list[Array]) -> list[Array]:
            rewriter = self._make_nested_rewriter(body, lambda: should_continue(carry))
            return rewriter.evaluate_jaxpr(body, *body_constants, *carry)

        return lax.while_loop(should_continue, run_body, carry)

    def _apply_cond(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        index, *operands = inputs
        branches = []
        for i, branch in enumerate(equation.params["branches"]):
            rewriter = self._make_nested_rewriter(branch, functools.partial(operator.eq, index, i))
            branches.append(functools.partial(rewriter.evaluate_jaxpr, branch))
        return lax.switch(index, branches, *operands)

    def _make_nested_rewriter(
        self, closed_jaxpr: ClosedJaxpr, compute_condition: Callable[[], Array]
    ) -> "_Rewriter":
        """Return the rewriter for a jaxpr that runs only if `compute_condition()` is true."""
        if "while" not in collect_primitive_names(closed_jaxpr.jaxpr):
            return self
        is_reached = compute_condition()
        if self.is_reached is not None:
            is_reached &= self.is_reached
        return _Rewriter(self.rule, self.scan, is_reached)


def interpret_jaxpr[Value](
    closed_jaxpr: ClosedJaxpr,
    arguments: Sequence[Value],
    apply_equation: Rule,
    make_constant: Callable[[Any, Any], Value] = lambda value, aval: value,
) -> list[Value]:
    """Evaluate a jaxpr with a custom interpreter, and skip its dead code.

    Args:
        closed_jaxpr: the jaxpr and its constants.
        arguments: a value for each input variable.
        apply_equation: computes the outputs of one equation.
        make_constant: converts a literal or a constant, and its abstract value, to a value.

    Returns:
        A value for each output variable.
    """
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
        values[variable] = make_constant(constant, variable.aval)

    def read_atom(atom: Var | Literal) -> Value:
        if isinstance(atom, Literal):
            return make_constant(atom.val, atom.aval)
        return values[atom]

    live_equations, _ = find_live_code(jaxpr)
    for equation in live_equations:
        outputs = apply_equation(equation, [read_atom(atom) for atom in equation.invars])
        if not equation.primitive.multiple_results:
            outputs = [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def copy_constants(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, such that its traces contain copies of the NumPy arrays that it uses.

    JAX caches traces, which otherwise change if such an array is later modified in place.
    """

    def copy_constant(value: Any, aval: Any) -> Any:
        is_mutable = np.ndim(value) > 0 and not isinstance(value, jax.Array)
        return np.array(value, aval.dtype) if is_mutable else value

    def call_with_copies(*arguments: Any) -> Any:
        # The lambda is a new function object, which bypasses JAX's cache of traces.
        trace = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
        closed_jaxpr, shapes = trace(*arguments)
        inputs = jax.tree.leaves(arguments)
        outputs = interpret_jaxpr(closed_jaxpr, inputs, bind_equation, copy_constant)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call_with_copies


def bind_equation(equation: JaxprEqn, inputs: Sequence[Any]) -> Any:
    """Apply the equation's primitive to `inputs`, and return its output or its list of outputs."""
    return equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))


def get_shape_dtype(atom: Var | Literal) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of a variable or literal that represents an array."""
    aval: Any = atom.aval  # JAX annotates it as `AbstractValue`, which has neither
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def expand_primitive(equation: JaxprEqn) -> ClosedJaxpr:
    """Return the jaxpr that defines a `call_hi_primitive` equation, such as `searchsorted`."""
    shapes = [get_shape_dtype(atom) for atom in equation.invars]
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*shapes)


def find_live_code(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], set[Var]]:
    """Return the equations, in order, and the variables that an output or a side effect needs."""
    live_variables = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    live_equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live_variables.intersection(equation.outvars):
            live_variables.update(atom for atom in equation.invars if not isinstance(atom, Literal))
            live_equations.append(equation)
    return live_equations[::-1], live_variables


def split_while_inputs[Value](
    equation: JaxprEqn, inputs: Sequence[Value]
) -> tuple[list[Value], list[Value], list[Value]]:
    """Split the inputs of a `while` into the condition's constants, the body's, and the carry."""
    body_start = equation.params["cond_nconsts"]
    carry_start = body_start + equation.params["body_nconsts"]
    return (
        list(inputs[:body_start]),
        list(inputs[body_start:carry_start]),
        list(inputs[carry_start:]),
    )


def split_scan_inputs[Value](
    equation: JaxprEqn, inputs: Sequence[Value]
) -> tuple[list[Value], list[Value], list[Value]]:
    """Split the inputs of a `scan` into the constants, the carry and the scanned arrays."""
    body = equation.params["jaxpr"].jaxpr
    carry_count = len(equation.outvars) - _count_scanned_arrays(equation.outvars, body.outvars)
    carry_end = len(inputs) - _count_scanned_arrays(equation.invars, body.invars)
    carry_start = carry_end - carry_count
    return list(inputs[:carry_start]), list(inputs[carry_start:carry_end]), list(inputs[carry_end:])


def collect_primitive_names(jaxpr: Jaxpr) -> Iterator[str]:
    """Yield the primitive name of every equation, including those in nested jaxprs."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for nested_jaxpr in jax_compat.jaxprs_in_params(equation.params):
            yield from collect_primitive_names(nested_jaxpr)


def _count_scanned_arrays(
    outer_atoms: Sequence[Var | Literal], body_atoms: Sequence[Var | Literal]
) -> int:
    """Count the inputs or outputs of a `scan` that have one more axis than in its body."""
    pairs = zip(outer_atoms, body_atoms, strict=True)
    return sum(get_shape_dtype(outer).ndim > get_shape_dtype(inner).ndim for outer, inner in pairs)
