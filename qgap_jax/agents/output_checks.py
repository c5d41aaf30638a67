"""Checks of the structure, shapes and dtypes that an agent's methods return.

Each check returns None for a valid output. Otherwise it returns the rest of an error message that
starts with the method's name.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qgap_jax.agents.base import PyTree, Task, as_float64

OutputCheck = Callable[[PyTree], str | None]


def allow_none(check: OutputCheck) -> OutputCheck:
    """Return a check that accepts None, and applies `check` to any other output."""
    return lambda output: None if output is None else check(output)


def check_entry(output: PyTree) -> str | None:
    """Check that `output` is a nonempty pytree of scalars and vectors, with no narrow floats."""
    leaves = jax.tree.leaves(output)
    if not leaves:
        return "returned no values. Check for a missing return statement"
    for leaf in leaves:
        if jnp.ndim(leaf) > 1:
            return f"must return scalars or vectors for one entry, not the shape {jnp.shape(leaf)}"
        dtype = jnp.result_type(leaf)
        if dtype in (jnp.float32, jnp.float16, jnp.bfloat16):
            return f"returned {dtype}, in which small updates round to zero. Use float64"
    return None


def check_scalars(output: PyTree) -> str | None:
    """Check that `output` is a valid entry whose leaves are all scalars."""
    for leaf in jax.tree.leaves(output):
        if jnp.shape(leaf) != ():
            return f"must return scalars for one entry, not the shape {jnp.shape(leaf)}"
    return check_entry(output)


def check_scalar(output: PyTree) -> str | None:
    """Check that `output` is a single scalar."""
    if len(jax.tree.leaves(output)) > 1:
        return f"must return one scalar, not {format_types(output)}. Define or change this method"
    return check_scalars(output)


def check_boolean(output: Array | None) -> str | None:
    """Check that `output` is a boolean scalar."""
    if output is None or jnp.shape(output) != () or jnp.result_type(output) != jnp.bool:
        return f"must return a boolean scalar, not {format_types(output)}"
    return None


def check_action(task: Task, output: Array | None) -> str | None:
    """Check that `output` is an integer scalar, or one float score per action of `task`."""
    if output is not None:
        shape = jnp.shape(output)
        dtype_kind = jnp.result_type(output).kind
        is_action = shape == () and dtype_kind in ("i", "u")
        is_scores = shape == (task.actions,) and dtype_kind == "f"
        if is_action or is_scores:
            return None
    return (
        f"must return one integer action or {task.actions} float scores, not {format_types(output)}"
    )


def check_tables(task: Task, output: Mapping[str, Array]) -> str | None:
    """Check that every array in `output` has the shape (H, S, A) of `task`."""
    if any(jnp.shape(table) != task.shape for table in output.values()):
        return (
            f"must return arrays of the shape (H, S, A) = {task.shape}, not {format_types(output)}"
        )
    return None


def check_quantities(task: Task, output: object) -> str | None:
    """Check that `output` maps names to scalars, or to arrays (H, S) or (H, S, A) of `task`."""
    valid_shapes = (), task.shape[:2], task.shape
    if isinstance(output, Mapping) and all(
        jnp.shape(value) in valid_shapes for value in output.values()
    ):
        return None
    return (
        f"must return a dict of scalars and arrays (H, S) or (H, S, A), not {format_types(output)}"
    )


def check_same_types(expected: PyTree, source_method: str, output: PyTree) -> str | None:
    """Check that `output` has the structure, shapes and dtypes of `expected`.

    `source_method` is the name of the method that returned `expected`.
    """
    if format_types(output) == format_types(expected):
        return None
    return _describe_mismatch(expected, source_method, output)


def check_same_entry(expected: PyTree, source_method: str, output: PyTree) -> str | None:
    """Check that `output` is a valid entry that matches `expected` when converted to float64.

    `source_method` is the name of the method that returned `expected`.
    """
    if expected is None:  # only a memory may be None
        if output is None:
            return None
        return f"returned a value, so {source_method}() must return its initial value"
    if problem := check_entry(output):
        return problem
    if format_types(as_float64(output)) == format_types(expected):
        return None
    return _describe_mismatch(expected, source_method, output)


def format_types(tree: PyTree) -> str:
    """Format the structure, dtypes and shapes of `tree`, such as "(float64, int32[3])"."""

    def format_leaf(leaf: ArrayLike) -> str:
        array = jnp.asarray(leaf)
        return f"{array.dtype}{list(array.shape)}" if array.ndim else str(array.dtype)

    return str(jax.tree.map(format_leaf, tree)).replace("'", "")


def _describe_mismatch(expected: PyTree, source_method: str, output: PyTree) -> str:
    return (
        f"must return the same structure, shapes and dtypes as {source_method}(), "
        f"{format_types(expected)}, not {format_types(output)}"
    )
