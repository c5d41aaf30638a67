"""How much of AMB's excess regret is due to its truncation, and how much to its larger c?"""

import pandas as pd
from study import Study

import qgap_jax as qg

# The labels of the two agents to compare, by the change between them.
AGENT_PAIRS = {
    **{f"truncation, at c = {c}": [f"amb(c={c})", f"refined-amb(c={c})"] for c in (0.25, 1, 2, 4)},
    "c from 1 to 2, without truncation": ["refined-amb(c=2)", "refined-amb(c=1)"],
    "both: the paper's pair": ["amb(c=2)", "refined-amb(c=1)"],
}

study = Study(__file__)
(result,) = study.run_experiment()
comparisons = [
    qg.compare(result.sel(agent=labels), statistic="mean") for labels in AGENT_PAIRS.values()
]
table = pd.concat(comparisons).assign(change=list(AGENT_PAIRS))

sweep_ax, curve_ax = study.create_axes(columns=2)
qg.plot_setting(result, "c", sweep_ax)
qg.plot_regret(result.sel(agent=result.c.isin([1, 2])), curve_ax)
study.write_report(table[["change", "ratio", "difference", "low", "high"]])
