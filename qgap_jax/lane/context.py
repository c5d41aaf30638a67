"""What all stages of a lane share: its inputs, its random streams and its rounding."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Agent, EpisodeAgent, PyTree, Step, StepAgent, Task
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.lane import agent_tables, arithmetic, prng
from qgap_jax.lane.config import LaneConfig
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.indexing import Index
from qgap_jax.lane.prng import StreamId
from qgap_jax.lane.state import LaneState
from qgap_jax.utils import jax_compat, jaxpr_utils


class LaneContext:
    """The base class of a lane's stages, and so of `Lane`.

    Attributes:
        agent: the agent, with its hyperparameters resolved.
        environment: the MDP's tables.
        config: the static options.
    """

    agent: Agent
    environment: Environment
    config: LaneConfig

    @property
    def task(self) -> Task:
        """What the agent knows about the MDP."""
        return self.config.task

    @property
    def is_step_agent(self) -> bool:
        """Whether the agent is a `StepAgent`."""
        return isinstance(self.agent, StepAgent)

    @property
    def is_episode_agent(self) -> bool:
        """Whether the agent is an `EpisodeAgent`, whose state the lane cannot interpret."""
        return isinstance(self.agent, EpisodeAgent)

    @property
    def is_pooled(self) -> bool:
        """Whether the steps share tables, so that their updates must run in order."""
        return isinstance(self.agent, PlanningAgent) and self.agent.pooled

    @property
    def skips_decided_states(self) -> bool:
        """Whether the agent bootstraps through states that have a single candidate action."""
        if not isinstance(self.agent, StepAgent):
            return False
        return agent_tables.skips_decided_states(self.agent, self.task)

    def round_exactly(
        self, function: Callable[..., PyTree], only_divisions: bool = False
    ) -> Callable[..., PyTree]:
        """Return `function`, rewritten so that XLA rounds it as the generated kernels do.

        An `EpisodeAgent` has no generated kernel to match, so it implies `only_divisions`.
        Nothing is rewritten under `jax.disable_jit`, or under `jax.debug_nans`, which would stop at
        the NaN constants that the rewrite introduces.
        """
        if jax_compat.is_jit_disabled() or jax_compat.is_nan_debugging_enabled():
            return function
        if only_divisions or self.is_episode_agent:
            return jaxpr_utils.rewrite_function(function, arithmetic.round_divisions)
        return jaxpr_utils.rewrite_function(function, arithmetic.round_all_operations)

    def bind_stage(
        self, stage: Callable[..., PyTree], *args: object, **kwargs: object
    ) -> Callable[..., PyTree]:
        """Return `functools.partial(stage, *args, **kwargs)`, wrapped by `round_exactly`."""
        return self.round_exactly(functools.partial(stage, *args, **kwargs))

    def _make_step(self, h: Array) -> Step:
        """Return the agent's view of step h, in which steps are floats that count from 1."""
        return self.task.get_step(h.astype(jnp.float64) + 1)

    def _generate_bits(self, state: LaneState, stream_id: StreamId, h: Index) -> Array:
        """Return 64 random bits of one stream, for step h of the current episode."""
        return prng.generate_bits(state.stream, stream_id, h, state.episode)

    def _make_agent_key(self, lane_key: Array, h: Index, episode: Index) -> Array:
        """Return the `jax.random` key that the agent receives at step h of an episode."""
        bits = prng.generate_bits(lane_key, StreamId.AGENT, h, episode)
        return prng.make_jax_key(bits, self.config.threefry)
