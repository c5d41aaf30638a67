"""The time and peak memory of complete jobs, each in a new process."""

import json
import tempfile
from pathlib import Path

import numpy as np

import qgap_jax as qg
from benchmarks import numba_baselines
from benchmarks.timing import (
    Workload,
    make_run_workload,
    measure_ns_per_step,
    measure_process,
    print_header,
    print_row,
)

_RUN_SCRIPT = """
import qgap_jax as qg
qg.run(qg.UCBHoeffding(), qg.{mdp}, {episodes}, {seeds}, device="cpu")
"""

# Each of these scripts writes its times as JSON to the path in its first argument.

_INITIALIZATION_SCRIPT = """
import json, pathlib, sys, time
import qgap_jax as qg

instances, seeds = map(int, sys.argv[2:])
qg.run(qg.UCBHoeffding(), qg.random_mdp(5, 5, 5), 1, device="cpu")  # compiles
mdp = qg.random_mdp(5, 5, 5, instances=instances)
start = time.perf_counter()
qg.run(qg.UCBHoeffding(), mdp, 1, seeds, device="cpu", progress=False)
pathlib.Path(sys.argv[1]).write_text(json.dumps(time.perf_counter() - start))
"""

_TWO_RUNS_SCRIPT = """
import json, pathlib, sys, time
import xarray
import qgap_jax as qg

agent_class = getattr(qg, sys.argv[2])
if sys.argv[3] == "subclass":
    agent_class = type("UserAgent", (agent_class,), {})
mdp = qg.random_mdp(5, 5, 5)
times = []
for _ in range(2):
    start = time.perf_counter()
    qg.run(agent_class(), mdp, 1000, device="cpu", progress=False)
    times.append(time.perf_counter() - start)
pathlib.Path(sys.argv[1]).write_text(json.dumps(times))
"""

_PAPER_COMMAND_SCRIPT = """
import json, pathlib, sys, time
from qgap_jax.cli.app import app
from qgap_jax.runner import scheduler
from qgap_jax.runner.resume.checkpoint import CheckpointManager

times = {"running": 0.0, "checkpoints": 0.0}
run_to_completion = scheduler.run_to_completion
save = CheckpointManager.save

def time_scheduler(*args, **kwargs):
    start = time.perf_counter()
    for queue in run_to_completion(*args, **kwargs):
        times["running"] = time.perf_counter() - start
        yield queue

def time_save(*args, **kwargs):
    start = time.perf_counter()
    save(*args, **kwargs)
    times["checkpoints"] += time.perf_counter() - start

scheduler.run_to_completion = time_scheduler
CheckpointManager.save = time_save
path = pathlib.Path(sys.argv[1])
options = ["--form", "printed", "--device", "cpu", "--out", str(path.parent / "paper")]
app(["paper", *options], standalone_mode=False)
path.write_text(json.dumps(times))
"""


def benchmark_job_size():
    """UCB-Hoeffding at (5, 5, 5) on all cores. The first row is the startup cost."""
    print_header("Lanes", "K", "Seconds", "Peak MB", "Result MB")
    jobs = [(10, 1), (10**4, 10**4), (10**5, 10**4), (10, 2 * 10**7), (10, 2 * 10**8)]
    for lane_count, episodes in jobs:
        # A lane's result has its visit counts, and 90 points of its curve per decade of K.
        values_per_lane = 5 * 5 * 5 + 1 + 90 * np.log10(episodes)
        result_mb = 8 * lane_count * values_per_lane / 1e6
        script = _RUN_SCRIPT.format(mdp="random_mdp(5, 5, 5)", episodes=episodes, seeds=lane_count)
        print_row(f"{lane_count:,}", f"{episodes:,}", *measure_process("-c", script), result_mb)


