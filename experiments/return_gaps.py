"""Does the fine-grained bound or the return-gap bound predict regret better on sparse MDPs?"""

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator
from study import Study

import qgap_jax as qg
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style

PLOTTED_BOUNDS = {
    "fine_grained": "Fine-grained bound",
    "return_gap": "Return-gap bound",
    "return_gap_relaxed": "Relaxed return-gap bound",
}
COLUMNS = ["MDPs", "instances", "agent", "bound", "correlation of logs", "p90/p10 of regret/bound"]


def plot_regret_against_bound(ax, family, family_runs, bound_name):
    """Plot each agent's regret against one bound, with a line through the median ratio."""
    for agent, agent_runs in family_runs.groupby("agent", sort=False):
        style = get_algorithm_style(agent) | {"linestyle": "none"}
        if agent == "strong-euler":  # filled, so that the two agents also differ in greyscale
            style["markerfacecolor"] = style["color"]
        bound = agent_runs[bound_name]
        ax.loglog(bound, agent_runs.regret, label=get_display_name(agent), **style)
        bound_range = np.array([bound.min(), bound.max()])
        median_ratio = np.median(agent_runs.regret / bound)
        ax.plot(bound_range, bound_range * median_ratio, ":", color=style["color"])
    regret_limits = (family_runs.regret.min() / 2, family_runs.regret.max() * 2)
    ax.set(xlabel=PLOTTED_BOUNDS[bound_name], ylabel="Regret", title=family, ylim=regret_limits)
    ax.set_yticks([300, 1000, 3000], ["300", "1,000", "3,000"])
    ax.set_yticks([], minor=True)
    if family_runs[bound_name].max() < 10 * family_runs[bound_name].min():
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.xaxis.set_minor_formatter("")


study = Study(__file__)
frames = []
for result in study.run_experiment():
    episodes = result.episode[-1].item()
    bounds = qg.regret_bounds(qg.mdp_of(result), episodes, instance_lower=False).isel(episode=0)
    family = "Random and sparse" if result.mdp_name.startswith("random") else result.mdp_name
    final_regret = result.regret.isel(seed=0, episode=-1).values
    for agent, regret in zip(result.agent.values, final_regret, strict=True):
        frames.append(bounds.to_pandas().assign(agent=agent, regret=regret, family=family))
runs = pd.concat(frames)

rows = []
for (family, agent), agent_runs in runs.groupby(["family", "agent"]):
    log_regret = np.log(agent_runs.regret)
    for bound_name in [*PLOTTED_BOUNDS, "worst_case"]:
        log_bound = np.log(agent_runs[bound_name])
        correlation = np.corrcoef(log_bound, log_regret)[0, 1]
        p10, p90 = np.percentile(log_regret - log_bound, [10, 90])
        rows.append((family, len(agent_runs), agent, bound_name, correlation, np.exp(p90 - p10)))

axes = iter(study.create_axes(columns=3, rows=2))
for family, family_runs in runs.groupby("family"):
    for bound_name in PLOTTED_BOUNDS:
        ax = next(axes)
        plot_regret_against_bound(ax, family, family_runs, bound_name)
ax.plot([], [], ":", color="0.5", label="Regret proportional to the bound")  # only for the legend
study.figure.legend(
    *ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
)
study.write_report(pd.DataFrame(rows, columns=COLUMNS))
