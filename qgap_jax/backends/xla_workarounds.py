"""Workarounds with which XLA compiles a loop over episodes to fast code on a CPU.

XLA runs a loop body as one kernel per operation, at about 50 ns each, unless it compiles the whole
loop as one kernel. The rules for that are undocumented, and differ by version:

- A call tagged `xla_cpu_small_call` becomes one kernel.
- Before 0.12, an operation that the kernel's emitter lacks is a compile error, and an argument
  that the kernel does not use aborts the process.
- From 0.12, XLA silently ignores the tag if a loop body contains independent operations on large
  buffers. A body that is itself a tagged call counts as a single operation.
- From 0.12, it also ignores the tag if the call contains a sort, an FFT or a library function, even
  in a branch that is never taken. `list_library_calls` finds those.
- A scatter is rewritten as a loop: before 0.12 it may be a compile error, and from 0.12 it is slow.

None of this changes what is computed: no option here relaxes floating-point semantics.
`TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=thunk_emitter=3` prints why 0.12 does not emit one kernel.
"""

import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.agents.base import PyTree
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.primitive_parameters import find_unhandled_parameter
from qgap_jax.utils import devices, jax_compat
from qgap_jax.utils.jax_compat import ClosedJaxpr, JaxprEqn
from qgap_jax.utils.jaxpr_utils import collect_primitive_names

JAX_VERSION = tuple(jax.__version_info__[:2])
KNOWN_VERSIONS = ((0, 11), (0, 12))

OPTIONS: dict[str, bool | int | str] = {
    # Before 0.12, without this, reading an entry before it is overwritten copies the table.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_backend_optimization_level": 2,  # with 3, a matrix-vector product is slower
    # These split an operation among threads, or pass it to a library, outside the kernel.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "",
}

LIBRARY_CALL_REMEDY = "Use such operations only in init, or replace them with arithmetic."
# Matches an HLO instruction that no kernel can contain, and captures the name of its primitive.
_LIBRARY_CALL_PATTERN = re.compile(r' (?:custom-call|fft|sort)\(.*op_name="[^"]*/(\w+)"')

# The primitives that a kernel is known to support on every version.
_KERNEL_PRIMITIVES = frozenset(
    """abs add and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp closed_call
    concatenate cond convert_element_type copy copy_p cos custom_jvp_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jit le log log1p logistic lt max min mul ne neg nextafter not or pad pow
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt scan scatter
    scatter-add scatter-max scatter-min scatter-mul select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin slice split sqrt square squeeze stack stop_gradient sub tanh tile
    transpose unstack while xla_metadata_call xor""".split()  # noqa: SIM905
)
_SCATTER_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda current, update: update,
    "scatter-add": lax.add,
    "scatter-mul": lax.mul,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def is_known_version() -> bool:
    """Return whether the tests have verified the built-in agents on this version of JAX."""
    return JAX_VERSION in KNOWN_VERSIONS


def make_single_kernel(
    function: Callable[..., PyTree], *example_arguments: PyTree
) -> Callable[..., tuple[PyTree, Array]]:
    """Wrap `function` so that XLA compiles it as one kernel.

    Args:
        function: a function of pytrees, which must use every leaf of its first argument.
        *example_arguments: its arguments, with arrays or `jax.ShapeDtypeStruct` as leaves.

    Returns:
        A function that returns the result of `function`, and a scalar to be ignored.

    Raises:
        UnsupportedProgramError: if one kernel cannot contain all operations of `function`.
    """
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*example_arguments)
    _check_kernel_support(jaxpr)
    state_leaf_count = len(jax.tree.leaves(example_arguments[0]))

    def call_flat(leaves: Sequence[Array]) -> tuple[list[Array], Array]:
        # This gives every argument a use. Constants stay inside, as XLA would fold their uses away.
        other_leaves = leaves[state_leaf_count:]
        dummy_output = sum(leaf.ravel()[0].astype(float) for leaf in other_leaves if leaf.size)
        return jax_compat.jaxpr_as_fun(jaxpr)(*leaves), jnp.asarray(dummy_output)

    def call_kernel(*arguments: PyTree) -> tuple[PyTree, Array]:
        outputs, dummy_output = _tag_as_kernel(call_flat)(jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs), dummy_output

    return call_kernel


