"""The lowering rules, through the C++ and LLVM emitters, compared with JAX and NumPy."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_device import build_library, needs_compiler
from helpers import get_small_mdp
from jax import lax
from random_programs import ALL_OPERATIONS, LIBRARY_FUNCTIONS, generate_program

import qgap_jax as qg
from qgap_jax.backends import cpu
from qgap_jax.backends.cuda.driver import compile_cubin
from qgap_jax.compiler import ir
from qgap_jax.compiler.cuda.emitter import PRELUDE, CppEmitter, format_read_only_load, format_type
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.function import IRFunction
from qgap_jax.compiler.jaxpr_lowering import lower_jaxpr
from qgap_jax.compiler.lane_lowering import lower_lane
from qgap_jax.compiler.llvm.addressing import lower_addresses
from qgap_jax.compiler.llvm.emitter import LLVMEmitter
from qgap_jax.compiler.llvm.ir_builder import IRBuilder, get_element_type, to_value
from qgap_jax.compiler.llvm.layout import CPULayout
from qgap_jax.compiler.rules.registry import register_rule
from qgap_jax.compiler.variables import MemorySpace, Variable, VariableKind
from qgap_jax.compiler.verifier import Signature, verify_function
from qgap_jax.lane import state_arrays
from qgap_jax.utils.jax_config import use_float64

CASE_COUNT = 256


def lower_function(function, inputs):
    """Lower and verify a function, for `inputs` of shape (cases, ...).

    Returns:
        The IR function, the shape of each result, and the array (cases,) of each input variable.
    """
    columns = {}
    arguments = []
    for array in inputs:
        nodes = np.empty(array.shape[1:], object)
        for index in np.ndindex(nodes.shape):
            variable = Variable(VariableKind.HYPERPARAMETER, array.dtype, len(columns))
            nodes[index] = ir.make_input(variable)
            columns[variable] = np.ascontiguousarray(array[:, *index])
        arguments.append(nodes)
    with use_float64():
        results = lower_jaxpr(jax.make_jaxpr(function)(*(x[0] for x in inputs)), arguments)
    roots = [node for result in results for node in result.flat]
    ir_function = IRFunction(
        {Variable(VariableKind.INTERMEDIATE, node.dtype, i): node for i, node in enumerate(roots)}
    )
    signature = Signature([VariableKind.HYPERPARAMETER], [MemorySpace.CONSTANT])
    verify_function("test", ir_function, signature)
    return ir_function, [result.shape for result in results], columns


def run_with_cpp(function, columns, case_count):
    """Fill the `columns` of the function's outputs from those of its inputs."""
    arrays = []
    pointers = {}

    def format_pointer(key, array):
        if key not in pointers:
            pointers[key] = f"(({format_type(array.dtype)}*)arrays[{len(arrays)}])"
            arrays.append(array)
        return pointers[key]

    def format_element(variable):
        return format_pointer(variable, columns[variable]) + "[i]"

    def format_load(buffer, index):
        return format_read_only_load(format_pointer(buffer, buffer.data), buffer.shape, index)

    emitter = CppEmitter(format_element, format_load)
    outputs = zip(function.outputs, emitter.emit_nodes(function.roots), strict=True)
    stores = [f"{format_element(variable)} = {expression};" for variable, expression in outputs]
    header = (
        f'extern "C" void run_cases(void** arrays) {{ for (int i = 0; i < {case_count}; i++) {{'
    )
    library = build_library("\n".join([PRELUDE, header, *emitter.lines, *stores, "}}"]))
    library.run_cases((ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays)))


@functools.cache
def get_example_layout():
    lane = qg.Lane(qg.UCBHoeffding(), get_small_mdp())
    with use_float64():
        return CPULayout(lower_lane(lane, state_arrays.get_abstract_state(lane)))


