"""Q-learning that explores by randomised step sizes: RandQL and Staged-RandQL."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.agents import draws
from qgap_jax.agents.base import Scalar, Step, StepAgent, Visit
from qgap_jax.utils import validation

# With a smaller prior count, a few low rewards often exclude the optimal action permanently.
_NOISY_PRIOR_COUNT = 3.0


class RandQLEntry(NamedTuple):
    """The entry of `RandQL` for one (h, s, a)."""

    q: Scalar
    members: Array  # (J,)


class StagedRandQLEntry(NamedTuple):
    """The entry of `StagedRandQL` for one (h, s, a)."""

    q: Scalar
    members: Array  # (J,)
    length: Scalar  # the length of the current stage, before it is rounded down
    earlier: Scalar = 0.0  # the number of visits so far in the current stage


class EnsembleQLearning(StepAgent):
    """The base class of agents whose Q is the maximum of an ensemble. See `RandQL`."""

    ensemble: int = dataclasses.field(default=10, metadata={"static": True})
    prior: float | None = None
    kappa: float = 1.0
    running_minimum: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ensemble", validation.validate_integer("ensemble", self.ensemble))
        if self.prior is not None:
            validation.validate_float("prior", self.prior)
        validation.validate_float("kappa", self.kappa, minimum=1e-12)
        if not isinstance(self.running_minimum, bool):
            raise ValueError(f"running_minimum must be True or False, not {self.running_minimum!r}")

    def get_prior_count(self, step: Step) -> float:
        """Return n0, which is `prior` or its default for the MDP of `step`."""
        if self.prior is not None:
            return self.prior
        return _NOISY_PRIOR_COUNT if step.noisy else 1 / step.states

    def compute_q(self, previous_q: Scalar, members: Array) -> Array:
        """Return the maximum of `members` (J,), capped at `previous_q` if `running_minimum`."""
        q = members.max()
        return jnp.minimum(previous_q, q) if self.running_minimum else q

    def estimate(self, entry: RandQLEntry | StagedRandQLEntry) -> Scalar:
        return entry.q


class RandQL(EnsembleQLearning):
    """Q-learning with an ensemble of randomised step sizes, and no bonus.

    Each (h, s, a) has J members E, which start at v = H - h + 1, and Q is their maximum. At visit
    number t, with n = t + kappa n0, and independently for each member:

        p ~ Beta(n0, n)                        y = (1 - p) (r + V') + p v
        w ~ Beta((H + 1) / kappa, n / kappa)   E <- (1 - w) E + w y

    References:
        Tiapkin et al., 2023.

    Args:
        ensemble: J, the number of members.
        prior: n0, the pseudo-count of the initial value. Defaults to 1 / S, or to 3 with noisy
            rewards.
        kappa: scales the variance of the step sizes, approximately.
        running_minimum: whether Q never increases, as in the authors' code. An underestimate is
            then permanent.
        label: the agent's name in results.
    """

    name = "randql"

    def start(self, step: Step) -> RandQLEntry:
        return RandQLEntry(q=step.remaining, members=jnp.full(self.ensemble, step.remaining))

    def learn(self, entry: RandQLEntry, visit: Visit, step: Step) -> RandQLEntry:
        n0 = self.get_prior_count(step)
        p_key, w_key = jax.random.split(visit.key)
        n = visit.count + self.kappa * n0
        target = visit.reward + visit.next_value
        p = draws.beta(p_key, n0, n, self.ensemble)
        w = draws.beta(w_key, (step.horizon + 1) / self.kappa, n / self.kappa, self.ensemble)
        y = target + p * (step.remaining - target)
        members = entry.members + w * (y - entry.members)
        return RandQLEntry(q=self.compute_q(entry.q, members), members=members)


class StagedRandQL(EnsembleQLearning):
    """`RandQL` in stages.

    Stage k = 0, 1, ... of each (h, s, a) has floor((1 + 1/H)^k H) visits. With m the number of
    earlier visits in the stage, and independently for each member:

        w ~ Beta(1 / kappa, (m + n0) / kappa)   E <- (1 - w) E + w (r + V')

    At the end of a stage, Q becomes the maximum of the members, which are reset to H - h + 1.

    References:
        Tiapkin et al., 2023.

    Args:
        ensemble: J, the number of members.
        prior: n0, the pseudo-count of the initial value. Defaults to 1 / S, or to 3 with noisy
            rewards.
        kappa: scales the variance of the step sizes, approximately.
        running_minimum: whether Q never increases, as in the authors' code. An underestimate is
            then permanent.
        label: the agent's name in results.
    """

    name = "staged-randql"

    def start(self, step: Step) -> StagedRandQLEntry:
        return StagedRandQLEntry(
            q=step.remaining, members=jnp.full(self.ensemble, step.remaining), length=step.horizon
        )

    def learn(self, entry: StagedRandQLEntry, visit: Visit, step: Step) -> StagedRandQLEntry:
        m = entry.earlier
        n0 = self.get_prior_count(step)
        w = draws.beta(visit.key, 1 / self.kappa, (m + n0) / self.kappa, self.ensemble)
        members = entry.members + w * (visit.reward + visit.next_value - entry.members)
        same_stage = entry._replace(members=members, earlier=m + 1)
        next_length = entry.length + entry.length / step.horizon
        next_stage = self.start(step)._replace(
            q=self.compute_q(entry.q, members), length=next_length
        )
        # The offset keeps rounding error from turning a length of H + 1 into H.
        ends_stage = m + 1 == jnp.floor(entry.length + 1e-9)
        return jax.tree.map(
            lambda on_true, on_false: jnp.where(ends_stage, on_true, on_false),
            next_stage,
            same_stage,
        )
