"""The default statistic: exact intervals, tests and marks, and the flag for heavy tails."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import get_small_mdp, run_on_cpu
from scipy import stats
from test_analysis import make_result

import qgap_jax as qg
from qgap_jax.analysis import sign_tests
from qgap_jax.analysis.options import ReportOptions
from qgap_jax.analysis.paper_claims import evaluate_claims
from qgap_jax.reporting import report

ONE_TO_TEN = np.arange(1.0, 11)


def make_final_result(*agent_values, names=None):
    """Make a result of one episode from each agent's values, (seed,) or (instance, seed)."""
    regret = np.array([np.atleast_2d(values) for values in agent_values], float)
    return make_result(regret[..., None], agents=names)


def test_default_intervals_match_scipy_median_interval():
    values = np.random.default_rng(0).lognormal(size=17)
    result = make_final_result(values)
    expected = [np.median(values), *stats.quantile_test(values).confidence_interval(0.95)]
    limits = qg.intervals(result).squeeze()
    assert [limits.estimate, limits.low, limits.high] == expected
    assert qg.summary(result).loc[0, ["median", "median_low", "median_high"]].tolist() == expected
    assert qg.rank(result).loc[0, ["estimate", "low", "high"]].tolist() == expected


def test_summary_has_low_and_high_only_for_the_mean():
    result = make_final_result(ONE_TO_TEN**2)
    default = qg.summary(result)
    assert not {"low", "high"} & set(default.columns)
    assert default["mean"][0] == 38.5
    by_mean = qg.summary(result, statistic="mean")
    assert " ".join(by_mean.columns) == (
        "agent episodes mean low high p10 median p90 doubling_ratio slope iqm instances seeds"
    )
    assert by_mean["high"][0] == qg.intervals(result, "mean").high.item()
    with pytest.raises(ValueError, match="unknown statistic 'iqm'"):
        qg.summary(result, statistic="iqm")


def test_rank_reports_the_mean_as_mean_estimate():
    result = make_final_result(ONE_TO_TEN**2)
    assert qg.rank(result)["mean_estimate"].tolist() == [38.5]
    header = qg.results_table(result, "csv").splitlines()[0]
    assert "mean" not in header.split(",")


def test_cautious_mean_report_has_the_same_tables_as_mean_report(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    result = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=[0.1, 1]), get_small_mdp(), 10, 10)
    files = report.make_report(result, ReportOptions(statistic="cautious-mean"))
    assert files == report.make_report(result, ReportOptions(statistic="mean"))


def test_paired_comparisons_match_scipy_sign_test():
    rng = np.random.default_rng(1)
    values = 50 + 10 * rng.normal(size=14) + rng.normal(size=(3, 14)) + [[0], [1], [3]]
    table = qg.compare(make_final_result(*values))
    for row, (i, j) in zip(table.itertuples(), itertools.combinations(range(3), 2), strict=True):
        differences = values[i] - values[j]
        assert row.statistic == "median"
        assert row.difference == pytest.approx(np.median(differences))
        assert row.mean_difference == pytest.approx(differences.mean())
        assert row.ratio == pytest.approx(np.median(values[i]) / np.median(values[j]))
        assert row.p_value == pytest.approx(stats.binomtest(sum(differences > 0), 14).pvalue)
        limits = stats.quantile_test(differences).confidence_interval(1 - 0.05 / 3)
        assert (row.low, row.high) == tuple(limits)
    expected_holm = np.minimum(1, np.maximum.accumulate(np.sort(table.p_value) * [3, 2, 1]))
    np.testing.assert_allclose(np.sort(table.p_holm), expected_holm)


@pytest.mark.parametrize("tied_value", [1.0, np.inf])
def test_ties_count_for_the_null_hypothesis(tied_value):
    first = [2] * 7 + [tied_value] * 3
    second = [1] * 7 + [tied_value] * 3
    row = qg.compare(make_final_result(first, second)).iloc[0]
    assert row.p_value == pytest.approx(2 * (1 + 10 + 45 + 120) / 1024)
    assert (row.low, row.high) == (0, 1)


def test_unpaired_comparison_subtracts_the_extremes_of_two_intervals():
    missing = np.full(10, np.nan)
    result = make_final_result([*(20 + ONE_TO_TEN**2), *missing], [*missing, *ONE_TO_TEN])
    row = qg.compare(result).iloc[0]
    # At 97.5%, the interval of ten values runs from the second to the ninth.
    assert (row.pairs, row.difference, row.low, row.high) == (0, 50.5 - 5.5, 24 - 9, 101 - 2)
    assert row.p_value == pytest.approx(4 / 1024)


