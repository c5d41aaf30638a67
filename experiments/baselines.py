"""Regret and switching cost of all seventeen agents, tuned and then evaluated on other seeds."""

from study import REPORT_FILES, Study

import qgap_jax as qg
from qgap_jax.cli.job_execution import CommandOptions
from qgap_jax.cli.run import run_experiment
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style

study = Study(__file__)
# `Study.run_experiment` does not tune, so this calls the implementation of `qgap run`.
results_by_mdp = run_experiment(study.experiment_path, study.output_path / "runs", CommandOptions())
results = list(results_by_mdp.values())

regret_ranking = qg.rank(results, variable="regret")
table = regret_ranking[["mdp", "agent"]].assign(
    regret=regret_ranking.estimate,
    mean_regret=qg.rank(results, statistic="mean").estimate,
    local_switches=qg.rank(results, variable="local_switches").estimate,
    global_switches=qg.rank(results, variable="global_switches").estimate,
)

axes = study.create_axes(columns=2, rows=2)
for ax, (title, mdp_rows) in zip(axes, table.groupby("mdp", sort=False), strict=True):
    for row in mdp_rows.itertuples():
        style = get_algorithm_style(row.agent) | {"linestyle": "", "markersize": 7}
        ax.plot(row.local_switches, row.regret, label=get_display_name(row.agent), **style)
    ax.set(title=title, xlabel="Local switching cost", ylabel="Regret", xscale="log", yscale="log")
study.figure.set_figwidth(10)
study.figure.legend(handles=axes[-1].get_lines(), loc="outside right center", frameon=False)

study.open_directory()
study.directory.reserve_outputs("baselines", REPORT_FILES)
study.write_report(table.set_index(["mdp", "agent"]))
for variable in ("regret", "local_switches"):
    print(qg.results_table(results, variable=variable))
