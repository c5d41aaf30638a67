"""The time of each analysis step after a run with many lanes."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np

import qgap_jax as qg
from benchmarks.timing import PAPER_AGENTS, measure_seconds, print_header, print_row
from qgap_jax import tuning
from qgap_jax.analysis.paper_claims import evaluate_claims

_EPISODES = 2_000  # a short run, beside which each step should stay under two seconds


def benchmark_analysis(lane_counts=(10_000, 100_000), axes=("seeds", "instances", "agents")):
    """Seconds for each step after a run at (5, 5, 5), with many seeds, instances or agents."""
    matplotlib.use("Agg")
    _measure_steps(40, "seeds")  # loads modules and fonts
    columns = {
        f"{lane_count:,} as {axis}": _measure_steps(lane_count, axis)
        for axis in axes
        for lane_count in lane_counts
    }
    print_header("Step", *columns)
    for step in next(iter(columns.values())):
        print_row(step, *(times.get(step, "") for times in columns.values()))


def _measure_steps(lane_count, axis):
    """Return the seconds of each step, by name, for `lane_count` lanes along `axis`.

    Steps on several MDPs get half the seeds of the run, and as many on an MDP with 4 states.
    """
    agents = PAPER_AGENTS
    instances = None
    seeds = 10
    if axis == "agents":
        bonus_scales = np.geomspace(0.01, 1, lane_count // 40)
        agents = [swept for agent in agents for swept in qg.sweep(type(agent), c=bonus_scales)]
    elif axis == "instances":
        instances = lane_count // 40
    else:
        seeds = lane_count // 4
    results = []

    def run_agents(state_count, seed_count):
        mdp = qg.random_mdp(5, state_count, 5, instances)
        results.append(qg.run(agents, mdp, _EPISODES, seed_count, progress=False))

    times = {"the run": measure_seconds(lambda: run_agents(5, seeds))}
    run_agents(4, seeds // 2)
    result, smaller_result = results
    halves = [result.isel(seed=slice(seeds // 2)), result.isel(seed=slice(seeds // 2, None))]
    two_mdps = [smaller_result, halves[0]]
    four_agents = slice(None, None, max(1, len(agents) // 4))
    plotted = [mdp_result.isel(agent=four_agents) for mdp_result in two_mdps]
    steps = {
        "selection in tune": lambda: tuning.select_best_agents(agents, result),
        "combine two halves": lambda: qg.combine(halves),
        "summary": lambda: qg.summary(result),
        "compare": lambda: qg.compare(result, result.agent.values[0]),
        "intervals of the mean, at every episode": lambda: qg.intervals(result, "mean"),
        "of the median": lambda: qg.intervals(result),
        "of the interquartile mean": lambda: qg.intervals(result, "iqm"),
        "tidy, as CSV": lambda: qg.format_table(qg.tidy(result), "csv"),
        "results_table, of two MDPs": lambda: qg.results_table(two_mdps, "latex"),
        "plot_panels of four agents, as PDF": lambda: _render_pdf(qg.plot_panels(plotted)),
        "fit_scaling": lambda: qg.fit_scaling(two_mdps, "states"),
        "plot_scaling of four agents, as PDF": lambda: _render_pdf(
            qg.plot_scaling(plotted, "states").figure
        ),
    }
    if axis != "agents":
        steps["evaluating the paper's claims"] = lambda: evaluate_claims(result)
    return times | {name: measure_seconds(step) for name, step in steps.items()}


def _render_pdf(figure):
    figure.savefig(io.BytesIO(), format="pdf")
    plt.close(figure)
