"""Do Figures 1 to 5 of Zhang, Zheng and Xue (ICML 2025) lie within the range over random MDPs?

Its runs have different numbers of episodes for different agents, so it has no experiment file.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from study import Study

import qgap_jax as qg
from qgap_jax.reporting.styles import get_algorithm_style
from qgap_jax.runner.job import Job

EPISODES_PER_CLIENT = 10**7
SLOPE_START = 500_000  # the episodes per client from which the slope of the rounds is fitted
INSTANCE_COUNT = 20  # with one seed each
LEGEND_OPTIONS = {"fontsize": "small", "frameon": False, "loc": "upper left"}
PUBLISHED_STYLE = {"marker": "*", "markersize": 9, "markeredgecolor": "black", "linestyle": ""}


class Setting(NamedTuple):
    """One run. `clients` is None for UCB-Hoeffding."""

    shape: tuple[int, int, int]
    clients: int | None
    form: str = "remaining"

    @property
    def name(self):
        return "-".join(map(str, (*self.shape, self.clients or "single", self.form)))


# The published regret by episodes per client, as read from Figures 1 and 2.
PUBLISHED_REGRET = {
    1: {Setting((2, 2, 2), 10): {10**7: 48.5}, Setting((2, 2, 2), None): {10**7: 42}},
    2: {
        Setting((5, 3, 2), 10): {10**6: 12_900, 10**7: 14_600},
        Setting((5, 3, 2), None): {10**6: 9400, 10**7: 13_300},
    },
}
# For Figures 3 to 5: the parameter, and by its value the setting, the published slope, and the
# rounds at SLOPE_START as read from the figure.
BASE_CASE = Setting((2, 2, 2), 2), 6.51, 147
PUBLISHED_ROUNDS = {
    (3, "M"): {
        2: BASE_CASE,
        4: (Setting((2, 2, 2), 4), 6.50, 138),
        6: (Setting((2, 2, 2), 6), 6.51, 128),
        8: (Setting((2, 2, 2), 8), 6.49, 120),
    },
    (4, "S"): {
        2: BASE_CASE,
        4: (Setting((2, 4, 2), 2), 7.21, 262),
        6: (Setting((2, 6, 2), 2), 8.15, 345),
        8: (Setting((2, 8, 2), 2), 7.64, 412),
    },
    (5, "A"): {
        2: BASE_CASE,
        4: (Setting((2, 2, 4), 2), 6.86, 226),
        6: (Setting((2, 2, 6), 2), 7.37, 388),
        8: (Setting((2, 2, 8), 2), 8.30, 402),
    },
}
PRINTED_SETTING = Setting((2, 2, 2), 2, "printed")


def make_job(setting):
    agent = qg.UCBHoeffding(c=2, form=setting.form)
    if setting.clients:
        agent = qg.FedQHoeffding(clients=setting.clients, c=2, form=setting.form)
    mdp = qg.random_mdp(*setting.shape, instances=INSTANCE_COUNT)
    episodes = EPISODES_PER_CLIENT * (setting.clients or 1)
    return Job(agent, mdp, episodes, seeds=1, record="rounds", ties="first")


def get_curves(setting, variable):
    """Return the episodes per client, and the variable with the shape (instances, episodes)."""
    result = results[setting]
    return result.episode.values / (setting.clients or 1), result[variable].values[0, :, 0]


def interpolate_curves(episodes, curves, episode):
    return np.array([np.interp(np.log(episode), np.log(episodes), curve) for curve in curves])


def fit_slopes(episodes, curves):
    is_fitted = episodes >= SLOPE_START
    return np.polyfit(np.log(episodes[is_fitted]), curves[:, is_fitted].T, 1)[0]


def add_row(figure, setting, quantity, published, values):
    rows.append(
        {
            "figure": figure,
            "(H, S, A)": str(setting.shape),
            "clients": setting.clients or 1,
            "form": setting.form,
            "quantity": quantity,
            "published": published,
            "minimum": values.min(),
            "median": np.median(values),
            "maximum": values.max(),
            "inside": bool(values.min() <= published <= values.max()),
        }
    )


def add_round_rows(figure, setting, slope, rounds):
    curves = get_curves(setting, "rounds")
    add_row(figure, setting, "slope of rounds", slope, fit_slopes(*curves))
    add_row(figure, setting, "rounds at K = 5e5", rounds, interpolate_curves(*curves, SLOPE_START))


def plot_range(ax, episodes, curves, label, color):
    ax.semilogx(episodes, np.median(curves, axis=0), label=label, color=color)
    ax.fill_between(episodes, curves.min(axis=0), curves.max(axis=0), color=color, alpha=0.15, lw=0)


settings = [setting for figure in PUBLISHED_REGRET.values() for setting in figure]
settings += [case[0] for figure in PUBLISHED_ROUNDS.values() for case in figure.values()]
settings = list(dict.fromkeys([*settings, PRINTED_SETTING]))
study = Study(__file__)
jobs = {setting.name: make_job(setting) for setting in settings}
results = dict(zip(settings, study.run_jobs(jobs), strict=True))
axes = study.create_axes(columns=3, rows=2)
rows = []

for ax, (figure, cases) in zip(axes, PUBLISHED_REGRET.items(), strict=False):
    for setting, published in cases.items():
        episodes, curves = get_curves(setting, "regret")
        algorithm = "fedq-hoeffding" if setting.clients else "ucb-hoeffding"
        label = "FedQ-Hoeffding, M = 10" if setting.clients else "UCB-Hoeffding"
        color = get_algorithm_style(algorithm)["color"]
        plot_range(ax, episodes, curves, label, color)
        ax.plot(published.keys(), published.values(), color=color, **PUBLISHED_STYLE)
        for episode, regret in published.items():
            values = interpolate_curves(episodes, curves, episode)
            add_row(figure, setting, f"regret at K = 1e{np.log10(episode):.0f}", regret, values)
    title = f"Figure {figure}: (H, S, A) = {setting.shape}"
    ax.set(title=title, xlabel="Episodes per client", ylabel="Regret", xlim=(100, None))
    ax.legend(**LEGEND_OPTIONS)

for ax, ((figure, parameter), cases) in zip(axes[3:], PUBLISHED_ROUNDS.items(), strict=True):
    for index, (value, (setting, slope, rounds)) in enumerate(cases.items()):
        episodes, curves = get_curves(setting, "rounds")
        is_shown = episodes >= SLOPE_START / 5
        color = f"C{index}"
        plot_range(ax, episodes[is_shown], curves[:, is_shown], f"{parameter} = {value}", color)
        ends = np.array([SLOPE_START, EPISODES_PER_CLIENT])
        ax.plot(ends, rounds + slope * np.log(ends / SLOPE_START), color=color, **PUBLISHED_STYLE)
        if figure == 3 or setting != BASE_CASE[0]:
            add_round_rows(figure, setting, slope, rounds)
    title = f"Figure {figure}: rounds by {parameter}"
    ax.set(title=title, xlabel="Episodes per client", ylabel="Communication rounds")
    ax.set_ymargin(0.2)
    ax.legend(ncols=4, columnspacing=0.8, handlelength=1, **LEGEND_OPTIONS)
axes[0].set(yscale="log", ylim=(5, None))  # one MDP has a very small gap

# Figure 3 varies M on one MDP, so its differences can be compared within each instance.
(few, _, few_rounds), *_, (many, _, many_rounds) = PUBLISHED_ROUNDS[3, "M"].values()
rounds_by_m = [interpolate_curves(*get_curves(x, "rounds"), SLOPE_START) for x in (few, many)]
add_row(
    3, many, "fewer rounds than with M = 2", few_rounds - many_rounds, np.subtract(*rounds_by_m)
)
add_round_rows(3, PRINTED_SETTING, *BASE_CASE[1:])

axes[2].axis("off")
key = (
    f"Lines: median over {INSTANCE_COUNT} random MDPs\nBands: their range\n"
    "Stars: published values\n(rounds at 1e7: from their slopes)"
)
axes[2].text(0.05, 0.5, key, linespacing=2, verticalalignment="center")
study.write_report(pd.DataFrame(rows))
