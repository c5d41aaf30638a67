"""The runs that are stored in data/v1. Running this file under qgap_jax 0.1.0 wrote them.

The names of the agent classes, and of their states' fields, are stored in those files.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import qgap_jax as qg

DATA_DIRECTORY = Path(__file__).parent / "data" / "v1"
STORED_EPISODES = 300
RESUMED_EPISODES = 500
SEED_COUNT = 2
PROBES = ["visit_split", "estimation_error", "violations", "wrongly_dropped", "decided", "tables"]
RUN_OPTIONS = {"plain": {}, "probed": {"regret": "policy", "record": ["visits", *PROBES]}}


class OwnStep(qg.StepAgent):
    c: float = 0.5

    def start(self, step):
        return {"q": step.remaining, "bonus": 9.0}

    def learn(self, entry, visit, step):
        q = entry["q"] + (visit.reward + visit.next_value - entry["q"]) / visit.count
        return {"q": q, "bonus": self.c / visit.count}

    def estimate(self, entry):
        return entry["q"]

    def priority(self, entry):
        return entry["q"] + entry["bonus"]


class MeanRewardState(NamedTuple):
    by_pair: dict
    policy: jax.Array


class OwnEpisode(qg.EpisodeAgent):
    def init(self, task, key):
        return MeanRewardState(
            {"reward": jnp.ones(task.shape)}, jnp.zeros(task.shape[:2], jnp.int32)
        )

    def act(self, state, h, s):
        return state.policy[h, s]

    def update(self, state, episode, task, key):
        index = (jnp.arange(task.horizon), episode.states, episode.actions)
        reward = state.by_pair["reward"].at[index].set(episode.rewards)
        noisy_reward = reward + jax.random.uniform(key, task.shape) / 2
        return MeanRewardState({"reward": reward}, noisy_reward.argmax(axis=-1).astype(jnp.int32))


AGENTS = [
    *(cls(c=0.2) for cls in (qg.UCBHoeffding, qg.ULCBHoeffding, qg.RefinedAMB, qg.AMB)),
    *(qg.EpsilonGreedy(), qg.UCBBernstein(), qg.UCBMomentum()),
    *(qg.UCBVI(), qg.StrongEuler(), qg.PSRL(), OwnStep(), OwnEpisode()),
]

if __name__ == "__main__":
    for name, options in RUN_OPTIONS.items():
        mdp = qg.random_mdp(3, 4, 3)
        qg.run(
            AGENTS, mdp, STORED_EPISODES, SEED_COUNT, checkpoint=DATA_DIRECTORY / name, **options
        )
        resumed = qg.run(AGENTS, mdp, RESUMED_EPISODES, SEED_COUNT, **options).isel(episode=-1)
        expected = {key: array.values for key, array in resumed.items() if "agent" in array.dims}
        np.savez_compressed(DATA_DIRECTORY / name / "longer.npz", **expected)
