"""Scaling exponents: their distribution-free intervals, and the rejection of invalid fits."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import EXPERIMENT_TOML, SHAPE, get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg
from qgap_jax import tuning
from qgap_jax.analysis import scaling_fit
from qgap_jax.analysis.options import ReportOptions
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.reporting import report

GAPS = (0.05, 0.1, 0.2)
AGENT = qg.UCBHoeffding()


@pytest.fixture(autouse=True)
def disable_figures(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    monkeypatch.setattr(report, "make_figure_files", lambda *_, **__: {})


@functools.cache
def run_with_gap(gap, agents=AGENT, episodes=10, instances=1, shape=SHAPE, noise=None):
    mdp = qg.mdp_with_gaps(*shape, min_gap=gap, instances=instances, noise=noise)
    return run_on_cpu(agents, mdp, episodes, 10, record=["regret"])


def set_regret(result, values):
    """Replace each lane's curve by a constant from `values`, of shape (instance, seed)."""
    return result.assign(regret=0 * result.regret + np.asarray(values)[..., None])


def fit_exponent(results, against="min_gap"):
    return qg.fit_scaling(results, against).iloc[0]


@pytest.mark.parametrize("instances", [1, 7])
def test_exponent_is_the_median_of_the_units_slopes(instances):
    values = np.random.default_rng(0).lognormal(size=(3, instances, 10))
    results = [
        set_regret(run_with_gap(gap, instances=instances), regret)
        for gap, regret in zip(GAPS, values, strict=True)
    ]
    units = values[:, 0] if instances == 1 else np.median(values, axis=2)
    slopes = np.polyfit(np.log(GAPS), np.log(units), 1)[0]
    expected = [np.median(slopes), *stats.quantile_test(slopes).confidence_interval(0.95)]
    fit = fit_exponent(results)
    assert [fit.exponent, fit.low, fit.high] == pytest.approx(expected)
    assert (fit.units, fit.points) == (len(slopes), 3 * instances)
    np.testing.assert_allclose(qg.scaling_table(results).regret, np.median(values, axis=2).ravel())


def test_mdps_with_disjoint_seeds_have_an_exponent():
    results = [set_regret(run_with_gap(gap), [[1 / gap]]) for gap in GAPS]
    results = [result.isel(seed=slice(3 * i, 3 * i + 3)) for i, result in enumerate(results)]
    fit = fit_exponent(results)
    assert (fit.exponent, fit.units) == (-1, 3)
    assert np.isnan(fit.low)


@pytest.mark.parametrize(
    ("dim", "selections", "unit_count"),
    [
        ("seed", [range(10), range(10), range(3)], 3),
        ("seed", [range(5), range(5), range(5, 10)], 5),
        ("seed", [range(6), range(3, 9), range(4, 10)], 6),
        ("instance", [range(7), range(7), range(2)], 2),
        ("instance", [range(3), range(3), range(3, 7)], 3),
    ],
)
def test_every_unit_covers_all_mdps(dim, selections, unit_count):
    regrets = [1, 1, 16]  # not a power law, so the slope depends on which MDPs it covers
    results = []
    for gap, regret, selection in zip(GAPS, regrets, selections, strict=True):
        result = run_with_gap(gap, instances=7 if dim == "instance" else 1)
        results.append(set_regret(result, [[regret]]).isel({dim: list(selection)}))
    fit = fit_exponent(results)
    assert (fit.exponent, fit.units) == (2, unit_count)
    assert fit.points == (3 * unit_count if dim == "instance" else 3)


def test_a_unit_with_a_missing_run_or_without_regret_has_no_slope():
    values = [[1] * 10, [1] * 10, [16] * 3 + [np.nan] * 4 + [0] * 3]
    results = [
        set_regret(run_with_gap(gap), [regret]) for gap, regret in zip(GAPS, values, strict=True)
    ]
    fit = fit_exponent(results)
    assert (fit.exponent, fit.units) == (2, 3)


def test_a_seed_belongs_to_one_unit():
    seeds = [np.arange(10), np.arange(5, 15), np.arange(20, 30)]
    units = pd.Series(scaling_fit._align_units(seeds))
    assert (units.groupby(np.concatenate(seeds)).nunique() == 1).all()
    assert units.value_counts().tolist() == [3] * 10


def make_transition_mdp(**options):
    rng = np.random.default_rng(0)
    rewards = rng.random((4, 3, 4))
    transitions = rng.dirichlet(np.ones(4), (4, 3))
    options |= {"axes": "san", "reward_axes": "san", "horizon": 3}
    return qg.MDP.from_arrays(rewards, transitions, **options)


