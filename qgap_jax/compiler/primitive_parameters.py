"""Checks an equation's parameters against those that its lowering rule handles.

A rule that ignored a parameter could change the meaning of an agent. So an equation with an
undeclared parameter or value is unsupported, and its agent runs on a slower backend.
"""

from qgap_jax.compiler.rules.registry import RULES
from qgap_jax.utils.jax_compat import JaxprEqn


def find_unhandled_parameter(equation: JaxprEqn) -> str | None:
    """Return the name of a parameter whose value the rule of `equation` does not handle, or None.

    If the primitive has no rule, none of its parameters is handled.
    """
    rule = RULES.get(equation.primitive.name)
    checks = {} if rule is None else rule.parameters
    for name, value in equation.params.items():
        if name not in checks or not checks[name](value):
            return name
    return None
