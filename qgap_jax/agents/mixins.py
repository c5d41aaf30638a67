"""The hyperparameters that optimistic agents share: the scale of the bonus, and its log factor."""

import dataclasses
import math
from typing import Self

from qgap_jax.agents.base import Agent, Scalar, Step, Task
from qgap_jax.utils import validation

# The maximum variance of a reward in [0, 1], and of a normalised Gaussian reward. With noisy
# rewards, bonuses use it instead of the empirical variance, which is 0 after a run of equal rewards
# and would then lose optimism.
MAX_REWARD_VARIANCE = 0.25


class BonusMixin(Agent):
    """The hyperparameters of an agent that adds an exploration bonus to its values.

    Args:
        c: the scale of the bonus.
        form: "printed" bounds the return from any step by H, as most papers do. "remaining"
            bounds it by H - h + 1.
    """

    c: float = 1.0
    form: str = "printed"

    def validate_bonus(self, *constant_names: str) -> None:
        """Raise `ValueError` if `c`, `form` or a hyperparameter in `constant_names` is invalid."""
        for name in ("c", *constant_names):
            validation.validate_float(name, getattr(self, name))
        validation.validate_choice("form", self.form, ["printed", "remaining"])

    def cap(self, step: Step) -> Scalar:
        """Return the upper bound on the values at `step`, which is also their initial value."""
        return step.horizon if self.form == "printed" else step.remaining

    def span(self, step: Step) -> Scalar:
        """Return the range of the update targets of one state and action at `step`."""
        if self.form == "printed" or step.noisy:
            return self.cap(step)
        # A deterministic reward adds nothing to the range, which is therefore 0 at the last step.
        return step.remaining - 1


class LogFactorMixin(Agent):
    """The hyperparameters of an agent whose bonus has a log factor iota.

    Args:
        iota: the log factor.
        failure_probability: p, to use the theorems' iota = log(2 S A T / p), with T = K H.
    """

    iota: float = 1.0
    failure_probability: float | None = None

    def validate_log_factor(self) -> None:
        """Raise `ValueError` if `iota` or `failure_probability` is invalid, or both are set."""
        validation.validate_float("iota", self.iota)
        if self.failure_probability is None:
            return
        validation.validate_float(
            "failure_probability", self.failure_probability, minimum=1e-300, maximum=1
        )
        if self.iota != 1:
            raise ValueError(
                f"Pass iota or failure_probability, not both: got iota={self.iota} and "
                f"failure_probability={self.failure_probability}"
            )

    def resolve(self, task: Task, episodes: int) -> Self:
        if self.failure_probability is None:
            return self
        event_count = self.count_union_bound_events(task, episodes)
        iota = math.log(event_count) - math.log(self.failure_probability)
        return dataclasses.replace(self, iota=iota, failure_probability=None)

    def count_union_bound_events(self, task: Task, episodes: int) -> int:
        """Return the N of iota = log(N / p), for a run of `episodes` episodes on `task`."""
        return 2 * task.states * task.actions * episodes * task.horizon
