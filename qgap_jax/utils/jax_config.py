"""The JAX configuration under which this package computes, independent of the user's."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp

from qgap_jax.utils import devices


@contextmanager
def use_float64() -> Iterator[None]:
    """Enable 64-bit types, and fix the PRNG and promotion options, in this thread and block.

    Convert results to NumPy arrays before the block ends: outside it, JAX may truncate them.
    """
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextmanager
def use_host_float64() -> Iterator[None]:
    """Apply `use_float64`, and make the CPU the default device.

    The first array created on a GPU would make JAX preallocate most of that GPU's memory.
    """
    with use_float64(), jax.default_device(devices.get_cpu_device()):
        yield


def require_float64() -> None:
    """Raise `RuntimeError` unless 64-bit types are enabled."""
    if jnp.result_type(float) != jnp.float64:
        raise RuntimeError(
            "A Lane or a traced MDP requires float64, because late updates are lost to rounding in "
            "float32. Call it inside `with jax.enable_x64(True):`."
        )
