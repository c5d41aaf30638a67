"""The tables of a `StepAgent`, and the order in which a visit applies its methods to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.array_ops import contains_nan, mask_scores
from qgap_jax.agents.base import PyTree, Step, StepAgent, Task, Visit, as_float64
from qgap_jax.agents.bounds import find_bounds
from qgap_jax.agents.ties import select_greedy_action
from qgap_jax.lane.indexing import Index, gather_tables, make_indices, scatter_tables, select_tree
from qgap_jax.lane.round_tables import RoundTables
from qgap_jax.lane.state import ErrorFlag

# The named scope of the maxima over a row of scores. A NaN score stops the lane, so the compiler
# need not propagate NaNs through these maxima.
WITHOUT_NAN_SCOPE = "scores without NaN"


class AgentTables(NamedTuple):
    """The state of a `StepAgent`. A *row* is the slice for one (h, s), without the axes (H, S).

    The field names are keys in checkpoints, and must not change.

    Attributes:
        entries: the agent's entry for each (h, s, a), a pytree of arrays (H, S, A, ...).
        memory: the agent's memory for each (h, s), a pytree of arrays (H, S, ...), or None.
        value: the value of each (h, s), a pytree of arrays (H, S, ...).
        policy: the action to take, (H, S) int32.
        candidates: whether an action is available and not eliminated, (H, S, A) bool. None if all
            actions are available and the agent eliminates none.
        decided: whether exactly one candidate remains, (H, S) bool. None if `candidates` is None.
        round: what the clients have accumulated. None unless the agent is a `FederatedAgent`.
    """

    entries: PyTree
    memory: PyTree
    value: PyTree
    policy: Array
    candidates: Array | None = None
    decided: Array | None = None
    round: RoundTables | None = None


class TableUpdate(NamedTuple):
    """The change that one visit to (h, s, a) makes to `AgentTables`. The flags are scalars.

    Attributes:
        entry: the new entry of (h, s, a).
        row: the new row of (h, s), with `entries=None`.
        should_update: whether to write `entry` and `row`. None if always.
        has_eliminated: whether the candidates of (h, s) change. None if never.
        has_switched: whether the action of (h, s) changes.
        has_nan: whether the agent computed a NaN.
    """

    entry: PyTree
    row: AgentTables
    should_update: Array | None
    has_eliminated: Array | None
    has_switched: Array
    has_nan: Array


def initialize_tables(
    agent: StepAgent,
    step: Step,
    available: Array | None,
    tie_keys: Array | None,
    entries: PyTree = None,
) -> tuple[AgentTables, Array]:
    """Compute the row of one state before any visit.

    Args:
        agent: the agent.
        step: the state's step.
        available: which actions are available, (A,) bool. None if all are.
        tie_keys: the order in which actions win ties, (A,). None if the lowest index wins.
        entries: the initial entries, arrays (A, ...). By default `agent.start(step)` for all.

    Returns:
        The row, and its `ErrorFlag` bits, () int32.
    """
    if entries is None:
        entries = jax.tree.map(
            lambda field: jnp.broadcast_to(field, (step.actions, *field.shape)),
            as_float64(agent.start(step)),
        )
    eliminates = eliminates_actions(agent, step)
    candidates = available
    if candidates is None and eliminates:
        candidates = jnp.ones(step.actions, bool)
    decided = None if candidates is None else candidates.sum() == 1
    memory = as_float64(agent.start_memory(step))
    row, _ = _compute_row(agent, step, entries, candidates, decided, tie_keys)
    row = row._replace(entries=entries, memory=memory)

    has_nan = jax.vmap(lambda entry: _has_nan(agent, entry, row))(entries).any()
    error_flags = jnp.where(has_nan, ErrorFlag.NAN.value, jnp.int32(0))
    if eliminates:
        bounds = find_bounds(_compute_initial_estimate(agent, step))
        is_swapped = bounds["upper"] < bounds.get("lower", -jnp.inf)
        error_flags |= jnp.where(is_swapped, ErrorFlag.SWAPPED_BOUNDS.value, jnp.int32(0))
    return row, error_flags


def compute_update(
    agent: StepAgent,
    step: Step,
    tables: AgentTables,
    h: Index,
    visit: Visit,
    tie_keys: Array | None,
) -> TableUpdate:
    """Update the visited entry, and then its state's value, candidates, action and memory.

    Args:
        agent: the agent.
        step: the step of the visit, as the agent sees it.
        tables: the lane's complete tables.
        h: the index of that step, counted from 0.
        visit: the visit to learn from.
        tie_keys: the order in which the visited state's actions win ties, (A,), or None.

    Returns:
        The input of `apply_update`.
    """
    old_row = gather_tables(tables, h, visit.state)
    old_entry = gather_tables(old_row.entries, visit.action)
    entry = as_float64(agent.learn(old_entry, visit, step))
    row, has_eliminated = _recompute_row(agent, step, old_row, visit.action, entry, tie_keys)
    should_reselect = agent.reconsiders(entry, visit, step)
    if should_reselect is not None:
        if has_eliminated is not None:  # the previous action may no longer be a candidate
            should_reselect = should_reselect | has_eliminated
        row = row._replace(policy=select_tree(should_reselect, row.policy, old_row.policy))
    row = row._replace(memory=as_float64(agent.remember(old_row.memory, row.value, visit, step)))

    should_update = agent.learns(visit, step)
    return _make_update(agent, old_row, entry, row, should_update, has_eliminated)


def replace_entry(
    agent: StepAgent,
    step: Step,
    old_row: AgentTables,
    a: Array,
    entry: PyTree,
    tie_keys: Array | None,
    should_update: Array,
) -> TableUpdate:
    """Return the update that sets the entry of action `a`, for an agent that has no memory."""
    row, has_eliminated = _recompute_row(agent, step, old_row, a, entry, tie_keys)
    return _make_update(agent, old_row, entry, row, should_update, has_eliminated)


def _recompute_row(
    agent: StepAgent,
    step: Step,
    old_row: AgentTables,
    a: Array,
    entry: PyTree,
    tie_keys: Array | None,
) -> tuple[AgentTables, Array | None]:
    """Apply `_compute_row` to `old_row` with `entry` at action `a`."""
    is_taken = make_indices(step.actions) == a

    def insert_field(fields: Array, field: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_taken, range(1, fields.ndim)), field, fields)

    entries = jax.tree.map(insert_field, old_row.entries, entry)
    return _compute_row(agent, step, entries, old_row.candidates, old_row.decided, tie_keys)


def _make_update(
    agent: StepAgent,
    old_row: AgentTables,
    entry: PyTree,
    row: AgentTables,
    should_update: Array | None,
    has_eliminated: Array | None,
) -> TableUpdate:
    """Return the update from `old_row` to `row`, whose flags are false unless `should_update`."""
    has_switched = row.policy != old_row.policy
    has_nan = _has_nan(agent, entry, row)
    if should_update is not None:
        if has_eliminated is not None:
            has_eliminated = should_update & has_eliminated
        has_switched = should_update & has_switched
        has_nan = should_update & has_nan
    return TableUpdate(
        entry=entry,
        row=row,
        should_update=should_update,
        has_eliminated=has_eliminated,
        has_switched=has_switched,
        has_nan=has_nan,
    )


def apply_update(
    tables: AgentTables, update: TableUpdate, h: Index, s: Array, a: Array
) -> AgentTables:
    """Return `tables` with `update` scattered at (h, s, a), which are scalars or arrays (H,)."""
    row = update.row
    tables = tables._replace(
        entries=scatter_tables(tables.entries, update.entry, h, s, a, mask=update.should_update),
        memory=scatter_tables(tables.memory, row.memory, h, s, mask=update.should_update),
        value=scatter_tables(tables.value, row.value, h, s, mask=update.should_update),
        policy=scatter_tables(tables.policy, row.policy, h, s, mask=update.should_update),
    )
    has_eliminated = update.has_eliminated
    if has_eliminated is None:
        return tables
    return tables._replace(
        candidates=scatter_tables(tables.candidates, row.candidates, h, s, mask=has_eliminated),
        decided=scatter_tables(tables.decided, row.decided, h, s, mask=has_eliminated),
    )


def is_decided(tables: AgentTables, h: Index, s: Array) -> Array:
    """Return whether (h, s) has exactly one candidate action."""
    if tables.decided is None:
        action_count = jax.tree.leaves(tables.entries)[0].shape[2]
        return jnp.bool(action_count == 1)
    return gather_tables(tables.decided, h, s)


def eliminates_actions(agent: StepAgent, task: Task) -> bool:
    """Return whether the agent's `threshold` returns a value, as opposed to None."""
    threshold = jax.eval_shape(lambda: agent.threshold(_compute_example_value(agent, task)))
    return threshold is not None


