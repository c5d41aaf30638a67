"""The stages that follow or evaluate the current policy. `stages` describes their order."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents import draws
from qgap_jax.agents.array_ops import mask_scores
from qgap_jax.agents.base import EpisodeAgent, as_float64
from qgap_jax.agents.ties import select_greedy_action
from qgap_jax.lane import prng, regret
from qgap_jax.lane.context import LaneContext
from qgap_jax.lane.environment import gather_at_step
from qgap_jax.lane.indexing import gather_tables, make_indices
from qgap_jax.lane.prng import StreamId
from qgap_jax.lane.state import (
    Accumulators,
    ErrorFlag,
    LaneState,
    RolloutCarry,
    StepNoise,
    Transition,
)
from qgap_jax.utils import jax_compat

_INVALID_ACTION = -1  # sets `ErrorFlag.NO_SUCH_ACTION`, which stops the run


class RolloutStages(LaneContext):
    """The stages of a lane that read the agent's state, and do not change it."""

    def reset_episode(self, state: LaneState) -> RolloutCarry:
        """Sample the episode's initial MDP state, and return the carry of its first step."""
        bits = self._generate_bits(state, StreamId.TRANSITIONS, 0)
        initial_state = self.environment.sample_initial_state(state.instance, bits)
        switched = jnp.bool(False) if self.config.record_options.switches else None
        return RolloutCarry(initial_state, switched)

    def sample_noise(self, state: LaneState, h: Array) -> StepNoise:
        """Sample the random inputs of step h, which do not depend on the trajectory."""
        # Index 0 of this stream belongs to `reset_episode`.
        transition_bits = self._generate_bits(state, StreamId.TRANSITIONS, h + 1)
        epsilon = self._get_epsilon(state)
        if epsilon is None:
            return StepNoise(transition_bits)
        # The low 32 bits decide whether to explore, and the high 32 bits select the action.
        action_bits = self._generate_bits(state, StreamId.EXPLORATION, h)
        explores = prng.sample_bernoulli(action_bits, epsilon)
        return StepNoise(transition=transition_bits, explores=explores, action=action_bits)

    def step_environment(
        self,
        state: LaneState,
        accumulators: Accumulators,
        h: Array,
        noise: StepNoise,
        carry: RolloutCarry,
    ) -> Transition:
        """Select the action of step h, and sample the next state.

        Args:
            state: the lane's state.
            accumulators: step h's slice of `state.tally`.
            h: the step.
            noise: the result of `sample_noise` for this step.
            carry: the result of `reset_episode`, or the carry in the previous step's transition.

        Returns:
            The transition of step h.
        """
        environment = self.environment
        s = carry.state
        a = self.select_policy_action(state, h, s)
        error_flags = None
        if self.is_episode_agent:
            a, error_flags = self._check_action(state, h, s, a)
        if noise.explores is not None and noise.action is not None:
            random_action = environment.sample_action(state.instance, h, s, noise.action)
            a = jnp.where(noise.explores, random_action, a)

        switched = carry.has_switched
        if switched is not None and accumulators.changed is not None:
            switched |= accumulators.changed > 0
        next_s, outcome = environment.sample_transition(state.instance, h, s, a, noise.transition)
        next_carry = RolloutCarry(next_s, switched)
        return Transition(
            state=s, action=a, next_carry=next_carry, error_flags=error_flags, outcome=outcome
        )

    def compute_suboptimality(
        self, state: LaneState, h: Array, s: Array, next_suboptimality: Array
    ) -> Array:
        """Return V*_h(s) - V^pi_h(s) for this episode's policy, given the same at h + 1, (S,)."""
        action = self.select_policy_action(state, h, s)
        if self.is_episode_agent:
            action = jnp.clip(action, 0, self.task.actions - 1)
        epsilon = self._get_epsilon(state)
        return regret.compute_suboptimality(
            self.environment, state.instance, h, s, action, epsilon, next_suboptimality
        )

    def compute_policy(self, state: LaneState) -> Array:
        """Return the action at each (h, s) without exploration, (H, S) int32."""
        if not self.is_episode_agent:
            return state.agent.policy
        select_for_step = jax.vmap(self.round_exactly(self.select_policy_action), (None, None, 0))
        select_for_all_steps = jax.vmap(select_for_step, (None, 0, None))
        steps = make_indices(self.task.horizon)
        states = make_indices(self.task.states)
        return select_for_all_steps(state, steps, states)

    def evaluate_policy(self, state: LaneState, policy: Array) -> Array:
        """Return V* - V^pi of `policy`, (H, S), averaged over the initial distribution.

        It is NaN if an `EpisodeAgent` has an invalid action in a state that the policy can reach.
        """
        environment = self.environment
        states = make_indices(self.task.states)

        def evaluate_state(h: Array, s: Array, action: Array, next_values: Array) -> Array:
            """Return V* - V^pi and the probability of an invalid action, (2,), from (2, S)."""
            action, error_flags = self._check_action(state, h, s, action)
            index = (environment, state.instance, h, s, action)
            suboptimality = regret.compute_suboptimality(*index, None, next_values[0])
            invalid_probability = regret.compute_expectation(*index, next_values[1])
            return jnp.stack([suboptimality, jnp.where(error_flags == 0, invalid_probability, 1)])

        def run_step(next_values: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
            h, actions = inputs
            evaluate_states = jax.vmap(evaluate_state, (None, 0, 0, None), out_axes=1)
            return evaluate_states(h, states, actions, next_values), None

        zeros = jax_compat.cast_varying_like(jnp.zeros((2, self.task.states)), state)
        inputs = (make_indices(self.task.horizon), policy)
        values, _ = lax.scan(run_step, zeros, inputs, reverse=True)
        probabilities = gather_tables(environment.initial_probability, state.instance)
        suboptimality, invalid_probability = (probabilities * values).sum(axis=1)
        return jnp.where(invalid_probability > 0, jnp.nan, suboptimality)

    def select_policy_action(self, state: LaneState, h: Array, s: Array) -> Array:
        """Return the action at (h, s) without exploration. An `EpisodeAgent`'s may be invalid."""
        if not isinstance(self.agent, EpisodeAgent):
            return gather_tables(state.agent.policy, h, s)
        action_or_scores = jnp.asarray(self.agent.act(state.agent, h, s))
        if action_or_scores.ndim == 0:
            return action_or_scores.astype(jnp.int32)
        scores = action_or_scores
        available = gather_at_step(self.environment.available, state.instance, h, s)
        tie_keys = gather_tables(state.tie_keys, h, s)
        has_nan = mask_scores(available, jnp.isnan(scores)).max() > 0
        action = select_greedy_action(as_float64(scores), available, tie_keys).astype(jnp.int32)
        return jnp.where(has_nan, _INVALID_ACTION, action).astype(jnp.int32)

    def _check_action(
        self, state: LaneState, h: Array, s: Array, action: Array
    ) -> tuple[Array, Array]:
        """Return `action` clipped to [0, A), and its `ErrorFlag` bits, which are 0 if valid."""
        clipped_action = jnp.clip(action, 0, self.task.actions - 1)
        available = gather_at_step(self.environment.available, state.instance, h, s, clipped_action)
        is_valid = action == clipped_action
        if available is not None:
            is_valid &= available
        return clipped_action, jnp.where(is_valid, jnp.int32(0), ErrorFlag.NO_SUCH_ACTION.value)

    def _get_epsilon(self, state: LaneState) -> Array | None:
        """Return this episode's probability of a random action. None if there is no exploration."""
        epsilon = as_float64(self.agent.exploration(state.episode))
        return None if epsilon is None else jnp.clip(epsilon, 0, 1)

    def _sample_reward(self, state: LaneState, h: Array, transition: Transition) -> Array:
        """Sample the normalised reward of step h. Calls for the same step return equal values."""
        mean_reward = self.environment.get_reward(
            state.instance, h, transition.state, transition.action, transition.outcome
        )
        if self.config.noise is None:
            return mean_reward
        bits = self._generate_bits(state, StreamId.REWARDS, h)
        if self.config.noise == "bernoulli":
            return prng.sample_bernoulli(bits, mean_reward).astype(jnp.float64)
        read_bits = functools.partial(prng.splitmix64, bits)
        normal = draws.get_normal_element(read_bits, jnp.uint64(0), size=1)
        return mean_reward + gather_tables(self.environment.noise_std, state.instance) * normal
