"""Q-learning with the reference-advantage decomposition: UCB-Advantage and Q-EarlySettled.

Both split the next state's value V' into a reference W' and a small advantage D = V' - W'. The
reference soon stops changing, so it can be averaged over all visits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents.array_ops import sqrt_variance
from qgap_jax.agents.base import Scalar, Step, StepAgent, Visit
from qgap_jax.agents.mixins import MAX_REWARD_VARIANCE, BonusMixin, LogFactorMixin
from qgap_jax.agents.model_free.hoeffding import Bounds, HoeffdingBase
from qgap_jax.utils import jax_compat, validation


class Moments(NamedTuple):
    """The sums, or the means, of a quantity and of its square."""

    first: Scalar = 0.0
    second: Scalar = 0.0

    def add_sample(self, sample: Array) -> "Moments":
        """Return the sums with `sample` added."""
        return Moments(self.first + sample, self.second + sample**2)

    def compute_means(self, count: Scalar) -> "Moments":
        """Convert the sums of `count` samples to means."""
        return Moments(self.first / count, self.second / count)

    def update_means(self, sample: Array, step_size: Array) -> "Moments":
        """Return the means, moved towards `sample` by the fraction `step_size`."""
        first, second = self
        return Moments(
            first + step_size * (sample - first), second + step_size * (sample**2 - second)
        )

    def compute_std(self, has_noisy_reward: bool = False) -> Array:
        """Compute the standard deviation from the means.

        Args:
            has_noisy_reward: whether the quantity includes a random reward. If so, the variance is
                at least `MAX_REWARD_VARIANCE`.

        Returns:
            A scalar.
        """
        min_variance = MAX_REWARD_VARIANCE if has_noisy_reward else 0
        return sqrt_variance(jnp.maximum(self.second - self.first**2, min_variance))


class AdvantageEntry(NamedTuple):
    """The entry of `UCBAdvantage` for one (h, s, a)."""

    q: Scalar
    length: Scalar  # m, the number of visits of the current stage
    end: Scalar  # the visit count at which the current stage ends
    reference: Moments = Moments()  # sums of r + W' over all visits
    advantage: Moments = Moments()  # sums of D over the stage
    targets: Scalar = 0.0  # the sum of r + V' over the stage


class AdvantageMemory(NamedTuple):
    """The memory of `UCBAdvantage` for one (h, s)."""

    reference: Scalar  # W
    visits: Scalar  # the number of visits to the state


class UCBAdvantage(BonusMixin, StepAgent, LogFactorMixin):
    """Staged Q-learning with the reference-advantage decomposition.

    The visits to each (h, s, a) are divided into stages. The first has H visits, and each is
    1 + 1/H times as long as the previous one, rounded down. Q starts at H - h + 1, and changes only
    at the end of a stage. With W' the next state's reference value, D = V' - W', and means over
    all t visits or over the m visits of the stage:

        Q  <- min(Q, mean_m(r + V') + c b1, mean_t(r + W') + mean_m(D) + c b2)
        b1 = cb H sqrt(iota / m)
        b2 = c1 sqrt(Var_t(r + W') iota / t) + c2 sqrt(Var_m(D) iota / m)
             + c3 H (iota/t + iota/m + (iota/t)^(3/4) + (iota/m)^(3/4))

    With noisy rewards, Var_t is at least 1/4.

    References:
        Zhang, Zhou and Ji, 2020. arXiv:2004.10019.

    Args:
        cb: the constant of the Hoeffding bonus b1.
        c1: the constant of the reference's variance term.
        c2: the constant of the advantage's variance term.
        c3: the constant of the lower-order terms. With 0, regret can be linear.
        reference_visits: the number of visits to a state at which its W is permanently set to V.
        form: "printed" is as above, with W starting at H. "remaining" starts W at H - h + 1,
            and replaces H in the bonuses by H - h, or by H - h + 1 with noisy rewards.
        c: the scale of both bonuses.
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    cb: float = 2**0.5
    c1: float = 2.0
    c2: float = 2.0
    c3: float = 1.0
    reference_visits: float = 200
    form: str = "remaining"

    def __post_init__(self) -> None:
        self.validate_log_factor()
        self.validate_bonus("cb", "c1", "c2", "c3")
        validation.validate_float("reference_visits", self.reference_visits, minimum=1)

    def start(self, step: Step) -> AdvantageEntry:
        return AdvantageEntry(q=step.remaining, length=step.horizon, end=step.horizon)

    def learn(self, entry: AdvantageEntry, visit: Visit, step: Step) -> AdvantageEntry:
        t, r, v, w = visit.count, visit.reward, visit.next_value, visit.next_memory.reference
        entry = entry._replace(
            reference=entry.reference.add_sample(r + w),
            advantage=entry.advantage.add_sample(v - w),
            targets=entry.targets + (r + v),
        )
        return lax.cond(t == entry.end, lambda: self._end_stage(entry, t, step), lambda: entry)

    def _end_stage(self, entry: AdvantageEntry, t: Array, step: Step) -> AdvantageEntry:
        """Update Q, and start the next stage with its sums at 0."""
        m = entry.length
        span = self.span(step)
        reference = entry.reference.compute_means(t)
        advantage = entry.advantage.compute_means(m)
        x = jnp.sqrt(self.iota / t)
        y = jnp.sqrt(self.iota / m)
        b1 = self.cb * span * y
        b2 = self.c1 * reference.compute_std(step.noisy) * x + self.c2 * advantage.compute_std() * y
        b2 += self.c3 * span * (x**2 + y**2 + x * jnp.sqrt(x) + y * jnp.sqrt(y))
        q = jnp.minimum(entry.q, entry.targets / m + self.c * b1)
        q = jnp.minimum(q, reference.first + advantage.first + self.c * b2)
        # Adding 0.5 keeps rounding error from changing the floor when H divides m.
        next_length = m + jnp.floor((m + 0.5) / step.horizon)
        next_entry = AdvantageEntry(q, next_length, end=t + next_length, reference=entry.reference)
        return jax_compat.cast_varying_like(next_entry, entry)

    def estimate(self, entry: AdvantageEntry) -> Scalar:
        return entry.q

    def start_memory(self, step: Step) -> AdvantageMemory:
        return AdvantageMemory(reference=self.cap(step), visits=0.0)

    def remember(
        self, memory: AdvantageMemory, value: Array, visit: Visit, step: Step
    ) -> AdvantageMemory:
        sets_reference = memory.visits + 1 == jnp.ceil(self.reference_visits)
        return AdvantageMemory(
            reference=jnp.where(sets_reference, value, memory.reference), visits=memory.visits + 1
        )


class EarlySettledEntry(NamedTuple):
    """The entry of `QEarlySettled` for one (h, s, a)."""

    q: Scalar
    upper: Scalar  # U
    refined: Scalar  # R
    lower: Scalar = 0.0  # L
    reference: Moments = Moments()  # unweighted means of W'
    advantage: Moments = Moments()  # means of r + D, weighted by the step sizes
    bonus: Scalar = 0.0  # B


class EarlySettledMemory(NamedTuple):
    """The memory of `QEarlySettled` for one (h, s)."""

    reference: Scalar  # W
    lower: Scalar = 0.0  # VL
    settled: Scalar = 0.0  # 1 once the reference is final


class QEarlySettled(HoeffdingBase):
    """Q-EarlySettled-Advantage: Q-learning with a reference value that is fixed early.

    With W' the next state's reference value, D = V' - W', VL the largest L that a state has had,
    and b = c sqrt(H^3 iota / t):

        U   <- (1 - eta) U + eta (r + V' + cb b)
        L   <- (1 - eta) L + eta (r + VL' - cb b)
        B_t  = c cr sqrt(iota / t) (sqrt(Var_t(W')) + sqrt(H Var_eta(r + D)))
        R   <- (1 - eta) R + eta (r + D + mean_t(W') + c cl H^2 iota / t^(3/4))
               + B_t - (1 - eta) B_(t-1)
        Q   <- min(Q, U, R)

    Var_eta weights the visits by their step sizes. With noisy rewards it is at least 1/4.

    References:
        Li, Shi, Chen and Chi, 2021.

    Args:
        cb: the constant of the Hoeffding bonus.
        cr: the constant of the variance bonus B.
        cl: the constant of the lower-order term in R.
        beta: a state's W follows its V until V - VL <= beta, and is then fixed.
        form: "printed" is as above, with Q, U, R and W starting at H. "remaining" starts them at
            H - h + 1, and replaces one factor H of b and of the lower-order term by H - h, or by
            H - h + 1 with noisy rewards. B is the same in both forms.
        c: the scale of all bonuses.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        iota: the log factor of the bonus.
        failure_probability: p, to use iota = log(2 S A T / p) instead, with T = K H.
        label: the agent's name in results.
    """

    cb: float = 2**0.5
    cr: float = 2.0
    cl: float = 1.0
    beta: float = 0.05
    form: str = "remaining"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_bonus("cb", "cr", "cl", "beta")

    def start(self, step: Step) -> EarlySettledEntry:
        return EarlySettledEntry(q=self.cap(step), upper=self.cap(step), refined=self.cap(step))

    def learn(self, entry: EarlySettledEntry, visit: Visit, step: Step) -> EarlySettledEntry:
        H, t, r = step.horizon, visit.count, visit.reward
        v = visit.next_value.upper
        w = visit.next_memory.reference
        eta = self.eta(t, step)
        b = self.cb * self.bonus(t, step)
        upper = self.average(entry.upper, r + v + b, t, step)
        lower = self.average(entry.lower, r + visit.next_memory.lower - b, t, step)

        reference = entry.reference.update_means(w, 1 / t)
        advantage = entry.advantage.update_means(r + v - w, eta)
        rsqrt_t = jnp.sqrt(1 / t)
        std = reference.compute_std() + H**0.5 * advantage.compute_std(step.noisy)
        bonus = self.c * self.cr * jnp.sqrt(self.iota) * rsqrt_t * std
        low_order = self.c * self.cl * H * self.span(step) * self.iota * rsqrt_t * jnp.sqrt(rsqrt_t)
        refined = self.average(entry.refined, r + v - w + reference.first + low_order, t, step)
        refined += bonus - (1 - eta) * entry.bonus

        return EarlySettledEntry(
            q=jnp.minimum(entry.q, jnp.minimum(upper, refined)),
            upper=upper,
            refined=refined,
            lower=lower,
            reference=reference,
            advantage=advantage,
            bonus=bonus,
        )

    def estimate(self, entry: EarlySettledEntry) -> Bounds:
        return Bounds(upper=entry.q, lower=entry.lower)  # type: ignore[arg-type]

    def priority(self, entry: EarlySettledEntry) -> Scalar:
        return entry.q

    def start_memory(self, step: Step) -> EarlySettledMemory:
        return EarlySettledMemory(reference=self.cap(step))

    def remember(
        self, memory: EarlySettledMemory, value: Bounds, visit: Visit, step: Step
    ) -> EarlySettledMemory:
        lower = jnp.maximum(memory.lower, value.lower)
        reference = jnp.where(memory.settled == 1, memory.reference, value.upper)
        return EarlySettledMemory(reference, lower, settled=value.upper - lower <= self.beta)
