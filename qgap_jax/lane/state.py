"""The state that a lane carries between episodes, and the values that its stages exchange.

The field names of `LaneState` and the accumulators are keys in checkpoints, and must not change.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import PyTree


class ErrorFlag(enum.IntFlag):
    """Errors that a lane detects, as bits of `Accumulators.faults`. A bit is never cleared."""

    NAN = 1  # the agent computed a NaN
    NO_SUCH_ACTION = 2  # an `EpisodeAgent` selected an action that is not available
    SWAPPED_BOUNDS = 4  # an initial upper bound is below its lower bound
    OUT_OF_RANGE = 8  # a user's state has an invalid instance, episode or action


class RoundAccumulators(NamedTuple):
    """The progress of a `FederatedAgent`'s round at each step.

    Attributes:
        should_end: whether a visit to the step has requested the end of the round, (H,) bool.
        visited_state_count: the number of states that were visited in the round, (H,) int32.
        completed_rounds: the number of rounds that have ended, (H,) float64, equal at all steps.
    """

    should_end: Array
    visited_state_count: Array
    completed_rounds: Array


class Accumulators(NamedTuple):
    """Quantities that are accumulated separately for each step. A stage receives one step's slice.

    Attributes:
        totals: "regret" and, if they are recorded, the switching costs, each (H,). A recorded curve
            is the sum over the steps.
        faults: `ErrorFlag` bits, (H,) int32.
        changed: the number of states whose action changed in the last update, (H,) float64. None
            unless switching costs are recorded.
        refreshes: whether the step's visit has requested a refresh, (H,) bool, which is false
            between episodes. None unless a `PlanningAgent` defines `refreshes`.
        round: None unless the agent is a `FederatedAgent`.
    """

    totals: dict[str, Array]
    faults: Array
    changed: Array | None = None
    refreshes: Array | None = None
    round: RoundAccumulators | None = None


class LaneState(NamedTuple):
    """The complete state of a lane between two episodes.

    Attributes:
        episode: the number of completed episodes, () int64.
        instance: the lane's index in the tables of its `Environment`, () int32.
        stream: the key of the lane's random numbers, () uint64.
        visits: visit counts, (H, S, A) float64, which are exact up to 2^53.
        agent: the `AgentTables` of a `StepAgent`, the `PlanningTables` of a `PlanningAgent`, the
            `LinearTables` of a `LinearAgent`, or the state of an `EpisodeAgent`.
        tally: regret, switching costs and error flags, by step.
        sums: each output of the `per_visit` probes, summed over the visits, (H, S, A).
        tie_keys: the order in which actions win ties, (H, S, A). None with `ties="first"`.
    """

    episode: Array
    instance: Array
    stream: Array
    visits: Array
    agent: PyTree
    tally: Accumulators
    sums: dict[str, Array]
    tie_keys: Array | None = None


def flag_out_of_range(state: LaneState, is_in_range: Array) -> LaneState:
    """Return `state` with `ErrorFlag.OUT_OF_RANGE` set, unless `is_in_range`."""
    flag = jnp.where(is_in_range, jnp.int32(0), ErrorFlag.OUT_OF_RANGE.value)
    return state._replace(tally=state.tally._replace(faults=state.tally.faults | flag))


class RolloutCarry(NamedTuple):
    """The values that one step of a rollout passes to the next.

    Attributes:
        state: the current MDP state, () int32.
        has_switched: whether the policy at any earlier step differs from that of the previous
            episode, () bool. None unless switching costs are recorded.
    """

    state: Array
    has_switched: Array | None = None


class StepNoise(NamedTuple):
    """The random inputs of one step. The last two are None if the agent has no `exploration`.

    Attributes:
        transition: random bits that select the next state, () uint64.
        explores: whether the agent takes a uniformly random action, () bool.
        action: random bits that select that action, () uint64.
    """

    transition: Array
    explores: Array | None = None
    action: Array | None = None


class Transition(NamedTuple):
    """One step of a rollout.

    Attributes:
        state: the MDP state, () int32.
        action: the action taken, () int32.
        next_carry: the carry of the next step, which contains the next state.
        error_flags: `ErrorFlag` bits for the agent's action, () int32. None unless it is an
            `EpisodeAgent`, since the actions of the others are always valid.
        outcome: the sampled column of `MDP.outcomes`, () int32. None unless rewards depend on the
            next state.
    """

    state: Array
    action: Array
    next_carry: RolloutCarry
    error_flags: Array | None = None
    outcome: Array | None = None