def _check_kernel_support(jaxpr: ClosedJaxpr) -> None:
    primitives = set(collect_primitive_names(jaxpr.jaxpr))
    if jaxpr.effects or any("callback" in name for name in primitives):
        raise UnsupportedProgramError("it contains a Python callback, which a kernel cannot call")
    unsupported = primitives - _KERNEL_PRIMITIVES
    if unsupported and JAX_VERSION < (0, 12):
        raise UnsupportedProgramError(
            f"it uses {', '.join(map(repr, sorted(unsupported)))}, which an XLA kernel cannot "
            f"contain on JAX {jax.__version__}. {LIBRARY_CALL_REMEDY}"
        )


def list_library_calls(kernel: AOTFunction) -> list[str]:
    """Return the primitives because of which XLA splits `kernel` into one kernel per operation.

    They are read from the optimised HLO, which lacks dead code and folded constants. A large
    matrix product has the same effect, but its HLO does not show that, so it is not listed.
    """
    if _KERNEL_PRIMITIVES.issuperset(collect_primitive_names(kernel.jaxpr.jaxpr)):
        return []  # without compiling, which the workers do concurrently
    hlo = kernel.compile(devices.get_cpu_device()).as_text() or ""
    return sorted(set(_LIBRARY_CALL_PATTERN.findall(hlo)))


def wrap_loop_body[Carry](body: Callable[..., Carry]) -> Callable[..., Carry]:
    """Return `body` in the form in which XLA keeps its loop inside the enclosing kernel."""
    return _tag_as_kernel(body) if JAX_VERSION >= (0, 12) else body


def _tag_as_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    return jax_compat.xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


def scan(
    body: Callable[..., PyTree], carry: PyTree, xs: list[Array], length: int, reverse: bool
) -> tuple[PyTree, list[Array]]:
    """Run `lax.scan`, such that XLA keeps its loop inside the enclosing kernel.

    A body whose carry contains a table is not wrapped, since XLA might then copy that table.
    """
    carries_table = any(jnp.ndim(leaf) > 1 for leaf in jax.tree.leaves(carry))
    return lax.scan(body if carries_table else wrap_loop_body(body), carry, xs, length, reverse)


def rewrite_equation(equation: JaxprEqn, inputs: list[Array]) -> Array | None:
    """Rewrite a scatter that indexes the leading axes of its operand as a loop over its updates.

    This is a rule for `jaxpr_utils.rewrite_function`.

    Args:
        equation: an equation of a jaxpr.
        inputs: the values of its input variables.

    Returns:
        Its output, or None to leave the equation unchanged.
    """
    if equation.primitive.name not in _SCATTER_COMBINERS or find_unhandled_parameter(equation):
        return None
    operand, indices, updates = inputs
    dimensions = equation.params["dimension_numbers"]
    index_size = indices.shape[-1]
    leading_axes = tuple(range(index_size))
    is_supported = (
        dimensions.inserted_window_dims == leading_axes
        and dimensions.scatter_dims_to_operand_dims == leading_axes
        and dimensions.update_window_dims == tuple(range(indices.ndim - 1, updates.ndim))
        and not dimensions.operand_batching_dims
    )
    if not is_supported:
        return None
    window_shape = (1,) * index_size + updates.shape[indices.ndim - 1 :]
    indices = jnp.reshape(indices, (-1, index_size))
    updates = jnp.reshape(updates, (-1, *window_shape))
    combine = _SCATTER_COMBINERS[equation.primitive.name]

    def apply_update(iteration: Array, array: Array) -> Array:
        index = lax.dynamic_index_in_dim(indices, iteration, keepdims=False)
        update = lax.dynamic_index_in_dim(updates, iteration, keepdims=False)
        start = [*index, *np.zeros(array.ndim - index_size, indices.dtype)]
        current = lax.dynamic_slice(array, start, window_shape, allow_negative_indices=False)
        updated = combine(current, update)
        if equation.params["mode"] != lax.GatherScatterMode.CLIP:
            in_bounds = ((index >= 0) & (index < np.array(array.shape[:index_size]))).all()
            updated = jnp.where(in_bounds, updated, current)
        return lax.dynamic_update_slice(array, updated, start, allow_negative_indices=False)

    return lax.fori_loop(0, len(indices), apply_update, jnp.asarray(operand))
