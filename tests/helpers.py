"""Constants and functions that several test modules share."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import qgap_jax as qg
from qgap_jax.backends import cpu
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan

ROOT = Path(__file__).parent.parent
PAPER_AGENTS = [qg.UCBHoeffding(), qg.ULCBHoeffding(), qg.RefinedAMB(), qg.AMB()]
# With a small c, actions are eliminated and states become decided within a short run.
SMALL_BONUS_AGENTS = [type(agent)(c=0.2) for agent in PAPER_AGENTS]
SHAPE = (3, 4, 3)  # most tests share it, and so share compiled programs
FORWARD_EVALUATION_SHAPE = (4, 9, 2)  # a shape whose policies are evaluated forwards
EXPERIMENT_TOML = """episodes = 500
seeds = 5

[mdp]
kind = "random"
horizon = 3
states = 4
actions = 3

[[agents]]
name = "ucb-hoeffding"
c = [0.5, 1.0]
"""


def run_on_cpu(*arguments, **options):
    return qg.run(*arguments, **{"progress": False, "workers": 2, "device": "cpu"} | options)


@functools.cache
def get_small_mdp(instances=None):
    return qg.random_mdp(*SHAPE, instances=instances)


def make_family_plan(agent, mdp, seeds=5, device="cpu", **options):
    return make_plan(Job(agent, mdp, 10, seeds, **options), device, 1).family_plans[0]


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gets an item for each compilation by XLA or LLVM, in any thread."""
    events = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    kernel_count = cpu.compile_kernel.cache_info().misses
    try:
        yield events
    finally:
        events += ["LLVM"] * (cpu.compile_kernel.cache_info().misses - kernel_count)
        jax.monitoring.unregister_event_duration_listener(record_event)


def run_command(*arguments, cwd=None, **options):
    arguments = [sys.executable, "-m", "qgap_jax", *map(str, arguments)]
    return subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, **options)


def assert_close_means(first, second, sigmas=4.5):
    """Assert that two independent samples have the same mean, within sampling error."""
    error = np.sqrt(np.var(first, ddof=1) / len(first) + np.var(second, ddof=1) / len(second))
    assert abs(np.mean(first) - np.mean(second)) <= sigmas * error


def run_lane(agent, mdp, episodes, seed=0, **options):
    """Return the final state of one lane under the user's own `jit`."""
    with jax.enable_x64(True):
        lane = qg.Lane(agent, mdp, **options)

        def run_episodes(seed):
            return jax.lax.fori_loop(0, episodes, lambda _, x: lane.episode(x)[0], lane.init(seed))

        return jax.device_get(jax.jit(run_episodes)(seed))
