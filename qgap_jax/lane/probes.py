"""Probes, which record quantities of the paper's analysis during a run, and `record=` options."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import as_float64
from qgap_jax.utils import validation

ESTIMATE_NAMES = ("upper", "lower")  # the names of an agent's first and second estimate
BOUND_PROBE_NAMES = ("estimation_error", "violations", "tables")  # the probes that read those

_NON_PROBE_OPTIONS = ("regret", "visits", "switches", "policy")  # the other values of `record=`
_VIOLATION_TOLERANCE = 1e-9  # a bound may miss Q* by this much without counting as violated


class ProbeInputs(NamedTuple):
    """What a probe reads from one lane: arrays (H, S, A), or for `per_visit` one state's row (A,).

    Attributes:
        visits: the visit counts, as floats.
        gap: V* - Q*, in units of unnormalised rewards.
        optimal_q: Q*, for rewards normalised to [0, 1], like `upper` and `lower`.
        reachable: whether any policy can reach the state.
        upper: the agent's Q table or upper bound. None if it has neither.
        lower: the agent's lower bound. None if it has none.
        candidate: whether the action is still a candidate. None if the agent eliminates no actions.
        available: whether the action is available. None if all are.
        quantities: the output of the agent's `quantities`. None for `per_visit`.
        policy: the action that the agent takes unless it explores, (H, S) int32, or for `per_visit`
            a scalar.
        suboptimality: V* minus the value of `policy`, a scalar in units of unnormalised rewards.
            None for `per_visit`, and unless "suboptimality" is recorded.
        rounds: the number of completed communication rounds, a scalar. None for `per_visit`, and
            unless the agent is federated.
    """

    visits: Array
    gap: Array
    optimal_q: Array
    reachable: Array
    upper: Array | None = None
    lower: Array | None = None
    candidate: Array | None = None
    available: Array | None = None
    quantities: Mapping[str, Array] | None = None
    policy: Array | None = None
    suboptimality: Array | None = None
    rounds: Array | None = None


ProbeOutputs = Mapping[str, Array | None]
Hook = Literal["over_time", "per_visit", "final"]  # the names of a probe's functions


@dataclasses.dataclass(frozen=True)
class Probe:
    """A quantity to record, which is passed to `run` in `record=`.

    Each function returns a dict, whose keys become variables of the result. A value of None means
    that the quantity does not apply to the agent, and is recorded as NaN.

    Args:
        name: identifies the probe in a checkpoint.
        over_time: maps the tables to scalars. It is evaluated at every recorded episode.
        per_visit: maps the row of a visited state, before the update, and the action taken to
            scalars. They are summed over the visits to each (h, s, a).
        final: maps the tables at the end of the run to arrays (H, S, A).
    """

    name: str
    over_time: Callable[[ProbeInputs], ProbeOutputs] | None = None
    per_visit: Callable[[ProbeInputs, Array], ProbeOutputs] | None = None
    final: Callable[[ProbeInputs], ProbeOutputs] | None = None


class RecordOptions(NamedTuple):
    """What a run records in addition to regret.

    Attributes:
        visits: whether to record the final visit counts.
        switches: whether to record the curves of local and global switching cost.
        policy: whether to record each lane's final policy and its value.
        probes: the probes, sorted by name.
    """

    visits: bool
    switches: bool
    policy: bool
    probes: tuple[Probe, ...]

    @property
    def records_suboptimality(self) -> bool:
        """Whether the policy is evaluated at each recorded episode."""
        return BUILT_IN_PROBES["suboptimality"] in self.probes

    @property
    def total_names(self) -> list[str]:
        """The keys of `Accumulators.totals`: the curves that the lane accumulates itself."""
        return ["regret", "local_switches", "global_switches"] if self.switches else ["regret"]


def parse_record_options(record: str | Probe | Iterable[str | Probe]) -> RecordOptions:
    """Parse the `record` argument of `run` and `Lane`.

    Args:
        record: one or more of "regret", "visits", "switches", "policy", the name of a built-in
            probe, and a `Probe`.

    Returns:
        The options, without duplicate probes.

    Raises:
        ValueError: if a name is unknown, or two different probes have the same name.
    """
    items = [record] if isinstance(record, str | Probe) else list(record)
    probes = set()
    for item in items:
        if isinstance(item, Probe):
            probes.add(item)
            continue
        validation.validate_choice("record", item, [*_NON_PROBE_OPTIONS, *BUILT_IN_PROBES])
        if item in BUILT_IN_PROBES:
            probes.add(BUILT_IN_PROBES[item])

    probes_by_name: dict[str, Probe] = {}
    for probe in probes:
        if probe.name in probes_by_name:
            raise ValueError(
                f"record contains two different probes with the same name, {probe.name!r}. "
                "Rename one of them."
            )
        probes_by_name[probe.name] = probe
    return RecordOptions(
        visits="visits" in items,
        switches="switches" in items,
        policy="policy" in items,
        probes=tuple(probes_by_name[name] for name in sorted(probes_by_name)),
    )


def evaluate_probes(
    probes: Iterable[Probe], hook: Hook, inputs: ProbeInputs, *arguments: Array
) -> dict[str, Array | None]:
    """Call one function of each probe, and validate and merge the outputs.

    Args:
        probes: the probes. Those without the function are skipped.
        hook: the name of the function.
        inputs: its first argument.
        *arguments: its other arguments: the action, for "per_visit".

    Returns:
        The outputs as float64: arrays (H, S, A) for "final", and otherwise scalars.

    Raises:
        TypeError: if a function does not return a mapping.
        ValueError: if an output has the wrong shape, or the same name as another.
    """
    expected_shape = inputs.visits.shape if hook == "final" else ()
    all_outputs: dict[str, Array | None] = {}
    for probe in probes:
        function = getattr(probe, hook)
        if function is None:
            continue
        outputs = function(inputs, *arguments)
        if not isinstance(outputs, Mapping):
            raise TypeError(
                f"Probe {probe.name!r}: {hook} must return a dict of values, "
                f"not {type(outputs).__name__}."
            )
        for name, value in as_float64(dict(outputs)).items():
            if value is not None and value.shape != expected_shape:
                raise ValueError(
                    f"Probe {probe.name!r}: the output {name!r} of {hook} must have the shape "
                    f"{expected_shape}, not {value.shape}."
                )
            if name in all_outputs:
                raise ValueError(
                    f"Probe {probe.name!r}: the output name {name!r} is already in use. Rename it."
                )
            all_outputs[name] = value
    return all_outputs


def _count_visits_by_optimality(tables: ProbeInputs) -> ProbeOutputs:
    return {
        "suboptimal_visits": jnp.where(tables.gap > 0, tables.visits, 0).sum(),
        "optimal_visits": jnp.where(tables.gap > 0, 0, tables.visits).sum(),
    }


def _compute_estimation_error(row: ProbeInputs, a: Array) -> ProbeOutputs:
    """Return Q - Q*, or for an agent that eliminates actions, U - L in an undecided state."""
    if row.upper is None:
        return {"estimation_error": None}
    if row.candidate is None or row.lower is None:
        return {"estimation_error": row.upper[a] - row.optimal_q[a]}
    is_undecided = row.candidate.sum() > 1
    return {"estimation_error": jnp.where(is_undecided, row.upper[a] - row.lower[a], 0)}


def _mask_unavailable(mask: Array, tables: ProbeInputs) -> Array:
    return mask if tables.available is None else mask & tables.available


def _find_violations(tables: ProbeInputs) -> Array | None:
    """Return a mask of the available actions for which L <= Q* <= U is false."""
    if tables.upper is None:
        return None
    is_violated = tables.upper < tables.optimal_q - _VIOLATION_TOLERANCE
    if tables.lower is not None:
        is_violated |= tables.lower > tables.optimal_q + _VIOLATION_TOLERANCE
    return _mask_unavailable(is_violated, tables)


def _count_violations(tables: ProbeInputs) -> ProbeOutputs:
    is_violated = _find_violations(tables)
    return {"violations": None if is_violated is None else is_violated.sum()}


def _detect_violating_visit(row: ProbeInputs, a: Array) -> ProbeOutputs:
    """Return whether the bounds of any action of the visited state are violated."""
    is_violated = _find_violations(row)
    return {"violating_visits": None if is_violated is None else is_violated.any()}


def _count_eliminated_optimal_actions(tables: ProbeInputs) -> ProbeOutputs:
    if tables.candidate is None:
        return {"wrongly_dropped": None}
    is_optimal_and_eliminated = ~tables.candidate & (tables.gap == 0)
    return {"wrongly_dropped": _mask_unavailable(is_optimal_and_eliminated, tables).sum()}


def _compute_decided_fraction(tables: ProbeInputs) -> ProbeOutputs:
    """Return the fraction of the reachable states that have exactly one candidate."""
    if tables.candidate is None:
        return {"decided": None}
    is_reachable = tables.reachable[..., 0]
    is_decided = tables.candidate.sum(axis=-1) == 1
    return {"decided": (is_reachable & is_decided).sum() / is_reachable.sum()}


def _get_suboptimality(tables: ProbeInputs) -> ProbeOutputs:
    return {"suboptimality": tables.suboptimality}


def _get_rounds(tables: ProbeInputs) -> ProbeOutputs:
    return {"rounds": tables.rounds}


def _get_estimate_tables(tables: ProbeInputs) -> ProbeOutputs:
    return {"upper": tables.upper, "lower": tables.lower, "candidate": tables.candidate}


def _get_scalar_quantities(tables: ProbeInputs) -> ProbeOutputs:
    quantities = tables.quantities or {}
    return {name: value for name, value in quantities.items() if jnp.ndim(value) == 0}


def _get_array_quantities(tables: ProbeInputs) -> ProbeOutputs:
    """Return the agent's quantities of shape (H, S) or (H, S, A), broadcast to (H, S, A)."""
    quantities = tables.quantities or {}
    return {
        name: jnp.broadcast_to(jnp.atleast_3d(value), tables.visits.shape)
        for name, value in quantities.items()
        if jnp.ndim(value) > 0
    }


# The built-in probes, which `record=` accepts by name.
BUILT_IN_PROBES = {
    probe.name: probe
    for probe in [
        Probe("visit_split", over_time=_count_visits_by_optimality),
        Probe("estimation_error", per_visit=_compute_estimation_error),
        Probe("violations", over_time=_count_violations, per_visit=_detect_violating_visit),
        Probe("wrongly_dropped", over_time=_count_eliminated_optimal_actions),
        Probe("decided", over_time=_compute_decided_fraction),
        Probe("suboptimality", over_time=_get_suboptimality),
        Probe("rounds", over_time=_get_rounds),
        Probe("tables", final=_get_estimate_tables),
        Probe("quantities", over_time=_get_scalar_quantities, final=_get_array_quantities),
    ]
}
