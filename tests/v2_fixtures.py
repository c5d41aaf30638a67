"""The runs that are stored in data/v2. Running this file under qgap_jax 0.2.0 wrote them."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from v1_fixtures import PROBES, OwnEpisode, OwnStep

import qgap_jax as qg

DATA_DIRECTORY = Path(__file__).parent / "data" / "v2"
STORED_EPISODES = 300
RESUMED_EPISODES = 500
SEED_COUNT = 2
RUN_OPTIONS = {
    "plain": {},
    "probed": {"regret": "policy", "record": ["visits", "switches", "policy", *PROBES]},
}
AGENTS = [
    *(cls(c=0.2) for cls in (qg.UCBHoeffding, qg.ULCBHoeffding, qg.RefinedAMB, qg.AMB)),
    *(qg.EpsilonGreedy(), qg.UCBBernstein(), qg.UCBMomentum(), qg.UCB2(), qg.UCBAdvantage()),
    *(qg.QEarlySettled(), qg.RandQL(ensemble=2), qg.StagedRandQL(ensemble=2)),
    *(qg.UCBVI(), qg.StrongEuler(), qg.MVP(), qg.PSRL(), qg.RLSVI()),
    *(OwnStep(), OwnEpisode()),
]

# The reward of (low, search) depends on the next state, and (high, recharge) does not exist.
ROBOT_CSV = """state,action,next_state,probability,reward
high,search,high,0.7,2
high,search,low,0.3,2
high,wait,high,1,1
low,search,low,0.6,2
low,search,high,0.4,-3
low,wait,low,1,1
low,recharge,high,1,0
"""
EXPERIMENT = f"""episodes = {STORED_EPISODES}
seeds = 6
agents = [{{ name = "ucb-hoeffding", c = [0.01, 0.1, 1] }}, {{ name = "ucbvi" }}]

[mdp]
path = "robot.csv"
horizon = 3

[tune]
episodes = 100
"""


def run_command(directory, *arguments):
    subprocess.run([sys.executable, "-m", "qgap_jax", *arguments], cwd=directory, check=True)


def write_fixtures(directory):
    for name, options in RUN_OPTIONS.items():
        mdp = qg.random_mdp(3, 4, 3)
        stored = qg.run(
            AGENTS, mdp, STORED_EPISODES, SEED_COUNT, checkpoint=directory / name, **options
        )
        qg.save(stored, directory / name / "result.nc")
        resumed = qg.run(AGENTS, mdp, RESUMED_EPISODES, SEED_COUNT, **options).isel(episode=-1)
        names = [x for x in resumed.data_vars if "agent" in resumed[x].dims and x != "provenance"]
        np.savez(directory / name / "expected.npz", **{x: resumed[x].values for x in names})

    (directory / "robot.csv").write_text(ROBOT_CSV)
    robot = qg.load_mdp(directory / "robot.csv", horizon=3)
    qg.save_mdp(robot, directory / "robot.npz")
    checkpoint = directory / "robot-checkpoint"
    qg.run(AGENTS[:2], robot, STORED_EPISODES, SEED_COUNT, checkpoint=checkpoint)
    resumed = qg.run(AGENTS[:2], robot, RESUMED_EPISODES, SEED_COUNT)
    np.save(directory / "robot-visits.npy", resumed.visits)

    (directory / "experiment.toml").write_text(EXPERIMENT)
    run_command(directory, "run", "experiment.toml", "--out", "run-output")
    run_command(directory, "paper", "--scale", "1", "--form", "printed", "--out", "paper-output")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_fixtures(Path(temporary_directory))
        shutil.make_archive(str(DATA_DIRECTORY / "stored"), "xztar", temporary_directory)
