"""Hyperparameter selection on separate seeds, so that evaluation has no selection bias."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from qgap_jax.agents.base import Agent, list_hyperparameter_names
from qgap_jax.analysis import options as analysis_options
from qgap_jax.lane.probes import BUILT_IN_PROBES, Probe
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.mdp.model import MDP
from qgap_jax.runner.api import run
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.job import Job
from qgap_jax.tuning_record import TuningRun, copy_with_tuning_record, get_tuning_record
from qgap_jax.utils import validation
from qgap_jax.utils.labels import format_hyperparameter

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FIRST_TUNING_SEED = 1_000_000  # far from the seeds of `run`, which start at 0
STATISTICS = ("mean", "iqm", "median")
_DEFAULT_RUN_COUNT = 100  # per candidate: a failure rate of 3% is observed with probability 0.95
_MIN_DEFAULT_SEED_COUNT = 10
_MAX_SEED_COUNT = 10**8
_TIE_TOLERANCE = 1e-12  # relative difference below which two scores are equal
_RELATIVE_EDGE_STEP = 1e-6  # how far beyond the edge of a grid a value is tested for validity
# The value of `record` for each built-in variable that is not named after its probe.
_RECORD_OPTION_BY_VARIABLE = {
    "local_switches": "switches",
    "global_switches": "switches",
    "policy_value": "policy",
    "optimal_visits": "visit_split",
    "suboptimal_visits": "visit_split",
    "suboptimality": "suboptimality",
    "sample_complexity": "suboptimality",
    "rounds": "rounds",
}

_GridRanges = dict[str, tuple[float, float]]  # (minimum, maximum), by hyperparameter name


class TuningResult(list[Agent]):
    """A list of the best agent of each tuning group.

    Attributes:
        table: one row for each agent. The columns are `agent` (the group's name), `setting` (the
            selected hyperparameters), `regret` or the other tuned variable (final, on the tuning
            seeds), `candidates` (their count) and `edge` (the hyperparameters at an edge of the
            grid, if any). For "sample_complexity", `censored` and `episodes` are as in `summary`.
        result: the result of all candidates on the tuning seeds.
    """

    table: pd.DataFrame
    result: xr.Dataset

    def describe_grid_edges(self) -> list[str]:
        """Return a warning message for each tuning group whose grid may be too narrow."""
        return [
            f"the best {row.agent} lies on the edge of its grid: {row.edge}. Extend the grid"
            for row in self.table.itertuples()
            if row.edge
        ]


def tune(
    agents: Iterable[Agent | Iterable[Agent]],
    mdp: MDP,
    episodes: int,
    seeds: int | Iterable[int] | None = None,
    *,
    statistic: str | None = None,
    variable: str = "regret",
    higher_is_better: bool | None = None,
    epsilon: float | None = None,
    **options: Any,
) -> TuningResult:
    """Run all agents, and select the one of each algorithm with the lowest final regret.

    That regret has a selection bias, so `run` raises `ValueError` for a selected agent on an
    instance and seed that it was tuned on. A warning names each selected hyperparameter that is
    the minimum or maximum of its grid.

    Args:
        agents: a list of agents and sweeps. Agents with different labels are tuned separately.
        mdp: the MDP to tune on.
        episodes: the number of episodes per run, K.
        seeds: the seeds, or a count n for n seeds starting at 1,000,000, which `run` does not use
            by default. If None, enough for 100 runs of each candidate, and at least 10.
        statistic: the statistic to optimise: "mean", "iqm" (interquartile mean) or "median". By
            default "mean", except for "sample_complexity", which permits only "median".
        variable: the recorded curve whose final value is optimised, "policy_value" or
            "sample_complexity". A built-in variable is recorded automatically. For any other, pass
            its probe in `record`.
        higher_is_better: whether to maximise instead of minimise. By default, only "policy_value"
            is maximised.
        epsilon: the permitted suboptimality, for "sample_complexity".
        **options: keyword arguments of `run`. With `checkpoint`, tuning resumes, also after a
            grid is extended.

    Returns:
        A list with a copy of each algorithm's best agent, and the attributes `table` and `result`.

    Raises:
        ValueError: `statistic` or `variable` is unknown, or an argument is invalid for `run`; or
            the median sample complexity is undetermined for all candidates of an algorithm.
    """
    statistic = validate_objective(statistic, variable, higher_is_better, epsilon)
    if seeds is None:
        seeds = get_default_seed_count(mdp)
    candidates = _flatten_agents(agents)
    # A previously selected agent may compete again on the same seeds, as that is no evaluation.
    unrecorded_candidates = [
        copy_with_tuning_record(agent, ()) if get_tuning_record(agent) else agent
        for agent in candidates
    ]
    record = add_record_option(options.pop("record", "regret"), variable)
    if variable != "regret":
        check_tuning_variable(Job(unrecorded_candidates, mdp, episodes, 1, record=record), variable)
    seeds = get_tuning_seeds(seeds)
    result = run(unrecorded_candidates, mdp, episodes, seeds, record=record, **options)
    best_agents = select_best_agents(
        candidates, result, statistic, variable, higher_is_better, epsilon
    )

    tuning_run = TuningRun(
        instance_digests=tuple(compute_instance_digests(mdp)),
        seeds=frozenset(result["seed"].values.tolist()),
    )
    for index, candidate_count in enumerate(best_agents.table["candidates"]):
        tuning_record = get_tuning_record(best_agents[index])
        if candidate_count > 1:  # a single candidate has no selection bias
            tuning_record += (tuning_run,)
        best_agents[index] = copy_with_tuning_record(best_agents[index], tuning_record)
    for message in best_agents.describe_grid_edges():
        warnings.warn(message, stacklevel=2)
    return best_agents


def validate_objective(
    statistic: str | None, variable: str, higher_is_better: bool | None, epsilon: float | None
) -> str:
    """Validate these arguments of `tune`, and return `statistic` or its default for `variable`."""
    analysis_options.is_higher_better(variable, higher_is_better)
    if epsilon is not None:
        validation.validate_float("epsilon", epsilon)
    analysis_options.list_epsilons(variable, epsilon)
    is_censored = variable == analysis_options.SAMPLE_COMPLEXITY
    if statistic is None:
        statistic = "median" if is_censored else "mean"
    validation.validate_choice("statistic", statistic, STATISTICS)
    if is_censored:
        analysis_options.validate_censored_statistic(statistic)
    return statistic


def add_record_option(
    record: str | Probe | Iterable[str | Probe], variable: str
) -> list[str | Probe]:
    """Return `record` as a list, with the built-in option that records `variable`, if any."""
    items = [record] if isinstance(record, str | Probe) else list(record)
    if variable in _RECORD_OPTION_BY_VARIABLE:
        return [*items, _RECORD_OPTION_BY_VARIABLE[variable]]
    return [*items, variable] if variable in BUILT_IN_PROBES else items


def list_recorded_variables(job: Job) -> list[str]:
    """List the curves and the built-in scalars that `job` records for each lane."""
    names = list(ExecutionOptions(device="cpu").plan_job(job, keep_states=False).curve_names)
    if job.record_options.policy:
        names.append(analysis_options.POLICY_VALUE)
    return names


def check_tuning_variable(job: Job, variable: str) -> None:
    """Raise `ValueError` unless `job` records `variable` as a curve or as a scalar of each lane."""
    names = list_recorded_variables(job)
    if analysis_options.SUBOPTIMALITY in names:
        names.append(analysis_options.SAMPLE_COMPLEXITY)
    if variable not in names:
        choices = ", ".join(dict.fromkeys([*names, *_RECORD_OPTION_BY_VARIABLE]))
        raise ValueError(
            f"variable={variable!r} is not a recorded curve. Pass one of: {choices}; or add a "
            "probe with that curve to record"
        )


def get_default_seed_count(mdp: MDP) -> int:
    """Return a number of tuning seeds that suffices to observe rare failures.

    Args:
        mdp: the MDP to tune on.

    Returns:
        The smallest count that gives each candidate 100 runs over all instances, and at least 10.

    Raises:
        TypeError: `mdp` is not an MDP.
    """
    if not isinstance(mdp, MDP):
        raise TypeError(f"mdp, the second argument, must be an MDP, not {type(mdp).__name__}")
    return max(_MIN_DEFAULT_SEED_COUNT, math.ceil(_DEFAULT_RUN_COUNT / mdp.instances))


def get_tuning_seeds(seeds: int | Iterable[int]) -> Iterable[int]:
    """Return `seeds` if it is iterable, or else that many seeds from `FIRST_TUNING_SEED`."""
    is_scalar_array = getattr(seeds, "ndim", None) == 0
    if _is_collection(seeds) and not is_scalar_array:
        return seeds
    seed_count = validation.validate_integer("seeds", seeds, maximum=_MAX_SEED_COUNT)
    return range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seed_count)


def get_tuning_group(agent: Agent) -> str:
    """Return the label of `agent`, or else its name. Tuning selects one agent for each."""
    return agent.name if agent.label is None else str(agent.label)


def select_best_agents(
    candidates: Sequence[Agent],
    result: xr.Dataset,
    statistic: str = "mean",
    variable: str = "regret",
    higher_is_better: bool | None = None,
    epsilon: float | None = None,
) -> TuningResult:
    """Select the best candidate in each tuning group.

    Args:
        candidates: the agents of `result`, in the same order.
        result: their result on the tuning seeds.
        statistic: the statistic to optimise, one of `STATISTICS`.
        variable: as in `tune`.
        higher_is_better: as in `tune`.
        epsilon: as in `tune`.

    Returns:
        The best candidates, in the order in which their groups first occur.

    Raises:
        ValueError: `variable` is NaN or undetermined for all of a group's several candidates.
    """
    import pandas as pd

    from qgap_jax.analysis.censoring import CensoredUnits, make_units
    from qgap_jax.analysis.scores import get_scores

    sample = make_units(result, get_scores(result, variable, epsilon), statistic)
    scores = sample.compute_estimate()
    costs = -scores if analysis_options.is_higher_better(variable, higher_is_better) else scores
    costs = np.where(np.isnan(costs), np.inf, costs)
    indices_by_group = defaultdict[str, list[int]](list)
    for index, agent in enumerate(candidates):
        indices_by_group[get_tuning_group(agent)].append(index)

    best_agents = TuningResult()
    best_indices = []
    rows = []
    for group, indices in indices_by_group.items():
        if len(indices) > 1 and np.isnan(scores[indices]).all():
            raise ValueError(
                f"variable={variable!r} does not apply to {group}, so its {len(indices)} "
                f"candidates cannot be compared. Tune {group} separately, on another variable"
            )
        if len(indices) > 1 and epsilon is not None and not np.isfinite(scores[indices]).any():
            raise ValueError(
                f"the median sample complexity of all {len(indices)} candidates of {group} is "
                f"undetermined, because too many runs are censored: they are above "
                f"epsilon={epsilon:g} after {sample.array['episode'].item():,} episodes. Increase "
                "episodes or epsilon"
            )
        grid_ranges = _get_grid_ranges([candidates[index] for index in indices])
        # Candidates that take the same actions tie exactly. Prefer one in the grid's interior.
        is_best = np.isclose(costs[indices], costs[indices].min(), rtol=_TIE_TOLERANCE, atol=0)
        edges_by_index = {
            index: _describe_edges(candidates[index], grid_ranges)
            for index in np.array(indices)[is_best]
        }
        best_index, edges = min(edges_by_index.items(), key=lambda item: len(item[1]))
        best_agents.append(candidates[best_index])
        best_indices.append(best_index)
        label = str(result["agent"].values[best_index])
        hyperparameters = _strip_group_name(label, group)
        rows.append(
            (group, hyperparameters, scores[best_index], len(indices), ", and ".join(edges))
        )

    score_column = (
        f"final_{variable}" if variable in ("setting", "candidates", "edge") else variable
    )
    columns = ["agent", "setting", score_column, "candidates", "edge"]
    best_agents.table = pd.DataFrame(rows, columns=columns)
    if isinstance(sample, CensoredUnits):
        best_agents.table.insert(3, "censored", sample.compute_censored_fractions()[best_indices])
        best_agents.table.insert(4, "episodes", sample.array["episode"].item())
    best_agents.result = result
    return best_agents


def _is_collection(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _flatten_agents(agents: Any) -> list[Agent]:
    """Flatten nested iterables. `run` validates the elements."""
    if _is_collection(agents):
        return [agent for item in agents for agent in _flatten_agents(item)]
    return [agents]


def _strip_group_name(label: str, group: str) -> str:
    """Return the hyperparameters in an agent's label: "c=0.5" for "amb(c=0.5)"."""
    suffix = label.removeprefix(group).strip()
    if suffix.startswith("(") and suffix.endswith(")"):
        return suffix[1:-1]
    return suffix


