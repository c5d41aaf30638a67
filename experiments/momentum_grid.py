"""Does the agents' ranking in UCB Momentum's published grid experiment replicate?"""

from study import Study

import qgap_jax as qg

# The experiment file lists the published agents first, in increasing order of published regret.
PUBLISHED_AGENT_COUNT = 4

study = Study(__file__)
(result,) = study.run_experiment()
(ax,) = study.create_axes(columns=1)
study.figure.set_figwidth(6)
qg.plot_regret(result, ax, normalise=None)

final_regret = result.regret.isel(episode=-1, instance=0)
is_ordered = (final_regret[:PUBLISHED_AGENT_COUNT].diff("agent") > 0).all("agent")
print(f"The published ranking holds on {is_ordered.sum().item()} of {is_ordered.size} seeds.")
summary = qg.summary(result, statistic="mean")
study.write_report(summary.set_index("agent")[["mean", "low", "high"]])
