"""Converts stored lane states to the current arrays.

Format 2 has the current ones, except for the agents in `planning_agents`.

Format 1 stored these arrays for each lane, with P = H S A state-action pairs:

    visits, sum/NAME   (P,)
    regret             (H,)
    agent/PATH         an episode agent's state
    scores             (P, columns): a step agent's estimates, and further columns derived from
                       them. All are minus infinity once the action is eliminated.
    entry/I            (P,): field I of a step agent's entries, unless it is one of the estimates
    upper, lower       (P,): with probes, a copy of the estimates that elimination does not erase
"""

import jax
import jax.numpy as jnp
import numpy as np

from qgap_jax.agents.base import PyTree, StepAgent, Task, as_float64
from qgap_jax.agents.model_free.momentum import UCBMomentum
from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.base import Backend
from qgap_jax.lane import agent_tables, state_arrays
from qgap_jax.lane.probes import ESTIMATE_NAMES
from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.runner.plan import Plan
from qgap_jax.runner.resume.migrations.planning_agents import migrate_planning_agent
from qgap_jax.runner.resume.stored_run import FamilyBlock
from qgap_jax.utils import devices
from qgap_jax.utils.jax_config import use_host_float64


class StateMigrationError(Exception):
    """The stored arrays are not those of the current agent."""


def migrate_states(family_block: FamilyBlock, format_version: int, plan: Plan) -> Arrays:
    """Convert the states of stored lanes to the current format.

    Args:
        family_block: the lanes, with their indices in the plan's job.
        format_version: the format of their states.
        plan: the plan that resumes them.

    Returns:
        The state arrays by name, each with shape (lanes, ...).

    Raises:
        StateMigrationError: if the stored arrays do not fit the agent.
    """
    family_plan, block = family_block
    backend = family_plan.backend
    state = block.state
    hyperparameters = plan.get_hyperparameters(block.lanes)
    try:
        if format_version == 1:
            state = _migrate_v1(state, backend, hyperparameters)
        has_planning_tables = any(name.startswith("agent/observed/") for name in state)
        if isinstance(backend.lane.agent, PlanningAgent) and not has_planning_tables:
            available = _get_available_actions(plan, block.lanes)
            state = {name: array for name, array in state.items() if not name.startswith("agent/")}
            state |= migrate_planning_agent(block.state, backend, hyperparameters, available)
        return state
    except (KeyError, ValueError, IndexError) as error:
        raise StateMigrationError(str(error)) from error


def _get_available_actions(plan: Plan, lanes: np.ndarray) -> np.ndarray | None:
    """Return each lane's mask of available actions, (lanes, H, S, A), or None if there is none."""
    available = plan.environment.available
    if available is None:
        return None
    _, instances, _ = np.unravel_index(lanes, plan.job.shape)
    return np.broadcast_to(available[instances], (len(lanes), *plan.job.task.shape))


def _migrate_v1(stored: Arrays, backend: Backend, hyperparameters: np.ndarray) -> Arrays:
    """Convert all arrays but a planning agent's. `hyperparameters` has a row for each lane."""
    task = backend.lane.task
    lane_count = len(hyperparameters)
    error_flag_dtype = backend.shapes["tally/faults"].dtype
    state = {
        "visits": stored["visits"].reshape(lane_count, *task.shape),
        "tally/totals/regret": stored["regret"],
        "tally/faults": np.zeros((lane_count, task.horizon), error_flag_dtype),
    }
    for name in backend.abstract_state.sums:
        state[f"sums/{name}"] = stored[f"sum/{name}"].reshape(lane_count, *task.shape)
    if isinstance(backend.lane.agent, PlanningAgent):
        return state
    if isinstance(backend.lane.agent, UCBMomentum):
        return state | _migrate_momentum_agent(stored)
    with use_host_float64():
        if isinstance(backend.lane.agent, StepAgent):
            return state | _migrate_step_agent(stored, backend, hyperparameters)
        return state | _migrate_episode_agent(stored, backend)


