"""Converts the states of the five model-based agents, which were episode agents in formats 1 and 2.

With L layers, a table of pairs had the shape (L, A S), transition counts (L, S, A S) with the next
state first, and the optimistic Q (H, A, S). Besides `policy`, the agents stored:

    UCBVI, StrongEuler   model/{reward, reward_variance, moves}, upper
    MVP                  the same, and batch/{visits, reward, moves} for the next refresh
    RLSVI                totals/{reward, moves}
    PSRL                 posterior, (L, S, A, S + 2): the Dirichlet and then the Beta parameters

Q-values that were not stored become 0. Each plan replaces them before it reads them.
"""

import jax
import numpy as np

from qgap_jax.agents.base import Agent, PyTree, Task
from qgap_jax.agents.model_based.mvp import MVP
from qgap_jax.agents.model_based.psrl import PSRL
from qgap_jax.agents.model_based.rlsvi import RLSVI, RLSVIEntry
from qgap_jax.agents.model_based.strong_euler import StrongEuler
from qgap_jax.agents.model_based.ucbvi import UCBVI, UCBVIEntry
from qgap_jax.backends.base import Backend
from qgap_jax.lane import state_arrays
from qgap_jax.lane.planning_tables import EmpiricalModel, PairStatistics, PlanningTables
from qgap_jax.lane.state_arrays import Arrays
from qgap_jax.utils.jax_config import use_host_float64


def migrate_planning_agent(
    stored: Arrays, backend: Backend, hyperparameters: np.ndarray, available: np.ndarray | None
) -> Arrays:
    """Convert the arrays of a model-based agent.

    Args:
        stored: the lanes' arrays in format 1 or 2.
        backend: the backend of the current agent.
        hyperparameters: those of each lane, (lanes, scalar hyperparameters).
        available: each lane's available actions, (lanes, H, S, A). None if all are available.

    Returns:
        The arrays of the current agent, and the accumulator of its refreshes.

    Raises:
        KeyError: if an array is missing, or the agent is none of the five.
    """
    lane = backend.lane
    lane_count = len(hyperparameters)
    abstract_tables: PlanningTables = backend.abstract_state.agent
    columns = hyperparameters.T.reshape(-1, lane_count, 1, 1, 1)  # these broadcast with the tables
    reader = _TableReader(stored, lane.task)
    with use_host_float64():
        agent = state_arrays.bind_parameters(lane, columns, lane.environment).agent
        observed = jax.tree.map(np.asarray, _read_observed_model(agent, reader))

    visits = stored["visits"].reshape(lane_count, *lane.task.shape)
    q_leaves = [np.zeros_like(visits) for _ in jax.tree.leaves(abstract_tables.q)]
    if "agent/upper" in stored:
        q_leaves[0] = stored["agent/upper"].swapaxes(2, 3)
    tables = PlanningTables(
        observed=observed,
        refreshed=None,
        pooled_visits=visits.sum(axis=1, keepdims=True) if lane.is_pooled else None,  # type: ignore[arg-type]
        q=jax.tree.unflatten(jax.tree.structure(abstract_tables.q), q_leaves),
        policy=stored["agent/policy"].astype(np.int32),  # type: ignore[arg-type]
        candidates=available,  # type: ignore[arg-type]
    )
    if abstract_tables.refreshed is None:
        return state_arrays.flatten_with_names(tables, "agent")
    transitions = reader.read_transitions("model")
    reward_sum = reader.read_pairs("model", "reward") * transitions.sum(axis=-1)
    tables = tables._replace(refreshed=_make_model(reward_sum, transitions))
    refreshes = np.zeros((lane_count, lane.task.horizon), bool)
    return state_arrays.flatten_with_names(tables, "agent") | {"tally/refreshes": refreshes}


class _TableReader:
    """Reads stored tables, with the current order of their axes."""

    def __init__(self, stored: Arrays, task: Task) -> None:
        # Format 1 had no separator between the parts of a path.
        self._arrays = {name.replace("/", ""): array for name, array in stored.items()}
        self.task = task

    def read_array(self, *path: str) -> np.ndarray:
        """Return the array at `path` in the agent's state."""
        return self._arrays["".join(("agent", *path))]

    def read_pairs(self, *path: str) -> np.ndarray:
        """Return a table whose last axis had the pairs, with the last axes (S, A)."""
        array = self.read_array(*path)
        return array.reshape(*array.shape[:-1], self.task.actions, -1).swapaxes(-1, -2)

    def read_transitions(self, field: str) -> np.ndarray:
        """Return the transition counts in `field`, (lanes, L, S, A, S)."""
        return np.moveaxis(self.read_pairs(field, "moves"), 2, -1)


def _read_observed_model(agent: Agent, reader: _TableReader) -> EmpiricalModel:
    if isinstance(agent, MVP):
        return _make_model(reader.read_pairs("batch", "reward"), reader.read_transitions("batch"))
    if isinstance(agent, PSRL):
        posterior = reader.read_array("posterior")
        prior = np.expand_dims(agent.prior, -1) / reader.task.states
        return _make_model(posterior[..., -2] - 1, abs(np.rint(posterior[..., :-2] - prior)))
    if isinstance(agent, RLSVI):
        transitions = reader.read_transitions("totals")
        weight = 1 / (transitions.sum(axis=-1) + 1)
        reward_sum: PyTree = reader.read_pairs("totals", "reward")
        return _make_model(RLSVIEntry(reward_sum, weight, np.sqrt(weight)), transitions)

    transitions = reader.read_transitions("model")
    count = transitions.sum(axis=-1)
    n: PyTree = np.maximum(count, 1)
    reward: PyTree = reader.read_pairs("model", "reward")
    if isinstance(agent, UCBVI):
        return _make_model(UCBVIEntry(reward, agent.c * np.sqrt(1 / n)), transitions)
    if isinstance(agent, StrongEuler):
        variance: PyTree = reader.read_pairs("model", "reward_variance")
        entries = agent.make_entry(reward, variance, n, reader.task)
        return _make_model(jax.tree.map(lambda field: field * (count > 0), entries), transitions)
    raise KeyError(f"{agent.name} has no earlier format")


def _make_model(entries: PyTree, transitions: PyTree) -> EmpiricalModel:
    count = transitions.sum(axis=-1)
    return EmpiricalModel(PairStatistics(entries, count, 1 / np.maximum(count, 1)), transitions)
