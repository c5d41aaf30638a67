"""The `[[agents]]` tables of an experiment file: loading agent classes and building sweeps."""

import re
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import qgap_jax as qg
from qgap_jax.agents.base import Agent
from qgap_jax.cli import USER_MODULE_PREFIX, type_validation
from qgap_jax.cli.toml_tables import Table, check_misplaced_keys, look_up_choice
from qgap_jax.cli.type_validation import TypeHints
from qgap_jax.utils import validation

_SCHEDULE_NAME_PATTERN = re.compile("[a-z].*_(schedule|decay)")  # the functions in optax.schedules
_BASE_CLASS_NAMES = ("StepAgent", "PlanningAgent", "LinearAgent", "EpisodeAgent", "FederatedAgent")


def build_agents(table: Table, base_directory: Path, top_level_keys: Iterable[str]) -> list[Agent]:
    """Build the agents of one `[[agents]]` table.

    Args:
        table: `name` and the hyperparameters. A list of values is a sweep.
        base_directory: the directory that a name of the form "FILE.py:Class" is relative to.
        top_level_keys: the keys that belong at the top of the file, and not in `table`.

    Returns:
        One agent for each name and each combination of swept hyperparameters.

    Raises:
        ValueError: `name` is missing or unknown, a key is misplaced, or a value is invalid.
    """
    hyperparameters = {key: _replace_schedule_tables(value) for key, value in table.items()}
    check_misplaced_keys(hyperparameters, top_level_keys)
    if "name" not in hyperparameters:
        raise ValueError('the required key name is missing. Add one, such as name = "amb"')

    agents = []
    for name in type_validation.validate_sweep("name", hyperparameters.pop("name"), str):
        agent_class, key_types = _load_agent_class(name, base_directory)
        grid = {
            key: type_validation.validate_sweep(key, value, key_types.get(key, Any))
            for key, value in hyperparameters.items()
        }
        agents += qg.sweep(agent_class, **grid)
    return agents


def get_built_in_agents() -> dict[str, type[Agent]]:
    """Return the public agent classes by their names in experiment files."""
    # Public names are imported lazily. Skipping the functions leaves Matplotlib unloaded.
    public_classes = [getattr(qg, name) for name in qg.__all__ if name[0].isupper()]
    return {
        cls.name: cls
        for cls in public_classes
        if _is_agent_class(cls) and cls.__name__ not in _BASE_CLASS_NAMES
    }


def _is_agent_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Agent)


def _load_agent_class(name: str, base_directory: Path) -> tuple[type[Agent], TypeHints]:
    """Return the class for a built-in name or "FILE.py:Class", and its hyperparameters' types."""
    if name.endswith(".py"):
        raise ValueError(f"name={name!r} has no class name. Append one, as in {name}:MyAgent")
    filename, _, class_name = name.rpartition(":")
    if filename:
        namespace = _run_agent_file(base_directory / filename)
        classes = {key: value for key, value in namespace.items() if _is_agent_class(value)}
        validation.validate_choice(f"agent in {filename}", class_name, classes)
        agent_class = classes[class_name]
    else:
        namespace = {}
        agent_class = look_up_choice("agent", name, get_built_in_agents())
    return agent_class, type_validation.get_hyperparameter_types(agent_class, namespace)


def _run_agent_file(path: Path) -> dict[str, Any]:
    """Execute a user's Python file, and return its globals."""
    sys.path.insert(0, str(path.parent))  # so that it can import modules in its own directory
    try:
        return runpy.run_path(str(path), run_name=USER_MODULE_PREFIX + path.stem)
    finally:
        sys.path.remove(str(path.parent))


def _replace_schedule_tables(value: Any) -> Any:
    """Replace each table in `value`, which may be a nested list, by an optax schedule."""
    if isinstance(value, list):
        return [_replace_schedule_tables(item) for item in value]
    if isinstance(value, dict):
        return _build_schedule(value)
    return value


def _build_schedule(table: Table) -> Callable[..., Any]:
    """Call the function of `optax.schedules` that the key `schedule` names, with the other keys."""
    import optax

    arguments = dict(table)
    name = arguments.pop("schedule", None)
    schedule_names = [key for key in dir(optax.schedules) if _SCHEDULE_NAME_PATTERN.match(key)]
    validation.validate_choice("schedule", name, schedule_names)
    constructor = getattr(optax.schedules, name)
    key_types = type_validation.get_parameter_types(constructor)
    for key in arguments:
        validation.validate_choice("key", key, [*key_types, "schedule"])

    # TOML keys are strings. Convert these first, so that the display name shows integers.
    for key, value in arguments.items():
        if key == "boundaries_and_scales":
            arguments[key] = type_validation.validate_value(key, value, key_types[key])
    display_name = f"{name}({', '.join(map(str, arguments.values()))})"

    if "schedules" in arguments:  # of `join_schedules`
        arguments["schedules"] = _replace_schedule_tables(arguments["schedules"])
    schedule = type_validation.call_with_table(constructor, arguments, key_types)
    schedule.__qualname__ = display_name  # labels and results show a schedule by this name
    return schedule
