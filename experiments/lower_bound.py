"""How far is each agent's regret from the instance's lower bound, and how does that grow with H?"""

import numpy as np
import pandas as pd
from scipy import stats
from study import Study

import qgap_jax as qg
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style

PAPER_FAMILY = "The paper's MDPs"
SWEEP_FAMILIES = {None: "S = A = 5, deterministic", "bernoulli": "S = A = 5, Bernoulli"}
GROUP_COLUMNS = ["MDPs", "form", "algorithm"]


def tabulate_runs(result):
    """Return a row for each agent and independent unit: a seed, or the seeds of an instance."""
    mdp = qg.mdp_of(result)
    constant = qg.compute_lower_bound(mdp).constant
    final = result.isel(episode=-1)
    runs = final[["regret"]].assign(
        constant=constant,
        ratio=final.regret / (constant * np.log(final.episode.item())),
        inverse_gap_ratio=qg.gap_profile(mdp).inverse_gap_sum / constant,
        doubling_ratio=qg.growth(result).doubling_ratio,
    )
    if mdp.instances == 1:
        family, runs = PAPER_FAMILY, runs.isel(instance=0).rename(seed="unit")
    else:
        family, runs = SWEEP_FAMILIES[mdp.noise], runs.median("seed").rename(instance="unit")
    return runs.to_dataframe().reset_index().assign(MDPs=family, H=mdp.horizon)


def estimate_median(values):
    """Return the median and its exact 95% interval, or the range of fewer than 6 values."""
    if len(values) < 6:
        return np.median(values), np.min(values), np.max(values)
    return np.median(values), *stats.quantile_test(values).confidence_interval()


def list_rows(runs):
    """Yield (quantity, H, estimate, low, high) for the runs of one agent on one family of MDPs."""
    for name in ("ratio", "doubling_ratio", "constant", "inverse_gap_ratio"):
        for horizon, values in runs.groupby("H")[name]:
            yield name, horizon, *estimate_median(values)
    if runs.MDPs.iloc[0] != PAPER_FAMILY:  # there, H is confounded with S, A and K
        for name in ("ratio", "regret", "constant"):
            values = runs.pivot(index="H", columns="unit", values=name)
            slopes = np.polyfit(np.log(values.index), np.log(values), 1)[0]
            yield f"exponent of {name}", np.nan, *estimate_median(slopes)


def plot_ratios(ax, ratios):
    """Plot each algorithm's median ratio against H, with its interval."""
    for algorithm, rows in ratios.groupby("algorithm", sort=False):
        style = get_algorithm_style(algorithm)
        ax.loglog(rows.H, rows.estimate, label=get_display_name(algorithm), **style)
        ax.fill_between(rows.H, rows.low, rows.high, color=style["color"], alpha=0.12, linewidth=0)
    ax.axhline(1, color="0.45", linewidth=2.2, label="Lower bound", zorder=1)
    horizons = ratios.H.unique()
    ax.set_xticks(horizons, [f"{horizon:.0f}" for horizon in horizons])
    ax.set_xticks([], minor=True)


study = Study(__file__)
all_runs = pd.concat(map(tabulate_runs, study.run_experiment()))
table = pd.DataFrame(
    [
        (*group, *row)
        for group, runs in all_runs.groupby(GROUP_COLUMNS, sort=False)
        for row in list_rows(runs)
    ],
    columns=[*GROUP_COLUMNS, "quantity", "H", "estimate", "low", "high"],
)

ratios = table[table.quantity == "ratio"]
axes = study.create_axes(columns=3, rows=2).reshape(2, 3)
for row_axes, (form, form_ratios) in zip(axes, ratios.groupby("form"), strict=True):
    panels = form_ratios.groupby("MDPs", sort=False)
    for ax, (family, panel_ratios) in zip(row_axes, panels, strict=True):
        plot_ratios(ax, panel_ratios)
        ax.set(title=family, xlabel="Horizon H", ylim=(0.3, 2 * ratios.high.max()))
    row_axes[0].set_ylabel(f"Regret / (C ln K), {form} form")
study.figure.legend(
    *ax.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
)
study.write_report(table)
