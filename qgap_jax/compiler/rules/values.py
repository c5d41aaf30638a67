"""The values that lowering rules operate on.

A small array is unrolled into one node for each element. The tables of the lane and the
environment, and large constants, stay in memory as buffers.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax.typing import ArrayLike

from qgap_jax.compiler import ir
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.compiler.function import Store
from qgap_jax.compiler.ir import Node
from qgap_jax.compiler.variables import Buffer, MemorySpace

MAX_ARRAY_SIZE = 2048  # the number of elements up to which an array is unrolled

type NodeArray = np.ndarray  # of dtype object, whose elements are nodes


class BufferWithStores(NamedTuple):
    """A lane's buffer after some stores, which are deferred until the end of the function.

    That is correct because the lowering rejects any read of such a value.
    """

    buffer: Buffer
    stores: tuple[Store, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the buffer."""
        return self.buffer.shape


type LoweredValue = NodeArray | Buffer | BufferWithStores


class AbstractArray(Protocol):
    """The part of JAX's abstract values that the lowering uses."""

    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int
    size: int


def map_nodes(function: Callable[..., Node], *arrays: NodeArray) -> NodeArray:
    """Apply `function` to the elements of `arrays`, with broadcasting."""
    with np.errstate(all="ignore"):  # constant folding may compute 1 / 0, for example
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def make_node_array(nodes: Sequence[Node], shape: tuple[int, ...]) -> NodeArray:
    """Arrange `nodes`, which are in row-major order, in an array of `shape`."""
    return np.array(nodes, object).reshape(shape)


def make_constant_array(data: ArrayLike, dtype: np.dtype) -> NodeArray:
    """Return a constant node of `dtype` for each element of `data`."""
    array = np.asarray(data).astype(dtype)
    return make_node_array([ir.make_constant(value, dtype) for value in array.ravel()], array.shape)


def make_constant_buffer(data: np.ndarray) -> Buffer:
    """Return a buffer with a copy of `data`. Equal arrays give equal buffers."""
    data = np.array(data, order="C")
    digest = hashlib.sha256(data.tobytes()).hexdigest()[:16]
    return Buffer(digest, MemorySpace.CONSTANT, data.shape, data.dtype, data=data)


def get_constant_data(value: LoweredValue) -> np.ndarray | None:
    """Return the numbers in `value` if they are all known at compile time, and otherwise None."""
    if isinstance(value, BufferWithStores):
        return None
    if isinstance(value, Buffer):
        return value.data
    if not all(node.is_constant for node in value.flat):
        return None
    return np.array([node.value for node in value.flat]).reshape(value.shape)


def to_node_array(value: LoweredValue | Node) -> NodeArray:
    """Return `value` as an array of nodes. A buffer is loaded element by element.

    Raises:
        UnsupportedProgramError: if `value` is a buffer that is too large, or has pending stores.
    """
    if isinstance(value, BufferWithStores):
        raise UnsupportedProgramError(
            f"the table {value.buffer.name!r} is read after a store to it"
        )
    if not isinstance(value, Buffer):
        return np.asarray(value, object)
    check_array_size(math.prod(value.shape))
    loads = [
        ir.make_load(value, [ir.make_constant(i, ir.INDEX) for i in index])
        for index in np.ndindex(value.shape)
    ]
    return make_node_array(loads, value.shape)


def check_array_size(size: int) -> None:
    """Raise `UnsupportedProgramError` unless an array of `size` elements can be unrolled."""
    if not 0 < size <= MAX_ARRAY_SIZE:
        raise UnsupportedProgramError(
            f"an intermediate array has {size:,} elements, but only sizes from 1 to "
            f"{MAX_ARRAY_SIZE:,} can be unrolled"
        )
