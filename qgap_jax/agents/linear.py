"""The interface of agents that plan by regression on a linear MDP's features, `LinearAgent`."""

import dataclasses
from collections.abc import Mapping

from jax import Array

from qgap_jax.agents.base import PyTree, Step
from qgap_jax.agents.planning import BackwardInductionAgent
from qgap_jax.utils import validation

# A variance starts at up to 1 / ridge, and keeps a rounding error of about 1e-16 / ridge.
_MIN_RIDGE = 1e-6


@dataclasses.dataclass(frozen=True)
class LinearFit:
    """The ridge regression of step h, evaluated at the features phi of one state and action.

    Attributes:
        prediction: w . phi, the estimate of the reward plus the next step's value.
        variance: phi^T G^-1 phi.
    """

    prediction: Array
    variance: Array


class LinearAgent(BackwardInductionAgent):
    """An agent that follows the policy of least-squares value iteration.

    Before each episode, for h = H, ..., 1, the lane fits weights w. With V' the values of step
    h + 1, and sums over the samples (s, a, r, s') of step h in all earlier episodes:

        G = lambda I + sum phi phi^T
        w = G^-1 sum phi (r + V'(s'))

    `backup` is required. V' is the scalar result of `value`, and 0 after the last step.

    Args:
        ridge: lambda, at least 1e-6.
    """

    ridge: float = 1.0

    def __post_init__(self) -> None:
        validation.validate_float("ridge", self.ridge, minimum=_MIN_RIDGE)

    def backup(self, fit: LinearFit, step: Step) -> PyTree:
        """Compute the Q-value of one (h, s, a).

        Args:
            fit: the regression at its features.
            step: the task at step h.

        Returns:
            A scalar, or a tuple, NamedTuple or dict of scalars.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backup(self, fit, step)")

    def quantities(self, variance: Array, q: PyTree) -> Mapping[str, Array]:
        """Compute what `record="quantities"` records, as `PlanningAgent.quantities` does.

        Args:
            variance: phi^T G^-1 phi, (H, S, A).
            q: the results of `backup` in the last plan, arrays (H, S, A).

        Returns:
            Arrays by name.
        """
        return {}
