"""The `[mdp]` tables of an experiment file: expanding their sweeps and building the MDPs."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import qgap_jax as qg
from qgap_jax.cli import remedies, type_validation
from qgap_jax.cli.toml_tables import Table, look_up_choice
from qgap_jax.cli.type_validation import TypeHints
from qgap_jax.mdp.model import MDP
from qgap_jax.utils import validation

# The public function for each `kind`. Only the selected one is imported.
_CONSTRUCTOR_NAMES = {
    "random": "random_mdp",
    "gaps": "mdp_with_gaps",
    "over-exploration": "over_exploration",
    "river-swim": "river_swim",
    "deep-sea": "deep_sea",
    "grid-world": "grid_world",
    "slippery-grid": "slippery_grid",
    "chain": "chain",
    "five-rooms": "five_rooms",
    "dann-tree": "dann_tree",
    "gymnasium": "from_gymnasium",
    "file": "load_mdp",
}
# The keys that every kind accepts. They are not passed to the constructor.
_COMMON_KEY_TYPES: TypeHints = {
    "kind": str,
    "episodes": int,
    "title": str,
    "noise": Literal["bernoulli", "gaussian", False],
    "noise_std": float,
    "mean_rewards": bool,
}
_KEYS_OMITTED_FROM_NAME = ("horizon", "states", "actions", "title")


def expand_mdp_table(table: Table) -> list[Table]:
    """Validate an `[mdp]` table, and expand its sweeps.

    Args:
        table: the table, with normalised keys.

    Returns:
        One table for each combination of swept values. The values are not converted, so that
        `format_mdp_name` shows them as they are written in the file.

    Raises:
        ValueError: a key is unknown, or a value has the wrong type.
    """
    expanded_tables = []
    # `kind` and `env` determine the types of the other keys, so they are expanded first.
    for kind_table in _expand_sweeps(table, {"kind": str, "env": str}):
        key_types = _get_key_types(kind_table)
        for key, value in kind_table.items():
            validation.validate_choice("key", key, key_types)
            type_validation.validate_sweep(key, value, key_types[key])
        expanded_tables += _expand_sweeps(kind_table, key_types)
    return expanded_tables


def build_mdp(table: Table, base_directory: Path) -> MDP:
    """Build the MDP of one table.

    Args:
        table: a table from `expand_mdp_table`.
        base_directory: the directory that the key `path` is relative to.

    Returns:
        The MDP, with the keys `noise`, `noise_std`, `mean_rewards` and `title` applied.
    """
    arguments = {key: value for key, value in table.items() if key not in _COMMON_KEY_TYPES}
    if "path" in arguments:
        arguments["path"] = base_directory / arguments["path"]
    mean_reward_range = None
    if table.get("mean_rewards"):
        # reward_range then bounds the means, and need not contain every transition's reward.
        mean_reward_range = arguments.pop("reward_range", None)

    constructor = _get_constructor(table)
    key_types = _get_key_types(table)
    try:
        mdp = type_validation.call_with_table(constructor, arguments, key_types)
        mdp = _apply_noise_keys(mdp, table)
    except ValueError as error:
        raise ValueError(remedies.convert_to_toml(str(error), key_types)) from error
    if table.get("mean_rewards"):
        mdp = mdp.with_mean_rewards(mean_reward_range)
    if "title" in table:
        mdp.name = type_validation.validate_value("title", table["title"], str)
    return mdp


def has_random_instances(table: Table) -> bool:
    """Return whether the constructor of `table` takes both `instances` and `seed`."""
    return {"instances", "seed"} <= _get_key_types(table).keys()


def format_mdp_name(mdp: MDP, table: Table, all_tables: Sequence[Table]) -> str:
    """Return the name of an MDP in file names, such as "H3-S4-A3-seed=1".

    Args:
        mdp: the MDP built from `table`.
        table: one of `all_tables`.
        all_tables: the expanded tables of the experiment.

    Returns:
        The shape, then the kind if the experiment has several, then the keys that differ from
        another table of the same kind.
    """
    same_kind_tables = [other for other in all_tables if other.get("kind") == table.get("kind")]
    parts = ["H{}-S{}-A{}".format(*mdp.shape)]
    if len(same_kind_tables) < len(all_tables):
        parts.append(table.get("kind", "random"))
    for key, value in table.items():
        differs = any(other.get(key) != value for other in same_kind_tables)
        if differs and key not in _KEYS_OMITTED_FROM_NAME:
            parts.append(f"{key}={value}")
    return re.sub(r"[^\w.=-]+", "_", "-".join(parts))


def _apply_noise_keys(mdp: MDP, table: Table) -> MDP:
    """Apply the keys `noise` and `noise_std`. An omitted one keeps the MDP's own value."""
    noise = table.get("noise", mdp.noise) or None
    noise_std = mdp.noise_std if noise == "gaussian" else None
    if "noise_std" in table:
        noise_std = type_validation.validate_value("noise_std", table["noise_std"], float)
    return mdp.with_noise(noise, noise_std)


def _expand_sweeps(table: Table, key_types: TypeHints) -> list[Table]:
    """Return one table for each combination of the values of the keys in `key_types`."""
    axes = []
    for key, value in table.items():
        if key in key_types:
            axes.append(type_validation.list_sweep_values(key, value, key_types[key]))
        else:
            axes.append([value])
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


def _get_constructor(table: Table) -> Callable[..., MDP]:
    default_kind = "file" if "path" in table else "random"
    return getattr(qg, look_up_choice("kind", table.get("kind", default_kind), _CONSTRUCTOR_NAMES))


def _get_key_types(table: Table) -> TypeHints:
    """Return the type of each key that a table of this kind may have."""
    constructor = _get_constructor(table)
    key_types = type_validation.get_parameter_types(constructor) | _COMMON_KEY_TYPES
    if constructor.__name__ != "from_gymnasium":
        return key_types
    if "env" not in table:
        raise ValueError('the required key env is missing. Add one, such as env = "FrozenLake-v1"')
    environment_id = type_validation.validate_value("env", table["env"], str)
    return _get_gymnasium_key_types(environment_id) | key_types | {"env": str}


def _get_gymnasium_key_types(environment_id: str) -> TypeHints:
    """Return the types of the keyword arguments of `gymnasium.make(environment_id)`.

    They are inferred from the constructor's defaults, because its annotations are too narrow: a
    reward that is annotated as an integer may be 0.5.
    """
    gymnasium = validation.import_optional("gymnasium", extra="gymnasium")
    try:
        environment_class = type(gymnasium.make(environment_id).unwrapped)
    except gymnasium.error.Error as error:
        raise ValueError(str(error)) from error
    key_types = {}
    for cls in reversed(environment_class.__mro__):  # a subclass may forward keyword arguments
        for key, parameter in inspect.signature(cls).parameters.items():
            if not type_validation.is_variadic(parameter):
                key_types[key] = type_validation.infer_type(parameter.default)
    if "desc" in key_types:  # FrozenLake's map
        key_types["desc"] = list[Any]
    return key_types | {"max_episode_steps": int, "disable_env_checker": bool}
