"""PSRL: posterior sampling for reinforcement learning."""

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents import draws
from qgap_jax.agents.base import Scalar, Step, Task, Visit
from qgap_jax.agents.mixins import MAX_REWARD_VARIANCE
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.utils import validation

_MIN_PRIOR = 0.25  # with less, all Gamma samples of a transition row could underflow to 0
_PRIOR_MEAN_REWARD = 0.5


class PSRL(PlanningAgent):
    """Posterior sampling: each episode follows the optimal policy of a newly sampled MDP.

    Each (h, s, a) has the priors:

        P(. | s, a) ~ Dirichlet(prior / S, ..., prior / S)
        r(s, a)     ~ Beta(1, 1), updated by a Bernoulli(r) sample of each observed reward r

    A Gaussian reward may be outside [0, 1]. The prior of r(s, a) is then Normal(1/2, 1/4), and the
    likelihood is normal with the maximum variance of 1/4. After n rewards, the posterior is:

        r(s, a)     ~ Normal((1/2 + their sum) / (n + 1), 1 / (4 (n + 1)))

    References:
        Osband et al., 2013.

    Args:
        prior: the total concentration of the Dirichlet prior, at least 0.25.
        pooled: whether all steps share their statistics. This is correct only if the MDP's rewards
            and transitions are the same at every step.
        label: the agent's name in results.
    """

    prior: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.validate_float("prior", self.prior, minimum=_MIN_PRIOR)

    def start(self, task: Task) -> float:
        return 0.0  # the number of rewards that were sampled as 1, or the sum of Gaussian rewards

    def learn(self, successes: Array, visit: Visit, step: Step) -> Array:
        if step.unbounded_rewards:
            return successes + visit.reward
        return successes + jax.random.bernoulli(visit.key, visit.reward)

    def backup(self, successes: Array, model: PairModel, step: Step) -> Array:
        if step.unbounded_rewards:
            weight = 1 / (model.count + 1)
            # Unlike `model.normal`, this sample is the same at all pooled steps.
            deviation = jnp.sqrt(MAX_REWARD_VARIANCE * weight) * draws.normal(model.key)
            reward = (successes + _PRIOR_MEAN_REWARD) * weight + deviation
        else:
            reward = draws.beta(model.key, successes + 1, model.count - successes + 1)
        if model.is_terminal:
            return reward

        def sample_terms(counts: Array, values: Array, key: Array) -> tuple[Array, Array]:
            # Normalised by their sum, these have the Dirichlet distribution.
            weights = draws.gamma(key, counts + self.prior / step.states)
            return weights * values, weights

        weighted_sum, total_weight = model.sum(sample_terms)
        return reward + weighted_sum / jnp.maximum(total_weight, 1e-300)

    def bounds(self, q: Array) -> dict[str, Scalar]:
        return {}  # a sample is not a bound