def skips_decided_states(agent: StepAgent, task: Task) -> bool:
    """Return whether the agent's `through_decided` returns a value, as opposed to None."""
    bootstrap_value = jax.eval_shape(
        lambda: agent.through_decided(jnp.float64(0), _compute_example_value(agent, task))
    )
    return bootstrap_value is not None


def validate_entries(entries: PyTree, agent: StepAgent, task: Task) -> PyTree:
    """Validate the `entries` argument of `Lane.init`.

    Args:
        entries: a pytree of arrays (H, S, A, ...), or None.
        agent: the agent, whose `start` defines the structure and the trailing axes.
        task: the source of (H, S, A).

    Returns:
        `entries` as float64, or None.

    Raises:
        ValueError: if the structure or a shape differs from the agent's.
    """
    if entries is None:
        return None
    entries = as_float64(entries)
    initial_entry = as_float64(agent.start(task.get_step(jnp.float64(1))))
    # The shapes are strings, because tuples would be pytree nodes.
    actual = jax.tree.map(lambda table: str(table.shape), entries)
    expected = jax.tree.map(lambda field: str((*task.shape, *field.shape)), initial_entry)
    if jax.tree.flatten(actual) != jax.tree.flatten(expected):
        raise ValueError(f"entries must have the shapes {expected}, not {actual}")
    return entries


