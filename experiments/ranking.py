"""Does the paper's ranking hold over 100 random instances, and when does regret grow as log K?"""

import numpy as np
import pandas as pd
from study import Study

import qgap_jax as qg
from qgap_jax.analysis.paper_claims import MAX_LOGARITHMIC_GROWTH, MAX_SIMILAR_REGRET_RATIO
from qgap_jax.reporting.formatting import get_display_name
from qgap_jax.reporting.styles import get_algorithm_style


def compute_claim_fractions(result, episodes):
    """Return the fraction of the instances of `result` on which each claim holds at `episodes`."""
    ucb, ulcb, refined, amb = result.regret.sel(episode=episodes).values[..., 0]
    is_similar = abs(np.log(refined / ulcb)) <= np.log(MAX_SIMILAR_REGRET_RATIO)
    return {
        "UCB-H least": np.mean(ucb < np.min([ulcb, refined, amb], axis=0)),
        "AMB greatest": np.mean(amb > np.max([ucb, ulcb, refined], axis=0)),
        "ULCB-H about Refined AMB": np.mean(is_similar),
    }


def compute_doubling_ratios(result):
    """Return round episode counts, and the median doubling ratios, of shape (counts, agents)."""
    # Keep the record episodes whose second digit is 0, such as 100, 2,000 or 30,000.
    episode_counts = [k for k in result.episode.values if k >= 100 and str(k)[1] == "0"]
    ratios = [
        qg.growth(result, k).doubling_ratio.median(["instance", "seed"]) for k in episode_counts
    ]
    return episode_counts, np.array(ratios)


study = Study(__file__)
scale_1_result, scale_2_result, long_scale_2_result = study.run_experiment()
# The shape, the paper's episode count, and the results for the ranking and for the growth.
cases = [
    ("(2, 3, 3)", 100_000, scale_1_result, scale_1_result),
    ("(5, 5, 5)", 600_000, scale_2_result, long_scale_2_result),
]

rows = []
axes = study.create_axes(columns=2)
for ax, (shape, episodes, ranking_result, growth_result) in zip(axes, cases, strict=True):
    row = {"(H, S, A)": shape} | compute_claim_fractions(ranking_result, episodes)
    episode_counts, ratios = compute_doubling_ratios(growth_result)
    for agent, agent_ratios in zip(growth_result.agent.values, ratios.T, strict=True):
        style = get_algorithm_style(agent)
        label = get_display_name(agent)
        ax.semilogx(episode_counts, agent_ratios, label=label, markevery=0.15, **style)
        flat_indices = np.flatnonzero(agent_ratios <= MAX_LOGARITHMIC_GROWTH)
        row[f"first flat: {agent}"] = episode_counts[flat_indices[0]] if flat_indices.size else None
    ax.axhline(MAX_LOGARITHMIC_GROWTH, color="0.6", linewidth=0.8)
    title = f"{shape}, median of {growth_result.sizes['instance']} instances"
    ax.set(xlabel="Episodes K", ylabel="Doubling ratio", title=title)
    rows.append(row)
axes[-1].legend(frameon=False, fontsize="small")
study.write_report(pd.DataFrame(rows))
