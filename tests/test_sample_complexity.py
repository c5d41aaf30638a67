"""The sample complexity, and statistics that are valid if its runs are censored."""

import numpy as np
import pytest
import xarray as xr
from helpers import get_small_mdp
from matplotlib.figure import Figure
from scipy import stats

import qgap_jax as qg
from qgap_jax.analysis import estimators
from qgap_jax.cli.experiment import Experiment
from qgap_jax.tuning import select_best_agents

DIMENSIONS = ("agent", "instance", "seed", "episode")
OPTIONS = {"variable": "sample_complexity", "epsilon": 0.5}


def make_result(complexities, episodes=100, **hyperparameters):
    """Make curves that drop from 1 to 0 at `complexities` (agent, instance, seed)."""
    complexities = np.array(complexities, float)[..., None]
    grid = np.arange(1, episodes + 1)
    curves = np.where(np.isnan(complexities), np.nan, grid < complexities)
    coords = {
        "agent": [f"a{index}" for index in range(len(curves))],
        "algorithm": ("agent", ["ucb-hoeffding"] * len(curves)),
        "episode": grid,
    }
    coords |= {name: ("agent", values) for name, values in hyperparameters.items()}
    variables = {"suboptimality": (DIMENSIONS, curves), "regret": (DIMENSIONS, curves.cumsum(-1))}
    return xr.Dataset(variables, coords)


def find_complexity(curve, episodes, epsilon):
    """The definition, as a loop."""
    for index, episode in enumerate(episodes):
        if all(value <= epsilon for value in curve[index:]):
            return episode
    return np.inf


def test_complexity_matches_definition_for_nonmonotonic_curves():
    rng = np.random.default_rng(0)
    episodes = np.array([1, 2, 5, 10, 20, 50, 100, 130])
    curves = rng.integers(0, 5, (2, 3, 20, 8)) / 4 * (rng.random((2, 3, 20, 8)) < 0.4)
    result = xr.Dataset(
        {"suboptimality": (DIMENSIONS, curves)}, {"agent": ["a", "b"], "episode": episodes}
    )
    epsilons = [0.5, 0, 0.3, 1]
    actual = qg.compute_sample_complexity(result, epsilons)
    assert actual.dims == (*DIMENSIONS[:3], "epsilon") and actual.censored_after == 130
    for epsilon in epsilons:
        expected = np.apply_along_axis(
            lambda curve, limit=epsilon: float(find_complexity(curve, episodes, limit)), 3, curves
        )
        np.testing.assert_array_equal(actual.sel(epsilon=epsilon), expected)
        np.testing.assert_array_equal(qg.compute_sample_complexity(result, epsilon), expected)
    assert np.isinf(actual).any()


def test_naive_reductions_include_censored_lanes_and_skip_missing_lanes():
    result = make_result([[[10, 20, 500, 500, 500, np.nan]], [[10, 20, 30, 40, 500, np.nan]]])
    complexities = qg.compute_sample_complexity(result, 0.5).isel(instance=0)
    assert np.isnan(complexities[:, -1]).all()
    assert complexities.mean("seed").values.tolist() == [np.inf, np.inf]
    assert complexities.median("seed").values.tolist() == [np.inf, 30]
    assert complexities.to_series().groupby("agent").median().tolist() == [np.inf, 30]
    assert qg.summary(result, **OPTIONS)["censored"].tolist() == [0.6, 0.2]


def test_partial_result_is_censored_at_the_shared_episode():
    result = make_result([[[10, 50, 70, 5]]])
    completed = xr.DataArray([[[100, 60, 100, 0]]], dims=DIMENSIONS[:3])
    partial = result.where(result["episode"] <= completed).assign(completed_episodes=completed)
    complexities = qg.compute_sample_complexity(partial, 0.5)
    assert complexities.values.tolist() == [[[10, 50, np.inf]]]
    assert "> 60" in qg.format_table(qg.summary(partial, **OPTIONS), "text")


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.75, 0.9])
@pytest.mark.parametrize("unit_count", [12, 13, 35, 36, 61])
def test_quantile_interval_matches_scipy(quantile, unit_count):
    sample = np.random.default_rng(unit_count).random(unit_count)
    expected = stats.quantile_test(sample, p=quantile).confidence_interval(0.95)
    actual = estimators.compute_quantile_interval(sample, 0.95, quantile)
    np.testing.assert_allclose(actual, [np.quantile(sample, quantile), *expected])


def test_percentile_at_an_integer_index_ignores_an_infinite_neighbour():
    values = np.array([1.0] * 8 + [np.inf] * 93)  # 0.07 * 100 is rounded to above 7
    assert estimators.compute_percentiles(values, [7], axis=0) == 1


