"""Validation of scalar arguments, memory requirements and optional dependencies."""

import difflib
import importlib
import math
import numbers
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from qgap_jax.utils import resources

_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this
_MAX_LISTED_CHOICES = 20
_MIN_SUGGESTION_SIMILARITY = 0.55
_MAX_UNCHECKED_BYTES = 1e7  # a smaller allocation is not worth a query of the available memory


def validate_integer(
    name: str, value: Any, minimum: int = 1, maximum: float = _MAX_EXACT_INTEGER
) -> int:
    """Check that a value is an integer within limits.

    Args:
        name: the parameter's name in the error message.
        value: a Python, NumPy or JAX scalar. An integral float, such as 1e6, is accepted.
        minimum: the inclusive lower limit.
        maximum: the inclusive upper limit.

    Returns:
        `value` as an int.

    Raises:
        ValueError: if `value` is a boolean, is not an integer, or is outside the limits.
        TypeError: if it is traced by JAX.
    """
    if is_tracer(value):
        raise TypeError(f"{name} must be a concrete integer, but it is traced")
    value = _to_python_scalar(value)
    if is_number(value) and minimum <= value <= maximum and value == int(value):
        return int(value)
    if is_number(value) and value > maximum:
        limits = f"from {minimum} to {maximum:,}"
    else:
        limits = f">= {minimum}"
    raise ValueError(f"{name} must be an integer {limits}, not {value!r}")


def validate_float(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    """Check that a value is a finite number within limits.

    Args:
        name: the parameter's name in the error message.
        value: a Python, NumPy or JAX scalar.
        minimum: the inclusive lower limit.
        maximum: the inclusive upper limit.

    Returns:
        `value` as a float. A JAX tracer has no concrete value to check, and is returned unchanged.

    Raises:
        ValueError: if `value` is a boolean, is not a finite number, or is outside the limits.
    """
    if is_tracer(value):
        return value
    value = _to_python_scalar(value)
    if is_number(value) and math.isfinite(value) and minimum <= value <= maximum:
        return float(value)
    limits = f">= {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
    raise ValueError(f"{name} must be a finite number {limits}, not {value!r}")


def validate_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Check that a value is one of the choices.

    Args:
        name: what the value is, as it follows "unknown" in the error message.
        value: the value to check.
        choices: the valid values.

    Raises:
        ValueError: if `value` is not in `choices`. The message suggests the closest match.
    """
    choices = list(choices)
    if value in choices:
        return
    choice_names = [str(choice) for choice in choices]
    matches = difflib.get_close_matches(
        str(value).lower(), choice_names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    if len(choice_names) > _MAX_LISTED_CHOICES:
        choice_names = [*choice_names[:_MAX_LISTED_CHOICES], "..."]
    raise ValueError(
        f"unknown {name} {value!r}.{suggestion} The choices are: {', '.join(choice_names)}"
    )


def is_number(value: object) -> bool:
    """Return whether `value` is a real number other than a boolean."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_tracer(value: object) -> bool:
    """Return whether `value` is a JAX tracer, without importing JAX if it is not yet loaded."""
    if "jax" not in sys.modules:
        return False
    from qgap_jax.utils.jax_compat import Tracer

    return isinstance(value, Tracer)


def check_memory(required_bytes: float, description: str, remedy: str) -> None:
    """Check, before an allocation, that it fits in the available memory.

    Args:
        required_bytes: the size of the allocation.
        description: what is allocated, as the subject of the error message.
        remedy: how the user can reduce the size.

    Raises:
        MemoryError: if `required_bytes` exceeds the available memory.
    """
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    available_bytes = resources.get_available_memory()
    if required_bytes > available_bytes:
        raise MemoryError(
            f"{description} needs {required_bytes / 1e9:,.1f} GB of memory, and "
            f"{available_bytes / 1e9:,.1f} GB is free: {remedy}"
        )


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: the module's name.
        extra: the extra of qgap_jax that installs it.

    Returns:
        The module.

    Raises:
        ImportError: if the import fails. The message names the extra.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"cannot import {module}. Install the '{extra}' extra of qgap_jax: in a clone, run "
            f"pip install '.[{extra}]'"
        ) from error


def _to_python_scalar(value: Any) -> Any:
    """Convert a zero-dimensional NumPy or JAX array, and return any other value unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
