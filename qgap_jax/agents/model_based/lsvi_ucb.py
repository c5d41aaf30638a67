"""LSVI-UCB: optimistic least-squares value iteration on a linear MDP."""

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.array_ops import sqrt_variance
from qgap_jax.agents.base import Step, Task
from qgap_jax.agents.linear import LinearAgent, LinearFit
from qgap_jax.agents.mixins import BonusMixin, LogFactorMixin


class LSVIUCB(BonusMixin, LinearAgent, LogFactorMixin):
    """Least-squares value iteration with upper confidence bounds, for an MDP with features.

    Before each episode, for h = H, ..., 1, with phi(s, a) the d features, V' the values of step
    h + 1, and sums over the samples (s, a, r, s') of step h in all earlier episodes:

        G = lambda I + sum phi phi^T
        w = G^-1 sum phi (r + V'(s'))
        Q = min(H, w . phi + beta sqrt(phi^T G^-1 phi)),   beta = c d H sqrt(iota)
        V = max_a Q

    An episode costs O(H d (d + S A)), however many preceded it.

    References:
        Jin, Yang, Wang and Jordan, 2020. arXiv:1907.05388.

    Args:
        ridge: lambda, at least 1e-6.
        c: the scale of the bonus.
        form: "printed" is as above. "remaining" replaces H by H - h + 1, in Q and in beta.
        iota: the log factor of the bonus.
        failure_probability: p, to use the theorem's iota = log(2 d T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    name = "lsvi-ucb"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_log_factor()
        self.validate_bonus()

    def count_union_bound_events(self, task: Task, episodes: int) -> int:
        assert task.feature_dimension is not None
        return 2 * task.feature_dimension * episodes * task.horizon

    def backup(self, fit: LinearFit, step: Step) -> Array:
        assert step.feature_dimension is not None
        cap = self.cap(step)
        beta = self.c * step.feature_dimension * cap * jnp.sqrt(self.iota)
        return jnp.minimum(fit.prediction + beta * sqrt_variance(fit.variance), cap)
