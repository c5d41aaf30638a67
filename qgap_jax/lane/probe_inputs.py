"""Collects the inputs of probes from a lane's state: complete tables, or one state's row."""

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import EpisodeAgent, PyTree, StepAgent, as_float64
from qgap_jax.agents.bounds import find_bounds
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.planning import BackwardInductionAgent, PlanningAgent
from qgap_jax.lane import agent_tables
from qgap_jax.lane.config import LaneConfig
from qgap_jax.lane.environment import gather_at_step
from qgap_jax.lane.indexing import gather_tables
from qgap_jax.lane.probes import BOUND_PROBE_NAMES, ESTIMATE_NAMES, ProbeInputs
from qgap_jax.lane.rollout_stages import RolloutStages
from qgap_jax.lane.state import LaneState


def get_tables(lane: RolloutStages, state: LaneState) -> ProbeInputs:
    """Return the input of the `over_time` and `final` probes for a lane, as arrays (H, S, A)."""
    agent = lane.agent
    environment = lane.environment
    config = lane.config
    instance = state.instance
    gap = environment.get_instance_table(environment.gap, instance)
    optimal_q = environment.get_instance_table(environment.optimal_q, instance)
    available = environment.get_instance_table(environment.available, instance)
    reachable = gather_tables(environment.reachable, instance)[..., None]
    reachable |= jnp.zeros(config.task.shape, bool)  # broadcasts over the actions

    if isinstance(agent, StepAgent):
        tables = state.agent
        estimates = _compute_estimates(agent, config, tables.entries, tables.candidates, ndim=3)
        quantities = agent.quantities(tables.entries, tables.memory)
    elif isinstance(agent, PlanningAgent):
        estimates = dict(agent.bounds(state.agent.q))
        entries = jax.tree.map(
            lambda table: jnp.broadcast_to(table, (config.task.horizon, *table.shape[1:])),
            state.agent.observed.pairs.entries,
        )
        quantities = agent.quantities(entries, state.agent.q)
    elif isinstance(agent, LinearAgent):
        estimates = dict(agent.bounds(state.agent.q))
        quantities = agent.quantities(state.agent.variance, state.agent.q)
    else:
        assert isinstance(agent, EpisodeAgent)
        estimates = _get_episode_agent_estimates(agent, state.agent)
        quantities = agent.quantities(state.agent)
    policy = lane.compute_policy(state)
    suboptimality = None
    if config.record_options.records_suboptimality:
        suboptimality = lane.evaluate_policy(state, policy)
    return ProbeInputs(
        visits=state.visits,
        gap=gap,
        optimal_q=optimal_q,
        reachable=reachable,
        available=available,
        quantities=as_float64(dict(quantities)),
        policy=policy,
        suboptimality=suboptimality,
        rounds=None if state.tally.round is None else state.tally.round.completed_rounds[0],
        **estimates,
    )


def get_row(lane: RolloutStages, state: LaneState, h: Array, s: Array) -> ProbeInputs:
    """Return the input of the `per_visit` probes for a lane's visit to (h, s), as arrays (A,)."""
    agent = lane.agent
    environment = lane.environment
    config = lane.config
    instance = state.instance
    gap = gather_at_step(environment.gap, instance, h, s)
    optimal_q = gather_at_step(environment.optimal_q, instance, h, s)
    available = gather_at_step(environment.available, instance, h, s)
    reachable = jnp.full(config.task.actions, gather_tables(environment.reachable, instance, h, s))

    if isinstance(agent, StepAgent):
        entries, candidates = gather_tables((state.agent.entries, state.agent.candidates), h, s)
        estimates = _compute_estimates(agent, config, entries, candidates, ndim=1)
    elif isinstance(agent, BackwardInductionAgent):
        estimates = dict(agent.bounds(gather_tables(state.agent.q, h, s)))
    else:
        assert isinstance(agent, EpisodeAgent)
        estimates = gather_tables(_get_episode_agent_estimates(agent, state.agent), h, s)
    return ProbeInputs(
        visits=gather_tables(state.visits, h, s),
        gap=gap,
        optimal_q=optimal_q,
        reachable=reachable,
        available=available,
        policy=lane.select_policy_action(state, h, s),
        **estimates,
    )


def _compute_estimates(
    agent: StepAgent, config: LaneConfig, entries: PyTree, candidates: Array | None, ndim: int
) -> dict[str, PyTree]:
    """Return the fields "upper", "lower" and "candidate", for entries with `ndim` leading axes."""
    estimate = agent.estimate
    for _ in range(ndim):
        estimate = jax.vmap(estimate)
    bounds = find_bounds(as_float64(estimate(entries)))
    for probe in config.record_options.probes:
        if probe.name in BOUND_PROBE_NAMES and not bounds:
            raise TypeError(
                f"{agent.name}: the probe {probe.name} needs the upper bound. "
                'Add the key "upper" to the dict that estimate() returns.'
            )
    if not agent_tables.eliminates_actions(agent, config.task):
        candidates = None
    return bounds | {"candidate": candidates}


def _get_episode_agent_estimates(agent: EpisodeAgent, agent_state: PyTree) -> dict[str, PyTree]:
    """Return those of the fields "upper", "lower" and "candidate" that `agent.tables` provides."""
    tables = agent.tables(agent_state)
    return {name: tables[name] for name in (*ESTIMATE_NAMES, "candidate") if name in tables}
