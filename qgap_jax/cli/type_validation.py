"""Validation of TOML values against the type annotations of functions and agents."""

import collections.abc
import dataclasses
import functools
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Union

import jax
import numpy as np
import pydantic

from qgap_jax.agents.pytree_dataclass import get_own_annotations
from qgap_jax.utils import validation

TypeHint = Any  # an annotation, such as `int | list[int]`; the typing module has no type for it
TypeHints = dict[str, TypeHint]  # by key

_ARRAY_TYPES = (np.ndarray, jax.Array)
_SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence, collections.abc.Iterable)

_PYDANTIC_MESSAGE_PREFIX = "Input should be "
# Pydantic's description of a type, and ours.
_TYPE_DESCRIPTIONS = {
    "a valid boolean": "true or false",
    "a valid integer": "an integer",
    "a valid number": "a number",
    "a valid string": "a string",
    "a valid tuple": "a list",
    "a valid dictionary": "a table",
    "callable": "a schedule",
}


def _convert_integral_float(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _validate_without_conversion(value: Any, validate: Callable[[Any], Any]) -> Any:
    validate(value)
    return value


# Strings, numbers and booleans are never converted to each other. But 1e6 is a valid integer, and
# an integer is a valid float.
_STRICT_TYPES: dict[TypeHint, TypeHint] = {
    bool: pydantic.StrictBool,
    str: pydantic.StrictStr,
    int: Annotated[pydantic.StrictInt, pydantic.BeforeValidator(_convert_integral_float)],
    float: Annotated[pydantic.StrictFloat, pydantic.WrapValidator(_validate_without_conversion)],
}


def validate_value(key: str, value: Any, hint: TypeHint) -> Any:
    """Validate a TOML value, and convert it to the expected type.

    Args:
        key: the value's key, for the error message.
        value: the value. None, which represents a missing key, is always valid.
        hint: the expected type.

    Returns:
        The converted value. Lists become tuples, so that agents stay hashable.

    Raises:
        ValueError: `value` does not have the type `hint`.
    """
    try:
        return _get_type_adapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        raise ValueError(_format_validation_error(key, error)) from None


def list_sweep_values(key: str, value: Any, hint: TypeHint) -> list[Any]:
    """List the values of a sweep. A list is a sweep unless it is itself of type `hint`.

    Args:
        key: the value's key, for the error message.
        value: one value, or a list of values.
        hint: the type of one value.

    Returns:
        The values, neither validated nor converted; `[value]` if it is not a sweep.

    Raises:
        ValueError: the sweep is empty.
    """
    if not isinstance(value, list):
        return [value]
    if hint is not Any and _matches_type(value, hint):
        return [value]
    if not value:
        raise ValueError(f"{key} = [] is an empty sweep. List at least one value")
    if _accepts_sequence(hint) and not any(_matches_type(item, hint) for item in value):
        return [value]  # one invalid list, so that the error names its invalid element
    return value


def validate_sweep(key: str, value: Any, hint: TypeHint) -> list[Any]:
    """Apply `validate_value` to each result of `list_sweep_values`, with the same arguments."""
    return [validate_value(key, item, hint) for item in list_sweep_values(key, value, hint)]


def call_with_table[T](
    function: Callable[..., T], table: Mapping[str, Any], key_types: TypeHints
) -> T:
    """Call a function with the validated values of a table as keyword arguments.

    Args:
        function: the function to call.
        table: its arguments.
        key_types: the type of each key in `table`.

    Returns:
        The result of `function`.

    Raises:
        ValueError: a required argument is missing, or a value has the wrong type.
    """
    for key, parameter in inspect.signature(function).parameters.items():
        has_default = parameter.default is not parameter.empty
        if not has_default and parameter.kind != parameter.VAR_KEYWORD and key not in table:
            raise ValueError(f"the required key {key} is missing")
    arguments = {key: validate_value(key, value, key_types[key]) for key, value in table.items()}
    return function(**arguments)


def is_variadic(parameter: inspect.Parameter) -> bool:
    """Return whether `parameter` is `*args` or `**kwargs`."""
    return parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)


def get_parameter_types(function: Callable[..., Any]) -> TypeHints:
    """Return the type of each named parameter of `function`."""
    namespace = inspect.unwrap(function).__globals__
    return {
        key: _resolve_annotation(parameter.annotation, namespace, parameter.default)
        for key, parameter in inspect.signature(function).parameters.items()
        if not is_variadic(parameter)
    }


def get_hyperparameter_types(agent_class: type, file_namespace: Mapping[str, Any]) -> TypeHints:
    """Return the type of each hyperparameter of an agent class.

    Args:
        agent_class: an agent class, or another dataclass.
        file_namespace: the globals of the user's file that defines the class. They resolve the
            annotations of classes whose module is not in `sys.modules`.

    Returns:
        The type of each field: its annotation, or else the type that its default suggests.
    """
    hints = {}
    for field in dataclasses.fields(agent_class):
        annotation, defining_class = _find_annotation(agent_class, field.name)
        module = sys.modules.get(defining_class.__module__)
        namespace = vars(module) if module else file_namespace
        default = field.default_factory() if callable(field.default_factory) else field.default
        hints[field.name] = _resolve_annotation(annotation, namespace, default)
    return hints


