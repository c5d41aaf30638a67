"""Hyperparameters as data: sweeps, agent families, JSON descriptions and labels."""

import dataclasses
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from qgap_jax.agents.base import Agent, list_hyperparameter_names
from qgap_jax.agents.pytree_dataclass import get_derived_attributes
from qgap_jax.agents.schedules import sample_schedule
from qgap_jax.utils import validation
from qgap_jax.utils.labels import extend_labels, number_duplicates

_MAX_LISTED_ARRAY_SIZE = 6  # a larger array is described by its digest

_list_cached_names: Callable[..., list[str]] = functools.lru_cache(256)(list_hyperparameter_names)


def sweep[AnyAgent: Agent](agent_class: type[AnyAgent], **settings: Any) -> list[AnyAgent]:
    """Create an agent for each combination of hyperparameter values.

    >>> [(agent.c, agent.iota) for agent in sweep(UCBHoeffding, c=[0.5, 1.0], iota=2.0)]
    [(0.5, 2.0), (1.0, 2.0)]

    Args:
        agent_class: a subclass of one of the interfaces, such as `StepAgent`.
        **settings: the values of each hyperparameter. A list is swept, an array is swept along its
            first axis, and a single value is fixed. To fix an array, wrap it in a list.

    Returns:
        The agents of the Cartesian product, in which the last hyperparameter varies fastest.

    Raises:
        TypeError: `agent_class` is not an agent class.
        ValueError: a hyperparameter has no values.
    """
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise TypeError(
            f"agent_class must be an agent class, such as UCBHoeffding, not {agent_class!r}"
        )
    grid = {name: _list_sweep_values(name, values) for name, values in settings.items()}
    return [
        agent_class(**dict(zip(grid, combination, strict=True)))
        for combination in itertools.product(*grid.values())
    ]


def _list_sweep_values(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array):
        array = np.asarray(values)
        if array.dtype.kind == "f":
            # Convert through strings, so that a float32 0.3 becomes the float64 0.3.
            array = array.astype(str).astype(float)
        values = list(array) if array.ndim > 1 else array.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str):
        return [values]
    values = list(values)
    if not values:
        raise ValueError(f"The sweep over {name} is empty. Pass at least one value")
    return values


def get_family_template(agent: Agent) -> Agent:
    """Return a copy of `agent` with no label, and with its traced scalars set to 0.

    The agents of one family have the same template, and share a compiled program.
    """
    template = jax.tree.map(lambda leaf: np.array(leaf) if np.ndim(leaf) else 0.0, agent)
    vars(template)["label"] = None
    return template


def get_family_key(agent: Agent) -> Hashable:
    """Return a key that is equal for agents with the same `get_family_template`.

    Raises:
        TypeError: a hyperparameter of `agent` is neither hashable nor an array.
    """
    key: list[Hashable] = [type(agent)]
    for field in dataclasses.fields(agent):
        value = getattr(agent, field.name)
        if _is_array(value):
            key.append((field.name, _hash_array(value)))
        elif _is_scalar(value) and not field.metadata.get("static"):
            key.append(field.name)
        elif field.name != "label":
            if not _is_hashable(value):
                raise TypeError(
                    f"The hyperparameter {field.name}={value!r} of {agent.name} is not hashable. "
                    "Hyperparameters must be numbers, arrays, strings, tuples or functions"
                )
            key.append((field.name, value))
    for name, value in get_derived_attributes(agent).items():
        if isinstance(value, np.ndarray | jax.Array):
            value = _hash_array(value)
        key.append((name, value if _is_hashable(value) else id(value)))
    return tuple(key)


def describe_hyperparameters(agent: Agent) -> dict[str, Any]:
    """Return the hyperparameters of `agent` as JSON values, by name."""
    return {name: to_json_value(getattr(agent, name)) for name in _list_cached_names(type(agent))}


def to_json_value(value: Any) -> Any:
    """Describe the value of one hyperparameter.

    Args:
        value: any object.

    Returns:
        A float for a scalar; None, a boolean or a string unchanged; for an array, a string with
        its elements or, if it is large, its digest; for a function, a dict with its name and
        sampled values; and otherwise the `repr` without memory addresses.
    """
    if _is_array(value):
        if value.size <= _MAX_LISTED_ARRAY_SIZE:
            return str(value.tolist())
        return f"array {_hash_array(value)[:12]}"
    if _is_scalar(value):
        return float(value)
    if value is None or isinstance(value, bool | str):
        return value
    if callable(value):
        return _describe_function(value)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _describe_function(function: Callable[..., Any]) -> dict[str, Any]:
    scopes = getattr(function, "__qualname__", type(function).__name__).split(".<locals>.")
    # optax's schedules are closures that are all called `schedule`, so use the factory's name.
    name = scopes[0] if scopes[-1] == "schedule" else scopes[-1]
    try:
        samples = sample_schedule(function).ravel()
        values = [None if math.isnan(sample) else float(f"{sample:.10g}") for sample in samples]
    except Exception:  # the function is not a schedule, and may raise anything for a count
        values = []
    return {"function": name.strip("<>"), "values": values}


def make_labels(agents: Sequence[Agent], descriptions: Sequence[dict[str, Any]]) -> list[str]:
    """Create a unique label for each agent.

    The base label is the agent's `label`, or else its `name`. Among agents with the same base
    label, it is extended by the hyperparameters that differ, as in "amb(c=0.5)". Labels that are
    still equal are numbered, as in "amb #2".

    Args:
        agents: the agents of one run.
        descriptions: the result of `describe_hyperparameters` for each agent.

    Returns:
        The labels, in the order of `agents`.

    Raises:
        ValueError: two agents are identical, apart from their labels.
    """
    base_labels = [agent.name if agent.label is None else str(agent.label) for agent in agents]
    labels = extend_labels(base_labels, descriptions)
    seen_keys = set()
    for agent, values, label in zip(agents, descriptions, labels, strict=True):
        key = (get_family_key(agent), str(values))
        if key in seen_keys:
            raise ValueError(f"The agent {label} is listed twice. Remove the duplicate")
        seen_keys.add(key)
    return number_duplicates(labels)


def _is_hashable(value: object) -> bool:
    """Return whether `hash` succeeds. A tuple of arrays is `Hashable`, but cannot be hashed."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_array(value: object) -> bool:
    """Return whether `value` is an array with at least one axis."""
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > 0


def _is_scalar(value: object) -> bool:
    """Return whether `value` is a number or an array with no axes."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 0
    return validation.is_number(value)


def _hash_array(value: np.ndarray | jax.Array) -> str:
    array = np.asarray(value)
    return hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
