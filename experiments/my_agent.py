"""A custom agent: Q-learning that acts on Q plus a count bonus, but bootstraps from Q alone."""

from typing import NamedTuple

import jax.numpy as jnp

import qgap_jax as qg


class Entry(NamedTuple):
    q: float
    bonus: float


class CountBonus(qg.StepAgent):
    c: float = 1.0

    def start(self, step):
        return Entry(q=step.remaining, bonus=jnp.inf)

    def learn(self, entry, visit, step):
        eta = (step.horizon + 1) / (step.horizon + visit.count)
        q = entry.q + eta * (visit.reward + visit.next_value - entry.q)
        return Entry(q, bonus=self.c * step.remaining / jnp.sqrt(visit.count))

    def estimate(self, entry):  # a state's value is the maximum over its actions
        return entry.q

    def priority(self, entry):  # the agent selects the action that maximises this
        return entry.q + entry.bonus
