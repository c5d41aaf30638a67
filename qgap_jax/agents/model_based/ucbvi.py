"""UCBVI: optimistic value iteration on an empirical model."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.array_ops import sqrt_variance
from qgap_jax.agents.base import Scalar, Step, Task, Visit
from qgap_jax.agents.mixins import MAX_REWARD_VARIANCE
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.utils import validation


class UCBVIEntry(NamedTuple):
    """What `UCBVI` stores for one state and action."""

    reward: Scalar  # rhat
    radius: Scalar  # c / sqrt(n), so that planning computes no root


class UCBVI(PlanningAgent):
    """Upper confidence bound value iteration, with the usual practical bonuses.

    Before each episode, by backward induction, with v = H - h + 1, n the visit count, rhat the
    mean reward and Phat the transition frequencies:

        Q = min(v, rhat + Phat V + b), and v where n = 0
        V = max_a Q

    References:
        Azar et al., 2017.

    Args:
        c: the scale of the 1 / sqrt(n) term of the bonus.
        bonus: "hoeffding" is b = c / sqrt(n) + v / n, and "bernstein" is
            b = c sqrt(Var_Phat(V) / n) + v / n. With noisy rewards, their maximum variance of 1/4
            is added to Var_Phat(V): the empirical variance is 0 after a run of equal rewards, and
            no c would then restore optimism.
        pooled: whether all steps share their statistics. This is correct only if the MDP's rewards
            and transitions are the same at every step.
        label: the agent's name in results.
    """

    c: float = 1.0
    bonus: str = "hoeffding"

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_float("c", self.c)
        validation.validate_choice("bonus", self.bonus, ["hoeffding", "bernstein"])

    def start(self, task: Task) -> UCBVIEntry:
        return UCBVIEntry(reward=0.0, radius=self.c)

    def learn(self, entry: UCBVIEntry, visit: Visit, step: Step) -> UCBVIEntry:
        weight = 1 / visit.count
        reward = entry.reward + weight * (visit.reward - entry.reward)
        return UCBVIEntry(reward, radius=self.c * jnp.sqrt(weight))

    def backup(self, entry: UCBVIEntry, model: PairModel, step: Step) -> Array:
        v = step.remaining
        radius = entry.radius
        if self.bonus == "bernstein":
            reward_variance = MAX_REWARD_VARIANCE if step.noisy else 0
            radius *= sqrt_variance(model.variance() + reward_variance)
        bonus = radius + v * model.inverse_count  # at least v where n = 0
        return jnp.minimum(entry.reward + bonus + model.mean(), v)
