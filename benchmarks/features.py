"""Everything around a run, in seconds, at a small size and at about ten times the usual one."""

import io
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import qgap_jax as qg
from benchmarks.timing import measure_min_seconds, measure_process, print_header, print_row
from qgap_jax.lane.environment import build_environment
from qgap_jax.lane.probes import BUILT_IN_PROBES
from qgap_jax.mdp.solution import solve_instances

SIZES = [
    {"shape": (4, 6, 3), "instances": 2, "seeds": 7, "grid_size": 2, "csv_states": 60},
    {"shape": (12, 40, 7), "instances": 30, "seeds": 12, "grid_size": 6, "csv_states": 6000},
]
_EPISODES = 20_000


def benchmark_features():
    """Small: (4, 6, 3), 56 lanes. Large: (12, 40, 7), 30 instances, 4,320 lanes. K = 20,000."""
    columns = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as directory:
            columns.append(_measure_features(Path(directory), **size))
    print_header("Feature", "Small", "Large")
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.3f}" for column in columns))


def _measure_features(directory, shape, instances, seeds, grid_size, csv_states):
    """Return the seconds of each feature, by name."""
    mdp = qg.random_mdp(*shape, instances)
    solution = solve_instances(mdp)
    grid = np.geomspace(0.1, 1, grid_size).tolist()
    agents = qg.sweep(qg.RefinedAMB, c=grid, iota=[1, 2])

    def run_agents(episodes=_EPISODES, **options):
        return qg.run(agents, mdp, episodes, seeds, progress=False, device="cpu", **options)

    def render_plot(plot, *arguments):
        figure = Figure()
        plot(result, *arguments, ax=figure.subplots())
        figure.savefig(io.BytesIO())

    result = run_agents(checkpoint=directory / "checkpoints")
    run_agents(1, record=["visits", *BUILT_IN_PROBES])
    _write_csv(directory / "mdp.csv", qg.random_mdp(1, csv_states, 4, successors=5))
    new_directories = (directory / f"checkpoints-{i}" for i in range(99))
    runs = {
        "run": run_agents,
        "run, with a checkpoint": lambda: run_agents(checkpoint=next(new_directories)),
        "run, with all probes": lambda: run_agents(record=["visits", *BUILT_IN_PROBES]),
    }
    other_features = {
        "run again from its checkpoint": lambda: run_agents(checkpoint=directory / "checkpoints"),
        "random_mdp": lambda: qg.random_mdp(*shape, instances),
        "mdp_with_gaps": lambda: qg.mdp_with_gaps(*shape, min_gap=0.1, instances=instances),
        "MDP, from arrays": lambda: qg.MDP(mdp.rewards, mdp.transitions),
        "save_mdp": lambda: qg.save_mdp(mdp, directory / "mdp.npz"),
        "load_mdp, npz": lambda: qg.load_mdp(directory / "mdp.npz"),
        "load_mdp, CSV of 1,200 or 120,000 rows": lambda: qg.load_mdp(directory / "mdp.csv", 10),
        "solve": lambda: qg.solve(mdp),
        "alias tables": lambda: build_environment(mdp, solution, "gaps", False),
        "regret_bounds, with gap_profile": lambda: qg.regret_bounds(mdp, result.episode),
        "percentiles": lambda: qg.percentiles(result),
        "intervals, of the median": lambda: qg.intervals(result, "median"),
        "compare and summary": lambda: (qg.compare(result), qg.summary(result)),
        "plot_regret, to PNG": lambda: render_plot(qg.plot_regret),
        "plot_heatmap": lambda: render_plot(qg.plot_heatmap, "c", "iota"),
        "plot_visits": lambda: render_plot(qg.plot_visits),
        "save": lambda: qg.save(result, directory / "result.nc"),
        "load": lambda: qg.load(directory / "result.nc"),
    }
    times = dict(zip(runs, measure_min_seconds(runs.values(), 1), strict=True))
    times |= zip(other_features, measure_min_seconds(other_features.values(), 2), strict=True)

    (directory / "e.toml").write_text(
        f'episodes = {_EPISODES}\nseeds = {seeds}\nmdp = {{path = "mdp.npz"}}\n'
        f'agents = [{{name = "refined-amb", c = {grid}, iota = [1, 2]}}]'
    )
    commands = {
        "qgap run": ("run", directory / "e.toml", "--out", directory / "out"),
        "qgap run, again": ("run", directory / "e.toml", "--out", directory / "out"),
        "qgap run --dry-run": ("run", directory / "e.toml", "--dry-run"),
        "qgap report": ("report", directory / "result.nc"),
        "qgap inspect": ("inspect", directory / "mdp.npz"),
    }
    return times | {
        name: measure_process("-m", "qgap_jax", *arguments).seconds
        for name, arguments in commands.items()
    }


def _write_csv(path, mdp):
    s, a, b = np.indices(mdp.successors.shape[2:]).reshape(3, -1)
    columns = s, a, mdp.successors[0, 0, s, a, b], mdp.probabilities[0, 0, s, a, b], s % 7
    header = "state,action,next_state,probability,reward"
    np.savetxt(path, np.transpose(columns), "%.12g", ",", header=header, comments="")
