"""Grouping of the points of a scaling fit, so that no other quantity confounds the slope."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from qgap_jax.analysis.agent_variants import AgentVariants
from qgap_jax.analysis.options import SCALING_QUANTITIES
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.mdp.model import MDP
from qgap_jax.results import selection
from qgap_jax.theory.gap_profile import gap_profile
from qgap_jax.utils import validation

SHAPE_COLUMNS = ("horizon", "states", "actions")
_SIZE_COLUMNS = (*SHAPE_COLUMNS, "feature_dimension")
_RUN_COLUMNS = ("episodes", "noise", "ties", "transition_rewards", "kind")


class ScalingError(ValueError):
    """The results cannot give the requested exponent."""


def describe_points(title: str, mdp: MDP, episodes: int, ties: str) -> pd.DataFrame:
    """Describe the instances of one run as points of a fit.

    Args:
        title: the MDP's title in tables and error messages.
        mdp: the MDP of the run.
        episodes: the final episode K.
        ties: the run's tie rule.

    Returns:
        A row for each instance: `mdp`, `instance`, each of `SCALING_QUANTITIES`, `noise`, `ties`,
        `feature_dimension` (0 without features), `digest`, `transition_rewards` and `kind`.
    """
    horizon, state_count, action_count = mdp.shape
    # Rounding restores the equality of gaps that were constructed to be equal.
    min_gaps = [float(f"{gap:.6g}") for gap in gap_profile(mdp)["min_gap"].values]
    # MDPs of one kind can have their size in their name, as in "maze-10" and "maze-20".
    mdp_kind = re.sub(r"\d+(\.\d+)?", "", selection.remove_seeds(mdp.name))
    return pd.DataFrame(
        {
            "mdp": title,
            "instance": np.arange(mdp.instances),
            "horizon": horizon,
            "states": state_count,
            "actions": action_count,
            "episodes": episodes,
            "min_gap": min_gaps,
            "noise": str(mdp.noise) if mdp.noise_std is None else f"{mdp.noise} {mdp.noise_std}",
            "feature_dimension": 0 if mdp.feature_table is None else mdp.feature_table.shape[-1],
            "ties": ties,
            "digest": compute_instance_digests(mdp),
            "transition_rewards": mdp.outcomes is not None,
            "kind": mdp_kind,
        }
    )


def find_groups(
    points: pd.DataFrame, against: str, variants: AgentVariants | None = None
) -> tuple[pd.Series, list[str]]:
    """Group the points of one agent's fit, so that only `against` varies within a group.

    The minimum gap is the exception. In most families of MDPs it depends on the other quantities,
    so it is held fixed only if that retains more than half of the points. A fit against "episodes"
    uses only the instances that occur at every K of their group.

    Args:
        points: rows of `describe_points`, for the instances on which the agent was run.
        against: the quantity x.
        variants: the agent's hyperparameters by MDP title, or None if they do not vary.

    Returns:
        The group index of each point in whose group x varies, and the names of the quantities
        that are held fixed.

    Raises:
        ScalingError: another quantity varies with x and cannot be held fixed.
    """
    validation.validate_choice("quantity", against, SCALING_QUANTITIES)
    x = points[against]
    conditions = _collect_conditions(points, against, variants)
    fixed_names = list(conditions.columns)
    groups = _assign_groups(conditions)
    if x.nunique() < 2:
        return groups.iloc[:0], fixed_names

    # A design may vary one of H, S, A and d at a time, which leaves isolated points. But a K or a
    # hyperparameter value that occurs at only one x was chosen for that x, as by per-MDP tuning.
    for name in fixed_names:
        has_slope = _has_varying_x(x, conditions[name])
        if not has_slope.any() or (name not in _SIZE_COLUMNS and not has_slope.all()):
            raise _make_confounding_error([name], against)
    if not _has_varying_x(x, groups).any():
        raise _make_confounding_error(fixed_names, against)

    if against == "episodes":
        is_shared = _find_shared_instances(points, groups)
        points = points[is_shared]
        conditions = conditions[is_shared]
        groups = groups[is_shared]
        x = x[is_shared]

    if against != "min_gap" and points["min_gap"].nunique() > 1:
        finer_groups = _assign_groups(conditions.assign(min_gap=points["min_gap"]))
        if _has_varying_x(x, finer_groups).sum() > _has_varying_x(x, groups).sum() / 2:
            groups = finer_groups
            fixed_names.append("min_gap")
    return groups[_has_varying_x(x, groups)], fixed_names


def check_duplicates(points: pd.DataFrame, against: str, groups: pd.Series) -> None:
    """Check that a fit uses no instance twice.

    Args:
        points: rows of `describe_points`.
        against: the quantity x.
        groups: the group indices from `find_groups`.

    Raises:
        ScalingError: an instance occurs twice in a group at the same x.
    """
    used_points = points.loc[groups.index].assign(group=groups)
    key_columns = ["group", against, "instance", "digest"]
    duplicates = used_points[used_points.duplicated(key_columns, keep=False)]
    if len(duplicates):
        _, copies = next(iter(duplicates.groupby(key_columns)))
        first_title, second_title = copies["mdp"].iloc[:2]
        raise ScalingError(
            f"instance {copies['instance'].iloc[0]} occurs twice, in {first_title!r} and in "
            f"{second_title!r}. List each result once, and merge runs of one MDP with qg.combine."
        )


def _collect_conditions(
    points: pd.DataFrame, against: str, variants: AgentVariants | None
) -> pd.DataFrame:
    """Tabulate the possible confounders that vary among `points`, except the minimum gap."""
    conditions = points[[*_SIZE_COLUMNS, *_RUN_COLUMNS]].drop(columns=against, errors="ignore")
    if against == "episodes":  # the instances are matched by digest, regardless of the MDP's name
        conditions = conditions.drop(columns="kind")
    if variants:
        hyperparameters = pd.DataFrame(list(variants.values()), index=list(variants)).fillna("")
        hyperparameters = hyperparameters.loc[points["mdp"]].set_axis(points.index)
        # A hyperparameter can have the name of another condition.
        prefixed_names = {name: f"setting_{name}" for name in conditions}
        conditions = conditions.join(hyperparameters.rename(columns=prefixed_names))
    return conditions.loc[:, conditions.nunique() > 1]


def _find_shared_instances(points: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """Return a mask of the points whose instance occurs at every K of their group."""
    episodes = points["episodes"]
    group_counts = episodes.groupby(groups).transform("nunique")
    by_instance = episodes.groupby([groups, points["instance"], points["digest"]])
    is_shared = by_instance.transform("nunique") == group_counts
    if not is_shared.groupby(groups).any().all():
        raise ScalingError(
            "episodes is confounded with the MDP, as no instance occurs at every K. Use the same "
            "instances for each value of episodes."
        )
    return is_shared


def _assign_groups(conditions: pd.DataFrame) -> pd.Series:
    """Give equal rows of `conditions` the same group index."""
    if conditions.columns.empty:
        return pd.Series(0, index=conditions.index)
    return conditions.groupby(list(conditions.columns)).ngroup()


def _has_varying_x(x: pd.Series, groups: pd.Series) -> pd.Series:
    """Return a mask of the points in whose group `x` has several values."""
    return x.groupby(groups).transform("nunique") > 1


def _make_confounding_error(names: Sequence[str], against: str) -> ScalingError:
    confounders = " and ".join(names)
    message = (
        f"{against} is confounded with {confounders}, which cannot be held fixed. Use the same "
        f"{confounders} for each value of {against}."
    )
    if "kind" in names:
        message += " MDPs are of one kind if their names or titles differ only in numbers."
    return ScalingError(message)
