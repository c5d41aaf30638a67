"""Does UCB-Hoeffding's regret grow with Z_opt, as its bound does, and Refined AMB's with Z_mul?"""

import pandas as pd
from study import Study

import qgap_jax as qg
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style

BOUND_BY_AGENT = {"ucb-hoeffding": "fine_grained", "refined-amb": "refined_amb"}
TITLE_BY_METRIC = {"small gap": "Regret at the small gap", "total": "Regret", "bound": "Its bound"}

study = Study(__file__)
rows = []
for result in study.run_experiment():
    regret_by_step = (result.visits * result.gap).sum(["state", "action"])
    median_by_step = regret_by_step.median(["instance", "seed"])
    bounds = qg.regret_bounds(qg.mdp_of(result), result.episode[-1].item(), instance_lower=False)
    row = {"S": result.sizes["state"] // 2}  # the parameter `states` of the MDP
    for agent, bound_name in BOUND_BY_AGENT.items():
        row[f"{agent}: small gap"] = median_by_step.sel(agent=agent, step=0).item()
        row[f"{agent}: total"] = median_by_step.sel(agent=agent).sum().item()
        row[f"{agent}: bound"] = bounds[bound_name].item()
    rows.append(row)
table = pd.DataFrame(rows)

axes = study.create_axes(columns=3)
for ax, (metric, title) in zip(axes, TITLE_BY_METRIC.items(), strict=True):
    for agent in BOUND_BY_AGENT:
        style = get_algorithm_style(agent)
        ax.loglog(table.S, table[f"{agent}: {metric}"], label=get_display_name(agent), **style)
    ax.set(xlabel="S", title=title, ylim=(1e4, 1e7) if metric == "bound" else (1e2, 1e5))
axes[-1].legend(frameon=False)
study.write_report(table)
