"""Does LSVI-UCB's regret follow the gap and d, and not S? When does it beat the tabular agents?"""

import dataclasses

import numpy as np
import pandas as pd
from study import Study

import qgap_jax as qg
from qgap_jax.cli.experiment import Experiment
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style
from qgap_jax.runner.job import Job

BASE = {"states": 32, "dimension": 8, "gap": 0.15}
SWEEPS = {  # each varies one argument of `make_chosen_gap_mdp`
    "states": [2, 4, 8, 16, 32, 64, 128],
    "dimension": [4, 8, 16, 32],  # with d = 2, a greedy agent often has no regret at all
    "gap": [0.0375, 0.075, 0.15, 0.3],
}
STATE_SWEEPS = ("states", "random")  # on MDPs with chosen gaps, and on those of the TOML file
AXIS_LABELS = {"states": "States S", "dimension": "Feature dimension d", "gap": "Gap"}
MAX_UCBVI_STATES = 32  # its time grows as S^2
FIXED_BONUS = "lsvi-ucb, fixed bonus"  # the largest bonus of the grid
RESAMPLE_COUNT = 2000


def make_chosen_gap_mdp(template, states, dimension, gap):
    """Return linear MDPs in which every suboptimal action has the same gap, whatever S and d.

    Each phi(s, a) has the weight 2 q on a random one of the first d / 2 coordinates, and 1 - 2 q on
    a random one of the others. q is v(s), uniform on [0.3, 0.5], for action 0, and v(s) - gap for
    the others. The rewards make Q*_h = q + a constant. The other sizes are those of `template`.
    """
    rng = np.random.default_rng(0)
    horizon, _, actions = template.shape
    half = dimension // 2
    values = rng.uniform(0.3, 0.5, (template.instances, states))
    q = values[..., None] - gap * (np.arange(actions) > 0)
    first, second = np.eye(half)[rng.integers(half, size=(2, *q.shape))]
    features = np.concatenate([2 * q[..., None] * first, (1 - 2 * q[..., None]) * second], axis=-1)
    mu = rng.dirichlet(np.ones(states), (template.instances, horizon, dimension))
    next_values = np.einsum("ihdx,ix->ihd", mu, values)
    next_values[:, -1] = values.mean()  # after step H, all states have the same value
    theta = np.repeat([1, 0.5], half) - next_values
    rewards = np.einsum("isad,ihd->ihsa", features, theta)
    transitions = np.einsum("isad,ihdx->ihsax", features, mu, optimize=True)
    return qg.MDP(rewards, transitions, features=features, noise="bernoulli", name="chosen gaps")


def make_chosen_gap_job(template, states, dimension, gap):
    """Return a job like `template`. The tabular agents run only in the sweep over S."""
    is_base = (dimension, gap) == (BASE["dimension"], BASE["gap"])
    agents = []
    for agent in template.input_agents:
        if agent.name == "lsvi-ucb":
            scale = template.task.feature_dimension / dimension
            agents.append(dataclasses.replace(agent, c=agent.c * scale))
        elif is_base and (agent.name != "ucbvi" or states <= MAX_UCBVI_STATES):
            agents.append(agent)
    mdp = make_chosen_gap_mdp(template.mdp, states, dimension, gap)
    return Job(agents, mdp, template.episodes, template.seeds, record="regret")


def run_all_jobs(study):
    """Run or resume all jobs. Return their results, as lists of (swept value, result) by sweep."""
    jobs = Experiment(study.experiment_path).build_jobs()
    template = next(iter(jobs.values()))
    sweeps = {"random": [(job.task.states, name) for name, job in jobs.items()]}
    for parameter, values in SWEEPS.items():
        for value in values:
            arguments = BASE | {parameter: value}
            name = "S{states}-d{dimension}-gap{gap}".format(**arguments)
            if name not in jobs:
                jobs[name] = make_chosen_gap_job(template, **arguments)
            sweeps.setdefault(parameter, []).append((value, name))

    results = dict(zip(jobs, study.run_jobs(jobs), strict=True))
    return {key: [(x, results[name]) for x, name in points] for key, points in sweeps.items()}


