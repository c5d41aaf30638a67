"""Computes the recorded values of a lane from its state. Recording never affects the episodes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.lane import probe_inputs, probes
from qgap_jax.lane.stages import LaneStages
from qgap_jax.lane.state import LaneState
from qgap_jax.utils import jax_compat

Records = dict[str, Array | None]  # None marks a value that does not apply to the agent


def compute_totals(state: LaneState) -> dict[str, Array]:
    """Return the cumulative regret and, if they are recorded, the switching costs, as scalars."""

    def sum_sequentially(values: Array) -> Array:
        # XLA's order of summation in `sum` would depend on the batch size.
        zero = jax_compat.cast_varying_like(jnp.float64(0), values)
        total, _ = lax.scan(lambda total, value: (total + value, None), zero, values)
        return total

    return jax.tree.map(sum_sequentially, state.tally.totals)


def compute_probe_curves(lane: LaneStages, state: LaneState) -> Records:
    """Return the scalar outputs of the lane's `over_time` probes at `state`."""
    if not lane.config.record_options.probes:
        return {}
    return _evaluate_table_probes(lane, state, "over_time")


def compute_final_tables(lane: LaneStages, state: LaneState) -> Records:
    """Compute the tables that are recorded at the end of a run.

    Args:
        lane: the lane.
        state: its final state.

    Returns:
        The outputs of the `final` probes and the sums of the `per_visit` probes, each (H, S, A),
        and "policy", (H, S), if it is recorded.

    Raises:
        ValueError: if two of these have the same name.
    """
    records: Records = {}
    if lane.config.record_options.policy:
        records["policy"] = lane.compute_policy(state)
    if not lane.config.record_options.probes:
        return records

    # `state.sums` omits the outputs that do not apply to the agent, which are recorded as None.
    zero = jnp.int32(0)
    visit_sums = dict.fromkeys(lane.evaluate_visit_probes(state, zero, zero, zero)) | state.sums
    final_outputs = _evaluate_table_probes(lane, state, "final")
    for name, table in [*visit_sums.items(), *final_outputs.items()]:
        if name in records:
            raise ValueError(f"The probe output {name!r} is already in use. Rename it.")
        records[name] = table
    return records


def _evaluate_table_probes(lane: LaneStages, state: LaneState, hook: probes.Hook) -> Records:
    """Evaluate one function of all the lane's probes on its complete tables."""

    def evaluate_probes() -> Records:
        tables = probe_inputs.get_tables(lane, state)
        return probes.evaluate_probes(lane.config.record_options.probes, hook, tables)

    return lane.round_exactly(evaluate_probes)()
