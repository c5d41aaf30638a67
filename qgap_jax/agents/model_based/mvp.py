"""MVP: monotonic value propagation."""

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.array_ops import MANTISSA_BITS, bitcast_to_uint64, sqrt_variance
from qgap_jax.agents.base import Step, Task, Visit
from qgap_jax.agents.mixins import MAX_REWARD_VARIANCE, BonusMixin, LogFactorMixin
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.utils import validation


class MVP(BonusMixin, PlanningAgent, LogFactorMixin):
    """Monotonic value propagation, which plans only when a visit count has doubled.

    The model of (h, s, a) is refreshed when its visit count reaches 1, 2, 4, and so on. With n the
    number of visits in that model, rhat its mean reward and Phat its transition frequencies:

        Q = min(H, rhat + Phat V + c b), and H where n = 0
        b = c1 sqrt(Var_Phat(V) iota / n) + c2 sqrt(Var(r) iota / n) + c3 H iota / n

    Var(r) is 0 for deterministic rewards. With noisy rewards it is its maximum of 1/4, since the
    empirical variance is 0 after a run of equal rewards.

    References:
        Zhang, Chen, Lee and Du, 2024. arXiv:2307.13586.

    Args:
        c1: the constant of the next value's variance term.
        c2: the constant of the reward's variance term.
        c3: the constant of the lower-order term.
        data: which visits a model contains. "latest-half": those between the last two doublings.
            "at-doubling": all up to the last doubling. "all": all so far, so that the agent plans
            after each episode.
        form: "printed" is as above. "remaining" replaces H by H - h + 1.
        c: the scale of the bonus.
        pooled: whether all steps share their statistics. This is correct only if the MDP's rewards
            and transitions are the same at every step.
        iota: the log factor of the bonus.
        failure_probability: p, to use the theorem's iota = log(200 S A H^2 K^2 / p) instead.
        label: the agent's name in results.
    """

    c1: float = 1.0
    c2: float = 2.0
    c3: float = 1.0
    data: str = "latest-half"
    form: str = "remaining"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        self.validate_bonus("c1", "c2", "c3")
        validation.validate_choice("data", self.data, ["latest-half", "at-doubling", "all"])

    def count_union_bound_events(self, task: Task, episodes: int) -> int:
        return 200 * task.states * task.actions * (task.horizon * episodes) ** 2

    def start(self, task: Task) -> float:
        return 0.0  # the sum of the rewards

    def learn(self, reward_sum: Array, visit: Visit, step: Step) -> Array:
        return reward_sum + visit.reward

    def refreshes(self, reward_sum: Array, visit: Visit, step: Step) -> Array | None:
        if self.data == "all":
            return None
        mantissa = bitcast_to_uint64(visit.count) & (2**MANTISSA_BITS - 1)
        return mantissa == 0  # the count is a power of two

    def restarts(self) -> bool:
        return self.data == "latest-half"

    def backup(self, reward_sum: Array, model: PairModel, step: Step) -> Array:
        iota_over_n = self.iota * model.inverse_count
        cap = self.cap(step)
        bonus = self.c1 * sqrt_variance(model.variance() * iota_over_n)
        bonus += self.c3 * cap * iota_over_n
        if step.noisy:
            bonus += self.c2 * jnp.sqrt(MAX_REWARD_VARIANCE * iota_over_n)
        q = reward_sum * model.inverse_count + model.mean() + self.c * bonus
        return jnp.where(model.count > 0, jnp.minimum(q, cap), cap)
