"""Federated Q-learning: FedQ-Hoeffding and FedQ-Bernstein."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Scalar, Step, Visit
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.agents.mixins import LogFactorMixin
from qgap_jax.agents.model_free.bernstein import BernsteinEntry
from qgap_jax.agents.model_free.hoeffding import HoeffdingBase
from qgap_jax.agents.model_free.q_learning import QLearning
from qgap_jax.utils import validation


class RoundTargets(NamedTuple):
    """The targets r + V(s') of one state's visits in a round."""

    keep: Scalar  # the product of their 1 - eta_t
    total: Scalar  # their sum, which in an early round is weighted as in sequential updates


class FedQBase(FederatedAgent, QLearning):
    """The rounds of federated Q-learning, and the server's update without its bonus."""

    def __post_init__(self) -> None:
        FederatedAgent.__post_init__(self)
        QLearning.__post_init__(self)

    def ends_round(self, message: object, visit: Visit, step: Step) -> Array:
        # For n_m >= 1, this is n_m >= max(1, floor(N / (M H (H + 1)))) without the division.
        server_count = visit.count - visit.round_count
        return (visit.client_count + 1) * self._get_divisor(step) > server_count

    def _get_divisor(self, step: Step) -> int:
        return self.clients * step.horizon * (step.horizon + 1)

    def _is_early(self, count: Array, round_count: Array, step: Step) -> Array:
        """Return whether N < 2 M H (H + 1), so that each client makes at most one visit."""
        return count - round_count < 2 * self._get_divisor(step)

    def _add_target(self, targets: RoundTargets, visit: Visit, step: Step) -> RoundTargets:
        target = visit.reward + visit.next_value
        total = jnp.where(
            self._is_early(visit.count, visit.round_count, step),
            self.average(targets.total, target, visit.count, step),
            targets.total + target,
        )
        return RoundTargets(targets.keep * (1 - self.eta(visit.count, step)), total)

    def _apply_targets(
        self, q: Scalar, targets: RoundTargets, count: Array, round_count: Array, step: Step
    ) -> Array:
        keep, total = targets
        is_early = self._is_early(count, round_count, step)
        return keep * q + jnp.where(is_early, total, (1 - keep) * total / round_count)


class HoeffdingMessage(NamedTuple):
    """The message of `FedQHoeffding` for one state."""

    targets: RoundTargets
    bonus: Scalar  # the sum of weight(t, t1) b_t


class FedQHoeffding(FedQBase, HoeffdingBase):
    """Federated Q-learning with a Hoeffding bonus.

    M clients follow the server's greedy policy. Let N be the server's count of (h, s, a), and n_m
    the visits of client m in this round. The round ends once any client has

        n_m >= max(1, floor(N / (M H (H + 1))))

    For each visited (h, s, a), let t0 = N and t1 = t0 + sum_m n_m. If t0 < 2 M H (H + 1), the
    server applies the update of `UCBHoeffding` for t = t0 + 1, ..., t1, in the clients' order.
    Otherwise each of those updates uses the round's mean of r + V(s'):

        Q(s,a) <- keep Q(s,a) + (1 - keep) mean(r + V(s')) + sum_t weight(t, t1) b_t
        V(s)   <- min(H, max_a Q(s,a))

    Here keep is the product of their 1 - eta_t, and weight(t, t1) = eta_t prod_(j > t) (1 - eta_j).

    References:
        Zheng, Gao, Xue and Yang, "Federated Q-Learning: Linear Regret Speedup with Low
        Communication Cost", ICLR 2024.

    Args:
        clients: M, at most 2,048. The `episodes` of a run are those of all clients together.
        c: the scale of the bonus.
        form: "printed" has b_t = c sqrt(H^3 iota / t), and values that start at and are capped by
            H. "remaining" has b_t = c (H - h) sqrt(H iota / t), and the cap H - h + 1. With noisy
            rewards, its factor H - h becomes H - h + 1.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = H `episodes`.
        label: the agent's name in results.
    """

    name = "fedq-hoeffding"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        self.validate_bonus()

    def start(self, step: Step) -> Scalar:
        return self.cap(step)

    def start_message(self, step: Step) -> HoeffdingMessage:
        return HoeffdingMessage(RoundTargets(keep=1.0, total=0.0), bonus=0.0)

    def learn(self, message: HoeffdingMessage, visit: Visit, step: Step) -> HoeffdingMessage:
        t = visit.count
        return HoeffdingMessage(
            targets=self._add_target(message.targets, visit, step),
            bonus=self.average(message.bonus, self.bonus(t, step), t, step),
        )

    def aggregate(
        self, q: Array, message: HoeffdingMessage, count: Array, round_count: Array, step: Step
    ) -> Array:
        return self._apply_targets(q, message.targets, count, round_count, step) + message.bonus

    def value(self, best: Array, step: Step) -> Array:
        return jnp.minimum(best, self.cap(step))


class BernsteinMessage(NamedTuple):
    """The message of `FedQBernstein` for one state."""

    targets: RoundTargets
    total: Scalar  # the sum of the next states' values
    squares: Scalar  # the sum of their squares


class FedQBernstein(FedQBase, LogFactorMixin):
    """Federated Q-learning with a Bernstein bonus.

    The rounds and the update are those of `FedQHoeffding`. With W the empirical variance of all t
    next-state values, the bonus term of a round is (beta_t1 - keep beta_t0) / 2, where beta_0 = 0:

        beta_t = c min(sqrt(H iota (W + H) / t) + iota (sqrt(H^7 S A) + sqrt(M S A H^6)) / t,
                       sqrt(H^3 iota / t))

    The second term is the smaller one until t is large, about 70,000 at (H, S, A) = (5, 3, 2) with
    10 clients. Until then the agent resembles `FedQHoeffding` with a smaller c.

    References:
        Zheng, Gao, Xue and Yang, "Federated Q-Learning: Linear Regret Speedup with Low
        Communication Cost", ICLR 2024.

    Args:
        clients: M, at most 2,048. The `episodes` of a run are those of all clients together.
        c: the scale of the bonus.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = H `episodes`.
        label: the agent's name in results.
    """

    name = "fedq-bernstein"
    c: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        validation.validate_float("c", self.c)

    def start(self, step: Step) -> BernsteinEntry:
        return BernsteinEntry(q=step.horizon, total=0.0, squares=0.0, beta=0.0)

    def start_message(self, step: Step) -> BernsteinMessage:
        return BernsteinMessage(RoundTargets(keep=1.0, total=0.0), total=0.0, squares=0.0)

    def learn(self, message: BernsteinMessage, visit: Visit, step: Step) -> BernsteinMessage:
        v = visit.next_value
        targets = self._add_target(message.targets, visit, step)
        return BernsteinMessage(targets, message.total + v, message.squares + v**2)

    def aggregate(
        self,
        entry: BernsteinEntry,
        message: BernsteinMessage,
        count: Array,
        round_count: Array,
        step: Step,
    ) -> BernsteinEntry:
        H, S, A = step.shape
        total = entry.total + message.total
        squares = entry.squares + message.squares
        inverse_t = 1 / count
        variance = squares * inverse_t - (total * inverse_t) ** 2
        iota_over_t = self.iota * inverse_t
        lower_order = (H**7 * S * A) ** 0.5 + (self.clients * S * A * H**6) ** 0.5
        bernstein_term = jnp.sqrt(H * (variance + H) * iota_over_t) + lower_order * iota_over_t
        beta = self.c * jnp.minimum(bernstein_term, H**1.5 * jnp.sqrt(iota_over_t))
        q = self._apply_targets(entry.q, message.targets, count, round_count, step)
        q += (beta - message.targets.keep * entry.beta) / 2
        return BernsteinEntry(q, total, squares, beta)

    def estimate(self, entry: BernsteinEntry) -> Scalar:
        return entry.q

    def value(self, best: Array, step: Step) -> Array:
        return jnp.minimum(best, step.horizon)
