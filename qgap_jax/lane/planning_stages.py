"""The stages that follow the update of a `PlanningAgent`, and their reference schedule.

In the order of `PlanningStages.plan_after_episode`, they are:

    refresh_transitions   for each step and next state   if the agent defines `refreshes`
    refresh_pair          for each step, after that step's `refresh_transitions`
    compute_q             for each state and action      for each step, from the last
    select_action         for each state, after that step's `compute_q`

The last two also run once before the first episode. In them, `state.episode` is the number of
completed episodes.
"""

import functools
import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents import draws
from qgap_jax.agents.array_ops import broadcast_tree, contains_nan
from qgap_jax.agents.base import PyTree, as_float64
from qgap_jax.agents.planning import BackwardInductionAgent, PairModel, PlanningAgent
from qgap_jax.agents.ties import select_greedy_action
from qgap_jax.lane import agent_tables, planning_tables, prng
from qgap_jax.lane.indexing import Index, gather_tables, make_indices
from qgap_jax.lane.planning_tables import EmpiricalModel, PairStatistics, PlanningTables
from qgap_jax.lane.prng import StreamId
from qgap_jax.lane.stages import LaneStages
from qgap_jax.lane.state import Accumulators, ErrorFlag, LaneState, Transition
from qgap_jax.utils import jax_compat


class Selection(NamedTuple):
    """The plan at one state. All arrays are scalars.

    Attributes:
        action: the action to take, int32.
        value: the state's value.
        error_flags: `ErrorFlag` bits, int32.
        switch_count: 1.0 if the action has changed, and otherwise 0.0. None unless switching costs
            are recorded.
    """

    action: Array
    value: PyTree
    error_flags: Array
    switch_count: Array | None


