"""The stages of an episode: functions of a single step, which each backend schedules itself.

`Lane.episode` is the reference schedule. In its order, the stages are:

    reset_episode               once
    sample_noise                for each step, in any order
    step_environment            for each step, from the first
    propagate_bootstrap_value   for each step, from the last, if the agent skips decided states
    compute_suboptimality       for each step and state, from the last step, if regret="policy"
    compute_step_result         for each step, in any order unless the steps are pooled
    apply_step_result           for each step, after the results that read that step's tables

Those that only follow or evaluate the policy are in `rollout_stages`, and `planning_stages`,
`linear_stages` and `federated_stages` have the further stages of those kinds of agent.

In every stage, `state` is the lane's state at the start of the episode, and h, s and a are int32
scalars that count from 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import PyTree, StepAgent, Visit, as_float64
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.agents.ties import make_tie_keys
from qgap_jax.lane import (
    agent_tables,
    planning_tables,
    prng,
    probe_inputs,
    probes,
    regret,
    round_tables,
)
from qgap_jax.lane.agent_tables import AgentTables, TableUpdate
from qgap_jax.lane.environment import gather_at_step
from qgap_jax.lane.indexing import gather_tables, scatter_tables, select_tree
from qgap_jax.lane.linear_tables import Sample
from qgap_jax.lane.planning_tables import ModelUpdate
from qgap_jax.lane.prng import StreamId
from qgap_jax.lane.rollout_stages import RolloutStages
from qgap_jax.lane.round_tables import RoundUpdate
from qgap_jax.lane.state import Accumulators, ErrorFlag, LaneState, Transition

type AgentUpdate = TableUpdate | RoundUpdate | ModelUpdate | Sample


class StepResult(NamedTuple):
    """The contribution of one step to the lane's next state. All arrays are scalars.

    Attributes:
        visit_count: the new count of the visited (h, s, a).
        reward: the normalised reward that the agent receives.
        regret: the step's term of the episode's regret.
        accumulators: the new accumulators of this step.
        sums: the new values of `LaneState.sums` at (h, s, a).
        table_update: the change to the agent's tables. None for an `EpisodeAgent`.
    """

    visit_count: Array
    reward: Array
    regret: Array
    accumulators: Accumulators
    sums: dict[str, Array]
    table_update: AgentUpdate | None


class LaneStages(RolloutStages):
    """The stages of a lane that initialise its tables, and update them after a rollout."""

    def sample_tie_keys(self, lane_key: Array, h: Array, s: Array) -> Array | None:
        """Sample the order in which the actions of (h, s) win ties, (A,). None if ties="first"."""
        if self.config.ties == "first":
            return None
        # The order is the same in every episode, so this stream is indexed by s instead.
        key = prng.generate_bits(lane_key, StreamId.TIES, h, s)
        return make_tie_keys(prng.sample_ranks(key, self.task.actions))

    def initialize_agent_tables(
        self, instance: Array, h: Array, s: Array, tie_keys: Array | None, entries: PyTree = None
    ) -> tuple[AgentTables, Array]:
        """Return a `StepAgent`'s initial row at (h, s), and its `ErrorFlag` bits."""
        assert isinstance(self.agent, StepAgent)
        available = gather_at_step(self.environment.available, instance, h, s)
        step = self._make_step(h)
        row, flags = agent_tables.initialize_tables(self.agent, step, available, tie_keys, entries)
        if isinstance(self.agent, FederatedAgent):
            row = row._replace(round=round_tables.initialize_row(self.agent, step))
        return row, flags

    def get_last_bootstrap_value(self, state: LaneState) -> PyTree:
        """Return the bootstrap value of the last step: zeros, structured as one state's value."""
        return jax.tree.map(lambda table: jnp.zeros(table.shape[2:]), state.agent.value)

    def propagate_bootstrap_value(
        self, state: LaneState, h: Array, transition: Transition, bootstrap_value: PyTree
    ) -> PyTree:
        """Compute the bootstrap value of step h - 1, for an agent that skips decided states.

        Args:
            state: the lane's state.
            h: the step.
            transition: the transition of step h.
            bootstrap_value: the `Visit.next_value` of step h.

        Returns:
            The result of `agent.through_decided` if the visited state is decided, and otherwise
            that state's value.
        """
        assert isinstance(self.agent, StepAgent)
        reward = self._sample_reward(state, h, transition)
        multi_step_value = as_float64(self.agent.through_decided(reward, bootstrap_value))
        state_value = gather_tables(state.agent.value, h, transition.state)
        is_decided = agent_tables.is_decided(state.agent, h, transition.state)
        return select_tree(is_decided, multi_step_value, state_value)

    def compute_step_result(
        self,
        state: LaneState,
        accumulators: Accumulators,
        h: Array,
        transition: Transition,
        bootstrap_value: PyTree,
        suboptimality: Array | None,
    ) -> StepResult:
        """Compute the regret, the records and the table update of step h.

        A `StepAgent`'s tables are read only at steps h and h + 1.

        Args:
            state: the lane's state.
            accumulators: step h's slice of `state.tally`.
            h: the step.
            transition: the transition of step h.
            bootstrap_value: the step's `Visit.next_value`. None for the value of the next state.
            suboptimality: V* - V^pi at the episode's initial state. Used only if regret="policy".

        Returns:
            The input of `apply_step_result`.
        """
        s = transition.state
        a = transition.action
        reward = self._sample_reward(state, h, transition)
        visit_count = gather_tables(state.visits, h, s, a) + 1
        step_regret = regret.compute_step_regret(
            self.config.regret, self.environment, state.instance, h, s, a, reward, suboptimality
        )
        probe_sums = self._add_probe_outputs(state, h, s, a)

        increments = {"regret": step_regret}
        switch_count = accumulators.changed
        if switch_count is not None and transition.next_carry.has_switched is not None:
            # The switches of the previous update count now that the new policy has been executed.
            is_last_step = h == self.task.horizon - 1
            increments["local_switches"] = switch_count
            increments["global_switches"] = is_last_step & transition.next_carry.has_switched

        error_flags = accumulators.faults
        has_nan = jnp.bool(False)
        should_refresh = None
        round_accumulators = accumulators.round
        table_update: AgentUpdate | None = None
        if switch_count is not None:  # unless it is set below, a later stage counts the switches
            switch_count = jnp.float64(0)
        if isinstance(self.agent, FederatedAgent):
            assert round_accumulators is not None
            visit = self._make_visit(state, h, transition, visit_count, reward, bootstrap_value)
            table_update = round_tables.compute_update(
                self.agent, self._make_step(h), state.agent.round, round_accumulators, h, visit
            )
            has_nan = table_update.has_nan
            round_accumulators = table_update.accumulators
        elif isinstance(self.agent, StepAgent):
            visit = self._make_visit(state, h, transition, visit_count, reward, bootstrap_value)
            tie_keys = gather_tables(state.tie_keys, h, s)
            table_update = agent_tables.compute_update(
                self.agent, self._make_step(h), state.agent, h, visit, tie_keys
            )
            has_nan = table_update.has_nan
            if switch_count is not None:
                switch_count = table_update.has_switched.astype(jnp.float64)
        elif isinstance(self.agent, PlanningAgent):
            visit = self._make_planning_visit(state, h, transition, visit_count, reward)
            table_update = planning_tables.compute_update(
                self.agent, self._make_step(h), state.agent, h, visit
            )
            has_nan = table_update.has_nan
            should_refresh = table_update.should_refresh
        elif isinstance(self.agent, LinearAgent):
            table_update = Sample(s, a, transition.next_carry.state, reward)
        if transition.error_flags is not None:
            error_flags |= transition.error_flags
        epsilon = self._get_epsilon(state)
        if epsilon is not None:
            has_nan |= jnp.isnan(epsilon)
        error_flags = jnp.where(has_nan, error_flags | ErrorFlag.NAN.value, error_flags)

        totals = jax.tree.map(jnp.add, accumulators.totals, increments)
        return StepResult(
            visit_count=visit_count,
            reward=reward,
            regret=step_regret,
            accumulators=Accumulators(
                totals=totals,
                faults=error_flags,
                changed=switch_count,
                refreshes=should_refresh,
                round=round_accumulators,
            ),
            sums=probe_sums,
            table_update=table_update,
        )

    def apply_step_result(
        self, state: LaneState, h: Array, transition: Transition, result: StepResult
    ) -> LaneState:
        """Write the result of one step, or of several steps, into the lane's tables.

        Args:
            state: the lane's state.
            h: a step, or distinct steps (n,). The next two arguments have the same leading axis.
            transition: the transition of that step.
            result: the output of `compute_step_result`.

        Returns:
            The state with new `visits`, `sums` and agent tables. The caller stores `tally`.
        """
        index = (h, transition.state, transition.action)
        visits = scatter_tables(state.visits, result.visit_count, *index)
        sums = scatter_tables(state.sums, result.sums, *index)
        agent_state = state.agent
        update = result.table_update
        if isinstance(update, TableUpdate):
            agent_state = agent_tables.apply_update(agent_state, update, *index)
        elif isinstance(update, RoundUpdate):
            tables = round_tables.apply_update(agent_state.round, update, *index[:2])
            agent_state = agent_state._replace(round=tables)
        elif isinstance(update, Sample):
            agent_state = agent_state._replace(sample=scatter_tables(agent_state.sample, update, h))
        elif update is not None:
            assert isinstance(self.agent, PlanningAgent)
            layer = planning_tables.get_layer(self.agent, h)
            agent_state = planning_tables.apply_update(
                agent_state, update, layer, *index[1:], transition.next_carry.state
            )
        return state._replace(visits=visits, sums=sums, agent=agent_state)

    def evaluate_visit_probes(
        self, state: LaneState, h: Array, s: Array, a: Array
    ) -> dict[str, Array | None]:
        """Return the outputs of the `per_visit` probes at (h, s, a), before the agent's update."""
        visit_probes = [probe for probe in self.config.record_options.probes if probe.per_visit]
        if not visit_probes:
            return {}
        row = probe_inputs.get_row(self, state, h, s)
        return probes.evaluate_probes(visit_probes, "per_visit", row, a)

    def _add_probe_outputs(
        self, state: LaneState, h: Array, s: Array, a: Array
    ) -> dict[str, Array]:
        """Return `state.sums` at (h, s, a), plus the probes' outputs that apply to the agent."""
        outputs = self.evaluate_visit_probes(state, h, s, a)
        increments = {name: value for name, value in outputs.items() if value is not None}
        return jax.tree.map(jnp.add, gather_tables(state.sums, h, s, a), increments)

    def _make_visit(
        self,
        state: LaneState,
        h: Array,
        transition: Transition,
        visit_count: Array,
        reward: Array,
        bootstrap_value: PyTree,
    ) -> Visit:
        """Return the argument of a `StepAgent`'s `learn` for step h."""
        tables = state.agent
        last_step = self.task.horizon - 1
        s = transition.state
        next_s = transition.next_carry.state

        def gather_at_next_step(table: PyTree, *index: Array) -> PyTree:
            """Return `table[h + 1, *index]`, or 0 after the last step."""
            values = gather_tables(table, jnp.minimum(h + 1, last_step), *index)
            return jax.tree.map(lambda value: jnp.where(h < last_step, value, 0), values)

        if bootstrap_value is None:
            bootstrap_value = gather_at_next_step(tables.value, next_s)
        return Visit(
            count=visit_count,
            reward=reward,
            next_value=bootstrap_value,
            decided=agent_tables.is_decided(tables, h, s),
            state=s,
            action=transition.action,
            next_state=next_s,
            memory=gather_tables(tables.memory, h, s),
            next_memory=gather_at_next_step(tables.memory, next_s),
            next_memories=gather_at_next_step(tables.memory),
            key=self._make_agent_key(state.stream, h, state.episode),
            episode=state.episode,
        )

    def _make_planning_visit(
        self, state: LaneState, h: Array, transition: Transition, visit_count: Array, reward: Array
    ) -> Visit:
        """Return the argument of a `PlanningAgent`'s `learn` for step h."""
        return Visit(
            count=visit_count,
            reward=reward,
            next_value=None,
            decided=jnp.bool(False),
            state=transition.state,
            action=transition.action,
            next_state=transition.next_carry.state,
            key=self._make_agent_key(state.stream, h + 1, state.episode),  # 0 is for the plan
            episode=state.episode,
        )