def run_with_llvm(vector_width, function, columns, case_count):
    """Do the same as `run_with_cpp`."""
    builder = IRBuilder(has_avx512=False)

    def emit_column_address(variable, index):
        base = to_value(columns[variable].ctypes.data)
        return builder.emit_address(base, index, variable.dtype.itemsize)

    def read_variable(variable, count, first_element):
        if variable.buffer is not None:
            return builder.emit_splat(to_value(variable.buffer.data.ctypes.data), count)
        address = emit_column_address(variable, builder.emit_add(case, first_element))
        return builder.emit_load(address, get_element_type(variable.dtype), count)

    addressed_function = lower_addresses(function, get_example_layout())
    with builder.open_range_loop(0, case_count, vector_width) as case:
        emitter = LLVMEmitter(builder, addressed_function, vector_width, read_variable)
        for variable, value in emitter.emit_function().items():
            builder.emit_store(emit_column_address(variable, case), value)
    cpu.compile_kernel(builder.generate_source())(0)


@pytest.fixture(
    params=[
        pytest.param(run_with_cpp, marks=needs_compiler, id="C++"),
        pytest.param(functools.partial(run_with_llvm, 1), id="LLVM"),
        pytest.param(functools.partial(run_with_llvm, 4), id="LLVM vectors"),
    ]
)
def evaluate_compiled(request, capfd):
    """Return a compiled equivalent of `vmap(function)(*inputs)`, for a list of results."""

    def evaluate_function(function, *inputs):
        ir_function, shapes, columns = lower_function(function, inputs)
        case_count = len(inputs[0])
        outputs = {
            variable: np.empty(case_count, variable.dtype) for variable in ir_function.outputs
        }
        request.param(ir_function, columns | outputs, case_count)
        assert "runtime error" not in capfd.readouterr().err
        remaining_outputs = iter(outputs.values())
        results = []
        for shape in shapes:
            result_columns = [next(remaining_outputs) for _ in np.ndindex(shape)]
            results.append(np.stack(result_columns, axis=1).reshape(-1, *shape))
        return results

    return evaluate_function


