"""The lowering rules: one for each supported JAX primitive. See `registry` for their interface."""

# Importing a module registers its rules.
from qgap_jax.compiler.rules import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    random_keys,
    reductions,
    shape,
    transcendental,
)
