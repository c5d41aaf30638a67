"""The step size that the Q-learning agents share."""

from jax import Array

from qgap_jax.agents.base import Scalar, Schedule, Step, StepAgent
from qgap_jax.agents.schedules import evaluate_schedule, validate_rate


class QLearning(StepAgent):
    """The base class of agents that move each entry towards a target by a step size eta_t.

    Args:
        step_size: eta_t, as a number or as a schedule such as optax's, which is called with t - 1
            as an int64. Defaults to (H + 1) / (H + t).
    """

    step_size: float | Schedule | None = None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            validate_rate("step_size", self.step_size)

    def eta(self, t: Array, step: Step) -> Array:
        """Return the step size eta_t of visit number `t`, counted from 1, at `step`."""
        if self.step_size is None:
            return (step.horizon + 1) / (step.horizon + t)
        return evaluate_schedule(self.step_size, t - 1)

    def average(self, old: Scalar, target: Array, t: Array, step: Step) -> Array:
        """Return (1 - eta_t) `old` + eta_t `target`, for visit number `t` at `step`."""
        return old + self.eta(t, step) * (target - old)