def benchmark_initialization():
    """The cost of 100,000 lanes at (5, 5, 5) besides their episodes: tables, states and result."""
    print_header("Instances", "Seeds", "Seconds", "Peak MB")
    for instances, seeds in [(1, 10**5), (10**3, 100), (10**5, 1)]:
        seconds, cost = _run_timed_script(_INITIALIZATION_SCRIPT, instances, seeds)
        print_row(f"{instances:,}", f"{seeds:,}", seconds, cost.peak_mb)


def benchmark_user_agent():
    """Seconds for a short run of a built-in agent, and of a subclass, which is verified."""
    print_header("Agent", "First run", "as a subclass", "Second run", "as a subclass")
    for name in ("UCBHoeffding", "RefinedAMB", "UCBVI"):
        built_in_times, _ = _run_timed_script(_TWO_RUNS_SCRIPT, name, "built-in")
        subclass_times, _ = _run_timed_script(_TWO_RUNS_SCRIPT, name, "subclass")
        print_row(name, built_in_times[0], subclass_times[0], built_in_times[1], subclass_times[1])


def benchmark_large_mdps():
    """UCB-Hoeffding with 10 seeds on large sparse MDPs, in nanoseconds per step on one core."""
    print_header("MDP", "qgap_jax", "plain", "Peak MB, on all cores")
    expressions = {
        "Taxi, H = 30": "from_gymnasium('Taxi', 30)",
        "10,000 states, 4 actions, 5 successors, H = 20": "random_mdp(20, 10_000, 4, successors=5)",
        "the same, stationary": "random_mdp(20, 10_000, 4, successors=5, stationary=True)",
    }
    episodes = 500_000
    for name, expression in expressions.items():
        mdp = eval(f"qg.{expression}")
        run_ns, numba_ns = measure_ns_per_step(
            make_run_workload(qg.UCBHoeffding(), mdp, episodes),
            _make_sparse_numba_workload(mdp, episodes),
            repeats=2,
        )
        script = _RUN_SCRIPT.format(mdp=expression, episodes=episodes, seeds=10)
        print_row(name, run_ns, numba_ns, measure_process("-c", script).peak_mb)


def benchmark_startup():
    """A short job beside the imports that it cannot avoid: medians of 5, in seconds."""
    print_header("Imports", "qgap paper --scale 1 --form printed", "Ratio", "qgap --help")
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as directory:
            paper_options = "--form", "printed", "--scale", "1", "--out", directory
            commands = [
                ("-c", "import jax, xarray, matplotlib.pyplot"),
                ("-m", "qgap_jax", "paper", *paper_options),
                ("-m", "qgap_jax", "--help"),
            ]
            times.append([measure_process(*command).seconds for command in commands])
    import_seconds, paper_seconds, help_seconds = np.median(times, axis=0)
    print_row(import_seconds, paper_seconds, paper_seconds / import_seconds, help_seconds)


def benchmark_paper_command():
    """Seconds for `qgap paper --form printed`. "Other" is imports, MDPs, files and the figure."""
    print_header("Total", "Compiling and running", "Checkpoints", "Other", "Peak MB")
    times, cost = _run_timed_script(_PAPER_COMMAND_SCRIPT)
    other_seconds = cost.seconds - times["running"]
    print_row(cost.seconds, times["running"], times["checkpoints"], other_seconds, cost.peak_mb)


def _run_timed_script(script, *arguments):
    """Return the times that the script reports, and the cost of its process."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "times.json")
        cost = measure_process("-c", script, str(path), *map(str, arguments))
        return json.loads(path.read_text()), cost


def _make_sparse_numba_workload(mdp, episodes):
    arguments = (
        mdp.horizon,
        (mdp.mean_rewards[0] - mdp.reward_ranges[0, 0]) / mdp.reward_scales[0],
        np.array(mdp.successors[0]),
        mdp.probabilities[0].cumsum(axis=-1),
        mdp.initial.cumsum(),
    )
    numba_baselines.run_sparse_ucb_loop(*arguments, 1, 0)  # compiles
    return Workload(
        lambda: numba_baselines.run_sparse_ucb_loop(*arguments, episodes, 0),
        episodes * mdp.horizon,
    )
