"""UCB Momentum Q-learning."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Scalar, Step, StepAgent, Visit
from qgap_jax.utils import validation


class MomentumEntry(NamedTuple):
    """The entry of `UCBMomentum` for one (h, s, a)."""

    q: Scalar
    upper: Scalar  # Q plus its bonus
    w: Array  # (S,): W, the weighted mean of the next step's values that Q has bootstrapped from


class UCBMomentum(StepAgent):
    """Q-learning with a momentum term, in the form of its authors' experiments.

    With v = H - h + 1, Q starts at 0, and V and W at v. At visit number t to (h, s, a), with
    alpha = 1 / t and gamma = H (t - 1) / ((H + t) t):

        Q(s,a)   <- (1 - alpha) Q(s,a) + alpha (r + V(s')) + gamma (V(s') - W(s,a,s'))
        W(s,a,x) <- (alpha + gamma) V(x) + (1 - alpha - gamma) W(s,a,x), for every next state x

    The agent acts greedily on Q + min(c / sqrt(t) + v / t, v), which is v for an unvisited action.
    V(s) is the maximum of those, clipped to [0, its previous value], and is the state's memory.

    The cap v is there because a sum of at least v is optimistic. Gaussian rewards can make Q
    negative, so with them the cap is v + max(-Q, 0).

    References:
        Menard et al., 2021.

    Args:
        c: the scale of the 1 / sqrt(t) term of the bonus.
        label: the agent's name in results.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        validation.validate_float("c", self.c)

    def start(self, step: Step) -> MomentumEntry:
        return MomentumEntry(q=0.0, upper=step.remaining, w=jnp.full(step.states, step.remaining))

    def learn(self, entry: MomentumEntry, visit: Visit, step: Step) -> MomentumEntry:
        H, t, v = step.horizon, visit.count, step.remaining
        next_value = visit.next_memory
        alpha = 1 / t
        gamma = H * (t - 1) / ((H + t) * t)
        momentum = gamma * (next_value - entry.w[visit.next_state])
        q = (1 - alpha) * entry.q + alpha * (visit.reward + next_value) + momentum
        w = entry.w + (alpha + gamma) * (visit.next_memories - entry.w)
        max_bonus = v - jnp.minimum(q, 0) if step.unbounded_rewards else v
        bonus = jnp.minimum(self.c * jnp.sqrt(alpha) + v * alpha, max_bonus)
        return MomentumEntry(q=q, upper=q + bonus, w=w)

    def estimate(self, entry: MomentumEntry) -> Scalar:
        return entry.upper

    def start_memory(self, step: Step) -> Scalar:
        return step.remaining

    def remember(self, memory: Array, value: Array, visit: Visit, step: Step) -> Array:
        return jnp.clip(value, 0, memory)
