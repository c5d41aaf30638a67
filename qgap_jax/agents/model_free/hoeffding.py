"""UCB-Hoeffding and ULCB-Hoeffding."""

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Scalar, Step, Visit
from qgap_jax.agents.bounds import Bounds
from qgap_jax.agents.mixins import BonusMixin, LogFactorMixin
from qgap_jax.agents.model_free.q_learning import QLearning
from qgap_jax.agents.ties import TOLERANCE


class HoeffdingBase(BonusMixin, QLearning, LogFactorMixin):
    """The base class of Q-learning agents with the Hoeffding bonus b_t = c sqrt(H^3 iota / t)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        self.validate_bonus()

    def bonus(self, t: Array, step: Step) -> Array:
        """Return the bonus b_t of visit number `t`, counted from 1, at `step`."""
        return self.c * self.span(step) * jnp.sqrt(step.horizon * self.iota / t)


class UCBHoeffding(HoeffdingBase):
    """Optimistic Q-learning with a Hoeffding bonus.

    Q and V start at H, and the agent acts greedily on Q. At visit number t to (h, s, a), with
    b_t = c sqrt(H^3 iota / t):

        Q(s,a) <- (1 - eta_t) Q(s,a) + eta_t (r + V(s') + b_t)
        V(s)   <- min(H, max_a Q(s,a))

    References:
        Jin et al., 2018.

    Args:
        c: the scale of the bonus.
        form: "printed" has b_t = c sqrt(H^3 iota / t), and values that start at and are capped by
            H. "remaining" has b_t = c (H - h) sqrt(H iota / t), and the cap H - h + 1. With noisy
            rewards, its factor H - h becomes H - h + 1.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    def start(self, step: Step) -> Scalar:
        return self.cap(step)

    def learn(self, entry: Array, visit: Visit, step: Step) -> Array:
        target = visit.reward + visit.next_value + self.bonus(visit.count, step)
        return self.average(entry, target, visit.count, step)

    def value(self, best: Array, step: Step) -> Array:
        return jnp.minimum(best, self.cap(step))


class ULCBHoeffding(HoeffdingBase):
    """Q-learning with upper and lower confidence bounds, and action elimination.

    U and VU start at H, L and VL at 0, and every action is a candidate. The agent selects the
    candidate with the largest U - L. At visit number t to (h, s, a), with
    b_t = c sqrt(H^3 iota / t):

        U(s,a) <- (1 - eta_t) U(s,a) + eta_t (r + VU(s') + b_t)
        L(s,a) <- (1 - eta_t) L(s,a) + eta_t (r + VL(s') - b_t)
        VU(s)  <- min(H, max of U over the candidates)
        VL(s)  <- max(0, max of L over the candidates)

    Then every candidate with U(s,a) < VL(s) is eliminated permanently.

    References:
        Zhang, Zheng and Xue, "Q-Learning with Fine-Grained Gap-Dependent Regret", ICLR 2026.
        arXiv:2510.06647.

    Args:
        c: the scale of the bonus.
        form: "printed" has b_t = c sqrt(H^3 iota / t), and values that start at and are capped by
            H. "remaining" has b_t = c (H - h) sqrt(H iota / t), and the cap H - h + 1. With noisy
            rewards, its factor H - h becomes H - h + 1.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    def start(self, step: Step) -> Bounds:
        return Bounds(upper=jnp.asarray(self.cap(step)), lower=jnp.asarray(0.0))

    def learn(self, entry: Bounds, visit: Visit, step: Step) -> Bounds:
        t, r, v = visit.count, visit.reward, visit.next_value
        b = self.bonus(t, step)
        return Bounds(
            upper=self.average(entry.upper, r + v.upper + b, t, step),
            lower=self.average(entry.lower, r + v.lower - b, t, step),
        )

    def priority(self, entry: Bounds) -> Array:
        return entry.upper - entry.lower

    def value(self, best: Bounds, step: Step) -> Bounds:
        return Bounds(jnp.minimum(best.upper, self.cap(step)), jnp.maximum(best.lower, 0))

    def threshold(self, value: Bounds) -> Array:
        # Without the tolerance, rounding error could eliminate a tied optimal action.
        return value.lower - TOLERANCE