@functools.cache
def get_program(seed):
    """Return a random program. Those of the seeds 2n and 2n + 1 cover all the operations."""
    order = np.random.default_rng(seed // 2).permutation(len(ALL_OPERATIONS))[seed % 2 :: 2]
    operations = [ALL_OPERATIONS[i] for i in order]
    with use_float64():
        inputs, steps = generate_program(np.random.default_rng(seed), operations, CASE_COUNT)

    def run_chained(*values):
        for _, function, indices in steps:
            values = (*values, function(*(values[i] for i in indices)))
        return values[len(inputs) :]

    def run_independently(values):
        return [function(*(values[i] for i in indices)) for _, function, indices in steps]

    return inputs, steps, run_chained, jax.jit(lambda values: lax.map(run_independently, values))


def has_subnormal(array):
    """Return which cases contain a subnormal number, which XLA flushes to 0."""
    if array.dtype.kind != "f":
        return np.zeros(len(array), bool)
    is_subnormal = (array != 0) & (abs(array) < np.finfo(array.dtype).tiny)
    return is_subnormal.reshape(len(array), -1).any(axis=1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.extended
def test_random_programs_match_jit(evaluate_compiled, seed):
    """JAX runs each step on the compiled code's arguments, so rounding errors do not accumulate."""
    inputs, steps, run_chained, run_reference = get_program(seed)
    results = evaluate_compiled(run_chained, *inputs)
    values = [*inputs, *results]
    with use_float64():
        expected_results = jax.device_get(run_reference(values))
    for (name, _, indices), actual, expected in zip(steps, results, expected_results, strict=True):
        arguments = [values[i] for i in indices]
        is_equal = actual == expected
        if actual.dtype.kind == "f":
            # XLA's library functions are less accurate.
            ulps = 256 if name.split()[0] in LIBRARY_FUNCTIONS.split() else 16
            tolerance = ulps * np.finfo(actual.dtype).eps
            is_equal = np.isclose(actual, expected, tolerance, 0, equal_nan=True)
        is_exempt = np.any([has_subnormal(array) for array in (actual, *arguments)], axis=0)
        for case in np.flatnonzero(~is_equal.reshape(CASE_COUNT, -1).all(axis=1) & ~is_exempt):
            case_arguments = [array[case] for array in arguments]
            pytest.fail(f"{name} of {case_arguments} is {actual[case]}, expected {expected[case]}")
        assert actual.dtype == expected.dtype


@pytest.mark.parametrize("seed", range(2))
def test_nvrtc_compiles_every_operation(seed):
    pytest.importorskip("cuda.core")
    inputs, _, run_chained, _ = get_program(seed)
    function, _, _ = lower_function(run_chained, inputs)
    emitter = CppEmitter(
        lambda variable: f"(({format_type(variable.dtype)}*)x)[{variable.index}]",
        lambda buffer, index: format_read_only_load(
            f"({format_type(buffer.dtype)}*)x", buffer.shape, index
        ),
    )
    stores = [f"y[{i}] = {value};" for i, value in enumerate(emitter.emit_nodes(function.roots))]
    lines = [PRELUDE, "__global__ void run_case(char* x, f64* y) {", *emitter.lines, *stores, "}"]
    assert compile_cubin("sm_75", "\n".join(lines)).code.startswith(b"\x7fELF")


def test_unreached_loop_does_not_run(evaluate_compiled):
    def double_until_one(x):  # which would take minutes from 0
        return lax.while_loop(
            lambda c: (c[0] < 1) & (c[1] < 10**11), lambda c: (2 * c[0], c[1] + 1), (x, 0)
        )[0]

    def run_guarded_loops(x):
        first = lax.cond(x <= 0, lambda: x, lambda: double_until_one(x))
        return [
            first,
            lax.fori_loop(0, (x > 0).astype(int), lambda _, y: y + double_until_one(x), 0.0),
        ]

    results = evaluate_compiled(run_guarded_loops, np.array([0, 0.3, -1, 5]))
    np.testing.assert_array_equal(results, [[0, 1.2, -1, 5], [0, 1.2, 0, 5]])


def test_exp_and_log_are_within_one_ulp_and_log2_within_two(evaluate_compiled):
    rng = np.random.default_rng(0)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 709.78, 709.79, -745.1, -745.2, 5e-324]
    near_one = 1 + rng.normal(size=5000) * 10.0 ** rng.uniform(-15, -1, 5000)
    wide_range = rng.uniform(-750, 712, 10_000), np.exp(rng.uniform(-744, 709, 10_000))
    x = np.concatenate([edges, near_one, near_one - 1, *wide_range])
    x = np.concatenate([2.0 ** np.arange(-1000, 1000), x])
    results = evaluate_compiled(lambda x: [jnp.exp(x), jnp.log(x), jnp.log2(x)], x)
    if jax.__version_info__ >= (0, 11, 2):  # before that, jnp.log2 is a quotient of logarithms
        np.testing.assert_array_equal(results[2][:2000], np.arange(-1000, 1000))
    for actual, function, ulps in zip(results, [np.exp, np.log, np.log2], [1, 1, 2], strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.longdouble))
            rounded = exact.astype(np.float64)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        assert (
            abs(actual[finite] - exact[finite]) <= ulps * np.spacing(abs(rounded[finite]))
        ).all()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda v: lax.digamma(v), "primitive digamma"),
        (lambda v: jnp.linalg.cholesky(jnp.diag(v)), "primitive cholesky"),
        (lambda v: jax.pure_callback(np.sin, v, v), "primitive pure_callback"),
        (lambda v: v.astype(jnp.float16) * 2, "float16"),
        (lambda v: v * 1j, "complex128"),
        (lambda v: lax.bitcast_convert_type(v, jnp.uint32), "changes the bit width"),
        (lambda v: v[:, None] * jnp.ones(1000), "3,000 elements"),
        (lambda v: lax.scan(lambda x, _: (x + 1, None), v, length=999)[0], "length=999"),
        (jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, lambda x: x + 1, x)), "under vmap"),
    ],
)
def test_unsupported_program_is_rejected_with_reason(function, reason):
    with pytest.raises(UnsupportedProgramError, match=reason):
        lower_function(function, [np.ones((1, 3))])


def test_second_rule_for_a_primitive_is_rejected():
    with pytest.raises(ValueError, match="add already has a lowering rule"):
        register_rule("add")(lambda context, x, y: x)
