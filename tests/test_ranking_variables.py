"""`tune`, `rank` and `results_table` on variables other than regret, in either direction."""

import numpy as np
import pandas as pd
import pytest
from helpers import EXPERIMENT_TOML, get_small_mdp, run_on_cpu
from test_analysis import make_result

import qgap_jax as qg
from qgap_jax.reporting import report

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its grid")
C_VALUES = [0.003, 0.1, 3]
AGENTS = qg.sweep(qg.UCBHoeffding, c=C_VALUES)


def tune_on_small_mdp(agents=AGENTS, **options):
    return qg.tune(agents, get_small_mdp(), 500, 5, progress=False, **options)


@pytest.fixture(scope="module")
def result():
    return run_on_cpu(AGENTS, get_small_mdp(), 500, 5, record=["policy", "visits"])


@pytest.mark.parametrize("statistic", ["median", "mean", "iqm"])
def test_higher_is_better_marks_the_highest_and_its_ties(statistic):
    noise = np.tile([1.0, -1.0], 6) * np.arange(1, 13) / 10
    values = np.array([10 + noise, 50 + noise / 2, 49.9 - noise])[:, None, :, None]
    ranks = qg.rank(make_result(values), statistic=statistic, higher_is_better=True)
    expected = (
        ["", "best", "tied"] if ranks.estimate[1] > ranks.estimate[2] else ["", "tied", "best"]
    )
    assert ranks.mark.tolist() == expected and ranks.estimate[0] == pytest.approx(10, abs=0.2)
    table = qg.results_table(make_result(values), statistic=statistic, higher_is_better=True)
    footnote = " ".join(table.split())
    assert "Bold: the highest" in footnote and "not significantly below the highest" in footnote


def test_policy_value_is_ranked_from_the_highest_at_the_final_episode(result):
    means = result.policy_value.mean(["instance", "seed"]).values
    assert means.argmax() != means.argmin()
    ranks = qg.rank(result.sel(episode=[100]), variable="policy_value", statistic="mean")
    np.testing.assert_allclose(ranks.estimate, means)
    assert ranks.mark[means.argmax()] == "best" and (ranks.episodes == 500).all()
    assert "Median policy value after 500" in qg.results_table(result, variable="policy_value")


def test_remedy_for_ranking_a_table_works(result):
    with pytest.raises(ValueError, match="one value for each lane") as error_info:
        qg.rank(result, variable="visits")
    expression = str(error_info.value).split(" with ")[-1]
    ranks = qg.rank(eval(expression, {"result": result}), variable="total")
    assert (ranks.estimate == 500 * get_small_mdp().horizon).all()
    with pytest.raises(ValueError, match=r"'mdp_low' does not have .* one of: regret$"):
        qg.rank(result, variable="mdp_low")


@pytest.mark.parametrize(
    ("variable", "higher_is_better", "find_best"),
    [
        ("policy_value", None, np.argmax),
        ("local_switches", None, np.argmin),
        ("regret", True, np.argmax),
    ],
)
def test_tune_records_and_optimises_the_variable(variable, higher_is_better, find_best):
    best = tune_on_small_mdp(variable=variable, higher_is_better=higher_is_better)
    final_values = best.result[variable].isel(episode=-1, missing_dims="ignore")
    means = final_values.mean(["instance", "seed"]).values
    assert best[0].c == C_VALUES[find_best(means)] and len(set(means)) > 1
    assert best.table[variable][0] == pytest.approx(means[find_best(means)])


def test_tune_rejects_invalid_variables(episode_counts):
    with pytest.raises(ValueError, match="'visits' is not a recorded curve"):
        tune_on_small_mdp(variable="visits", record="visits")
    with pytest.raises(ValueError, match="higher_is_better 'no'"):
        tune_on_small_mdp(higher_is_better="no")
    assert not episode_counts
    with pytest.raises(ValueError, match="'decided' does not apply to ucb-hoeffding"):
        tune_on_small_mdp(variable="decided")


def test_experiment_file_sets_the_variable_and_direction(qgap, monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    monkeypatch.setattr(report, "make_figure_files", lambda *_, **__: {})
    text = EXPERIMENT_TOML.replace("[0.5, 1.0]", str(C_VALUES))
    tune_table = '[tune]\nseeds = 5\nvariable = "local_switches"\nhigher_is_better = true\n'
    qgap("run", "e.toml", "--out", "out", text=text + tune_table)
    switches = qg.load("out/tuning/result.nc").local_switches[:, 0, :, -1].mean("seed")
    assert qg.load("out/result.nc").c.item() == C_VALUES[switches.values.argmax()]

    qgap("report", "out/tuning/result.nc", "--higher-is-better", "--out", "report")
    table = pd.read_csv("report/results-table.csv")
    assert table.mark[table.estimate.argmax()] == "best"
