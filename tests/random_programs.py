"""Small random JAX programs, as lists of operations on the values before them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = [np.dtype(x) for x in ("f8", "f4")]
INTEGERS = [np.dtype(x) for x in ("i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
VECTOR_SIZE = 5


def sample_edge_cases(rng, dtype, shape):
    """Return an array in which most values are boundary cases of `dtype`."""
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 127.5, 255.5, 1e30]
        edges += [sign * 2.0**bits for bits in (7, 15, 31, 32, 63, 64) for sign in (1, -1)]
        typical = rng.normal(size=shape) * 3
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        bits = 8 * dtype.itemsize
        edges = [
            low,
            high,
            low + 1,
            0,
            0,
            1,
            2,
            bits - 1,
            bits,
            bits + 1,
            VECTOR_SIZE - 1,
            VECTOR_SIZE,
        ]
        if dtype.kind == "i":
            edges += [-1, -1, -2, -VECTOR_SIZE, -VECTOR_SIZE - 1]
        typical = rng.integers(low, high, shape, dtype) >> rng.integers(0, bits, shape, dtype)
    edges = rng.choice(np.array(edges, dtype), shape)
    return np.where(rng.random(shape) < 0.6, edges, typical.astype(dtype))


def _run_swapping_loop(n, x, y):
    """Run a loop that swaps its carried values in each iteration, and contains a branch."""

    def run_iteration(carry):
        n, x, y = carry
        return n >> 1, lax.cond(n & 1, lambda: -y, lambda: y), x

    return jnp.stack(
        lax.while_loop(lambda c: c[0] > 0, run_iteration, (n.astype("u1"), x, y))[1:]
    ).sum()


def _run_nested_loops(n, x):
    def run_inner_loop(i, total):
        return lax.fori_loop(i, n.astype("i4") % 5, lambda j, t: t + x * j.astype(x.dtype), total)

    return lax.cond(
        n > 1, lambda: lax.fori_loop(0, n.astype("i4") % 4, run_inner_loop, x), lambda: -x
    )


def _bitcast_to_other_kind(x):
    other_kind = {"f": "i", "i": "u", "u": "f" if x.dtype.itemsize > 2 else "i"}[x.dtype.kind]
    return lax.bitcast_convert_type(x, f"{other_kind}{x.dtype.itemsize}")


def _get_functions(module, names):
    return {name: getattr(module, name) for name in names.split()}


LIBRARY_FUNCTIONS = (
    "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf erfc expm1 log1p cbrt"
)

# The keys are signatures. Before the colon are the NumPy kinds that the operation's dtype may have.
# After it is a letter for each argument: x is a scalar of that dtype, v a vector of that dtype,
# i an index, and b a boolean.
OPERATIONS = {
    "fiu:x": _get_functions(lax, "neg sign")
    | {"bitcast": _bitcast_to_other_kind, "cube": lambda x: x**3},
    "fi:x": _get_functions(lax, "abs"),
    "f:x": _get_functions(
        lax, f"sqrt rsqrt floor ceil round is_finite exp log logistic {LIBRARY_FUNCTIONS}"
    )
    | _get_functions(jnp, "round isnan")
    | {"round away": lax.round, "relu": lambda x: jnp.maximum(x, 0)},
    "fiub:x": {f"as {t}": lambda x, t=t: x.astype(t) for t in DTYPES},
    "fiu:xx": _get_functions(lax, "add sub mul div rem"),
    "fiub:xx": _get_functions(lax, "max min lt le gt ge eq ne"),
    "f:xx": _get_functions(lax, "pow atan2"),
    "iu:xx": _get_functions(lax, "shift_left shift_right_logical shift_right_arithmetic")
    | _get_functions(jnp, "floor_divide remainder"),
    "iub:xx": _get_functions(lax, "bitwise_and bitwise_or bitwise_xor"),
    "iub:x": _get_functions(lax, "bitwise_not"),
    "fiu:xxx": _get_functions(lax, "clamp"),
    "fiub:bxx": {"where": jnp.where, "cond": lambda b, x, y: lax.cond(b, lambda: x, lambda: y)},
    "fiu:ixx": {
        "switch": lambda i, x, y: lax.switch(i, [lambda: x, lambda: -y, lambda: y]),
        "while": _run_swapping_loop,
    },
    "iu:ix": {"nested": _run_nested_loops},
    "fiu:v": _get_functions(jnp, "max min argmax argmin flip")
    | _get_functions(lax, "cummax cummin")
    | {"pad": lambda v: jnp.pad(v[1:4], 1)},
    "fiu:vx": {
        f"searchsorted {side}": lambda v, x, side=side: jnp.searchsorted(v, x, side=side)
        for side in ("left", "right")
    },
    "iu:v": _get_functions(jnp, "sum prod cumsum"),
    "b:v": _get_functions(jnp, "any all sum argmax"),
    "iu:vv": _get_functions(jnp, "dot"),
    "fiub:vi": {
        "index": lambda v, i: v[i],
        "clipped": lambda v, i: v.at[i].get(mode="clip"),
        "filled": lambda v, i: v.at[i].get(mode="fill"),
        "filled with 1": lambda v, i: jnp.take(v, jnp.stack([i, i + 1]), fill_value=1)[1],
        "slice": lambda v, i: lax.dynamic_slice(v, [i], [2])[1],
        "roll": jnp.roll,
    },
    "fiu:ix": {
        "table": lambda i, x: jnp.asarray(np.arange(12, dtype=x.dtype).reshape(3, 4))[i // 4, i],
    },
    "fiub:vix": {
        "set": lambda v, i, x: v.at[i].set(x),
        "set clipped": lambda v, i, x: v.at[i].set(x, mode="clip"),
        "update": lambda v, i, x: lax.dynamic_update_slice(v, jnp.stack([x, v[0]]), [i]),
    },
    "fiu:viix": {
        "scatter max": lambda v, i, j, x: v.at[jnp.stack([i, j.astype(i.dtype)])].max(x),
        "scatter add": lambda v, i, j, x: v.at[jnp.stack([i, j.astype(i.dtype)])].add(x),
    },
}
ALL_OPERATIONS = [
    (name, signature, function)
    for signature, functions in OPERATIONS.items()
    for name, function in functions.items()
]


class Step(NamedTuple):
    """One operation of a program. Its arguments are indices into the inputs and earlier results."""

    name: str
    function: Callable
    argument_indices: list[int]


def generate_program(rng, operations, case_count):
    """Return inputs of shape (case_count, ...), and a list of steps that includes `operations`."""
    shapes = [(), (), (VECTOR_SIZE,)]
    inputs = [
        sample_edge_cases(rng, dtype, (case_count, *shape)) for dtype in DTYPES for shape in shapes
    ]
    value_types = [(x.shape[1:], x.dtype) for x in inputs]
    steps = []
    constant_indices = set()

    def choose_argument(letter, dtype, may_be_constant):
        index_dtype = INTEGERS[rng.choice([0, 1, 1, 5])]
        dtype = {"i": index_dtype, "b": np.dtype(bool)}.get(letter, dtype)
        argument_type = ((VECTOR_SIZE,) if letter == "v" else (), dtype)
        if letter != "v" and rng.random() < 0.15 and may_be_constant:  # the lowering may fold it
            value = sample_edge_cases(rng, dtype, ())
            steps.append(Step(f"constant {value}", lambda: jnp.asarray(value), []))
            value_types.append(argument_type)
            constant_indices.add(len(value_types) - 1)
            return len(value_types) - 1
        indices = [i for i, value_type in enumerate(value_types) if value_type == argument_type]
        return rng.choice([i for i in indices if may_be_constant or i not in constant_indices])

    for name, signature, function in operations:
        dtype_kinds, letters = signature.split(":")
        kind = rng.choice(list(dtype_kinds))
        dtype = rng.choice([dtype for dtype in DTYPES if dtype.kind == kind])
        # JAX itself casts a constant with NumPy, which differs from XLA out of range.
        may_be_constant = not name.startswith("as ")
        indices = [choose_argument(letter, dtype, may_be_constant) for letter in letters]
        steps.append(Step(f"{name} {dtype}", function, indices))
        result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(*value_types[i]) for i in indices))
        value_types.append((result.shape, result.dtype))
    return inputs, steps
