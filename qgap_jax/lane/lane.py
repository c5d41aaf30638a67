"""The lane: one agent on one MDP instance with one seed, and the only definition of a run.

`LaneProgram.episode` defines an episode by applying the single-step functions of `LaneStages` to
all steps. Step indices h count from 0 in this package.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from qgap_jax.agents.base import Agent, Episode, EpisodeAgent, PyTree, StepAgent, Task
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.lane import agent_tables, linear_tables, prng, probe_inputs, recording
from qgap_jax.lane.config import LaneConfig, prepare_lane
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.federated_stages import FederatedStages
from qgap_jax.lane.indexing import Index, gather_tables, make_indices
from qgap_jax.lane.linear_stages import LinearStages
from qgap_jax.lane.probes import Probe, ProbeInputs
from qgap_jax.lane.stages import StepResult
from qgap_jax.lane.state import (
    Accumulators,
    LaneState,
    RolloutCarry,
    RoundAccumulators,
    StepNoise,
    Transition,
    flag_out_of_range,
)
from qgap_jax.mdp.model import MDP
from qgap_jax.utils import jax_compat
from qgap_jax.utils.jax_config import require_float64
from qgap_jax.utils.seeds import convert_to_seed


@jax.tree_util.register_pytree_node_class
class LaneProgram(LinearStages, FederatedStages):
    """The program of one lane. Its public subclass, `Lane`, documents the arguments."""

    def __init__(
        self,
        agent: Agent,
        mdp: MDP,
        *,
        regret: str = "gaps",
        record: str | Probe | Iterable[str | Probe] = (),
        episodes: int | None = None,
        ties: str = "random",
    ) -> None:
        self.agent, self.environment, self.config = prepare_lane(
            agent, mdp, regret=regret, record=record, episodes=episodes, ties=ties
        )

    def init(self, seed: Index = 0, instance: Index = 0, *, entries: PyTree = None) -> LaneState:
        """Return the state before the first episode.

        Args:
            seed: an integer, or a JAX key. `jax.random.key(n)` gives seed n. May be traced.
            instance: the index of the MDP instance. May be traced. A traced index that is out of
                range sets `tally.faults`, and the lane runs on instance 0.
            entries: initial entries of a `StepAgent`, such as a Q table, as a pytree of arrays
                (H, S, A, ...). By default they come from `agent.start`.

        Returns:
            The initial state.

        Raises:
            RuntimeError: if float64 is disabled.
            ValueError: if a concrete `instance` is out of range, or `entries` has the wrong shapes.
            TypeError: if `entries` is passed for an agent that is not a `StepAgent`.
        """
        lane = self.prepare_parameters(seed, instance, entries)
        instance, is_in_range = self.environment.validate_instance(instance)
        lane_key = prng.make_lane_key(convert_to_seed(seed), instance)
        lane_key, instance = jax_compat.cast_varying_like((lane_key, instance), lane.environment)
        state = lane.initialize_state(lane_key, instance, entries)
        return jax_compat.cast_varying_like(flag_out_of_range(state, is_in_range), lane_key)

    def episode(self, state: LaneState) -> tuple[LaneState, Episode]:
        """Run one episode, and update the agent.

        Args:
            state: the result of `init`, or of the previous episode.

        Returns:
            The next state, and the episode's trajectory and regret.

        Raises:
            RuntimeError: if float64 is disabled.
        """
        lane = self.prepare_parameters(state)
        return lane._run_episode(jax_compat.cast_varying_like(state, lane.environment))

    def prepare_parameters(self, *inputs: PyTree) -> Self:
        """Return a copy whose hyperparameters and tables are ready for a call with `inputs`.

        Scalar float hyperparameters become float64, as in `run`. Under `shard_map`, all arrays are
        declared to vary over the same axes, without which JAX cannot batch a `cond`.

        Raises:
            RuntimeError: if float64 is disabled, or if the tables have been truncated.
        """
        require_float64()
        if self.environment.alias_table.dtype != np.uint64:
            raise RuntimeError(
                "This lane's tables were truncated to 32 bits. Stack a lane, or pass it to a "
                "jitted function, only inside `with jax.enable_x64(True):`."
            )
        parameters = (jax.tree.map(_widen_scalar, self.agent), self.environment)
        lane = copy.copy(self)
        lane.agent, lane.environment = jax_compat.cast_varying_like(parameters, parameters, inputs)
        return lane

    def _run_episode(self, state: LaneState) -> tuple[LaneState, Episode]:
        steps = jax_compat.cast_varying_like(make_indices(self.task.horizon), state)

        # Forward pass: follow the current policy, which is fixed for the whole episode.
        transitions = self._sample_trajectory(state, steps)

        # Backward passes, if the agent or the definition of regret requires them.
        bootstrap_values = None
        if self.skips_decided_states:
            bootstrap_values = self._compute_bootstrap_values(state, steps, transitions)
        suboptimality = None
        if self.config.regret == "policy":
            suboptimality = self._compute_initial_suboptimality(state)[transitions.state[0]]

        state, results = self._update_tables(
            state, steps, transitions, bootstrap_values, suboptimality
        )

        episode = Episode(
            states=transitions.state,
            actions=transitions.action,
            rewards=results.reward,
            next_states=transitions.next_carry.state,
            counts=results.visit_count,
        )
        if self.is_episode_agent:
            state = self.round_exactly(self._update_episode_agent)(state, episode)
        state = state._replace(episode=state.episode + 1)
        if isinstance(self.agent, PlanningAgent):
            state = self.plan_after_episode(state, transitions)
        if isinstance(self.agent, LinearAgent):
            state = self.compute_linear_plan(state)
        if isinstance(self.agent, FederatedAgent):
            state = self.end_round(state)
        return state, episode._replace(regret=results.regret.sum())

    def _update_tables(
        self,
        state: LaneState,
        steps: Array,
        transitions: Transition,
        bootstrap_values: PyTree,
        suboptimality: Array | None,
    ) -> tuple[LaneState, StepResult]:
        """Compute and apply the result of each step. Each array of the results is (H,)."""

        def bind_state(state: LaneState) -> Callable[..., StepResult]:
            return self.bind_stage(self.compute_step_result, state, suboptimality=suboptimality)

        def run_step(state: LaneState, inputs: PyTree) -> tuple[LaneState, StepResult]:
            _, h, transition, _ = inputs
            result = bind_state(state)(*inputs)
            return self.apply_step_result(state, h, transition, result), result

        inputs = (state.tally, steps, transitions, bootstrap_values)
        if self.is_pooled:
            state, results = lax.scan(run_step, state, inputs)
        else:  # every step reads the tables of the start of the episode, so none affects another
            results = _map_steps(bind_state(state), *inputs)
            state = self.apply_step_result(state, steps, transitions, results)
        return state._replace(tally=results.accumulators), results

    def policy(self, state: LaneState) -> Array:
        """Return the action that the agent takes at each (h, s) unless it explores, (H, S)."""
        return self.compute_policy(state)

    def tables(self, state: LaneState) -> ProbeInputs:
        """Return what probes read, such as the visit counts, gaps and estimates, (H, S, A)."""
        return probe_inputs.get_tables(self, state)

    def records(self, state: LaneState) -> dict[str, Array]:
        """Return the cumulative regret and all that `record` requests, as `run` reports them."""
        records = (
            recording.compute_totals(state)
            | recording.compute_probe_curves(self, state)
            | recording.compute_final_tables(self, state)
        )
        return {name: value for name, value in records.items() if value is not None}

    def initialize_state(
        self, lane_key: Array, instance: ArrayLike, entries: PyTree = None
    ) -> LaneState:
        """Return the state before the first episode. Backends call this in place of `init`.

        Args:
            lane_key: the result of `prng.make_lane_key`, () uint64.
            instance: the lane's index in the tables of `environment`, () int32. Not validated.
            entries: as for `init`.

        Returns:
            The initial state.
        """
        instance = jnp.asarray(instance)
        horizon = self.task.horizon
        error_flags = jnp.zeros(horizon, jnp.int32)
        steps = make_indices(horizon)
        states = make_indices(self.task.states)
        sample_tie_keys = functools.partial(self.sample_tie_keys, lane_key)
        tie_keys = _map_steps_and_states(sample_tie_keys, steps, states)

        if isinstance(self.agent, StepAgent):
            entries = agent_tables.validate_entries(entries, self.agent, self.task)
            initialize_tables = self.bind_stage(self.initialize_agent_tables, instance)
            agent_state, flags_by_state = _map_steps_and_states(
                initialize_tables, steps, states, tie_keys, entries
            )
            error_flags = jnp.bitwise_or.reduce(flags_by_state, axis=1)
        elif entries is not None:
            raise TypeError(
                f"entries= requires a StepAgent, which {self.agent.name} is not. "
                "Set its state with state._replace(agent=...)."
            )
        elif isinstance(self.agent, EpisodeAgent):
            initialize_agent = self.bind_stage(self.agent.init, self._make_task(instance, tie_keys))
            key = self._make_agent_key(lane_key, h=0, episode=0)
            agent_state = jax.tree.map(jnp.asarray, initialize_agent(key))
        elif isinstance(self.agent, LinearAgent):
            available = self.environment.get_instance_table(self.environment.available, instance)
            agent_state = linear_tables.make_initial_tables(self.task, available)
        else:
            agent_state = self.make_unvisited_tables(instance)

        record_options = self.config.record_options
        accumulators = Accumulators(
            totals={name: jnp.zeros(horizon) for name in record_options.total_names},
            faults=error_flags,
            changed=jnp.zeros(horizon) if record_options.switches else None,
            refreshes=jnp.zeros(horizon, bool) if self.defines_refreshes else None,
        )
        if isinstance(self.agent, FederatedAgent):
            round_accumulators = RoundAccumulators(
                should_end=jnp.zeros(horizon, bool),
                visited_state_count=jnp.zeros(horizon, jnp.int32),
                completed_rounds=jnp.zeros(horizon),
            )
            accumulators = accumulators._replace(round=round_accumulators)
        visits = jnp.zeros(self.task.shape)
        state = LaneState(
            episode=jnp.int64(0),
            instance=instance,
            stream=lane_key,
            visits=visits,
            agent=agent_state,
            tally=accumulators,
            sums={},
            tie_keys=tie_keys,
        )
        if isinstance(self.agent, PlanningAgent):
            state = self.compute_plan(state)
        if isinstance(self.agent, LinearAgent):
            state = self.compute_linear_plan(state)
        # The names of the probes' outputs are known only from an evaluation, at any visit.
        zero = jnp.int32(0)
        outputs = self.evaluate_visit_probes(state, zero, zero, zero)
        names = [name for name, value in outputs.items() if value is not None]
        return state._replace(sums={name: jnp.zeros(self.task.shape) for name in names})

    def _sample_trajectory(self, state: LaneState, steps: Array) -> Transition:
        """Follow the policy from a random initial state. Each array of the result is (H,)."""
        step_environment = self.bind_stage(self.step_environment, state)

        def run_step(
            carry: RolloutCarry, inputs: tuple[Accumulators, Array, StepNoise]
        ) -> tuple[RolloutCarry, Transition]:
            accumulators, h, step_noise = inputs
            transition = step_environment(accumulators, h, step_noise, carry)
            return transition.next_carry, transition

        noise = _map_steps(self.bind_stage(self.sample_noise, state), steps)
        initial_carry = jax_compat.cast_varying_like(self.reset_episode(state), state)
        _, transitions = lax.scan(run_step, initial_carry, (state.tally, steps, noise))
        return transitions

    def _compute_bootstrap_values(
        self, state: LaneState, steps: Array, transitions: Transition
    ) -> PyTree:
        """Return each step's `Visit.next_value`, (H,), for an agent that skips decided states."""
        propagate = self.bind_stage(self.propagate_bootstrap_value, state)

        def run_step(value: PyTree, inputs: tuple[Array, Transition]) -> tuple[PyTree, PyTree]:
            h, transition = inputs
            return propagate(h, transition, value), value

        last_value = jax_compat.cast_varying_like(self.get_last_bootstrap_value(state), state)
        _, values = lax.scan(run_step, last_value, (steps, transitions), reverse=True)
        return values

    def _compute_initial_suboptimality(self, state: LaneState) -> Array:
        """Return V* - V^pi at the first step, (S,), by backward induction."""
        steps = make_indices(self.task.horizon)
        states = make_indices(self.task.states)
        compute_for_state = self.bind_stage(self.compute_suboptimality, state)
        compute_for_all_states = jax.vmap(compute_for_state, in_axes=(None, 0, None))

        def run_step(next_suboptimality: Array, h: Array) -> tuple[Array, None]:
            return compute_for_all_states(h, states, next_suboptimality), None

        zeros = jax_compat.cast_varying_like(jnp.zeros(self.task.states), state)
        suboptimality, _ = lax.scan(run_step, zeros, steps, reverse=True)
        return suboptimality

    def _update_episode_agent(self, state: LaneState, episode: Episode) -> LaneState:
        """Update an `EpisodeAgent` with a complete episode, and count its policy switches."""
        assert isinstance(self.agent, EpisodeAgent)
        task = self._make_task(state.instance, state.tie_keys)
        key = self._make_agent_key(state.stream, h=0, episode=state.episode + 1)  # 0 is for `init`
        next_state = state._replace(agent=self.agent.update(state.agent, episode, task, key))
        if not self.config.record_options.switches:
            return next_state
        has_switched = self.policy(next_state) != self.policy(state)
        switch_counts = has_switched.sum(axis=1, dtype=jnp.float64)
        return next_state._replace(tally=state.tally._replace(changed=switch_counts))

    def _make_task(self, instance: Array, tie_keys: Array | None) -> Task:
        """Return the task of an `EpisodeAgent`, with the arrays of the lane."""
        available = self.environment.get_instance_table(self.environment.available, instance)
        features = gather_tables(self.environment.features, instance)
        return dataclasses.replace(
            self.task, available=available, tie_keys=tie_keys, features=features
        )

    def tree_flatten(self) -> tuple[tuple[Agent, Environment], LaneConfig]:
        """Return the pytree's children and its static data."""
        return (self.agent, self.environment), self.config

    @classmethod
    def tree_unflatten(cls, config: LaneConfig, children: tuple[PyTree, Environment]) -> Self:
        """Build a lane from the output of `tree_flatten`, without validation."""
        lane = object.__new__(cls)
        lane.agent, lane.environment = children
        lane.config = config
        return lane


def _widen_scalar(leaf: PyTree) -> PyTree:
    """Convert a scalar JAX array with a narrower float dtype to float64."""
    if isinstance(leaf, Array) and leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf if leaf.dtype == np.float64 else leaf.astype(jnp.float64)
    return leaf


def _map_steps(function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
    """Map `function` over the leading axis (H,) of `inputs`.

    Under `jax.disable_jit` the steps run sequentially, so that a debugger shows concrete values.
    """
    if jax_compat.is_jit_disabled():
        return lax.map(lambda step_inputs: function(*step_inputs), inputs)
    return jax.vmap(function)(*inputs)


def _map_steps_and_states(
    function: Callable[..., PyTree], steps: Array, states: Array, *tables: PyTree
) -> PyTree:
    """Map `function(h, s, *rows)` over `tables` of shape (H, S, ...)."""

    def map_states(h: Array, *step_tables: PyTree) -> PyTree:
        return jax.vmap(functools.partial(function, h))(states, *step_tables)

    return jax.vmap(map_states)(steps, *tables)