def _compute_row(
    agent: StepAgent,
    step: Step,
    entries: PyTree,
    candidates: Array | None,
    decided: Array | None,
    tie_keys: Array | None,
) -> tuple[AgentTables, Array | None]:
    """Compute a state's value, action and remaining candidates from its entries, (A, ...).

    Returns:
        A row with `entries=None` and `memory=None`, and whether any candidate was eliminated. That
        flag is None if the agent has no `threshold`.
    """
    estimates = as_float64(jax.vmap(agent.estimate)(entries))
    priorities = as_float64(jax.vmap(agent.priority)(entries))

    def make_row(candidates: Array | None, decided: Array | None) -> AgentTables:
        with jax.named_scope(WITHOUT_NAN_SCOPE):
            action = select_greedy_action(priorities, candidates, tie_keys).astype(jnp.int32)
        action = jnp.minimum(action, step.actions - 1)  # in bounds even if priorities are NaN
        max_estimates = jax.tree.map(lambda scores: compute_max(scores, candidates), estimates)
        return AgentTables(
            entries=None,
            memory=None,
            value=as_float64(agent.value(max_estimates, step)),
            policy=action,
            candidates=candidates,
            decided=decided,
        )

    row = make_row(candidates, decided)
    threshold = agent.threshold(row.value)
    if threshold is None:
        return row, None

    assert candidates is not None  # an agent with a threshold always has candidates
    upper = find_bounds(estimates)["upper"]
    # The minimum ensures that the best candidate is never eliminated.
    threshold = jnp.minimum(threshold, compute_max(upper, candidates))
    has_eliminated = compute_max(-upper, candidates) > -threshold  # min(upper) < threshold

    def eliminate_actions(_: AgentTables) -> AgentTables:
        remaining = candidates & ~(upper < threshold)
        return make_row(remaining, remaining.sum() == 1)

    return lax.cond(has_eliminated, eliminate_actions, lambda row: row, row), has_eliminated


def compute_max(scores: Array, candidates: Array | None) -> Array:
    """Return the maximum of `scores`, (A,), over the candidates."""
    with jax.named_scope(WITHOUT_NAN_SCOPE):
        return mask_scores(candidates, scores).max()


def _has_nan(agent: StepAgent, entry: PyTree, row: AgentTables) -> Array:
    """Return whether the agent computes a NaN for `entry`, or for the row of its state."""
    scores = agent.estimate(entry), agent.priority(entry), agent.threshold(row.value)
    return contains_nan((entry, scores, row.value, row.memory))


def _compute_initial_estimate(agent: StepAgent, step: Step) -> PyTree:
    return as_float64(agent.estimate(as_float64(agent.start(step))))


def _compute_example_value(agent: StepAgent, task: Task) -> PyTree:
    """Return a pytree with the structure and shapes of one state's value."""
    step = task.get_step(jnp.float64(1))
    return as_float64(agent.value(_compute_initial_estimate(agent, step), step))