def test_unpaired_p_value_is_the_level_at_which_scipy_intervals_become_disjoint():
    rng = np.random.default_rng(0)
    first = rng.normal(2, 1, size=15)
    second = rng.normal(0, 2, size=22)
    p_value = sign_tests.compute_unpaired_p_value(first, second)
    assert p_value == sign_tests.compute_unpaired_p_value(second, first)
    for factor, is_separated in [(1.01, True), (0.99, False)]:
        level = 1 - factor * p_value / 2
        low = stats.quantile_test(first).confidence_interval(level).low
        high = stats.quantile_test(second).confidence_interval(level).high
        assert (low > high) == is_separated


@pytest.mark.parametrize(("agent_count", "mark"), [(5, ""), (6, "tied")])
def test_marks_are_corrected_for_the_number_of_other_agents(agent_count, mark):
    """Nine positive differences in ten give p = 11 / 1024, between 0.05 / 5 and 0.05 / 4."""
    others = [ONE_TO_TEN + np.where(ONE_TO_TEN > 1, 1, -0.5)] * (agent_count - 1)
    marks = qg.rank(make_final_result(ONE_TO_TEN, *others))["mark"].tolist()
    assert marks == ["best", *[mark] * (agent_count - 1)]


def test_too_few_seeds_give_ties_and_footnote_states_required_count():
    def make_sample(seed_count):
        return make_final_result(*(ONE_TO_TEN[:seed_count] + 100 * i for i in range(5)))

    assert qg.rank(make_sample(6))["mark"].tolist() == ["best", *["tied"] * 4]
    assert qg.rank(make_sample(7))["mark"].tolist() == ["best", *[""] * 4]
    assert qg.compare(make_sample(8))["low"].isna().all()
    assert qg.compare(make_sample(9))["low"].notna().all()
    note = " ".join(qg.results_table(make_sample(5)).split())
    assert "An interval needs 6 seeds. A test among 5 agents needs 7 seeds." in note
    assert "needs" not in qg.results_table(make_sample(7))
    legend = qg.plot_regret(make_sample(5), band="median").get_legend()
    assert "needs 6 seeds" in legend.get_title().get_text()


@pytest.mark.parametrize("first_seed", [2, 7], ids=["five shared seeds", "unpaired"])
def test_footnote_explains_an_untested_tie(first_seed):
    values = np.full((4, 13), np.nan)
    values[:3, :7] = [ONE_TO_TEN[:7], [0.5, *ONE_TO_TEN[2:8]], ONE_TO_TEN[:7] + 50]
    values[3, first_seed : first_seed + 6] = 1000
    result = make_final_result(*values)
    ranks = qg.rank(result)
    assert ranks["mark"].tolist() == ["best", "tied", "", "tied"]
    assert ranks["tested"].tolist() == [True, True, True, False]
    assert "tested" not in qg.rank(result, statistic="iqm")
    table = " ".join(qg.results_table(result).split())
    assert "*1,000*‡" in table
    assert "‡: too few runs for a test against the lowest." in table
    assert "needs 6 seeds that both agents share, or 7 each if unpaired." in table
    assert "‡" not in qg.results_table(result, "latex")


def test_a_table_without_tests_makes_no_claim_of_significance():
    table = " ".join(
        qg.results_table(make_final_result(ONE_TO_TEN[:3], ONE_TO_TEN[:3] + 100)).split()
    )
    assert "Italics: too few runs for a test against the lowest." in table
    assert "significantly" not in table


@pytest.mark.parametrize("statistic", ["median", "mean", "iqm"])
@pytest.mark.parametrize("infinite_count", [1, 10])
def test_an_agent_with_an_infinite_value_is_never_marked(statistic, infinite_count):
    with_infinities = np.where(infinite_count >= ONE_TO_TEN, np.inf, ONE_TO_TEN)
    result = make_final_result(with_infinities, ONE_TO_TEN + 5, ONE_TO_TEN + 5)
    assert qg.rank(result, statistic=statistic)["mark"].tolist() == ["", "best", "best"]
    assert (
        qg.rank(make_final_result(with_infinities, with_infinities), statistic=statistic)["mark"]
        .eq("")
        .all()
    )


