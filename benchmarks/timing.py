"""Timers, workloads and Markdown output that the benchmarks share."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import qgap_jax as qg
from benchmarks import numba_paper_agents

PAPER_AGENTS = [qg.UCBHoeffding(), qg.ULCBHoeffding(), qg.RefinedAMB(), qg.AMB()]

# Runs its arguments as a child process, and prints that child's peak memory.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_MAXRSS_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


class Workload(NamedTuple):
    """A compiled function to time, and the number of environment steps in one call."""

    function: Callable[[], object]
    step_count: int


class ProcessCost(NamedTuple):
    """The wall time and the peak memory of a process."""

    seconds: float
    peak_mb: float


def make_run_workload(agent, mdp, episodes, seeds=10, **options):
    """Return a workload that calls `qg.run`, by default on one core.

    The default tie rule is "first", as in the Numba loops that it is compared with.
    """
    options = {"workers": 1, "device": "cpu", "progress": False, "ties": "first"} | options
    qg.run(agent, mdp, 1, seeds, **options)  # compiles
    step_count = episodes * mdp.horizon * mdp.instances * seeds
    return Workload(lambda: qg.run(agent, mdp, episodes, seeds, **options), step_count)


def make_numba_workload(run_loop, agent, mdp, episodes, seeds=1):
    """Return a workload that calls a loop of `numba_paper_agents` on the first MDP instance."""
    agent_id = numba_paper_agents.AGENT_IDS[agent.name]
    rewards = np.array(mdp.mean_rewards[0])
    transitions = np.array(mdp.probabilities[0])
    run_loop(agent_id, rewards, transitions, 1, agent.c, 0)  # compiles

    def run_seeds():
        for seed in range(seeds):
            run_loop(agent_id, rewards, transitions, episodes, agent.c, seed)

    return Workload(run_seeds, episodes * mdp.horizon * seeds)


def measure_seconds(function):
    """Return the wall time of one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_min_seconds(functions, repeats=3):
    """Return each function's minimum time. Calls are interleaved, so noise affects all alike."""
    times = [[measure_seconds(function) for function in functions] for _ in range(repeats)]
    return np.min(times, axis=0)


def measure_ns_per_step(*workloads, repeats=3):
    """Return each workload's minimum time, in nanoseconds per environment step."""
    functions, step_counts = zip(*workloads, strict=True)
    return measure_min_seconds(functions, repeats) / np.array(step_counts) * 1e9


def measure_process(*arguments):
    """Return the cost of a new Python process with these arguments."""
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, sys.executable, *arguments]
    start = time.perf_counter()
    max_rss = int(subprocess.check_output(command))
    return ProcessCost(time.perf_counter() - start, max_rss / _MAXRSS_UNITS_PER_MB)


def compute_geometric_mean(rows):
    """Return the geometric mean of each column."""
    return np.exp(np.log(rows).mean(axis=0))


def print_header(*names):
    """Print the header of a Markdown table."""
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names))


def print_row(*cells):
    """Print a row of a Markdown table, with floats to about three significant digits."""
    print("| " + " | ".join(map(_format_cell, cells)) + " |", flush=True)


def _format_cell(cell):
    if not isinstance(cell, float):
        return str(cell)
    if cell >= 100:
        return f"{cell:,.0f}"
    return f"{cell:.1f}" if cell >= 5 else f"{cell:.2f}"