def _migrate_momentum_agent(stored: Arrays) -> Arrays:
    """Convert UCB Momentum, which was an episode agent whose V had a last row of zeros."""
    return {
        "agent/entries/q": stored["agent/q"],
        "agent/entries/upper": stored["agent/upper"],
        "agent/entries/w": stored["agent/w"],
        "agent/memory": stored["agent/value"][:, :-1],
        "agent/value": stored["agent/upper"].max(axis=-1),
        "agent/policy": stored["agent/policy"].astype(np.int32),
    }


def _migrate_episode_agent(stored: Arrays, backend: Backend) -> Arrays:
    """Rename an episode agent's arrays."""
    agent_state = backend.abstract_state.agent
    stored_names = [
        f"agent/{jax.tree_util.keystr(path, simple=True)}"
        for path, _ in jax.tree.leaves_with_path(agent_state)
    ]
    if len(set(stored_names)) < len(stored_names):
        stored_names = [f"{name}/{index}" for index, name in enumerate(stored_names)]
    names = state_arrays.flatten_with_names(agent_state, "agent")
    return {
        name: stored[stored_name] for name, stored_name in zip(names, stored_names, strict=True)
    }


def _migrate_step_agent(stored: Arrays, backend: Backend, hyperparameters: np.ndarray) -> Arrays:
    """Recompute a step agent's values and policy from its entries and candidate actions."""
    lane = backend.lane

    def compute_lane_tables(
        hyperparameters: jax.Array, entries: PyTree, candidates: jax.Array | None
    ) -> Arrays:
        agent = state_arrays.bind_parameters(lane, hyperparameters, lane.environment).agent
        assert isinstance(agent, StepAgent)

        def compute_state_tables(
            h: jax.Array, entries: PyTree, candidates: jax.Array | None
        ) -> agent_tables.AgentTables:
            step = lane.task.get_step(h)
            return agent_tables.initialize_tables(agent, step, candidates, None, entries)[0]

        compute_step_tables = jax.vmap(compute_state_tables, in_axes=(None, 0, 0))
        steps = jnp.arange(1.0, lane.task.horizon + 1)
        tables = jax.vmap(compute_step_tables)(steps, entries, candidates)
        return state_arrays.flatten_with_names(tables, "agent")

    arguments = (hyperparameters, *_read_entries(stored, backend, len(hyperparameters)))
    compute_tables = AOTFunction(jax.vmap(compute_lane_tables), *arguments)
    return jax.device_get(compute_tables(devices.get_cpu_device(), *arguments))


def _read_entries(
    stored: Arrays, backend: Backend, lane_count: int
) -> tuple[PyTree, np.ndarray | None]:
    """Return a step agent's entries and its candidates, if any, with shape (lanes, H, S, A)."""
    shape = (lane_count, *backend.lane.task.shape)
    agent = backend.lane.agent
    assert isinstance(agent, StepAgent)
    columns, estimate_count = _find_score_columns(agent, backend.lane.task)
    candidates = stored["scores"][..., estimate_count] > -np.inf

    def read_field(index: int, column: int | None) -> np.ndarray:
        if column is None:
            return stored[f"entry/{index}"]
        if column < len(ESTIMATE_NAMES) and ESTIMATE_NAMES[column] in stored:
            return stored[ESTIMATE_NAMES[column]]
        # The entry of an eliminated action is never read.
        return np.where(candidates, stored["scores"][..., column], 0)

    fields = [read_field(index, column).reshape(shape) for index, column in enumerate(columns)]
    abstract_tables = backend.abstract_state.agent
    entries = jax.tree.unflatten(jax.tree.structure(abstract_tables.entries), fields)
    if abstract_tables.candidates is None:
        return entries, None
    return entries, candidates.reshape(shape)


def _find_score_columns(agent: StepAgent, task: Task) -> tuple[list[int | None], int]:
    """Return the column of `scores` of each entry field, if any, and the number of estimates."""
    columns: list[int | None] = []

    def trace_estimates(h: jax.Array) -> list[jax.Array]:
        entry = as_float64(agent.start(task.get_step(h)))
        estimates = jax.tree.leaves(agent.estimate(entry))
        for field in jax.tree.leaves(entry):
            matches = (column for column, estimate in enumerate(estimates) if estimate is field)
            columns.append(next(matches, None))
        return estimates

    estimate_count = len(jax.eval_shape(trace_estimates, 1.0))
    return columns, estimate_count
