"""Calls NumPy code from inside a JAX program, without loss of 64-bit precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qgap_jax.utils import jax_compat, jaxpr_utils
from qgap_jax.utils.jax_compat import JaxprEqn
from qgap_jax.utils.jax_config import use_host_float64


def call_on_host(
    function: Callable[..., Any],
    result_shapes: Any,
    *arguments: Any,
    vmap_method: str | None = "expand_dims",
) -> Any:
    """Apply a pure function of NumPy arrays to traced arrays, through `jax.pure_callback`.

    Args:
        function: must not call JAX, whose runtime is waiting for it and could deadlock. It is
            called once for all elements of a `vmap`. Each `vmap` adds a leading axis to every
            argument, of size 1 if that is unmapped, and one of full size to every result.
        result_shapes: a pytree whose leaves have the shape and dtype of each result.
        *arguments: pytrees of arrays.
        vmap_method: replaces that behaviour under `vmap`. See `jax.pure_callback`.

    Returns:
        The results.
    """
    arguments = jax.tree.map(jnp.asarray, arguments)
    argument_dtypes = jax.tree.map(lambda array: array.dtype, arguments)
    result_dtypes = jax.tree.map(lambda array: array.dtype, result_shapes)

    def call_with_words(*words: Any) -> Any:
        results = function(*jax.tree.map(_join_words_on_host, words, argument_dtypes))
        return jax.tree.map(_split_words_on_host, results)

    # A callback may run in a thread in which 64-bit types are disabled, and JAX would truncate
    # them. So they cross in both directions as pairs of uint32.
    result_words = jax.pure_callback(
        call_with_words,
        jax.tree.map(_get_split_shape, result_shapes),
        *jax.tree.map(_split_words, arguments),
        vmap_method=vmap_method,
    )
    results = jax.tree.map(_join_words, result_words, result_dtypes)
    return jax_compat.cast_varying_like(results, arguments)


def rewrite_callback(equation: JaxprEqn, inputs: list[Array]) -> list[Array] | None:
    """Keep the 64-bit values of a user's `pure_callback`. A rule for `rewrite_function`."""
    shapes = [jaxpr_utils.get_shape_dtype(variable) for variable in equation.outvars]
    if all(jnp.result_type(array).itemsize < 8 for array in [*inputs, *shapes]):
        return None
    callback = equation.params["callback"]

    def call_with_float64(*arrays: np.ndarray) -> list[np.ndarray]:
        with use_host_float64():
            results = callback(*jax.device_put(arrays))
            return [np.asarray(x, shape.dtype) for x, shape in zip(results, shapes, strict=True)]

    vmap_method = equation.params["vmap_method"]
    return call_on_host(call_with_float64, shapes, *inputs, vmap_method=vmap_method)


def _split_words(array: Array) -> Array:
    """Reinterpret a 64-bit array as uint32, with a last axis of size 2. Others are unchanged."""
    return lax.bitcast_convert_type(array, np.uint32) if array.dtype.itemsize == 8 else array


def _get_split_shape(array: Array) -> jax.ShapeDtypeStruct:
    if array.dtype.itemsize == 8:
        return jax.ShapeDtypeStruct((*array.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _join_words(array: Array, dtype: np.dtype) -> Array:
    """Invert `_split_words` for an array that had `dtype`."""
    return lax.bitcast_convert_type(array, dtype) if dtype.itemsize == 8 else array


def _split_words_on_host(array: np.ndarray) -> np.ndarray:
    return array[..., None].view(np.uint32) if array.dtype.itemsize == 8 else array


def _join_words_on_host(array: Array, dtype: np.dtype) -> np.ndarray:
    host_array = np.asarray(array)
    return host_array.view(dtype)[..., 0] if dtype.itemsize == 8 else host_array
