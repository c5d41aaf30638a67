"""The JAX APIs that are outside its compatibility policy. No other module imports them directly.

When a new JAX moves or changes one of them, only this module has to change.
"""

import jax
from jax.core import Tracer
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.extend.random import define_prng_impl

__all__ = [
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Tracer",
    "Var",
    "cast_varying_like",
    "define_prng_impl",
    "is_jit_disabled",
    "is_nan_debugging_enabled",
    "jaxpr_as_fun",
    "jaxprs_in_params",
    "xla_metadata_call",
]


def is_jit_disabled() -> bool:
    """Return whether `jax.disable_jit` is active."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_nan_debugging_enabled() -> bool:
    """Return whether `jax.debug_nans` is active."""
    return jax.config.jax_debug_nans  # type: ignore[attr-defined]


def cast_varying_like[T](tree: T, *references: object) -> T:
    """Declare that `tree` varies over each `shard_map` axis over which `references` do.

    The initial carry of a loop needs this if the loop's body makes it vary. Outside `shard_map`, it
    returns `tree` itself, and so adds nothing to a jaxpr.
    """

    def get_varying_axes(leaf: object) -> frozenset[str]:
        return (
            jax.typeof(leaf).manual_axis_type.varying if isinstance(leaf, Tracer) else frozenset()
        )

    axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(references)))
    if not axes:
        return tree
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - get_varying_axes(leaf)), to="varying"), tree
    )