@pytest.mark.parametrize("instances", [1, 9])
@pytest.mark.parametrize("is_paired", [True, False])
def test_censored_inference_is_implied_by_the_uncensored_data(instances, is_paired):
    """Censoring may only widen an interval and raise a p-value, whatever the hidden values are."""
    rng = np.random.default_rng(instances)
    shape = (12, instances, 2 if instances > 1 else 20)
    scales = np.geomspace(15, 400, 12)[:, None, None]
    values = np.ceil(scales * rng.lognormal(0, 0.5, shape))
    if not is_paired:
        values = np.concatenate([values, values[..., ::-1] + 1], axis=1 if instances > 1 else 2)
        halves = np.split(values, 2, axis=1 if instances > 1 else 2)
        halves[0][::2] = np.nan
        halves[1][1::2] = np.nan
    censored = make_result(values)
    uncensored = make_result(values, episodes=1).assign(regret=(DIMENSIONS, values[..., None]))

    actual = qg.compare(censored, confidence=0.5, **OPTIONS)
    expected = qg.compare(uncensored, confidence=0.5)
    assert (actual["pairs"] == 0).any() != is_paired
    assert actual["low"].notna().any() and (actual["p_value"] < 0.05).any()
    assert not (actual["low"] > expected["low"]).any()
    assert not (actual["high"] < expected["high"]).any()
    assert (actual["p_value"] >= expected["p_value"]).all()
    for name in ("difference", "ratio"):
        is_determined = actual[name].notna()
        assert 0 < is_determined.sum() < len(actual)
        np.testing.assert_allclose(actual[name][is_determined], expected[name][is_determined])
    is_complete = (actual["agent_censored"] == 0) & (actual["against_censored"] == 0)
    columns = ["difference", "low", "high", "p_value"]
    np.testing.assert_allclose(actual[is_complete][columns], expected[is_complete][columns])

    for quantile in (0.5, 0.6):
        actual = qg.intervals(censored, quantile=quantile, **OPTIONS)
        expected = qg.intervals(uncensored, quantile=quantile).isel(episode=0)
        assert np.isinf(actual["low"]).any() and np.isfinite(actual["high"]).any()
        assert (np.where(np.isinf(actual["low"]), 101, actual["low"]) <= expected["low"]).all()
        for name in ("estimate", "high"):
            assert (np.isinf(actual[name]) | (actual[name] == expected[name])).all()


def test_two_censored_agents_have_an_unbounded_difference():
    result = make_result([[[500] * 10], [[900] * 10], [[40] * 10]])
    both, one, _ = qg.compare(result, **OPTIONS).itertuples()
    assert (both.low, both.high, both.p_value) == (-np.inf, np.inf, 1)
    assert (one.low, one.high, one.p_value) == (61, np.inf, 2 / 1024)
    assert np.isnan([both.difference, both.ratio, one.difference, one.ratio]).all()


def test_half_censored_instances_do_not_prove_a_difference():
    # The median of an instance's two seeds is at least 55.5, so it may be below 80.
    result = make_result([[[10, 500]] * 10, [[80, 80]] * 10])
    assert qg.compare(result, **OPTIONS)["p_value"].item() == 1
    assert qg.summary(result, **OPTIONS)["median_low"][0] == 55.5


def test_ranking_marks_agents_with_censored_runs():
    result = make_result([[[20] * 9 + [500]], [[500] * 10], [[500] * 6 + [10] * 4]])
    assert qg.rank(result, **OPTIONS)["mark"].tolist() == ["best", "", "tied"]
    table = qg.results_table(result, "text", variable="sample_complexity", epsilon=[0.5, 1])
    assert "epsilon=0.5" in table and "*20 (10%)" in table and "inf" not in table
    assert "~> 100 [10, > 100] (60%)" in table
    assert r"\textgreater{} 100 {\scriptsize (100\%)}" in qg.results_table(
        result, "latex", **OPTIONS
    )
    undetermined = result.isel(agent=[1, 2])
    assert qg.rank(undetermined, **OPTIONS)["mark"].tolist() == ["", ""]
    assert "not ranked" in qg.results_table(undetermined, **OPTIONS).replace("\n", " ")


def test_invalid_statistics_name_their_cause():
    result = make_result([[[10, 500]], [[20, 30]]])
    for function in (qg.summary, qg.compare, qg.intervals, qg.rank, qg.results_table):
        with pytest.raises(ValueError, match="censored run"):
            function(result, statistic="mean", **OPTIONS)
        with pytest.raises(ValueError, match="requires epsilon"):
            function(result, variable="sample_complexity")
        with pytest.raises(ValueError, match="requires variable='sample_complexity'"):
            function(result, epsilon=0.5)
        with pytest.raises(ValueError, match="can be censored"):
            function(result.assign(t=qg.compute_sample_complexity(result, 0.5)), variable="t")
    for function in (qg.growth, qg.plot_regret, qg.scaling_table, qg.percentiles):
        with pytest.raises(ValueError, match="can be censored"):
            function(result, variable="sample_complexity")
    with pytest.raises(ValueError, match="cannot be ordered"):
        qg.rank(result, higher_is_better=True, **OPTIONS)
    with pytest.raises(ValueError, match="record='suboptimality'"):
        qg.compute_sample_complexity(result[["regret"]], 0.5)
    for epsilon in (-1, np.nan, [], "0.1", None):
        with pytest.raises(ValueError, match="epsilon"):
            qg.compute_sample_complexity(result, epsilon)