def test_instance_digests_cover_outcomes_and_reward_ranges():
    mdp = make_transition_mdp()
    variants = [mdp, mdp.with_mean_rewards(), make_transition_mdp(reward_range=(-5, 5))]
    assert len({compute_instance_digests(variant)[0] for variant in variants}) == 3


def test_a_fit_against_episodes_uses_the_same_instances_at_each_k():
    def run_mdp(mdp, episodes):
        return run_on_cpu(AGENT, mdp, episodes, 10, record=["regret"])

    short = run_mdp(get_small_mdp(7), 10)
    with pytest.raises(ValueError, match="episodes is confounded with the MDP"):
        fit_exponent([short, run_mdp(qg.random_mdp(*SHAPE, 7, seed=1), 20)], "episodes")
    long = run_mdp(get_small_mdp(3), 20).assign_attrs(mdp_name="renamed")
    for statistic in ("median", "mean"):
        fit = qg.fit_scaling([short, long], "episodes", statistic=statistic)
        expected = qg.fit_scaling(
            [short.isel(instance=slice(3)), long], "episodes", statistic=statistic
        )
        pd.testing.assert_frame_equal(fit, expected)


def test_names_that_differ_only_in_numbers_are_of_one_kind():
    results = [run_with_gap(gap).assign_attrs(mdp_name=f"maze, gap {gap}") for gap in GAPS]
    assert fit_exponent(results).held_fixed == ""


def test_random_gaps_are_fitted_in_batches_of_instances():
    result = run_on_cpu(AGENT, get_small_mdp(18), 10, 10, record=["regret"])
    gaps = qg.scaling_table(result).min_gap.to_numpy()
    values = np.random.default_rng(0).lognormal(size=18)
    slopes = np.log(values[:9] / values[9:]) / np.log(gaps[:9] / gaps[9:])
    fit = fit_exponent(set_regret(result, values[:, None]))
    assert [fit.low, fit.exponent, fit.high] == pytest.approx(np.sort(slopes)[[1, 4, 7]])


def make_agent(scale):
    class ScaledBonusAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            return scale / t

    return ScaledBonusAgent()


CONFOUNDED_STUDIES = {
    "c": lambda: [run_with_gap(0.05), run_with_gap(0.1), run_with_gap(0.2, qg.UCBHoeffding(c=3))],
    "episodes": lambda: [run_with_gap(0.05), run_with_gap(0.1), run_with_gap(0.2, episodes=20)],
    "states": lambda: [run_with_gap(0.05), run_with_gap(0.1, shape=(3, 2, 3))],
    "noise": lambda: [run_with_gap(0.05), run_with_gap(0.1, noise="bernoulli")],
    "ties": lambda: [
        run_with_gap(0.05).assign_attrs(ties="first"),
        run_with_gap(0.1).assign_attrs(ties="random"),
    ],
    "kind": lambda: [
        run_with_gap(0.05),
        run_on_cpu(AGENT, get_small_mdp(), 10, 10, record=["regret"]),
    ],
    "transition_rewards": lambda: [
        run_on_cpu(AGENT, mdp, 10, 10, record=["regret"])
        for mdp in (
            make_transition_mdp(),
            qg.MDP(get_small_mdp().rewards, get_small_mdp().transitions),
        )
    ],
    "code": lambda: [run_with_gap(0.05, make_agent(1)), run_with_gap(0.1, make_agent(2))],
    "failure_probability": lambda: [
        run_with_gap(0.05, qg.UCBHoeffding(failure_probability=0.1)),
        run_with_gap(0.1, qg.UCBHoeffding(failure_probability=0.2)),
    ],
}


@pytest.mark.parametrize("name", CONFOUNDED_STUDIES)
def test_a_confounded_fit_is_rejected(name):
    results = CONFOUNDED_STUDIES[name]()
    renamed = [result.assign_coords(agent=["renamed"]) for result in results]
    for study in (results, renamed):
        with pytest.raises(ValueError, match=f"min_gap is confounded with {name},"):
            fit_exponent(study)


def test_a_hyperparameter_that_is_crossed_with_x_is_held_fixed():
    study = [(0.05, 1), (0.1, 1), (0.1, 3), (0.2, 3)]
    results = [
        set_regret(run_with_gap(gap, qg.UCBHoeffding(c=c)), [[c**5 / gap]]) for gap, c in study
    ]
    fit = fit_exponent(results)
    assert (fit.exponent, fit.held_fixed) == (-1, "c")


