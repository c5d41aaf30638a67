"""StrongEuler: value iteration with upper and lower confidence bounds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.array_ops import sqrt_variance
from qgap_jax.agents.base import Scalar, Step, Task, Visit
from qgap_jax.agents.bounds import Bounds
from qgap_jax.agents.mixins import MAX_REWARD_VARIANCE, LogFactorMixin
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.utils import validation


class StrongEulerEntry(NamedTuple):
    """What `StrongEuler` stores for one state and action."""

    reward: Scalar  # rhat
    reward_variance: Scalar  # Var(r)
    low_order: Scalar  # 8 iota / (3 (n - 1))
    reward_bonus: Scalar  # the term of b that contains Var(r)


class StrongEuler(PlanningAgent, LogFactorMixin):
    """Optimistic value iteration whose bonus depends on the width of the confidence interval.

    Before each episode, by backward induction, with v = H - h + 1, n the visit count, rhat the
    mean reward and Phat the transition frequencies:

        U = min(v, rhat + Phat VU + c b), and v where n <= 1
        L = max(0, rhat + Phat VL - c b), and 0 where n <= 1

    VU and VL are U and L at the action that maximises U. With d = sqrt(Phat (VU - VL)^2):

        b = d sqrt(S iota / n) + 8 S H iota / (3 n)
            + min(1, sqrt(2 Var(r) iota / n) + 8 iota / (3 (n - 1)))
            + min(H, sqrt(2 Var_Phat(VU) iota / n) + 8 H iota / (3 (n - 1)) + d sqrt(2 iota / n))

    The cap of 1 and the empirical Var(r) give a valid bound only for bounded rewards. With Gaussian
    rewards there is no such cap, and Var(r) is its maximum of 1/4.

    References:
        Simchowitz and Jamieson, 2019.

    Args:
        c: the scale of the bonus.
        pooled: whether all steps share their statistics. This is correct only if the MDP's rewards
            and transitions are the same at every step.
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        validation.validate_float("c", self.c)

    def start(self, task: Task) -> StrongEulerEntry:
        return StrongEulerEntry(reward=0.0, reward_variance=0.0, low_order=0.0, reward_bonus=0.0)

    def learn(self, entry: StrongEulerEntry, visit: Visit, step: Step) -> StrongEulerEntry:
        weight = 1 / visit.count
        residual = visit.reward - entry.reward
        variance = (1 - weight) * (entry.reward_variance + weight * residual**2)
        return self.make_entry(entry.reward + weight * residual, variance, visit.count, step)

    def make_entry(self, reward: Array, variance: Array, n: Array, task: Task) -> StrongEulerEntry:
        """Return the entry of `n` rewards with the mean `reward` and this `variance`."""
        low_order = 8 / 3 * self.iota / jnp.maximum(n - 1, 1)
        if task.unbounded_rewards:
            bonus = jnp.sqrt(2 * MAX_REWARD_VARIANCE * self.iota / n) + low_order
            return StrongEulerEntry(reward, variance, low_order, bonus)
        deviation = sqrt_variance(2 * variance * self.iota / n) if task.noisy else 0
        return StrongEulerEntry(reward, variance, low_order, jnp.minimum(deviation + low_order, 1))

    def terminal(self, task: Task) -> Bounds:
        return Bounds(upper=jnp.zeros(()), lower=jnp.zeros(()))

    def backup(self, entry: StrongEulerEntry, model: PairModel, step: Step) -> Bounds:
        H, S, _ = step.shape
        v = step.remaining
        iota_over_n = self.iota * model.inverse_count
        mean = model.mean()
        variance = model.mean(lambda value: (value.upper - mean.upper) ** 2)
        squared_width = model.mean(lambda value: (value.upper - value.lower) ** 2)
        width_term = sqrt_variance(squared_width * iota_over_n)  # d sqrt(iota / n)
        value_term = sqrt_variance(2 * variance * iota_over_n)
        bonus = self.c * (
            S**0.5 * width_term
            + 8 / 3 * S * H * iota_over_n
            + entry.reward_bonus
            + jnp.minimum(value_term + H * entry.low_order + 2**0.5 * width_term, H)
        )
        upper = jnp.minimum(entry.reward + mean.upper + bonus, v)
        lower = jnp.maximum(entry.reward + mean.lower - bonus, 0)
        has_two_visits = model.inverse_count < 1
        return Bounds(jnp.where(has_two_visits, upper, v), jnp.where(has_two_visits, lower, 0))

    def priority(self, q: Bounds) -> Scalar:
        return q.upper

    def bounds(self, q: Bounds) -> dict[str, Scalar]:
        return {"upper": q.upper}
