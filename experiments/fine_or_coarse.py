"""Which bound predicts UCB-Hoeffding's regret best, as the minimum gap and S x A vary?"""

import numpy as np
import pandas as pd
from study import Study

import qgap_jax as qg

BOUND_NAMES = ("fine_grained", "coarse", "worst_case")
COLUMNS = ["MDPs", "instances", "bound", "correlation of logs", "p90/p10 of regret/bound"]

study = Study(__file__)
frames = []
for result in study.run_experiment():
    episodes = result.episode[-1].item()
    bounds = qg.regret_bounds(qg.mdp_of(result), episodes, instance_lower=False).isel(episode=0)
    final_regret = result.regret.isel(agent=0, seed=0, episode=-1)
    family = "chosen gaps" if result.mdp_name == "chosen gaps" else "random"
    frames.append(bounds.to_pandas().assign(regret=final_regret, family=family))
runs = pd.concat(frames)

rows = []
axes = iter(study.create_axes(columns=3, rows=2))
for family, family_runs in runs.groupby("family"):
    for bound_name in BOUND_NAMES:
        log_bound = np.log(family_runs[bound_name])
        log_regret = np.log(family_runs.regret)
        log_ratio = log_regret - log_bound
        correlation = np.corrcoef(log_bound, log_regret)[0, 1]
        p10, p90 = np.percentile(log_ratio, [10, 90])
        rows.append((family, len(family_runs), bound_name, correlation, np.exp(p90 - p10)))

        ax = next(axes)
        ax.loglog(family_runs[bound_name], family_runs.regret, ".", color="#0072b2", markersize=3)
        bound_range = np.exp([log_bound.min(), log_bound.max()])
        median_ratio = np.exp(np.median(log_ratio))
        ax.plot(bound_range, bound_range * median_ratio, "k:", label="in proportion")
        ax.set(xlabel=f"{bound_name} bound", ylabel="Regret", title=family)
ax.legend(frameon=False)
study.write_report(pd.DataFrame(rows, columns=COLUMNS))
