"""Operations on the tables of a parsed experiment file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from qgap_jax.utils import validation

Table = dict[str, Any]  # a TOML table, as `tomllib` returns it


def normalise_keys(table: Table) -> Table:
    """Return `table` with lower-case keys, and underscores in place of hyphens.

    Raises:
        ValueError: two keys are equal after normalisation.
    """
    normalised = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(normalised) < len(table):
        raise ValueError(
            f"two of the keys {', '.join(table)} differ only in letter case or hyphens. "
            "Remove one of them"
        )
    return normalised


def list_tables(config: Table, key: str, *, header: str, shorthand_key: str) -> list[Table]:
    """Return the tables under a required top-level key.

    Args:
        config: the whole experiment file.
        key: the key, whose value is one item or a list of items.
        header: the table's header line, such as "[mdp]", for the error message.
        shorthand_key: an item that is not a table is short for `{shorthand_key: item}`.

    Returns:
        One table for each item.

    Raises:
        ValueError: `key` is missing or empty.
    """
    value = config.get(key)
    if not value:
        raise ValueError(f"the required table {header} is missing")
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) else {shorthand_key: item} for item in items]


def check_misplaced_keys(keys: Iterable[str], top_level_keys: Iterable[str]) -> None:
    """Raise `ValueError` if one of a table's `keys` is among `top_level_keys`.

    TOML assigns every line below a header to that table, so this mistake is common.
    """
    misplaced_keys = set(keys) & set(top_level_keys)
    if misplaced_keys:
        raise ValueError(f"{min(misplaced_keys)} is a top-level key. Move it above the first table")


def look_up_choice[T](parameter: str, name: object, choices: Mapping[str, T]) -> T:
    """Look up a name, ignoring its letter case, hyphens, underscores and spaces.

    Args:
        parameter: what the name selects, such as "kind", for the error message.
        name: the value in the file.
        choices: the values, by lower-case hyphenated name.

    Returns:
        The matching value of `choices`.

    Raises:
        ValueError: no choice matches.
    """
    keys_by_spelling = {key.replace("-", ""): key for key in choices}
    spelling = re.sub(r"[\s_-]", "", str(name).lower())
    if spelling not in keys_by_spelling:
        validation.validate_choice(parameter, name, choices)
    return choices[keys_by_spelling[spelling]]
