"""NumPy arrays that start on a cache line. JAX reads such an array without copying it."""

import math

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE_BYTES = 64  # also the size of the widest vector


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Return an aligned array of zeros."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def align_array(array: np.ndarray) -> np.ndarray:
    """Return `array` if it is aligned and C-contiguous, and otherwise a copy that is."""
    if array.flags.c_contiguous and array.ctypes.data % CACHE_LINE_BYTES == 0:
        return array
    aligned = allocate_aligned(array.shape, array.dtype)
    aligned[...] = array
    return aligned
