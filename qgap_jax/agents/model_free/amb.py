"""Adaptive multi-step bootstrap: Refined AMB, and the original AMB."""

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Step, Visit
from qgap_jax.agents.model_free.hoeffding import Bounds, ULCBHoeffding


class RefinedAMB(ULCBHoeffding):
    """`ULCBHoeffding` with a multi-step bootstrap through decided states.

    A state is decided if it has one candidate at the start of the episode, and is then not
    updated. With h' the next step whose state s' is undecided, and b_t = c sqrt(H^3 iota / t):

        U(s,a) <- (1 - eta_t) U(s,a) + eta_t (r_h + ... + r_(h'-1) + VU(s') + b_t)
        L(s,a) <- (1 - eta_t) L(s,a) + eta_t (r_h + ... + r_(h'-1) + VL(s') - b_t)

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

    def through_decided(self, reward: Array, next_value: Bounds) -> Bounds:
        return Bounds(reward + next_value.upper, reward + next_value.lower)

    def learns(self, visit: Visit, step: Step) -> Array:
        return ~visit.decided


class AMB(RefinedAMB):
    """The original adaptive multi-step bootstrap.

    It differs from `RefinedAMB` in two ways: the default bonus is twice as large, and the bounds
    are truncated in the update itself.

        U(s,a) <- min(H, Refined AMB's update of U)      VU(s) <- max of U over the candidates
        L(s,a) <- max(0, Refined AMB's update of L)      VL(s) <- max of L over the candidates

    References:
        Xu, Ma and Du, 2021.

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

    c: float = 2.0

    def learn(self, entry: Bounds, visit: Visit, step: Step) -> Bounds:
        updated = super().learn(entry, visit, step)
        return Bounds(jnp.minimum(updated.upper, self.cap(step)), jnp.maximum(updated.lower, 0))

    def value(self, best: Bounds, step: Step) -> Bounds:
        return best
