"""The tables of a `PlanningAgent`, and how visits and refreshes change them.

A table with the leading axis L has one *layer* for each step, or a single one if the steps are
pooled. The field names are keys in checkpoints, and must not change.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.array_ops import contains_nan
from qgap_jax.agents.base import PyTree, Step, Task, Visit, as_float64
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.lane.indexing import Index, gather_tables, scatter_tables


class PairStatistics(NamedTuple):
    """What has been learnt about each state and action, apart from its next states.

    Attributes:
        entries: the agent's entries, a pytree of arrays (L, S, A, ...).
        count: n, the number of visits that they contain, (L, S, A).
        inverse_count: 1 / n, and 1 where n = 0, (L, S, A).
    """

    entries: PyTree
    count: Array  # type: ignore[assignment]  # shadows `tuple.count`
    inverse_count: Array


class EmpiricalModel(NamedTuple):
    """What has been learnt from a set of visits.

    Attributes:
        pairs: the statistics of each state and action.
        transitions: the number of transitions to each next state, (L, S, A, S).
    """

    pairs: PairStatistics
    transitions: Array


class PlanningTables(NamedTuple):
    """The state of a `PlanningAgent`.

    Attributes:
        observed: the model that each visit updates.
        refreshed: the copy that the agent plans on. None unless it defines `refreshes`.
        pooled_visits: the visits at all steps, (1, S, A). None unless the steps are pooled.
        q: the results of `backup` in the last plan, a pytree of arrays (H, S, A).
        policy: the action to take, (H, S) int32.
        candidates: whether an action is available, (H, S, A) bool. None if all are.
    """

    observed: EmpiricalModel
    refreshed: EmpiricalModel | None
    pooled_visits: Array | None
    q: PyTree
    policy: Array
    candidates: Array | None

    @property
    def planning_model(self) -> EmpiricalModel:
        """The model that `backup` reads."""
        return self.observed if self.refreshed is None else self.refreshed


class ModelUpdate(NamedTuple):
    """The change that one visit to (h, s, a) makes to `PlanningTables`. All arrays are scalars.

    Attributes:
        pair: the new statistics of the state and action.
        transition_count: the new count of the observed next state.
        pooled_visits: the new count of visits at all steps, or None.
        should_refresh: the result of the agent's `refreshes`.
        has_nan: whether the agent computed a NaN.
    """

    pair: PairStatistics
    transition_count: Array
    pooled_visits: Array | None
    should_refresh: Array | None
    has_nan: Array


def get_layer(agent: PlanningAgent, h: Index) -> Index:
    """Return the layer that contains the statistics of step h."""
    return jnp.int32(0) if agent.pooled else h


def make_unvisited_pair(agent: PlanningAgent, task: Task) -> PairStatistics:
    """Return the statistics of one state and action without visits."""
    return as_float64(PairStatistics(agent.start(task), jnp.float64(0), jnp.float64(1)))


def defines_refreshes(agent: PlanningAgent, task: Task, key: Array) -> bool:
    """Return whether the agent's `refreshes` returns a value, as opposed to None."""

    def call_refreshes() -> Array | None:
        one = jnp.float64(1)
        zero = jnp.int32(0)
        visit = Visit(
            one, one, None, jnp.bool(False), zero, zero, zero, key=key, episode=jnp.int64(0)
        )
        return agent.refreshes(make_unvisited_pair(agent, task).entries, visit, task.get_step(one))

    return jax.eval_shape(call_refreshes) is not None


def compute_update(
    agent: PlanningAgent, step: Step, tables: PlanningTables, h: Index, visit: Visit
) -> ModelUpdate:
    """Add one visit to the observed model.

    Args:
        agent: the agent.
        step: the step of the visit, as the agent sees it.
        tables: the lane's complete tables.
        h: the index of that step, counted from 0.
        visit: the visit to learn from, with the count of step h alone.

    Returns:
        The input of `apply_update`.
    """
    index = (get_layer(agent, h), visit.state, visit.action)
    pooled_visits = None
    if tables.pooled_visits is not None:
        pooled_visits = gather_tables(tables.pooled_visits, *index) + 1
        visit = visit._replace(count=pooled_visits)
    old_pair = gather_tables(tables.observed.pairs, *index)
    count = old_pair.count + 1 if agent.restarts() else visit.count
    entry = as_float64(agent.learn(old_pair.entries, visit, step))
    return ModelUpdate(
        pair=PairStatistics(entries=entry, count=count, inverse_count=1 / count),
        transition_count=gather_tables(tables.observed.transitions, *index, visit.next_state) + 1,
        pooled_visits=pooled_visits,
        should_refresh=agent.refreshes(entry, visit, step),
        has_nan=contains_nan(entry),
    )


def apply_update(
    tables: PlanningTables, update: ModelUpdate, layer: Index, s: Array, a: Array, next_s: Array
) -> PlanningTables:
    """Return `tables` with `update` scattered at indices that are scalars, or distinct (H,)."""
    pairs, transitions = tables.observed
    observed = EmpiricalModel(
        pairs=scatter_tables(pairs, update.pair, layer, s, a),
        transitions=scatter_tables(transitions, update.transition_count, layer, s, a, next_s),
    )
    pooled_visits = scatter_tables(tables.pooled_visits, update.pooled_visits, layer, s, a)
    return tables._replace(observed=observed, pooled_visits=pooled_visits)


def refresh_field(
    agent: PlanningAgent,
    tables: PlanningTables,
    field: str,
    initial_value: PyTree,
    index: tuple[Index, ...],
    should_refresh: Array,
) -> PlanningTables:
    """Copy part of the observed model into the refreshed one, and restart it if the agent does.

    Args:
        agent: an agent that defines `refreshes`.
        tables: the lane's complete tables.
        field: the field of `EmpiricalModel` to copy. Copy "transitions" before "pairs".
        initial_value: the field's value at `index` without visits.
        index: the layer, the state and the action, and then any further indices.
        should_refresh: whether to change anything, () bool.

    Returns:
        The updated tables.
    """
    assert tables.refreshed is not None
    # Pooled steps can request a second refresh in one episode, which would copy a restarted model.
    mask = should_refresh & (gather_tables(tables.observed.pairs.count, *index[:3]) > 0)

    def write_field(model: EmpiricalModel, value: PyTree) -> EmpiricalModel:
        updated = scatter_tables(getattr(model, field), value, *index, mask=mask)
        return model._replace(**{field: updated})

    observed = tables.observed
    refreshed = write_field(tables.refreshed, gather_tables(getattr(observed, field), *index))
    if agent.restarts():
        observed = write_field(observed, initial_value)
    return tables._replace(observed=observed, refreshed=refreshed)