def test_tuning_does_not_prefer_a_candidate_whose_few_uncensored_runs_are_fast():
    candidates = qg.sweep(qg.UCBHoeffding, c=[1, 2, 3])
    result = make_result([[[1, 500, 500]], [[50, 60, 500]], [[500] * 3]])
    best = select_best_agents(candidates, result, "median", **OPTIONS)
    assert best == [candidates[1]]
    assert best.table[["sample_complexity", "censored"]].values.tolist() == [[60, 1 / 3]]
    with pytest.raises(ValueError, match=r"censored.*100 episodes"):
        select_best_agents(candidates[::2], result.isel(agent=[0, 2]), "median", **OPTIONS)


def test_figures_draw_no_undetermined_median_as_a_value():
    result = make_result(
        [[[10] * 3], [[20, 500, 500]]], c=[1.0, 2.0], iota=[1.0, 1.0], epsilon=[0.1, 0.2]
    )
    axes = Figure().subplots(3)
    for setting, other in [("c", "epsilon"), ("epsilon", "c")]:
        axes[0].clear()
        subset = result.drop_vars(other)
        line, triangles, limit = qg.plot_setting(subset, setting, axes[0], **OPTIONS).lines
        np.testing.assert_array_equal(line.get_ydata(), [10, np.nan])
        assert triangles.get_xydata().tolist() == [[result[setting][1], 100]]
        assert limit.get_ydata()[0] == 100
    qg.plot_heatmap(result, "c", "iota", axes[1], **OPTIONS)
    assert [text.get_text() for text in axes[1].texts] == ["10", "> 100"]
    first, second, triangles, _ = qg.plot_sample_complexity(result, [1, 0.5], axes[2]).lines
    assert first.get_xydata().tolist() == [[0.5, 10], [1, 1]]
    np.testing.assert_array_equal(second.get_ydata(), [np.nan, 1])
    assert triangles.get_xdata().tolist() == [0.5]


@pytest.mark.filterwarnings("error::UserWarning")
def test_figures_have_a_y_range_if_all_runs_are_censored():
    result = make_result([[[500] * 3]] * 2, c=[1.0, 2.0])
    axes = Figure().subplots(2)
    qg.plot_sample_complexity(result, [0.5, 0.1], axes[0])
    qg.plot_setting(result, "c", axes[1], **OPTIONS)
    for ax in axes:
        low, high = ax.get_ylim()
        assert low <= 10 and 100 < high < 200


def test_slice_must_include_the_episodes_above_epsilon():
    result = make_result([[[10, 60, 500]]])
    complexities = qg.compute_sample_complexity(result.sel(episode=slice(9, None)), 0.5)
    assert complexities.values.ravel().tolist() == [10, 60, np.inf]
    with pytest.raises(ValueError, match="starts at episode 50"):
        qg.summary(result.sel(episode=slice(50, None)), **OPTIONS)


@pytest.mark.extended
def test_tune_records_the_suboptimality():
    grid = qg.sweep(qg.UCBHoeffding, c=[0, 0.1, 10])
    options = {"variable": "sample_complexity", "epsilon": 0.1, "progress": False, "workers": 1}
    tuned = qg.tune(grid, get_small_mdp(), 5000, 9, **options)
    medians = qg.compute_sample_complexity(tuned.result, 0.1).median("seed")
    assert tuned.table["sample_complexity"].item() == medians.min() < medians.max() == np.inf


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[report]\nvariable = "sample_complexity"', "requires epsilon"),
        ("[report]\nepsilon = [-1]", "epsilon must be"),
        ('[report]\nvariable = "sample_complexity"\nepsilon = 1\nstatistic = "iqm"', "censored"),
        ('[report]\nvariable = "suboptimality"\nscaling = "states"', "cumulative"),
        ('[tune]\nvariable = "sample_complexity"\nepsilon = 0.1\nstatistic = "mean"', "censored"),
    ],
)
def test_experiment_file_is_rejected_before_the_run(table, message, tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text(f'episodes = 10\nmdp = "river_swim"\nagents = "amb"\n{table}')
    with pytest.raises(ValueError, match=message):
        Experiment(path)
