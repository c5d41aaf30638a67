"""Epsilon-greedy Q-learning."""

from jax import Array

from qgap_jax.agents.base import Schedule, Step, Visit
from qgap_jax.agents.model_free.q_learning import QLearning
from qgap_jax.agents.schedules import evaluate_schedule, validate_rate


class EpsilonGreedy(QLearning):
    """Q-learning with no bonus, and a uniformly random action with probability epsilon.

    Q starts at 0. At visit number t to (h, s, a):

        Q(s,a) <- (1 - eta_t) Q(s,a) + eta_t (r + max_a' Q(s',a'))

    Args:
        epsilon: a number, or a schedule that is called with the number of completed episodes.
        step_size: eta_t, as a number or as a schedule that is called with t - 1. Defaults to
            (H + 1) / (H + t).
        label: the agent's name in results.
    """

    epsilon: float | Schedule = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_rate("epsilon", self.epsilon)

    def exploration(self, episode: Array) -> Array:
        return evaluate_schedule(self.epsilon, episode)

    def start(self, step: Step) -> float:
        return 0.0

    def learn(self, entry: Array, visit: Visit, step: Step) -> Array:
        return self.average(entry, visit.reward + visit.next_value, visit.count, step)
