"""Statistics, plots and tables of one result."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg
from qgap_jax.analysis.paper_claims import evaluate_claims
from qgap_jax.analysis.units import compute_worst_regret
from qgap_jax.runner.description import get_record_episodes

SPECIAL_LABELS = ["=1+1", r"$\frac{$ 50% a_b", "_hidden", "<b>x</b> | *y*\nz", "[1] & #2"]


def make_result(regret, episodes=None, agents=None):
    """Make a result from `regret`, of shape (agent, instance, seed, episode)."""
    coords = {
        "agent": agents or [f"a{i}" for i in range(len(regret))],
        "episode": np.arange(1, np.shape(regret)[-1] + 1) if episodes is None else episodes,
    }
    return xr.Dataset({"regret": (("agent", "instance", "seed", "episode"), regret)}, coords)


@pytest.fixture(scope="module")
def sweep_result():
    return run_on_cpu(
        qg.sweep(qg.UCBHoeffding, c=[0.1, 1, 10], iota=[1, 2]), get_small_mdp(), 1000, 5
    )


def test_percentiles_match_numpy_for_full_and_sliced_results(sweep_result):
    expected = np.percentile(sweep_result.regret, [10, 50, 90], axis=2)
    np.testing.assert_allclose(qg.percentiles(sweep_result), expected)
    median = qg.percentiles(sweep_result.isel(agent=2, instance=0)).sel(percentile=50)
    np.testing.assert_allclose(median[0], expected[1, 2])


@pytest.mark.parametrize("statistic", ["mean", "median"])
@pytest.mark.parametrize("instances", [1, 8])
def test_intervals_have_nominal_coverage(statistic, instances):
    """Each episode is one repetition. Instances differ far more than seeds do."""
    rng = np.random.default_rng(0)
    repeat_count = 4000
    instance_scale = 3 if instances > 1 else 0
    instance_effect = instance_scale * rng.normal(size=(1, instances, 1, repeat_count))
    runs = instance_effect + rng.normal(size=(1, instances, 10, repeat_count))
    limits = qg.intervals(make_result(runs), statistic)
    coverage = ((limits.low <= 0) & (limits.high >= 0)).mean().item()
    exact_coverages = {("median", 1): 1 - 22 / 1024, ("median", 8): 1 - 2 / 256}
    assert coverage == pytest.approx(exact_coverages.get((statistic, instances), 0.95), abs=0.012)


def test_skew_corrected_interval_is_positive_and_covers_better_than_student_t():
    runs = np.random.default_rng(0).lognormal(0, 1.3, size=(1, 1, 10, 4000))
    limits = qg.intervals(make_result(runs), "mean")
    true_value = np.exp(1.3**2 / 2)
    low, high = stats.ttest_1samp(runs[0, 0], 0).confidence_interval()
    assert low.min() < 0 < limits.low.min()
    assert ((low < true_value) & (true_value < high)).mean() < 0.8
    assert ((limits.low < true_value) & (true_value < limits.high)).mean() > 0.86


def test_interquartile_mean_matches_scipy_and_has_nominal_coverage():
    for seeds in (3, 10, 13):
        runs = np.random.default_rng(0).normal(size=(1, 1, seeds, 4000))
        limits = qg.intervals(make_result(runs), "iqm")
        np.testing.assert_allclose(
            limits.estimate[0], stats.trim_mean(runs[0, 0], 0.25), atol=1e-12
        )
        assert ((limits.low < 0) & (limits.high > 0)).mean() == pytest.approx(0.95, abs=0.025)


def test_robust_intervals_cover_on_runs_with_rare_failures():
    """With a small bonus, a few seeds converge to a bad policy. Each agent is one resample."""
    mdp = qg.river_swim(states=4, horizon=6)
    population = run_on_cpu(qg.UCBHoeffding(c=1e-3), mdp, 5000, 600, record=["regret"]).isel(
        episode=[-1]
    )
    values = population.regret.values.ravel()
    assert 0.005 < np.mean(values > 5 * np.median(values)) < 0.2
    resamples = np.random.default_rng(0).choice(values, (1000, 1, 10, 1))
    samples = (
        make_result(resamples, [5000])
        .assign(population.drop_dims("agent"))
        .drop_vars("seed", errors="ignore")
    )
    samples.attrs = population.attrs | {"format_version": 1}
    true_values = {"cautious-mean": values.mean(), "iqm": stats.trim_mean(values, 0.25)}
    for statistic, true_value in (true_values | {"median": np.median(values)}).items():
        limits = qg.intervals(samples, statistic)
        assert ((limits.low <= true_value) & (true_value <= limits.high)).mean() > 0.9, statistic


def test_worst_regret_equals_regret_of_worst_policy(sweep_result):
    mdp = get_small_mdp()
    best, worst = (qg.solve(qg.MDP(sign * mdp.rewards, mdp.transitions)).v[0] for sign in (1, -1))
    assert compute_worst_regret(sweep_result) == pytest.approx((best + worst).mean())


def test_limits_are_nan_with_too_few_units():
    assert qg.intervals(make_result(np.ones((1, 1, 1, 2))), "mean").low.isnull().all()
    assert qg.intervals(make_result(np.ones((1, 1, 5, 2))), "median").high.isnull().all()


def test_mean_comparisons_match_scipy_with_holm_correction():
    rng = np.random.default_rng(1)
    values = 10 * rng.normal(size=12) + rng.normal(size=(3, 12)) + [[0], [0.5], [2]]
    table = qg.compare(make_result(values[:, None, :, None]), statistic="mean")
    tests = [stats.ttest_rel(values[i], values[j]) for i, j in [(0, 1), (0, 2), (1, 2)]]
    np.testing.assert_allclose(table.p_value, [test.pvalue for test in tests])
    np.testing.assert_allclose(
        table.low, [test.confidence_interval(1 - 0.05 / 3).low for test in tests]
    )
    p = np.sort(table.p_value)
    np.testing.assert_allclose(np.sort(table.p_holm), np.maximum.accumulate(p * [3, 2, 1]))
    identical = qg.compare(
        make_result(values[[0, 0], None, :, None]), baseline="a0", statistic="mean"
    )
    assert identical.loc[0, ["agent", "against", "p_holm"]].tolist() == ["a1", "a0", 1]


def test_comparisons_control_error_rate_with_instance_effects():
    rng = np.random.default_rng(2)
    false_positive_count = 0
    for _ in range(400):
        values = rng.normal(size=(4, 6, 1, 1)) + 0.2 * rng.normal(size=(4, 6, 10, 1))
        false_positive_count += (
            qg.compare(make_result(values), statistic="mean").p_holm < 0.05
        ).any()
    assert 4 <= false_positive_count <= 32


def test_growth_distinguishes_logarithmic_sqrt_and_linear_curves():
    k = np.array(get_record_episodes(5 * 10**6))
    curves = np.array([100 + np.log(k), np.sqrt(k), k, 0 * k])[:, None, None]
    rates = qg.growth(make_result(curves, k)).squeeze()
    np.testing.assert_allclose(rates.doubling_ratio, [1, 2**0.5, 2, 0], rtol=1e-3)
    np.testing.assert_allclose(rates.slope[1:], [0.5, 1, 0])
    assert qg.growth(make_result(curves, k), 3).doubling_ratio.isnull().all()


def test_claims_can_be_confirmed_and_refuted():
    k = np.array(get_record_episodes(10**5))
    noise = np.linspace(1, 1.02, 10)[:, None]
    names = ["ucb-hoeffding", "ulcb-hoeffding", "refined-amb", "amb"]

    def collect_verdicts(*curves):
        table = evaluate_claims(make_result(np.array(curves)[:, None, None] * noise, k, names))
        return set(table.verdict) - {""}

    assert collect_verdicts(np.log(k), 2 * np.log(k), 2.1 * np.log(k), k) == {"holds"}
    assert collect_verdicts(9 * k, 5 * k, 2 * k, np.log(k)) == {"does not hold"}


def test_plot_regret_draws_median_and_describes_band(sweep_result):
    ax = qg.plot_regret(sweep_result)
    expected = sweep_result.regret[1, 0].median("seed") / np.log(sweep_result.episode + 1)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected)
    assert "10th to 90th percentile\nof 5 seeds" in ax.get_legend().get_title().get_text()
    assert len({(line.get_linestyle(), line.get_color()) for line in ax.lines}) == 6
    single = qg.plot_regret(sweep_result.isel(agent=0, seed=0), normalise="sqrt", log_axes=True)
    assert "1 seed" in single.get_legend().get_title().get_text()
    single.figure.canvas.draw()


def test_sweep_plots_show_final_medians(sweep_result):
    medians = sweep_result.regret[:, 0, :, -1].median("seed").values.reshape(3, 2)
    lines = qg.plot_setting(sweep_result, "c").lines
    assert [line.get_label() for line in lines] == [
        "UCB-Hoeffding (iota=1)",
        "UCB-Hoeffding (iota=2)",
    ]
    np.testing.assert_allclose([line.get_ydata() for line in lines], medians.T)
    np.testing.assert_allclose(
        qg.plot_heatmap(sweep_result, "iota", "c").images[0].get_array(), medians
    )
    with pytest.raises(ValueError, match="Did you mean 'iota'"):
        qg.plot_setting(sweep_result, "iotta")
    with pytest.raises(ValueError, match="several agents share"):
        qg.plot_heatmap(sweep_result, "c", "form")


def test_theory_plots_match_regret_visits_and_bounds(sweep_result):
    total = sweep_result.regret[0, 0, :, -1].mean().item()
    assert qg.plot_regret_split(sweep_result).lines[0].get_ydata().sum() == pytest.approx(total)
    assert qg.plot_regret_split(sweep_result, by="pair").lines[0].get_ydata()[-1] == pytest.approx(
        total
    )
    assert qg.plot_visits(sweep_result).lines[0].get_ydata().sum() == pytest.approx(3000)
    curve = qg.plot_bounds(sweep_result, bounds=["coarse"]).lines[-1].get_ydata()
    bound = qg.regret_bounds(get_small_mdp(), sweep_result.episode.values[9:]).coarse.values[0]
    np.testing.assert_allclose(curve / curve[-1], bound / bound[-1])
    *agent_lines, upper, lower = qg.plot_bounds(
        sweep_result, bounds=["coarse", "minimax_lower"]
    ).lines
    assert all(
        lower.get_ydata()[-1] < line.get_ydata()[-1] < upper.get_ydata()[-1] for line in agent_lines
    )


def test_sliced_results_give_correct_values_or_raise(sweep_result):
    assert qg.summary(sweep_result.sel(episode=[100, 1000])).doubling_ratio.isna().all()
    assert qg.plot_setting(sweep_result.isel(agent=2), "c").lines[0].get_xdata().tolist() == [1]
    ax = qg.plot_regret_split(sweep_result.sel(step=[1, 2], episode=slice(0, 50)))
    assert ax.lines[0].get_xdata().tolist() == [2, 3] and "K = 1,000" in ax.get_ylabel()
    filtered = sweep_result.where(sweep_result.c == 1, drop=True)
    assert len(qg.plot_visits(filtered).lines) == 2 and len(qg.plot_bounds(filtered).lines) > 2
    with pytest.raises(ValueError, match="occurs twice"):
        qg.intervals(sweep_result.isel(seed=[0, 1, 0]))
    with pytest.raises(ValueError, match="no agent is selected"):
        qg.summary(sweep_result.sel(agent=sweep_result.c == 7))
    assert "median" in qg.format_table(qg.summary(sweep_result).set_index("agent").T)


def test_user_labels_are_escaped_in_plots_and_tables():
    result = make_result(
        np.random.default_rng(0).random((5, 1, 3, 8)).cumsum(-1), agents=SPECIAL_LABELS
    )
    ax = qg.plot_regret(result)
    ax.figure.canvas.draw()
    assert len(ax.get_legend().texts) == 5
    table = qg.summary(result)
    cells = [row[0] for row in csv.reader(io.StringIO(qg.format_table(table, "csv")))]
    assert cells[1:] == ["'=1+1", *SPECIAL_LABELS[1:]]
    assert r"\<b\>x\</b\> \| \*y\* z" in qg.format_table(table)
    latex = qg.format_table(table, "latex")
    assert r"\$\textbackslash{}frac\{\$ 50\% a\_b" in latex and r"{[}1] \& \#2" in latex


def test_csv_tables_keep_full_precision(sweep_result):
    table = qg.summary(sweep_result)
    np.testing.assert_allclose(table["mean"], sweep_result.regret[:, 0, :, -1].mean("seed"))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(qg.format_table(table, "csv"))), table)
