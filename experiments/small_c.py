"""How small can c be before optimism is violated, and optimal actions are eliminated?"""

import pandas as pd
from study import Study

import qgap_jax as qg
from qgap_jax.reporting.formatting import capitalise_first
from qgap_jax.reporting.styles import get_algorithm_style

RUN_DIMENSIONS = ["instance", "seed"]
REWARD_NAMES = ("deterministic", "Bernoulli")  # of the experiment file's two MDPs
STYLES = (  # of the three failure fractions
    get_algorithm_style("ucb-hoeffding"),
    get_algorithm_style("refined-amb"),
    get_algorithm_style("refined-amb") | {"color": "#a85400", "linestyle": ":", "marker": "x"},
)
LEGEND_OPTIONS = {
    "fontsize": "small",
    "title_fontsize": "small",
    "frameon": False,
    "handlelength": 3,
    "alignment": "left",
}

study = Study(__file__)
axes = study.create_axes(columns=2, rows=2).reshape(2, 2)
results = study.run_experiment()
tables = []
for (failure_ax, regret_ax), reward_name, result in zip(axes, REWARD_NAMES, results, strict=True):
    final = result.isel(episode=-1)
    is_ucb = result.algorithm == "ucb-hoeffding"
    is_amb = result.algorithm == "refined-amb"
    c = result.c[is_ucb].values  # both algorithms have the same grid

    violation_count = final.violating_visits.sum(["step", "state", "action"]) + final.violations
    violation_fraction = (violation_count > 0).mean(RUN_DIMENSIONS)
    elimination_fraction = (final.wrongly_dropped > 0).mean(RUN_DIMENSIONS)
    failure_fractions = {
        "UCB-Hoeffding: Q < Q*": violation_fraction[is_ucb].values,
        "Refined AMB: L > Q* or U < Q*": violation_fraction[is_amb].values,
        "Refined AMB: drops an optimal action": elimination_fraction[is_amb].values,
    }
    for (label, fractions), style in zip(failure_fractions.items(), STYLES, strict=True):
        failure_ax.semilogx(c, fractions, label=label, **style)
    title = capitalise_first(f"{reward_name} rewards")
    failure_ax.set(xlabel="c", ylabel="Fraction of runs", title=title, ylim=(-0.05, 1.05))
    failure_ax.set_yticks([0, 0.5, 1])
    qg.plot_setting(result, "c", regret_ax).set_title(title)
    band_caption = regret_ax.get_legend().get_title().get_text()
    regret_ax.get_legend().remove()

    mean_regret = final.regret.mean(RUN_DIMENSIONS)
    regrets = {
        "UCB-Hoeffding: regret": mean_regret[is_ucb].values,
        "Refined AMB: regret": mean_regret[is_amb].values,
    }
    tables.append(pd.DataFrame({"rewards": reward_name, "c": c} | failure_fractions | regrets))

# Each column has one legend, below its panels.
below_axes = {"loc": "upper left", "bbox_to_anchor": (0, -0.2), **LEGEND_OPTIONS}
failure_ax.legend(**below_axes)
regret_ax.legend(title=capitalise_first(band_caption), **below_axes)
study.figure.set_figheight(7.2)
study.write_report(pd.concat(tables, ignore_index=True))