def test_table_shows_the_mean_and_flags_a_heavy_tail():
    result = make_final_result([*ONE_TO_TEN[:8], 500, 464], ONE_TO_TEN + 10)
    lines = qg.results_table(result).splitlines()
    assert "**5.5** [2, 464] (100†)" in lines[2]
    assert "*15.5* [12, 19] (15.5)" in lines[3]
    assert "†: heavy tail" in " ".join(lines)
    assert r"(100\dag{})" in qg.results_table(result, "latex")
    assert qg.compare(result)["heavy_tail"].tolist() == [True]
    assert "†" not in qg.results_table(result.isel(agent=[1]))
    assert "†" not in qg.results_table(result, statistic="mean")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1] * 9 + [3], False),
        ([1] * 9 + [3.1], True),
        ([1] * 99 + [10], False),  # 10 / 109 of the total
        ([1] * 99 + [12], True),
        ([0] * 10, False),
        ([0] * 9 + [1], True),
        (stats.norm.ppf(np.linspace(0.01, 0.99, 50)), False),  # realised regret around 0
        ([-2, -1, -1, 0, 0, 1, 1, 40], True),
        ([1] * 9 + [np.inf], True),
        ([1, 1, 1, 9, np.nan], True),
        ([[1, 1, 1], [1, 1, 1], [50, 50, 50]], True),  # all runs of one instance are outliers
        ([[1, 1, 1, 1], [1, 1, 1, 1], [50, 50, 50, np.nan]], True),
        ([[1, 1, 1], [1, 1, 1], [3, 3, 3]], False),
        ([[1, 1, 1]] * 99 + [[10, 10, 10]], False),
        ([[1, 1, 30], [50, 50, 50]], True),
        ([[1], [1], [1], [50]], True),  # with one seed, outliers are detected only across instances
    ],
)
def test_heavy_tail_flag(values, expected):
    assert qg.summary(make_final_result(values))["heavy_tail"].tolist() == [expected]


def test_all_outputs_use_the_nested_median():
    values = np.array([[1, 2, 90], [3, 4, 80], [50, 60, 70]])  # pooled, the median is 50
    names = ["ucb-hoeffding", "ulcb-hoeffding", "refined-amb", "amb"]
    result = make_final_result(*[values] * 4, names=names)
    medians = [
        qg.summary(result)["median"][0],
        qg.summary(result, statistic="mean")["median"][0],
        qg.rank(result)["estimate"][0],
        qg.plot_regret(result, normalise=None).lines[0].get_ydata()[0],
        qg.plot_panels(result).axes[0].lines[0].get_ydata()[0],
        evaluate_claims(result)["median"][0] * np.log(2),
    ]
    assert medians == pytest.approx([4] * 6)


def test_is_lower_claim_tests_the_median():
    names = ["ucb-hoeffding", "ulcb-hoeffding", "refined-amb", "amb"]
    regret = np.linspace(10, 11, 30)
    often_lower = np.where(np.arange(30) < 2, 1000, regret - 1)
    table = evaluate_claims(make_final_result(often_lower, regret, regret, regret, names=names))
    verdicts = table[table.claim == "is lower"].verdict.tolist()
    assert verdicts == ["holds", "holds", "unclear", "unclear"]


def test_a_report_corrects_for_all_pairs_if_the_data_select_the_baseline(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    result = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=range(1, 12)), get_small_mdp(), 10, 10)
    result["regret"] = 0 * result.regret + result.c
    files = report.make_report(result, ReportOptions())
    header, first_row, *other_rows = files["comparisons.csv"].decode().splitlines()
    row = dict(zip(header.split(","), first_row.split(","), strict=True))
    assert len(other_rows) == 9
    assert float(row["p_holm"]) == pytest.approx(55 * 2 / 1024)
    assert "all pairs of 11 agents, needs 12 seeds" in files["comparisons.md"].decode()
    files = report.make_report(result, ReportOptions(statistic="mean"))
    assert files["summary.csv"].startswith(b"agent,episodes,mean,low,high,")


def test_a_report_of_means_also_corrects_for_all_pairs(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    result = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=range(1, 12)), get_small_mdp(), 10, 10)
    noise = np.random.default_rng(0).random(result.regret.shape)
    result["regret"] = 0 * result.regret + result.c + noise
    files = report.make_report(result, ReportOptions(statistic="mean"))
    table = pd.read_csv(io.BytesIO(files["comparisons.csv"]))

    final_regret = result.regret.values[:, 0, :, -1]
    p_values = stats.ttest_rel(final_regret[1:], final_regret[:1], axis=1).pvalue
    assert table.p_holm.min() / p_values.min() == pytest.approx(11 * 10 / 2)
