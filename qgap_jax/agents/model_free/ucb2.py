"""Q-learning with a low switching cost."""

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Step, Visit
from qgap_jax.agents.model_free.hoeffding import UCBHoeffding
from qgap_jax.utils import validation


class UCB2(UCBHoeffding):
    """`UCBHoeffding` that reselects a state's action only when a visit count is a trigger.

    The triggers are every t <= tau(j0), and tau(j) for j > j0, where:

        tau(j) = ceil((1 + g)^j)
        j0     = the first j with (1 + g)^j >= 10 H^2

    References:
        Bai et al., 2019. arXiv:1905.12849.

    Args:
        growth: g. A larger value switches less often. Defaults to 1 / (2 H (H + 1)).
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

    growth: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.growth is not None:
            validation.validate_float("growth", self.growth, minimum=1e-12)

    def reconsiders(self, entry: Array, visit: Visit, step: Step) -> Array:
        H, t = step.horizon, visit.count
        g = 1 / (2 * H * (H + 1)) if self.growth is None else self.growth
        inverse_log_base = 1 / jnp.log(1 + g)

        def compute_level(count: Array) -> Array:
            """Return the largest j with (1 + g)^j <= count."""
            # The last factor keeps rounding error from lowering the level of an exact power.
            return jnp.floor(jnp.log(count) * (inverse_log_base * (1 + 1e-15)))

        j0 = jnp.ceil(jnp.log(10.0 * H**2) * inverse_log_base)
        previous_level = compute_level(jnp.maximum(t - 1, 1))
        return previous_level < jnp.maximum(compute_level(t), j0)
