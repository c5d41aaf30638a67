"""The interface of model-based agents that plan by backward induction, `PlanningAgent`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Agent, PyTree, Scalar, Step, Task, Visit, as_float64
from qgap_jax.agents.blocks import Block, read_block, sum_blocks
from qgap_jax.agents.bounds import find_bounds


@dataclasses.dataclass(frozen=True)
class PairModel:
    """The empirical model of one (h, s, a), from which a `PlanningAgent` computes its Q-value.

    The compiler eliminates what the agent does not read.

    Attributes:
        count: n, the number of transitions in the model, as a float.
        inverse_count: 1 / n, and 1 where n = 0.
        transition_counts: N(s'), the number of transitions to each next state, (S,).
        next_values: V(s'), the next step's value of each state, a pytree of arrays (S,).
        is_terminal: whether this is step H, where all next values equal `terminal`. A Python bool.
        normal: a standard normal sample, new for each (h, s, a) in each plan.
        key: a JAX PRNG key, new in each plan. Pooled steps receive the same key.
        block_key: the key from which `sum` derives its keys.
    """

    count: Array
    inverse_count: Array
    transition_counts: Array
    next_values: PyTree
    is_terminal: bool
    normal: Array
    key: Array
    block_key: Array

    def mean(self, function: Callable[[PyTree], PyTree] = lambda value: value) -> PyTree:
        """Compute Phat f(V), the mean of a function of the next value over the transitions.

        Args:
            function: f, which maps one state's value to a scalar, or to a pytree of scalars. It
                must be finite in every state, also in those with a count of 0.

        Returns:
            The mean of each scalar, which is 0 where n = 0.
        """
        if self.is_terminal:
            output = function(jax.tree.map(lambda values: values[0], self.next_values))
            return jax.tree.map(lambda term: jnp.where(self.count > 0, term, 0.0), output)

        def weight_terms(counts: Array, values: PyTree, key: Array) -> PyTree:
            return jax.tree.map(lambda terms: counts * terms, jax.vmap(function)(values))

        return jax.tree.map(lambda total: total * self.inverse_count, self.sum(weight_terms))

    def variance(self, function: Callable[[PyTree], Array] = lambda value: value) -> Array:
        """Compute Var_Phat(f(V)), for a scalar `function` f. It is 0 where n = 0."""
        if self.is_terminal:
            return jnp.float64(0)
        mean = self.mean(function)  # subtracted first, to avoid cancellation
        return self.mean(lambda value: (function(value) - mean) ** 2)

    def sum(self, function: Callable[[Array, PyTree, Array], PyTree]) -> PyTree:
        """Sum terms over all next states, including those that have not been observed.

        Args:
            function: maps `(transition_counts, next_values, key)` of a block of next states to an
                array with one term for each state, or to a pytree of such arrays. Each block has
                its own key, which is the same in every call of this method.

        Returns:
            The scalar sum of each array.

        Raises:
            TypeError: if an array does not have one term for each state of the block.
        """

        def compute_terms(block: Block) -> PyTree:
            tables = (self.transition_counts, self.next_values)
            counts, values = jax.tree.map(lambda table: read_block(table, block), tables)
            terms = function(counts, values, jax.random.fold_in(self.block_key, block.number))
            return jax.tree.map(functools.partial(_check_terms, block.size), as_float64(terms))

        state_count = len(self.transition_counts)
        return sum_blocks(state_count, compute_terms, self.transition_counts, is_fusable=True)


def _check_terms(state_count: int, terms: Array) -> Array:
    if terms.shape != (state_count,):
        raise TypeError(
            "The function given to model.sum() or model.mean() must give one term for each next "
            f"state, but it gives the shape {terms.shape} for a block of {state_count} states. "
            "Return the terms without summing them, and several results as a tuple"
        )
    return terms


class BackwardInductionAgent(Agent):
    """The methods that `PlanningAgent` and `LinearAgent` share. Each defines its own `backup`."""

    def priority(self, q: PyTree) -> Scalar:
        """Return the scalar score of a result of `backup`. By default, that result.

        The available action with the highest priority is selected, with ties broken by the run's
        rule.
        """
        return q

    def value(self, best: PyTree, step: Step) -> PyTree:
        """Compute a state's value.

        Args:
            best: the maximum Q-value of the available actions. If `backup` returns several values,
                those of the selected action.
            step: the task at the state's step.

        Returns:
            The next value for the previous step. By default, `best`.
        """
        return best

    def bounds(self, q: PyTree) -> Mapping[str, Scalar]:
        """Return the bounds "upper" and "lower" in `q`, a result of `backup`, for the probes."""
        return find_bounds(q)


class PlanningAgent(BackwardInductionAgent):
    """A model-based agent that follows the policy of backward induction on its empirical model.

    The lane counts the transitions of each (h, s, a), and stores one more *entry* for it: a float,
    or a NamedTuple or dict of floats or short vectors. The methods receive one (h, s, a) at a time.
    `start`, `learn` and `backup` are required.

    Args:
        pooled: whether all steps share their entries and transition counts. This is correct only
            if the MDP's rewards and transitions are the same at every step.
    """

    pooled: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.pooled, bool):
            raise ValueError(f"pooled must be True or False, not {self.pooled!r}")

    def start(self, task: Task) -> PyTree:
        """Return the entry of a state and action that has not been visited."""
        raise NotImplementedError(f"{type(self).__name__} must define start(self, task)")

    def learn(self, entry: PyTree, visit: Visit, step: Step) -> PyTree:
        """Update an entry from one visit.

        Args:
            entry: the entry of the visited (h, s, a).
            visit: the observed transition, without values and memories. If the steps are pooled,
                its `count` includes the visits at all steps.
            step: the task at step h.

        Returns:
            The updated entry, with the structure and shapes of `entry`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define learn(self, entry, visit, step)"
        )

    def backup(self, entry: PyTree, model: PairModel, step: Step) -> PyTree:
        """Compute the Q-value of one (h, s, a).

        Args:
            entry: its entry.
            model: its transition counts, and the next step's values.
            step: the task at step h.

        Returns:
            A scalar, or a tuple, NamedTuple or dict of scalars.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define backup(self, entry, model, step)"
        )

    def terminal(self, task: Task) -> PyTree:
        """Return every state's value after the last step, structured as `value`. By default, 0."""
        return 0.0

    def refreshes(self, entry: PyTree, visit: Visit, step: Step) -> Array | None:
        """Return whether to refresh the model of the visited (h, s, a), or None to always do so.

        `entry` is the one that `learn` has just returned. `backup` reads each entry and model as
        they were at the end of the episode of their last refresh. The agent plans only after
        episodes with a refresh.
        """
        return None

    def restarts(self) -> bool:
        """Return whether an entry and its model start again after each of the `refreshes`.

        `Visit.count` does not restart.
        """
        return False

    def quantities(self, entries: PyTree, q: PyTree) -> Mapping[str, Array]:
        """Compute what `record="quantities"` records.

        Args:
            entries: all entries, with the leading axes (H, S, A).
            q: the results of `backup` in the last plan, arrays (H, S, A).

        Returns:
            Arrays by name. A scalar is recorded as a curve, and an array (H, S, A) or (H, S) as a
            final table.
        """
        return {}
