"""Fills in the keys that the headers and descriptions of formats 1 and 2 lack."""

from collections.abc import Mapping
from typing import Any, cast

from qgap_jax.results.migrations import LEGACY_TIE_RULE
from qgap_jax.runner.description import Description, StoredRunHeader
from qgap_jax.runner.resume.checkpoint_archive import Header

_DESCRIPTION_DEFAULTS = {"ties": LEGACY_TIE_RULE, "switches": False, "qgap_jax": None}


def migrate_description(description: Mapping[str, Any]) -> Description:
    """Return a copy of a stored description that has all the current keys."""
    migrated = dict(description)
    for key, default in _DESCRIPTION_DEFAULTS.items():
        migrated.setdefault(key, default)
    migrated["probes"] = list(migrated["probes"])  # format 1 has a dict, keyed by name
    return cast(Description, migrated)


def migrate_run_header(
    description: Mapping[str, Any], completed_episodes: int | list[int] | None = None
) -> StoredRunHeader:
    """Convert a stored run's description and progress to the current format.

    Args:
        description: the value of the key `experiment`, in any format.
        completed_episodes: a count for each agent, one count for all agents as in format 1, or None
            if the run is finished.

    Returns:
        The header, with a count for each agent.
    """
    if completed_episodes is None:
        completed_episodes = int(description["episodes"])
    if not isinstance(completed_episodes, list):
        completed_episodes = [completed_episodes] * len(description["agents"])
    return StoredRunHeader(migrate_description(description), completed_episodes)


def migrate_checkpoint_header(header: Header) -> Header:
    """Return a copy of a checkpoint's header that has all the current keys.

    Each run keeps its `format_version`, which still applies to its arrays.
    """
    defaults: Header = {"backends": {}, "mismatches": {}}
    removed_runs = [_migrate_run(run) for run in header.get("left_out", [])]
    return defaults | _migrate_run(header) | {"left_out": removed_runs}


def _migrate_run(run: Header) -> Header:
    description, completed_episodes = migrate_run_header(run["experiment"], run["reached"])
    return run | {"experiment": description, "reached": completed_episodes}
