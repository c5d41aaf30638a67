"""UCB-Bernstein."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Scalar, Step, Visit
from qgap_jax.agents.mixins import LogFactorMixin
from qgap_jax.agents.model_free.q_learning import QLearning
from qgap_jax.utils import validation


class BernsteinEntry(NamedTuple):
    """The entry of `UCBBernstein` for one (h, s, a)."""

    q: Scalar
    total: Scalar  # the sum of the next states' values over all visits
    squares: Scalar  # the sum of their squares
    beta: Scalar  # beta_t of the latest visit


class UCBBernstein(QLearning, LogFactorMixin):
    """Optimistic Q-learning with a Bernstein bonus.

    The update is that of `UCBHoeffding`. With W the empirical variance of the t next-state values
    observed so far, the bonus is:

        beta_t = min(c1 (sqrt(H (W + H) iota / t) + sqrt(H^7 S A) iota / t), c2 sqrt(H^3 iota / t))
        b_t    = (beta_t - (1 - eta_t) beta_(t-1)) / (2 eta_t), with beta_0 = 0

    References:
        Jin et al., 2018.

    Args:
        c1: the constant of the Bernstein term.
        c2: the constant of the Hoeffding term.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    c1: float = 1.0
    c2: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        validation.validate_float("c1", self.c1)
        validation.validate_float("c2", self.c2)

    def start(self, step: Step) -> BernsteinEntry:
        return BernsteinEntry(q=step.horizon, total=0.0, squares=0.0, beta=0.0)

    def learn(self, entry: BernsteinEntry, visit: Visit, step: Step) -> BernsteinEntry:
        H, S, A = step.shape
        t, v = visit.count, visit.next_value
        total = entry.total + v
        squares = entry.squares + v**2
        inverse_t = 1 / t
        variance = squares * inverse_t - (total * inverse_t) ** 2
        iota_over_t = self.iota * inverse_t
        bernstein_term = self.c1 * (
            jnp.sqrt(H * (variance + H) * iota_over_t) + (H**7 * S * A) ** 0.5 * iota_over_t
        )
        hoeffding_term = self.c2 * H**1.5 * jnp.sqrt(iota_over_t)
        beta = jnp.minimum(bernstein_term, hoeffding_term)
        eta_times_bonus = (beta - (1 - self.eta(t, step)) * entry.beta) / 2
        q = self.average(entry.q, visit.reward + v, t, step) + eta_times_bonus
        return BernsteinEntry(q, total, squares, beta)

    def estimate(self, entry: BernsteinEntry) -> Scalar:
        return entry.q

    def value(self, best: Array, step: Step) -> Array:
        return jnp.minimum(best, step.horizon)
