"""The three baselines of UCB Momentum's experiment, as its authors' code implements them.

Throughout, v = H - h + 1 is the remaining horizon.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import qgap_jax as qg


def compute_bonus(inverse_count, v):
    """Return min(sqrt(1 / n) + v / n, v), the bonus of all four agents, for n visits.

    An unvisited action has `inverse_count` 1, and therefore the bonus v.
    """
    return jnp.minimum(jnp.sqrt(inverse_count) + v * inverse_count, v)


class OptQLEntry(NamedTuple):
    """The Q-value of one (h, s, a), without and with the bonus."""

    q: float
    upper: float


class OptQL(qg.StepAgent):
    """Q-learning initialised at Q = 0, with the bonus added outside the running average."""

    def start(self, step):
        return OptQLEntry(q=0.0, upper=step.remaining)

    def learn(self, entry, visit, step):
        eta = (step.horizon + 1) / (step.horizon + visit.count)
        q = entry.q + eta * (visit.reward + visit.next_value - entry.q)
        return OptQLEntry(q, upper=q + compute_bonus(1 / visit.count, step.remaining))

    def estimate(self, entry):
        return entry.upper

    def value(self, best, step):
        return jnp.minimum(best, step.remaining)


class UncappedUCBVI(qg.UCBVI):
    """UCBVI that caps V at H, instead of Q at v. Unvisited actions have uniform transitions."""

    def backup(self, entry, model, step):
        uniform_mean = model.sum(lambda counts, values, key: values) / step.states
        mean = jnp.where(model.count > 0, model.mean(), uniform_mean)
        return entry.reward + compute_bonus(model.inverse_count, step.remaining) + mean

    def value(self, best, step):
        return jnp.minimum(best, step.horizon)


class VisitStatistics(NamedTuple):
    """Sums over the visits. The shapes are those of one (h, s); the fields are checkpoint keys."""

    visits: jnp.ndarray  # (A,): visit counts
    paid: jnp.ndarray  # (A,): reward sums
    moves: jnp.ndarray  # (A, S): transition counts

    def compute_q(self, next_values, v):
        """Return rhat + b + Phat V, of shape (A,). Unvisited actions have uniform transitions."""
        target_sum = self.paid + (self.moves * next_values).sum(axis=-1)
        inverse_count = 1 / jnp.maximum(self.visits, 1)
        mean_target = jnp.where(self.visits > 0, target_sum * inverse_count, next_values.mean())
        return mean_target + compute_bonus(inverse_count, v)

    def select_states(self, h, s):
        """Index each field of the full (H, S, ...) arrays with `[h, s]`."""
        return jax.tree.map(lambda array: array[h, s], self)


class GreedyUCBVI(qg.EpisodeAgent):
    """Efroni et al. 2019: one-step lookahead, with V decreased only in the visited states.

    Its state is a pair of `VisitStatistics` and the values V, of shape (H + 1, S).
    """

    def init(self, task, key):
        zeros = jnp.zeros(task.shape)
        v = jnp.arange(task.horizon, -1.0, -1.0)
        transition_counts = jnp.zeros((*task.shape, task.states))
        statistics = VisitStatistics(visits=zeros, paid=zeros, moves=transition_counts)
        return statistics, v[:, None] + jnp.zeros(task.states)

    def act(self, state, h, s):
        statistics, values = state
        horizon = len(statistics.visits)
        return statistics.select_states(h, s).compute_q(values[h + 1], horizon - h)

    def update(self, state, episode, task, key):
        statistics, values = state
        h = jnp.arange(task.horizon)
        s = episode.states
        visited = statistics.select_states(h, s)
        q = jax.vmap(VisitStatistics.compute_q)(visited, values[1:], task.horizon - h)
        max_q = q.max(axis=-1)

        action_mask = jax.nn.one_hot(episode.actions, task.actions)
        next_state_mask = jax.nn.one_hot(episode.next_states, task.states)
        increments = VisitStatistics(
            visits=action_mask,
            paid=action_mask * episode.rewards[:, None],
            moves=action_mask[..., None] * next_state_mask[:, None],
        )

        def add_increment(array, rows, increment):
            return array.at[h, s].set(rows + increment)

        statistics = jax.tree.map(add_increment, statistics, visited, increments)
        return statistics, values.at[h, s].min(max_q)