@pytest.mark.parametrize("resolved", [["iota", "failure_probability"], None])
def test_a_derived_hyperparameter_is_not_a_confounder(resolved):
    results = []
    for episodes in (10, 20):
        result = run_with_gap(0.05, qg.UCBHoeffding(failure_probability=0.1), episodes)
        experiment = json.loads(result.attrs["experiment"])
        experiment["agents"][0].pop("resolved", None)
        if resolved:
            experiment["agents"][0]["resolved"] = resolved
        result = result.assign_attrs(experiment=json.dumps(experiment))
        results.append(set_regret(result, [[episodes**0.5]]))
    assert results[0].iota.item() != results[1].iota.item()
    fit = fit_exponent(results, "episodes")
    assert (fit.exponent, fit.held_fixed) == (0.5, "")


def test_a_duplicated_instance_is_rejected():
    first = run_with_gap(0.05)
    last = run_with_gap(0.2)
    for duplicate in (first, first.isel(seed=slice(5)), run_with_gap(0.05, instances=7)):
        with pytest.raises(ValueError, match="instance 0 occurs twice"):
            fit_exponent([first, duplicate, last])


def test_a_default_report_omits_only_the_confounded_agent():
    results = {
        str(gap): run_with_gap(gap, (qg.UCBHoeffding(c=gap, label="tuned"), AGENT)) for gap in GAPS
    }
    with pytest.warns(UserWarning, match=r"omits 1 of 2 exponents in min_gap.*of tuned"):
        exponents = report.make_overview(results, ReportOptions())["exponents.csv"]
    assert b"ucb-hoeffding" in exponents
    assert b"tuned" not in exponents
    with pytest.raises(ValueError, match="confounded with c"):
        report.make_overview(results, ReportOptions(scaling=["min_gap"]))


def test_agents_that_were_run_at_one_x_have_no_exponent_and_no_figure(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda _, name: {name: b""})
    results = {"a": run_with_gap(0.05), "b": run_with_gap(0.1).assign_coords(agent=["other"])}
    assert qg.fit_scaling(results, "min_gap")["exponent"].isna().tolist() == [True, True]
    assert "scaling-min_gap" not in report.make_overview(results, ReportOptions())
    with pytest.raises(ValueError, match="no agent has a positive regret at two values"):
        qg.plot_scaling(results, "min_gap")


def test_an_experiment_with_confounded_episodes_writes_no_exponents(qgap, episode_counts):
    text = """seeds = 2
agents = ["ucb-hoeffding"]
mdp = [
    { kind = "gaps", horizon = 3, states = 4, actions = 3, min_gap = 0.1, episodes = 20 },
    { kind = "gaps", horizon = 3, states = 4, actions = 3, min_gap = 0.2, episodes = 10 },
]
"""
    with pytest.raises(ValueError, match="confounded with episodes"):
        qgap("run", "e.toml", "--out", "out", text=text + '[report]\nscaling = "min_gap"')
    assert not episode_counts
    with pytest.warns(UserWarning, match="confounded with episodes"):
        qgap("run", "e.toml", "--out", "out", text=text)
    assert len(pd.read_csv("out/summary.csv")) == 2
    assert not list(Path("out").glob("exponents.*"))
    result_files = sorted(Path("out").glob("*.nc"))
    with pytest.raises(ValueError, match="confounded with episodes"):
        qgap("report", *result_files, "--by-mdp", "--scaling", "min_gap", "--out", "again")
    assert not Path("again").exists()


def test_tuned_agents_that_differ_between_mdps_raise_before_evaluation(
    qgap, episode_counts, monkeypatch
):
    select_best_agents = tuning.select_best_agents

    def select_by_horizon(grid, result, *arguments, **options):
        tuned = select_best_agents(grid, result, *arguments, **options)
        tuned[0] = grid[result.sizes["step"] - 2]
        return tuned

    monkeypatch.setattr(tuning, "select_best_agents", select_by_horizon)
    text = EXPERIMENT_TOML.replace("horizon = 3", "horizon = [2, 3]")
    text += '[tune]\nseeds = 1\n[report]\nscaling = "horizon"'
    with pytest.raises(ValueError, match="horizon is confounded with c"):
        qgap("run", "e.toml", "--out", "out", text=text)
    assert sum(episode_counts) == 2 * 2 * 500
