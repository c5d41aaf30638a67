"""The tables of a `LinearAgent`. Their field names are keys in checkpoints, and must not change.

The samples are not stored. With y = sum phi r, and B the S x d matrix whose row x is the sum of phi
over the samples with s' = x, the weights are w = G^-1 (y + B^T V').

The inverse of the Gram matrix G is stored as a *root*: a matrix R with G^-1 = R^T R. Potter's
rank-one update of R keeps G^-1 positive definite, and R has the square root of its condition
number, so it needs no refactorisation. The Sherman-Morrison update of G^-1 itself is less accurate
by orders of magnitude once some directions have many more samples than others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import PyTree, Task
from qgap_jax.lane.indexing import gather_tables, scatter_tables


class CompensatedSum(NamedTuple):
    """Sums by Kahan's method. A plain sum of K equal terms has an error of order 1e-16 K^2.

    Attributes:
        total: the sums.
        excess: the rounding error of each.
    """

    total: Array
    excess: Array

    def add(self, terms: Array) -> "CompensatedSum":
        """Return the sums with one more term each."""
        corrected = terms - self.excess
        total = self.total + corrected
        return CompensatedSum(total, excess=(total - self.total) - corrected)


class Sample(NamedTuple):
    """Each step's latest visit, arrays (H,). The update writes it, and the next plan adds it."""

    state: Array
    action: Array
    next_state: Array
    reward: Array


class Regression(NamedTuple):
    """Each step's ridge regression. Only the first three fields are read by a later plan.

    Attributes:
        root: R, (H, d, d).
        reward_moments: y, (H, d).
        transition_moments: B, (H, S, d).
        whitened_sample: z = R phi, for the latest sample and the R before it, (H, d).
        direction: u = R^T z / sqrt(1 + z . z), so that the sample subtracts u u^T from G^-1.
        gain: g = z / (1 + sqrt(1 + z . z)), so that it subtracts g u^T from R.
        moments: m = y + B^T V', (H, d).
        whitened_moments: R m, (H, d).
        weights: w = R^T R m, (H, d).
    """

    root: Array
    reward_moments: CompensatedSum
    transition_moments: CompensatedSum
    whitened_sample: Array
    direction: Array
    gain: Array
    moments: Array
    whitened_moments: Array
    weights: Array


class LinearTables(NamedTuple):
    """The state of a `LinearAgent`.

    Attributes:
        sample: the latest visits.
        regression: the statistics and the weights.
        variance: phi^T G^-1 phi, (H, S, A).
        q: the results of `backup` in the last plan, a pytree of arrays (H, S, A).
        policy: the action to take, (H, S) int32.
        candidates: whether an action is available, (H, S, A) bool. None if all are.
    """

    sample: Sample
    regression: Regression
    variance: Array
    q: PyTree
    policy: Array
    candidates: Array | None


def make_initial_tables(task: Task, available: Array | None) -> LinearTables:
    """Return the tables before the first plan: zeros, and None for `q`."""
    horizon, state_count, _ = task.shape
    d = task.feature_dimension
    assert d is not None
    indices = jnp.zeros(horizon, jnp.int32)
    vectors = jnp.zeros((horizon, d))
    regression = Regression(
        root=jnp.zeros((horizon, d, d)),
        reward_moments=CompensatedSum(vectors, vectors),
        transition_moments=CompensatedSum(*jnp.zeros((2, horizon, state_count, d))),
        whitened_sample=vectors,
        direction=vectors,
        gain=vectors,
        moments=vectors,
        whitened_moments=vectors,
        weights=vectors,
    )
    return LinearTables(
        sample=Sample(indices, indices, indices, reward=jnp.zeros(horizon)),
        regression=regression,
        variance=jnp.zeros(task.shape),
        q=None,
        policy=jnp.zeros((horizon, state_count), jnp.int32),
        candidates=available,
    )


def write_regression(
    tables: LinearTables, values: Mapping[str, PyTree], h: Array, *index: Array
) -> LinearTables:
    """Write the result of a regression stage.

    Args:
        tables: the lane's complete tables.
        values: the new elements, by field of `Regression`. Those of `transition_moments` belong to
            the row of the sample's next state.
        h: the step.
        *index: the elements' index along the axes of size d. Without it, `values` has those axes.

    Returns:
        The updated tables.
    """
    fields = {}
    for name, value in values.items():
        rows = [gather_tables(tables.sample.next_state, h)] if name == "transition_moments" else []
        fields[name] = scatter_tables(getattr(tables.regression, name), value, h, *rows, *index)
    return tables._replace(regression=tables.regression._replace(**fields))