class PlanningStages(LaneStages):
    """The single-state functions of a lane whose agent is a `PlanningAgent`."""

    @property
    def planning_agent(self) -> PlanningAgent:
        """The agent, with the type that these stages require."""
        return cast(PlanningAgent, self.agent)

    @property
    def defines_refreshes(self) -> bool:
        """Whether the agent is a `PlanningAgent` that plans only after some episodes."""
        if not isinstance(self.agent, PlanningAgent):
            return False
        key = prng.make_jax_key(jnp.uint64(0), self.config.threefry)
        return planning_tables.defines_refreshes(self.agent, self.task, key)

    # The stages.

    def make_unvisited_row(self) -> PairStatistics:
        """Return the statistics of one state before any visit, arrays (A, ...)."""
        pair = planning_tables.make_unvisited_pair(self.planning_agent, self.task)
        return broadcast_tree(pair, (self.task.actions,))

    def refresh_transitions(
        self,
        state: LaneState,
        accumulators: Accumulators,
        h: Array,
        transition: Transition,
        *next_state: Array,
    ) -> LaneState:
        """Refresh the count of `next_state`, or of all next states, for the visit of step h."""
        zeros = jnp.zeros(() if next_state else self.task.states)
        return self._refresh_field(
            state, accumulators, h, transition, "transitions", zeros, *next_state
        )

    def refresh_pair(
        self, state: LaneState, accumulators: Accumulators, h: Array, transition: Transition
    ) -> tuple[Accumulators, LaneState]:
        """Refresh the statistics for the visit of step h, and clear its request."""
        pair = planning_tables.make_unvisited_pair(self.planning_agent, self.task)
        state = self._refresh_field(state, accumulators, h, transition, "pairs", pair)
        return accumulators._replace(refreshes=jnp.bool(False)), state

    def compute_q(
        self,
        state: LaneState,
        h: Array,
        next_values: PyTree | None,
        pair: Array,
        model: EmpiricalModel,
    ) -> PyTree:
        """Apply the agent's `backup` to one state and action.

        Args:
            state: the lane's state, whose tables are not read.
            h: the step.
            next_values: the values of step h + 1, arrays (S,). None at the last step.
            pair: a S + s, for the state s and the action a.
            model: the slice of the planning model at this layer, state and action.

        Returns:
            The new element of `PlanningTables.q`.
        """
        agent = self.planning_agent
        is_terminal = next_values is None
        if is_terminal:
            next_values = broadcast_tree(self.get_terminal_value(), (self.task.states,))

        plan_key = _make_plan_key(state)
        pair_index = self._flatten_index(planning_tables.get_layer(agent, h), pair)

        def make_pair_key(purpose: int) -> Array:
            bits = prng.splitmix64(prng.fold_in(plan_key, purpose), pair_index)
            return prng.make_jax_key(bits, self.config.threefry)

        pair_model = PairModel(
            count=model.pairs.count,
            inverse_count=model.pairs.inverse_count,
            transition_counts=model.transitions,
            next_values=next_values,
            is_terminal=is_terminal,
            normal=self.sample_normal(state, h, pair),
            key=make_pair_key(0),
            block_key=make_pair_key(1),
        )
        return as_float64(agent.backup(model.pairs.entries, pair_model, self._make_step(h)))

    def sample_normal(self, state: LaneState, h: Array, pair: Array) -> Array:
        """Return the `PairModel.normal` of a step and pair: an element of an array (H, A, S)."""
        read_bits = functools.partial(prng.get_random_word, _make_plan_key(state))
        index = self._flatten_index(h, pair)
        return draws.get_normal_element(read_bits, index, math.prod(self.task.shape))

    def sample_normal_pair(self, state: LaneState, index: Array) -> list[Array]:
        """Return element `index` of each half of that array, when it is flattened."""
        read_bits = functools.partial(prng.get_random_word, _make_plan_key(state))
        return draws.get_normal_pair(read_bits, jnp.uint64(index), math.prod(self.task.shape))

    def select_action(
        self,
        state: LaneState,
        h: Array,
        q: PyTree,
        candidates: Array | None,
        tie_keys: Array | None,
        old_action: Array,
    ) -> Selection:
        """Compute one state's action and value from its Q-values.

        Args:
            state: the lane's state, whose tables are not read.
            h: the step.
            q: the state's results of `compute_q`, arrays (A,).
            candidates: which actions are available, (A,) bool. None if all are.
            tie_keys: the order in which actions win ties, (A,). None if the lowest index wins.
            old_action: the state's action in the previous plan.

        Returns:
            The plan at this state.
        """
        agent = cast(BackwardInductionAgent, self.agent)
        priorities = as_float64(jax.vmap(agent.priority)(q))
        with jax.named_scope(agent_tables.WITHOUT_NAN_SCOPE):
            action = select_greedy_action(priorities, candidates, tie_keys).astype(jnp.int32)
        action = jnp.minimum(action, self.task.actions - 1)  # in bounds even if priorities are NaN
        if len(jax.tree.leaves(q)) == 1:
            best = jax.tree.map(lambda scores: agent_tables.compute_max(scores, candidates), q)
        else:
            best = jax.tree.map(lambda scores: _select_element(scores, action), q)
        value = as_float64(agent.value(best, self._make_step(h)))

        has_nan = contains_nan((priorities, value))
        switch_count = None
        if self.config.record_options.switches:
            switch_count = ((action != old_action) & (state.episode > 0)).astype(jnp.float64)
        return Selection(
            action=action,
            value=value,
            error_flags=jnp.where(has_nan, ErrorFlag.NAN.value, jnp.int32(0)),
            switch_count=switch_count,
        )

    def get_terminal_value(self) -> PyTree:
        """Return the value of one state after the last step."""
        has_terminal = isinstance(self.agent, PlanningAgent)
        return as_float64(self.planning_agent.terminal(self.task) if has_terminal else 0.0)

    # The reference schedule.

    def make_unvisited_tables(self, instance: Array) -> PlanningTables:
        """Return the tables before any visit, in which `q` is None until the first plan."""
        horizon, state_count, action_count = self.task.shape
        is_pooled = self.planning_agent.pooled
        layer_count = 1 if is_pooled else horizon
        model = EmpiricalModel(
            pairs=broadcast_tree(
                self.bind_stage(self.make_unvisited_row)(), (layer_count, state_count)
            ),
            transitions=jnp.zeros((layer_count, state_count, action_count, state_count)),
        )
        return PlanningTables(
            observed=model,
            refreshed=model if self.defines_refreshes else None,
            pooled_visits=model.pairs.count if is_pooled else None,
            q=None,
            policy=jnp.zeros((horizon, state_count), jnp.int32),
            candidates=self.environment.get_instance_table(self.environment.available, instance),
        )

    def plan_after_episode(self, state: LaneState, transitions: Transition) -> LaneState:
        """Refresh the models of the episode's `transitions`, (H,), and plan, if the agent does."""
        refresh_requests = state.tally.refreshes
        if refresh_requests is None:
            return self.compute_plan(state)
        state = jax_compat.cast_varying_like(state, state)  # as both branches must return

        def refresh_step(
            tables: PlanningTables, inputs: tuple[Accumulators, Array, Transition]
        ) -> tuple[PlanningTables, Accumulators]:
            step_state = self.refresh_transitions(state._replace(agent=tables), *inputs)
            accumulators, step_state = self.refresh_pair(step_state, *inputs)
            return step_state.agent, accumulators

        def refresh_and_plan() -> LaneState:
            inputs = (state.tally, make_indices(self.task.horizon), transitions)
            tables, tally = lax.scan(self.round_exactly(refresh_step), state.agent, inputs)
            planned_state = self.compute_plan(state._replace(agent=tables, tally=tally))
            return jax_compat.cast_varying_like(planned_state, state)

        return lax.cond(refresh_requests.any(), refresh_and_plan, lambda: state)

    def compute_plan(self, state: LaneState) -> LaneState:
        """Return `state` with the Q-values and the policy of backward induction."""
        tables: PlanningTables = state.agent
        horizon, state_count, action_count = self.task.shape
        pairs = make_indices(action_count * state_count).reshape(action_count, state_count).T

        def solve_step(next_values: PyTree | None, h: Array) -> tuple[PyTree, PyTree]:
            layer = planning_tables.get_layer(self.planning_agent, h)
            # Exact rounding would make XLA take several times as long to compile and run a backup.
            backup = functools.partial(self.compute_q, state, h, next_values)
            compute_q = self.round_exactly(backup, only_divisions=True)
            q = jax.vmap(jax.vmap(compute_q))(pairs, gather_tables(tables.planning_model, layer))
            selection = self._select_actions(state, h, q)
            outputs = (selection.value, (q, selection._replace(value=None)))
            return jax_compat.cast_varying_like(outputs, state)

        last_values, last_outputs = solve_step(None, jnp.int32(horizon - 1))
        _, outputs = lax.scan(solve_step, last_values, make_indices(horizon - 1), reverse=True)
        q, selection = jax.tree.map(
            lambda earlier, last: jnp.concatenate([earlier, last[None]]), outputs, last_outputs
        )
        return self._store_plan(state, q, selection)

    def _select_actions(self, state: LaneState, h: Array, q: PyTree) -> Selection:
        """Apply `select_action` to all states of step h, given its Q-values, arrays (S, A)."""
        rows = gather_tables((state.agent.candidates, state.tie_keys, state.agent.policy), h)
        return jax.vmap(self.bind_stage(self.select_action, state, h))(q, *rows)

    def _store_plan(self, state: LaneState, q: PyTree, selection: Selection) -> LaneState:
        """Return `state` with the Q-values, arrays (H, S, A), and the selections, (H, S)."""
        tally = state.tally._replace(
            faults=state.tally.faults | jnp.bitwise_or.reduce(selection.error_flags, axis=1),
            changed=jax.tree.map(lambda counts: counts.sum(axis=1), selection.switch_count),
        )
        return state._replace(agent=state.agent._replace(q=q, policy=selection.action), tally=tally)

    def _flatten_index(self, layer: Index, pair: Array) -> Array:
        """Return the index of (layer, a, s) in an array (H, A, S), as uint64."""
        return jnp.uint64(layer) * (self.task.actions * self.task.states) + jnp.uint64(pair)

    def _refresh_field(
        self,
        state: LaneState,
        accumulators: Accumulators,
        h: Array,
        transition: Transition,
        field: str,
        initial_value: PyTree,
        *inner_index: Array,
    ) -> LaneState:
        agent = self.planning_agent
        assert accumulators.refreshes is not None
        layer = planning_tables.get_layer(agent, h)
        index = (layer, transition.state, transition.action, *inner_index)
        tables = planning_tables.refresh_field(
            agent, state.agent, field, initial_value, index, accumulators.refreshes
        )
        return state._replace(agent=tables)


def _make_plan_key(state: LaneState) -> Array:
    return prng.generate_bits(state.stream, StreamId.AGENT, 0, state.episode)


def _select_element(values: Array, index: Array) -> Array:
    """Return `values[index]` by comparisons, which a kernel can vectorise over states."""
    index = index.astype(jnp.int64)  # as wide as the values, so that vectors share their masks
    element = values[0]
    for i in range(1, len(values)):
        element = jnp.where(index == i, values[i], element)
    return element
