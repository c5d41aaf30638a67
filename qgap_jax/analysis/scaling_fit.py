"""The data points of a scaling study, and the fit of each agent's exponent."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.analysis import agent_variants, scaling_design, slopes
from qgap_jax.analysis.options import (
    SAMPLE_COMPLEXITY,
    SCALING_QUANTITIES,
    TESTED_STATISTICS,
    check_cumulative,
    validate_confidence,
)
from qgap_jax.analysis.scaling_design import ScalingError
from qgap_jax.analysis.units import POINT_ESTIMATORS
from qgap_jax.results import selection
from qgap_jax.results.dataset import mdp_of
from qgap_jax.results.migrations import get_tie_rule
from qgap_jax.theory.bounds import BOUND_NAMES, regret_bounds
from qgap_jax.utils import validation

# If x is random, the instances are split into this many units. 9 units give a 96% interval.
_MAX_BATCH_COUNT = 9
_EXPONENT_DECIMALS = 12  # removes the rounding error of exact power laws


class FitDesign(NamedTuple):
    """The points and groups that the fits of several agents have in common."""

    agents: list[str]
    groups: pd.Series  # the group of each used point, indexed like `ScalingData.points`
    fixed_names: list[str]  # the quantities that vary between groups
    error: ScalingError | None  # the reason why these agents cannot be fitted


class ScalingData:
    """The final values of agents on several MDPs. A point is one instance of one MDP.

    Attributes:
        variable: the name of the curve.
        statistic: "median" or "mean".
        bounds: the names of the bounds to fit.
        algorithms: each agent's algorithm, by label.
        final_values: by MDP title, an array (agent, instance, seed).
        points: a row for each point, with the columns of `describe_points` and one for each bound.
        values: (point, agent), the statistic over seeds. It is NaN where an agent was not run.
    """

    def __init__(
        self, results: selection.Results, variable: str, bounds: Sequence[str], statistic: str
    ) -> None:
        """Collect the points. The arguments are those of `fit_scaling`."""
        bounds = [bounds] if isinstance(bounds, str) else bounds
        for name in bounds:
            validation.validate_choice("bound", name, BOUND_NAMES)
        validation.validate_choice("statistic", statistic, TESTED_STATISTICS)
        if variable == SAMPLE_COMPLEXITY:
            check_cumulative(variable, "Scaling")
        self.variable = variable
        self.statistic = statistic
        self.bounds = list(bounds) if variable == "regret" else []
        self.algorithms: dict[str, str] = {}
        self.final_values: dict[str, xr.DataArray] = {}

        results_by_title = selection.key_by_mdp_title(results)
        point_tables = []
        value_tables = []
        for title, result in results_by_title.items():
            final_values = selection.get_final_values(result, variable)
            labels = final_values["agent"].values
            self.final_values[title] = final_values
            self.algorithms |= zip(labels, agent_variants.get_algorithms(final_values), strict=True)
            episodes = final_values["episode"].item()
            point_tables.append(self._describe_points(title, result, episodes))
            estimates = POINT_ESTIMATORS[statistic](np.moveaxis(final_values.values, 2, 0))
            value_tables.append(pd.DataFrame(estimates.T, columns=labels))
        self.points = pd.concat(point_tables, ignore_index=True)
        self.values = pd.concat(value_tables, ignore_index=True)
        self._variants = agent_variants.describe_agent_variants(results_by_title)

    def select_agents(self, labels: list[str]) -> Self:
        """Return a shallow copy with only the agents in `labels`."""
        subset = copy.copy(self)
        subset.values = self.values[labels]
        subset.algorithms = {label: self.algorithms[label] for label in labels}
        return subset

    def make_table(self) -> pd.DataFrame:
        """Make the table that `scaling_table` returns."""
        point_count, agent_count = self.values.shape
        table = self.points[["mdp", "instance", *SCALING_QUANTITIES]]
        table = table.loc[table.index.repeat(agent_count)]
        labels = np.tile(self.values.columns, point_count)
        table = table.assign(**{"agent": labels, self.variable: self.values.values.ravel()})
        return table.dropna(subset=self.variable, ignore_index=True)

    def find_designs(self, against: str) -> list[FitDesign]:
        """Group the points of each agent, once for all agents with equal points and variants.

        Args:
            against: the quantity x.

        Returns:
            The designs. Each agent is in exactly one.

        Raises:
            ScalingError: all points have the same x.
        """
        validation.validate_choice("quantity", against, SCALING_QUANTITIES)
        if self.points[against].nunique() < 2:
            raise ScalingError(
                f"Cannot fit an exponent with against={against!r}: all MDPs have the same "
                f"{against} ({self.points[against].iloc[0]}). Add a result with another {against}."
            )
        designs: dict[tuple[bytes, str], FitDesign] = {}
        for label, was_run in zip(self.values.columns, self.values.notna().values.T, strict=True):
            variants = self._variants[label]
            first_variant = next(iter(variants.values()))
            if all(variant == first_variant for variant in variants.values()):
                variants = {}
            key = (was_run.tobytes(), str(variants))
            if key not in designs:
                designs[key] = _make_design(label, self.points[was_run], against, variants)
            designs[key].agents.append(label)
        return list(designs.values())

    def fit_exponents(self, against: str, confidence: float = 0.95) -> pd.DataFrame:
        """Fit the exponent of each agent and bound.

        Args:
            against: the quantity x.
            confidence: the level of the intervals.

        Returns:
            The table that `fit_scaling` returns. The agents come first, in the order of `values`.

        Raises:
            ScalingError: an agent cannot be fitted.
        """
        validate_confidence(confidence)
        check_cumulative(self.variable, "An exponent")
        agent_tables = []
        is_used = np.zeros(len(self.points), bool)
        for design in self.find_designs(against):
            if design.error is not None:
                raise design.error
            agent_tables.append(self._fit_agents(against, design, confidence))
            is_used[design.groups.index] = True
        table = pd.concat(agent_tables).loc[self.values.columns].assign(kind="agent")
        if self.bounds and is_used.any():
            bound_table = self._fit_bounds(against, self.points[is_used])
            table = pd.concat([table, bound_table.assign(kind="bound")])

        table = table.rename_axis("name").reset_index().assign(against=against)
        for name in ("exponent", "low", "high"):
            table[name] = table[name].round(_EXPONENT_DECIMALS) + 0  # adding 0 turns -0.0 into 0.0
        columns = ["against", "name", "kind", "exponent", "low", "high", "points", "held_fixed"]
        if self.statistic == "median":
            columns.append("units")
        return table[columns]

    def compute_logarithms(
        self, against: str, y: pd.DataFrame, point_indices: pd.Index
    ) -> tuple[np.ndarray, pd.DataFrame]:
        """Transform observations to the log scale.

        Args:
            against: the quantity x.
            y: (observation, fit).
            point_indices: the point of each observation.

        Returns:
            log x, (observation,), and log y, which is NaN unless x is finite and y is positive
            and finite.
        """
        x = self.points[against].loc[point_indices].to_numpy(float)
        is_valid = (y > 0) & np.isfinite(y) & np.isfinite(x)[:, None]
        return np.log(x), np.log(y.where(is_valid))

    def _describe_points(self, title: str, result: xr.Dataset, episodes: int) -> pd.DataFrame:
        """Make the rows of `points` for one result."""
        mdp = mdp_of(result)
        ties = get_tie_rule(result.attrs)
        points = scaling_design.describe_points(title, mdp, episodes, ties)
        points["instance"] = result["instance"].values
        if self.bounds:
            needs_lower_bound = "instance_lower" in self.bounds
            bound_values = regret_bounds(mdp, episodes, instance_lower=needs_lower_bound)
            for name in self.bounds:
                points[name] = bound_values[name].values[:, 0]
        return points

    def _fit_agents(self, against: str, design: FitDesign, confidence: float) -> pd.DataFrame:
        """Fit the agents of one design, and return a row for each."""
        point_indices = design.groups.index
        y = self.values.loc[point_indices, design.agents]
        log_x, log_y = self.compute_logarithms(against, y, point_indices)
        table = pd.DataFrame({"points": log_y.count(), "held_fixed": ", ".join(design.fixed_names)})
        if point_indices.empty:  # these agents were run at one x only
            return table.assign(exponent=np.nan, low=np.nan, high=np.nan, units=0)

        if self.statistic == "mean":
            interval = slopes.fit_least_squares(log_x, log_y, design.groups.to_numpy(), confidence)
        else:
            y, point_indices, units = self._split_into_units(against, design)
            log_x, log_y = self.compute_logarithms(against, y, point_indices)
            mdp_indices, _ = pd.factorize(self.points["mdp"].loc[point_indices])
            log_y = slopes.mask_incomplete_units(log_y, mdp_indices, units)
            groups = design.groups.loc[point_indices].to_numpy()
            interval, slope_counts = slopes.fit_median_slope(
                log_x, log_y, groups, units, confidence
            )
            table["points"] = log_y.notna().groupby(point_indices.to_numpy()).any().sum()
            table["units"] = slope_counts
        return table.assign(exponent=interval.estimate, low=interval.low, high=interval.high)

    def _split_into_units(
        self, against: str, design: FitDesign
    ) -> tuple[pd.DataFrame, pd.Index, np.ndarray]:
        """Return y as (observation, agent), and the point and independent unit of each observation.

        Lanes with the same seed and instance number have common random numbers across MDPs, so
        they belong to one unit.
        """
        points = self.points.loc[design.groups.index]
        if points["mdp"].is_unique:  # each MDP has one instance
            return self._split_by_seed(points, design.agents)

        points_by_mdp = points.groupby("mdp", sort=False)
        units = _align_units([instances.to_numpy() for _, instances in points_by_mdp["instance"]])
        if (points_by_mdp[against].nunique() > 1).any():
            # x is sampled with the instance, so a slope needs a batch of at least two instances.
            unit_indices, distinct_units = pd.factorize(units, sort=True)
            units = unit_indices % np.clip(len(distinct_units) // 2, 1, _MAX_BATCH_COUNT)
        return self.values.loc[points.index, design.agents], points.index, units

    def _split_by_seed(
        self, points: pd.DataFrame, labels: list[str]
    ) -> tuple[pd.DataFrame, pd.Index, np.ndarray]:
        """Implement `_split_into_units` with an observation for each point and seed."""
        tables = []
        seeds_by_mdp = []
        for title, instance in zip(points["mdp"], points["instance"], strict=True):
            final_values = self.final_values[title]
            is_instance = final_values["instance"].values == instance
            instance_values = final_values.values[:, is_instance][:, 0]  # (agent, seed)
            table = pd.DataFrame(instance_values.T, columns=final_values["agent"].values)[labels]
            was_run = table.notna().any(axis=1).to_numpy()
            tables.append(table[was_run])
            seeds_by_mdp.append(final_values["seed"].values[was_run])
        point_indices = points.index.repeat([len(table) for table in tables])
        return pd.concat(tables, ignore_index=True), point_indices, _align_units(seeds_by_mdp)

    def _fit_bounds(self, against: str, points: pd.DataFrame) -> pd.DataFrame:
        """Fit the bounds, and return a row for each. They are exact, so they have no interval."""
        points = points.drop_duplicates(["instance", "digest", "episodes", "ties"])
        try:
            groups, fixed_names = scaling_design.find_groups(points, against)
        except ScalingError:  # each agent's points have a slope, but their union is confounded
            return pd.DataFrame(
                {"exponent": np.nan, "points": 0, "held_fixed": ""}, index=self.bounds
            )
        y = self.points.loc[groups.index, self.bounds]
        log_x, log_y = self.compute_logarithms(against, y, groups.index)
        fit = slopes.fit_least_squares(log_x, log_y, groups.to_numpy(), confidence=0.95)
        return pd.DataFrame(
            {
                "exponent": fit.estimate,
                "points": log_y.count(),
                "held_fixed": ", ".join(fixed_names),
            }
        )


def _make_design(
    label: str, points: pd.DataFrame, against: str, variants: agent_variants.AgentVariants
) -> FitDesign:
    """Make a design with no agents yet. `label` names the agent in the error message."""
    try:
        groups, fixed_names = scaling_design.find_groups(points, against, variants)
        scaling_design.check_duplicates(points, against, groups)
    except ScalingError as cause:
        error = ScalingError(f"Cannot fit the exponent of {label}: {cause}")
        return FitDesign(agents=[], groups=pd.Series(dtype=int), fixed_names=[], error=error)
    return FitDesign(agents=[], groups=groups, fixed_names=fixed_names, error=None)


def _align_units(ids_by_mdp: list[np.ndarray]) -> np.ndarray:
    """Assign a unit to each ID (a seed or instance number), in the order of their concatenation.

    An ID has the same unit on every MDP, so that units have no random numbers in common. The IDs
    that occur on the most MDPs are assigned first, and the others are aligned by position.
    """
    distinct_ids, id_indices = np.unique(np.concatenate(ids_by_mdp), return_inverse=True)
    mdp_count = len(ids_by_mdp)
    mdp_indices = np.repeat(np.arange(mdp_count), [len(ids) for ids in ids_by_mdp])
    has_id = np.zeros((len(distinct_ids), mdp_count), bool)
    has_id[id_indices, mdp_indices] = True
    mdp_masks, mask_indices = np.unique(has_id, axis=0, return_inverse=True)

    units = np.empty(len(distinct_ids), int)
    is_assigned = np.zeros_like(has_id)  # (unit, MDP)
    for mask_index in np.argsort(-mdp_masks.sum(axis=1), kind="stable"):
        mdp_mask = mdp_masks[mask_index]
        members = np.flatnonzero(mask_indices == mask_index)
        free_units = np.flatnonzero(~is_assigned[:, mdp_mask].any(axis=1))[: len(members)]
        units[members] = free_units
        is_assigned[np.ix_(free_units, mdp_mask)] = True
    return units[id_indices]
