"""The run that is stored in data/v2/planning.tar.xz. This file wrote it under qgap_jax 0.2.0.

It has the options of the model-based agents that `v2_fixtures` lacks.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from v2_fixtures import DATA_DIRECTORY, RESUMED_EPISODES, SEED_COUNT, STORED_EPISODES

import qgap_jax as qg

AGENTS = [
    *qg.sweep(qg.StrongEuler, c=[0.01, 0.03], pooled=True),
    *qg.sweep(qg.UCBVI, c=[0.2, 0.5], bonus="bernstein"),
    qg.RLSVI(c=0.2, pooled=True),
    qg.MVP(c=0.1, pooled=True, label="latest-half"),
    qg.MVP(c=0.1, data="at-doubling", label="at-doubling"),
    qg.MVP(c=0.1, data="all", label="all"),
]


def make_mdp():
    """Return two noisy instances, in which different actions are unavailable."""
    mdp = qg.random_mdp(3, 4, 3, instances=2, stationary=True)
    available = np.ones((2, 3, 4, 3), bool)
    available[0, :, 1, 0] = False
    available[1, :, 2, 1] = False
    return qg.MDP(mdp.rewards, mdp.transitions, available=available).with_noise()


def write_fixtures(directory):
    qg.run(AGENTS, make_mdp(), STORED_EPISODES, SEED_COUNT, checkpoint=directory / "checkpoint")
    resumed = qg.run(AGENTS, make_mdp(), RESUMED_EPISODES, SEED_COUNT)
    np.save(directory / "visits.npy", resumed.visits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixtures(Path(temporary_directory))
        shutil.make_archive(str(DATA_DIRECTORY / "planning"), "xztar", temporary_directory)