def infer_type(default: Any) -> TypeHint:
    """Return the type that a parameter's `default` suggests, or `Any`."""
    if isinstance(default, bool | str):
        return type(default)
    if isinstance(default, tuple | list):
        is_numeric = all(validation.is_number(item) for item in default)
        return tuple[float, ...] if is_numeric else tuple[Any, ...]
    if isinstance(default, _ARRAY_TYPES):
        return np.ndarray if default.ndim else float
    return float if validation.is_number(default) else Any


def _find_annotation(agent_class: type, name: str) -> tuple[TypeHint, type]:
    """Return the annotation of the field `name`, and the class that declares it."""
    for cls in agent_class.__mro__:
        annotation = get_own_annotations(cls).get(name, Any)
        # A subclass that only overrides a default is annotated `Any`, and inherits the type.
        if annotation is not Any:
            return annotation, cls
    return Any, agent_class


def _resolve_annotation(
    annotation: TypeHint, namespace: Mapping[str, Any], default: Any
) -> TypeHint:
    """Evaluate `annotation` in `namespace`. If it is missing or `Any`, infer it from `default`."""
    annotated_object = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        hint = typing.get_type_hints(annotated_object, dict(namespace))["value"]
    except (NameError, AttributeError):  # a name or submodule imported under TYPE_CHECKING
        hint = Any
    if hint in (Any, inspect.Parameter.empty):
        return infer_type(default)
    if hint in _ARRAY_TYPES and infer_type(default) is float:
        return float  # a scalar, so a list of numbers is a sweep
    return hint


def _get_union_members(hint: TypeHint) -> tuple[TypeHint, ...]:
    is_union = typing.get_origin(hint) in (Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _accepts_sequence(hint: TypeHint) -> bool:
    origins = [typing.get_origin(member) or member for member in _get_union_members(hint)]
    return any(origin in _SEQUENCE_TYPES for origin in origins)


def _matches_type(value: Any, hint: TypeHint) -> bool:
    try:
        validate_value("", value, hint)
    except ValueError:
        return False
    return True


@functools.cache
def _get_type_adapter(hint: TypeHint) -> pydantic.TypeAdapter[Any]:
    optional_type: TypeHint = Union[_make_strict_type(hint), None]  # noqa: UP007
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(optional_type, config=config)


def _make_strict_type(hint: TypeHint) -> TypeHint:
    """Return the Pydantic type that accepts the TOML representations of `hint`."""
    members = _get_union_members(hint)
    if len(members) > 1:
        return _make_strict_union(members)
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is tuple and arguments and ... not in arguments:  # a tuple of fixed length
        return types.GenericAlias(tuple, tuple(map(_make_strict_type, arguments)))
    if origin in _SEQUENCE_TYPES:
        item_type = _make_strict_type(arguments[0]) if arguments else Any
        return types.GenericAlias(tuple, (item_type, ...))
    if origin in (dict, collections.abc.Mapping) and arguments:
        # TOML keys are always strings, so the key type is not strict: "10" converts to 10.
        return types.GenericAlias(dict, (arguments[0], _make_strict_type(arguments[1])))
    if origin in _ARRAY_TYPES:
        rows_type = types.GenericAlias(tuple, (_STRICT_TYPES[float] | list[Any], ...))
        return Annotated[rows_type, pydantic.AfterValidator(_convert_to_float_array)]
    if origin is os.PathLike:
        return pydantic.InstanceOf[os.PathLike]
    return _STRICT_TYPES.get(hint, hint)


def _make_strict_union(members: tuple[TypeHint, ...]) -> TypeHint:
    if complex in members:  # JAX's ArrayLike, which optax uses for scalars
        return _STRICT_TYPES[float]
    if float in members or int in members:  # a scalar, so a list is a sweep and not an array
        members = tuple(member for member in members if member not in _ARRAY_TYPES)
    return Union[tuple(map(_make_strict_type, members))]  # noqa: UP007


def _convert_to_float_array(rows: tuple[Any, ...]) -> np.ndarray:
    return np.array(rows).astype(float, casting="safe")


def _format_validation_error(key: str, error: pydantic.ValidationError) -> str:
    """Describe the most deeply nested invalid value, with all the types that it may have."""
    # TOML cannot represent class instances, so omit those alternatives if there are others.
    details = [detail for detail in error.errors() if detail["type"] != "is_instance_of"]
    details = details or error.errors()
    deepest = max(details, key=lambda detail: len(detail["loc"]))
    invalid_value = deepest["input"]
    messages = [detail["msg"] for detail in details if detail["input"] is invalid_value]
    if not all(message.startswith(_PYDANTIC_MESSAGE_PREFIX) for message in messages):
        return f"{key} cannot be {invalid_value!r}: {deepest['msg'].lower()}"
    descriptions = [message.removeprefix(_PYDANTIC_MESSAGE_PREFIX) for message in messages]
    expected = " or ".join(dict.fromkeys(descriptions))
    for pydantic_description, description in _TYPE_DESCRIPTIONS.items():
        expected = expected.replace(pydantic_description, description)
    return f"{key} must be {expected}, not {invalid_value!r}"
