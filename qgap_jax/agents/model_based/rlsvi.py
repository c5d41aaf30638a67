"""RLSVI: randomised least-squares value iteration, in its tabular form."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qgap_jax.agents.base import Scalar, Step, Task, Visit
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.utils import validation


class RLSVIEntry(NamedTuple):
    """What `RLSVI` stores for one state and action."""

    reward_sum: Scalar
    weight: Scalar  # 1 / n, where n includes the pseudo-visit
    root_weight: Scalar  # 1 / sqrt(n)


class RLSVI(PlanningAgent):
    """Value iteration on the empirical MDP with Gaussian noise, in the form of rlberry.

    Each (h, s, a) has one pseudo-visit with a reward of 0 and a uniform next state, which the visit
    count n, the mean reward rhat and the transition frequencies Phat include. Before each episode,
    with v = H - h + 1 and a new standard normal z for each (h, s, a):

        Q = rhat + c (1 / sqrt(n) + v / n) z + Phat V
        V = min(H, max_a Q)

    References:
        Osband et al., 2016.

    Args:
        c: the scale of the noise.
        pooled: whether all steps share their statistics. This is correct only if the MDP's rewards
            and transitions are the same at every step.
        label: the agent's name in results.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_float("c", self.c)

    def start(self, task: Task) -> RLSVIEntry:
        return RLSVIEntry(reward_sum=0.0, weight=1.0, root_weight=1.0)

    def learn(self, entry: RLSVIEntry, visit: Visit, step: Step) -> RLSVIEntry:
        weight = 1 / (visit.count + 1)
        return RLSVIEntry(entry.reward_sum + visit.reward, weight, jnp.sqrt(weight))

    def backup(self, entry: RLSVIEntry, model: PairModel, step: Step) -> Array:
        target_sum = entry.reward_sum
        if not model.is_terminal:
            observed_sum, value_sum = model.sum(
                lambda counts, values, key: (counts * values, values)
            )
            target_sum += observed_sum + value_sum * (1 / step.states)  # with the pseudo-visit
        scale = self.c * (entry.root_weight + step.remaining * entry.weight)
        return target_sum * entry.weight + scale * model.normal

    def value(self, best: Array, step: Step) -> Array:
        return jnp.minimum(best, step.horizon)

    def bounds(self, q: Array) -> dict[str, Scalar]:
        return {}  # a sample is not a bound