def _get_grid_ranges(agents: Sequence[Agent]) -> _GridRanges:
    """Return the range of each numeric hyperparameter that varies among `agents`."""
    ranges = {}
    for name in list_hyperparameter_names(type(agents[0])):
        values: list[Any] = [getattr(agent, name, None) for agent in agents]
        numeric_values = [value for value in values if validation.is_number(value)]
        if len(set(numeric_values)) > 1:
            ranges[name] = (min(numeric_values), max(numeric_values))
    return ranges


def _describe_edges(agent: Agent, grid_ranges: _GridRanges) -> list[str]:
    """Describe each hyperparameter of `agent` at an edge where the grid could be extended."""
    descriptions = []
    for name, (minimum, maximum) in grid_ranges.items():
        value: Any = getattr(agent, name, None)
        if not validation.is_number(value) or value == 0:  # 0 counts as a natural limit
            continue
        for edge, adjective, direction in [(minimum, "least", -1), (maximum, "greatest", 1)]:
            if value == edge and _can_extend_grid(agent, name, direction):
                formatted_edge = format_hyperparameter(float(edge))
                descriptions.append(f"{name} = {formatted_edge} is the {adjective} value tried")
    return descriptions


def _can_extend_grid(agent: Agent, name: str, direction: int) -> bool:
    """Return whether `agent` accepts a value of `name` just beyond its own, in `direction`."""
    value = getattr(agent, name)
    for step in (abs(value) * _RELATIVE_EDGE_STEP, 1):  # 1 is for integer hyperparameters
        try:
            dataclasses.replace(agent, **{name: value + direction * step})
        except (ValueError, TypeError):
            continue
        return True
    return False