def select_runs(result):
    """Yield each line's name, its c on each instance, and its regret at K / 2 and K on each.

    An instance is evaluated with the c that has the lowest mean regret on all other instances.
    """
    episodes = result.episode[-1].item()
    for algorithm in dict.fromkeys(result.algorithm.values):
        grid = result.isel(agent=result.algorithm.values == algorithm, seed=0)
        regret = grid.regret.sel(episode=[episodes // 2, episodes]).values  # (c, instance, 2)
        final = regret[..., -1]
        best = (final.sum(axis=1, keepdims=True) - final).argmin(axis=0)
        yield algorithm, grid.c.values[best], regret[best, np.arange(len(best))]
        if algorithm == "lsvi-ucb":
            yield FIXED_BONUS, grid.c.values[-1:], regret[-1]


def resample_median(rng, values):
    """Return bootstrap samples of the median of `values`."""
    return np.median(rng.choice(values, (RESAMPLE_COUNT, len(values))), axis=1)


def summarise_sweep(sweep, points):
    """Yield a row for each MDP and line, with bootstrap samples of the median regret."""
    rng = np.random.default_rng(0)
    for value, result in points:
        gaps = qg.solve(qg.mdp_of(result)).gap
        positive_gaps = np.where(gaps > 1e-9, gaps, np.nan).reshape(len(gaps), -1)
        for agent, c, regret in select_runs(result):
            half, final = regret.T
            medians = resample_median(rng, final)
            low, high = np.percentile(medians, [2.5, 97.5])
            yield {
                "sweep": sweep,
                "value": value,
                "agent": agent,
                "c": pd.Series(c).mode()[0],
                "median": np.median(final),
                "low": low,
                "high": high,
                "mean": final.mean(),
                "doubling ratio": np.median(final / half),
                "median gap": np.nanmedian(positive_gaps),
                "minimum gap": np.median(np.nanmin(positive_gaps, axis=1)),
                "resamples": medians,
            }


def print_exponent(title, line):
    """Print the slope of log median regret against the log of the swept value."""
    log_values = np.log(line.value.to_numpy(float))
    exponent = np.polyfit(log_values, np.log(line["median"]), 1)[0]
    samples = np.polyfit(log_values, np.log(np.stack(line.resamples)), 1)[0]
    low, high = np.percentile(samples, [2.5, 97.5])
    value_range = f"from {line.value.min():g} to {line.value.max():g}"
    print(f"{title} {value_range}: exponent {exponent:.2f} ({low:.2f} to {high:.2f})")


def print_ratios(sweep, points):
    """Print the median over instances of each tabular agent's regret divided by LSVI-UCB's."""
    rng = np.random.default_rng(0)
    for states, result in points:
        regrets = {agent: regret[:, -1] for agent, _, regret in select_runs(result)}
        for agent in sorted(regrets.keys() - {"lsvi-ucb", FIXED_BONUS}):
            ratios = regrets[agent] / regrets["lsvi-ucb"]
            low, high = np.percentile(resample_median(rng, ratios), [2.5, 97.5])
            print(
                f"{agent} / lsvi-ucb: {sweep}, S = {states}: "
                f"{np.median(ratios):.2f} ({low:.2f} to {high:.2f})"
            )


def plot_line(ax, agent, line):
    """Plot the median regret of one agent, with its interval."""
    if agent == FIXED_BONUS:
        style = get_algorithm_style("lsvi-ucb") | {"linestyle": ":", "marker": "x"}
        label = r"LSVI-UCB, $\beta = 2 (H - h + 1)$"
    else:
        style = get_algorithm_style(agent)
        label = f"{get_display_name(agent)}, tuned"
    ax.loglog(line.value, line["median"], label=label, **style)
    ax.fill_between(line.value, line.low, line.high, color=style["color"], alpha=0.15, linewidth=0)


study = Study(__file__)
results_by_sweep = run_all_jobs(study)
table = pd.DataFrame(
    row for sweep, points in results_by_sweep.items() for row in summarise_sweep(sweep, points)
)
table = table[table.sweep.isin(STATE_SWEEPS) | table.agent.str.startswith("lsvi-ucb")]
for sweep in STATE_SWEEPS:
    print_ratios(sweep, results_by_sweep[sweep])

titles = {
    "states": "Gap {gap}, d = {dimension}",
    "random": "Random features, d = {dimension}",
    "dimension": "Gap {gap}, S = {states}",
    "gap": "S = {states}, d = {dimension}",
}
axes = study.create_axes(columns=2, rows=2)
for ax, (sweep, title) in zip(axes, titles.items(), strict=True):
    rows = table[table.sweep == sweep]
    for agent, line in rows.groupby("agent", sort=False):
        plot_line(ax, agent, line)
        print_exponent(f"{agent}: {sweep}", line)
    xlabel = AXIS_LABELS.get(sweep, AXIS_LABELS["states"])
    ax.set(title=title.format(**BASE), xlabel=xlabel, ylabel="Regret")
    ax.set_xticks(rows.value.unique(), [f"{value:g}" for value in rows.value.unique()])
    ax.set_xticks([], minor=True)
    ax.set_ylim(table.low.min() / 1.3, table.high.max() * 1.3)
study.figure.legend(
    *axes[0].get_legend_handles_labels(),
    loc="outside lower center",
    ncols=2,
    frameon=False,
    title="Median over instances, with its 95% interval",
)
study.write_report(table.drop(columns="resamples"))
