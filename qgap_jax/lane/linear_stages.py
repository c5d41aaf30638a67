"""The stages in which a `LinearAgent` plans, and their reference schedule.

For each step, from the last, they are:

    REGRESSION_STAGES   in order, each for every feature j, or for every element (i, j) of R
    compute_linear_q    for each state and action
    select_action       for each state, as for a `PlanningAgent`

No stage reads what it writes at another index. They also run once before the first episode, on
tables of zeros, and then initialise R and the variances. In them, `state.episode` is the number of
completed episodes. `linear_tables` defines the symbols.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.base import PyTree, as_float64
from qgap_jax.agents.blocks import Block, read_block, sum_blocks
from qgap_jax.agents.linear import LinearAgent, LinearFit
from qgap_jax.lane import linear_tables
from qgap_jax.lane.indexing import Index, gather_tables, make_indices, scatter_tables
from qgap_jax.lane.linear_tables import LinearTables, Regression
from qgap_jax.lane.planning_stages import PlanningStages
from qgap_jax.lane.state import LaneState
from qgap_jax.utils import jax_compat

type _Elements = dict[str, PyTree]  # by field of `Regression`


class LinearStages(PlanningStages):
    """The single-element functions of a lane whose agent is a `LinearAgent`."""

    @property
    def linear_agent(self) -> LinearAgent:
        """The agent, with the type that these stages require."""
        return cast(LinearAgent, self.agent)

    # The stages.

    def add_sample(self, state: LaneState, h: Array, _: Array, j: Array) -> _Elements:
        """Add element j of the sample to y and B, and compute z."""
        sample = gather_tables(state.agent.sample, h)
        regression: Regression = state.agent.regression
        pair = (state.instance, sample.state, sample.action)
        phi = jnp.where(state.episode > 0, gather_tables(self.environment.features, *pair, j), 0)
        reward_moment = gather_tables(regression.reward_moments, h, j)
        transition_moment = gather_tables(regression.transition_moments, h, sample.next_state, j)

        def multiply_block(block: Block) -> Array:
            return read_block(regression.root, h, j, block) * self._read_features(*pair, block)

        return {
            "reward_moments": reward_moment.add(phi * sample.reward),
            "transition_moments": transition_moment.add(phi),
            "whitened_sample": self._sum_over_features(state, multiply_block),
        }

    def compute_root_factors(self, state: LaneState, h: Array, _: Array, j: Array) -> _Elements:
        """Compute element j of u and g."""
        regression: Regression = state.agent.regression
        z = regression.whitened_sample
        squared_norm = self._sum_over_features(state, lambda block: read_block(z, h, block) ** 2)
        norm = jnp.sqrt(1 + squared_norm)
        return {
            "direction": self._multiply_column(state, regression.root, z, h, j) / norm,
            "gain": gather_tables(z, h, j) / (1 + norm),
        }

    def update_root(self, state: LaneState, h: Array, i: Array, j: Array) -> _Elements:
        """Compute element (i, j) of R. The first plan sets it to that of I / sqrt(lambda)."""
        regression: Regression = state.agent.regression
        decrement = gather_tables(regression.gain, h, i) * gather_tables(regression.direction, h, j)
        diagonal = jnp.where(state.episode > 0, -1, i)
        initial_value = 1 / jnp.sqrt(self.linear_agent.ridge)
        root = gather_tables(regression.root, h, i, j) - decrement
        return {"root": jnp.where(j == diagonal, initial_value, root)}

    def compute_moments(
        self, state: LaneState, h: Array, next_values: Array, j: Array
    ) -> _Elements:
        """Compute element j of m. At the last step, `next_values` may be anything."""
        regression: Regression = state.agent.regression

        def multiply_block(block: Block) -> Array:
            column = read_block(regression.transition_moments.total, h, block, j)
            return column * read_block(next_values, block)

        value_moment = sum_blocks(self.task.states, multiply_block, varying_like=state)
        value_moment = jnp.where(h < self.task.horizon - 1, value_moment, 0)
        return {"moments": gather_tables(regression.reward_moments.total, h, j) + value_moment}

    def whiten_moments(self, state: LaneState, h: Array, _: Array, j: Array) -> _Elements:
        """Compute element j of R m."""
        regression: Regression = state.agent.regression

        def multiply_block(block: Block) -> Array:
            row = read_block(regression.root, h, j, block)
            return row * read_block(regression.moments, h, block)

        return {"whitened_moments": self._sum_over_features(state, multiply_block)}

    def compute_weights(self, state: LaneState, h: Array, _: Array, j: Array) -> _Elements:
        """Compute element j of w."""
        regression: Regression = state.agent.regression
        vectors = regression.whitened_moments
        return {"weights": self._multiply_column(state, regression.root, vectors, h, j)}

    def compute_linear_q(
        self, state: LaneState, h: Array, s: Array, a: Array
    ) -> tuple[PyTree, Array]:
        """Return the new elements of `LinearTables.q` and `LinearTables.variance` at (h, s, a)."""
        tables: LinearTables = state.agent
        vectors = (tables.regression.weights, tables.regression.direction)

        def multiply_block(block: Block) -> list[Array]:
            phi = self._read_features(state.instance, s, a, block)
            return [phi * read_block(vector, h, block) for vector in vectors]

        def compute_initial_variance() -> Array:
            squared_norm = self._sum_over_features(
                state, lambda block: self._read_features(state.instance, s, a, block) ** 2
            )
            return jax_compat.cast_varying_like(squared_norm / self.linear_agent.ridge, state)

        variance = jax_compat.cast_varying_like(gather_tables(tables.variance, h, s, a), state)
        variance = lax.cond(state.episode == 0, compute_initial_variance, lambda: variance)
        prediction, projection = self._sum_over_features(state, multiply_block)
        variance -= projection**2
        variance = jnp.where(variance < 0, 0, variance)
        q = self.linear_agent.backup(LinearFit(prediction, variance), self._make_step(h))
        return as_float64(q), variance

    # The reference schedule.

    def compute_linear_plan(self, state: LaneState) -> LaneState:
        """Return `state` with the latest samples added, and with the new Q-values and policy."""
        features = make_indices(self._feature_count)

        def solve_step(carry: tuple[LinearTables, Array], h: Array) -> tuple[PyTree, PyTree]:
            tables, next_values = carry
            for function, has_rows in REGRESSION_STAGES:
                stage = self.bind_stage(function, self, state._replace(agent=tables), h)
                compute_row = jax.vmap(stage, (None, 0))
                if has_rows:
                    values = jax.vmap(compute_row, (0, None))(features, features)
                else:
                    values = compute_row(next_values, features)
                tables = linear_tables.write_regression(tables, values, h)
            backup = self.bind_stage(self.compute_linear_q, state._replace(agent=tables), h)
            q, variance = self._map_pairs(backup)
            tables = tables._replace(variance=scatter_tables(tables.variance, variance, h))
            selection = self._select_actions(state, h, q)
            outputs = ((tables, selection.value), (q, selection._replace(value=None)))
            return jax_compat.cast_varying_like(outputs, state)

        carry = jax_compat.cast_varying_like((state.agent, jnp.zeros(self.task.states)), state)
        steps = make_indices(self.task.horizon)
        (tables, _), (q, selection) = lax.scan(solve_step, carry, steps, reverse=True)
        return self._store_plan(state._replace(agent=tables), q, selection)

    @property
    def _feature_count(self) -> int:
        return cast(int, self.task.feature_dimension)

    def _map_pairs(self, function: Callable[[Array, Array], PyTree]) -> PyTree:
        """Return `function(s, a)` for all states and actions, as arrays (S, A)."""
        map_actions = jax.vmap(function, (None, 0))
        states = make_indices(self.task.states)
        return jax.vmap(map_actions, (0, None))(states, make_indices(self.task.actions))

    def _read_features(self, instance: Array, s: Index, a: Index, block: Block) -> Array:
        return read_block(cast(Array, self.environment.features), instance, s, a, block)

    def _sum_over_features(
        self, state: LaneState, compute_terms: Callable[[Block], PyTree]
    ) -> PyTree:
        return sum_blocks(self._feature_count, compute_terms, varying_like=state)

    def _multiply_column(
        self, state: LaneState, matrices: Array, vectors: Array, h: Array, j: Array
    ) -> Array:
        """Return `vectors[h] @ matrices[h, :, j]`."""
        return self._sum_over_features(
            state, lambda block: read_block(vectors, h, block) * read_block(matrices, h, block, j)
        )


class RegressionStage(NamedTuple):
    """A function `(lane, state, h, x, j)` that returns elements of `Regression`.

    Attributes:
        function: a method of `LinearStages`.
        has_rows: whether x is a row index of R. Otherwise it is the values of step h + 1, (S,).
    """

    function: Callable[..., _Elements]
    has_rows: bool = False


REGRESSION_STAGES = (
    RegressionStage(LinearStages.add_sample),
    RegressionStage(LinearStages.compute_root_factors),
    RegressionStage(LinearStages.update_root, has_rows=True),
    RegressionStage(LinearStages.compute_moments),
    RegressionStage(LinearStages.whiten_moments),
    RegressionStage(LinearStages.compute_weights),
)
