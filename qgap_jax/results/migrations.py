"""What results of formats 1 and 2 lack, and the values that stand for it.

Format 1 has one reward range for all instances, no `provenance` variable, and no list of static
hyperparameters. Formats 1 and 2 have no tie rule. A result's `experiment` attribute is never
rewritten, because it is copied into new files, so its missing keys are read by the functions here.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

LEGACY_TIE_RULE = "first"  # the only rule of formats 1 and 2

# By algorithm, the hyperparameters added since format 1, with the values that were in effect.
_ADDED_HYPERPARAMETERS = {name: {"pooled": False} for name in ("ucbvi", "strong-euler", "psrl")}


def get_tie_rule(description: Mapping[Any, Any]) -> str:
    """Return the tie rule, "random" or "first", of a run's description or a result's attributes."""
    return description.get("ties", LEGACY_TIE_RULE)


def get_hyperparameters(agent: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters in an agent's description, and those added since format 1."""
    return _ADDED_HYPERPARAMETERS.get(agent["name"], {}) | agent["settings"]


def get_static_names(agent: Mapping[str, Any]) -> Collection[str]:
    """Return the names of an agent's static hyperparameters. In format 1, any may be static."""
    return agent.get("static", agent["settings"])


def requires_provenance(result: xr.Dataset) -> bool:
    """Return whether results of this one's format are written with a `provenance` variable."""
    return result.attrs.get("format_version", 1) > 1


def fill_reward_ranges(result: xr.Dataset) -> xr.Dataset:
    """Add the variables `mdp_low` and `mdp_high`, which format 1 lacks.

    Args:
        result: a result with an `instance` dimension.

    Returns:
        A result that has both variables, with shape (instances,).
    """
    if "mdp_low" in result:
        return result
    reward_range = json.loads(result.attrs["experiment"])["mdp"]["reward_range"]
    ranges = np.broadcast_to(np.array(reward_range, float), (result.sizes["instance"], 2))
    low, high = ranges.T.copy()
    return result.assign(mdp_low=("instance", low), mdp_high=("instance", high))
