"""The base class that makes every agent a frozen dataclass and a JAX pytree."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any, ClassVar, dataclass_transform

import jax
import numpy as np
from jax import Array

from qgap_jax.utils import jax_compat, validation

# Instance attributes that the library sets, and that are not part of the pytree.
_INTERNAL_ATTRIBUTES = ("_leaf_names", "_tuning_record")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")

# The static part of an instance: (class, leaf names, (name, value) of each other attribute).
_AuxiliaryData = tuple[Any, ...]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class PytreeDataclass:
    """Makes each subclass a frozen, keyword-only dataclass, and registers it as a pytree.

    The leaves are the numeric fields, except those with `metadata={"static": True}`.

    Attributes:
        name: the class name in kebab case, unless the subclass defines it.
    """

    name: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # `dataclass` ignores a new default for an inherited field unless it is annotated.
        overridden_fields = vars(cls).keys() & getattr(cls, "__dataclass_fields__", ())
        implicit_annotations = dict.fromkeys(sorted(overridden_fields), Any)
        cls.__annotations__ = implicit_annotations | get_own_annotations(cls)
        for name in overridden_fields:  # a new default keeps the metadata, such as "static"
            default = vars(cls)[name]
            metadata = cls.__dataclass_fields__[name].metadata
            if metadata and not isinstance(default, dataclasses.Field):
                setattr(cls, name, dataclasses.field(default=default, metadata=metadata))
        dataclasses.dataclass(cls, frozen=True, kw_only=True, repr=False)  # type: ignore[call-overload]
        jax.tree_util.register_pytree_node(cls, _flatten_instance, _unflatten_instance)
        if "name" not in vars(cls):
            cls.name = _CAMEL_CASE_BOUNDARY.sub("-", cls.__name__).lower()


def get_own_annotations(cls: type) -> dict[str, Any]:
    """Return the annotations that `cls` itself declares, even those with undefined names."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def get_derived_attributes(instance: PytreeDataclass) -> dict[str, Any]:
    """Return the attributes of `instance` that are not fields, as `__post_init__` may set."""
    return {
        name: value
        for name, value in vars(instance).items()
        if name not in instance.__dataclass_fields__
        and name not in _INTERNAL_ATTRIBUTES
        and not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _flatten_instance(instance: PytreeDataclass) -> tuple[list[Any], _AuxiliaryData]:
    # JAX may unflatten with arbitrary objects as leaves, which must flatten to leaves again.
    leaf_names = getattr(instance, "_leaf_names", "").split()
    leaves = {}
    static_values = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        is_numeric = validation.is_number(value) or isinstance(value, Array | np.ndarray)
        if field.name in leaf_names or (is_numeric and not field.metadata.get("static")):
            leaves[field.name] = value
        else:
            static_values[field.name] = value
    for name, value in get_derived_attributes(instance).items():
        # A derived scalar is a constant of the program, so that the fingerprint covers its value.
        if name in leaf_names or isinstance(value, jax_compat.Tracer):
            leaves[name] = value
        elif not isinstance(value, Array | np.ndarray):
            static_values[name] = value
        elif value.ndim > 0:
            leaves[name] = value
        else:
            static_values[name] = np.asarray(value)[()]
    return list(leaves.values()), (type(instance), tuple(leaves), tuple(static_values.items()))


def _unflatten_instance(auxiliary_data: _AuxiliaryData, leaves: Iterable[Any]) -> PytreeDataclass:
    cls, leaf_names, static_items = auxiliary_data
    # Bypass `__init__`: traced values cannot be validated, and the originals already were.
    instance = object.__new__(cls)
    attributes = vars(instance)
    attributes.update(static_items)
    attributes["_leaf_names"] = " ".join(leaf_names)
    attributes.update(zip(leaf_names, leaves, strict=True))
    return instance
