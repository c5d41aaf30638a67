"""Figures per client, and reports of the suboptimality, the rounds and the policy's value."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_small_mdp, run_on_cpu
from matplotlib.figure import Figure
from typer.testing import CliRunner

import qgap_jax as qg
from qgap_jax.analysis.options import ReportOptions
from qgap_jax.cli.agent_config import get_built_in_agents
from qgap_jax.cli.app import app
from qgap_jax.reporting import report

CLIENT_COUNTS = (1, 2, 5)


@pytest.fixture(scope="module")
def result():
    agents = [qg.UCBHoeffding(c=0.1), *qg.sweep(qg.FedQHoeffding, clients=[2, 5], c=[0.1])]
    record = ["suboptimality", "rounds", "policy"]
    return run_on_cpu(agents, get_small_mdp(), 2000, 8, record=record, workers=1)


@pytest.fixture
def report_figures(monkeypatch):
    """The figures of a report by file stem, which are not rendered."""
    figures = {}

    def store_figure(figure, stem, dpi=None):
        figures[stem] = figure
        return {}

    monkeypatch.setattr(report, "make_figure_files", store_figure)
    return figures


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize(
    ("normalise", "compute_divisor"), [(None, np.ones_like), ("log", np.log1p), ("sqrt", np.sqrt)]
)
def test_per_client_divides_the_axis_and_the_normaliser(result, normalise, compute_divisor):
    options = {"per_client": True, "normalise": normalise, "log_axes": False}
    axes = [
        qg.plot_regret(result, Figure().subplots(), **options),
        qg.plot_panels(result, **options).axes[0],
    ]
    for ax in axes:
        assert ax.get_xlabel() == "Episodes per client K/M"
        assert ("K/M" in ax.get_ylabel()) == bool(normalise)
        for line, clients, regret in zip(ax.lines, CLIENT_COUNTS, result["regret"], strict=True):
            x = result["episode"].values / clients
            expected = np.median(regret[0], axis=0) / compute_divisor(x)
            np.testing.assert_allclose(line.get_xydata().T, [x, expected])
    assert qg.plot_regret(result, Figure().subplots()).get_xlabel() == "Episodes K"


def test_per_client_accepts_one_agent_and_a_result_without_clients(result):
    for subset, expected in [(result.isel(agent=2), 400), (result.drop_vars("clients"), 2000)]:
        assert (
            qg.plot_regret(subset, Figure().subplots(), per_client=True).get_xlim()[1] == expected
        )


def test_suboptimality_is_not_normalised_or_fitted(result):
    ax = qg.plot_regret(result, Figure().subplots(), variable="suboptimality")
    assert (ax.get_ylabel(), ax.get_xscale(), ax.get_yscale()) == ("Suboptimality", "log", "linear")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(result.suboptimality[0, 0], 0))
    assert "slope" not in qg.summary(result, variable="suboptimality")
    with pytest.raises(ValueError, match="not cumulative"):
        qg.plot_regret(result, variable="suboptimality", normalise="log")
    with pytest.raises(ValueError, match="not cumulative"):
        qg.growth(result, variable="suboptimality")
    with pytest.raises(ValueError, match="not cumulative"):
        qg.fit_scaling(
            [result, result.sel(episode=slice(100))], "episodes", variable="suboptimality"
        )


def test_agents_without_rounds_are_omitted_and_need_no_correction(result):
    ax = qg.plot_regret(result, Figure().subplots(), variable="rounds", per_client=True)
    assert (ax.get_ylabel(), len(ax.lines), ax.get_xlim()[1]) == ("Communication rounds", 2, 1000)
    expected = qg.compare(result.isel(agent=[1, 2]), variable="rounds")
    actual = qg.compare(result, variable="rounds").dropna(ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected)
    assert qg.rank(result, variable="rounds")["mark"][0] == ""


def test_report_has_sample_complexity_and_curves_per_client(result, report_figures, tmp_path):
    qg.save(result, tmp_path / "r.nc")
    options = ["--variable", "sample_complexity", "--epsilon", 0.1, "--epsilon", 0, "--per-client"]
    output = invoke_command("report", tmp_path / "r.nc", *options)
    assert "Median sample complexity" in output and "> 2,000" in output
    table = pd.read_csv(tmp_path / "r-report" / "sample-complexity.csv")
    expected = qg.compute_sample_complexity(result, [0.1, 0]).median("seed")
    np.testing.assert_array_equal(table["median"], expected.values.T.ravel())
    assert report_figures["panels"].axes[0].get_ylabel() == "Suboptimality"
    for stem in ("panels", "regret", "regret-over-log", "curve-rounds", "curve-suboptimality"):
        assert report_figures[stem].axes[0].get_xlabel() == "Episodes per client K/M"
    assert "sample-complexity" in report_figures


def test_report_maximises_the_policy_value(result, report_figures, tmp_path):
    qg.save(result, tmp_path / "r.nc")
    assert "the highest" in invoke_command(
        "report", tmp_path / "r.nc", "--variable", "policy_value"
    )
    table = pd.read_csv(tmp_path / "r-report" / "results-table.csv")
    np.testing.assert_allclose(table["estimate"], result["policy_value"].median("seed")[:, 0])
    qg.save(result.drop_vars("policy_value"), tmp_path / "other.nc")
    with pytest.raises(ValueError, match="record='policy'"):
        invoke_command("report", tmp_path / "other.nc", "--variable", "policy_value")


@pytest.mark.extended
@pytest.mark.parametrize("variable", ["suboptimality", "rounds", "policy_value"])
def test_overview_fits_exponents_only_to_cumulative_curves(variable, report_figures):
    agents = [qg.UCBHoeffding(), qg.FedQHoeffding(clients=2)]
    record = ["suboptimality", "rounds", "policy"]
    results = {
        str(states): run_on_cpu(agents, qg.random_mdp(2, states, 2), 200, 6, record=record)
        for states in (2, 3)
    }
    files = report.make_overview(results, ReportOptions(variable=variable))
    assert ("exponents.csv" in files) == (variable == "rounds") and "summary.csv" in files


@pytest.mark.extended
def test_experiment_file_tunes_and_reports_the_sample_complexity(report_figures, tmp_path):
    text = """episodes = 2000
record = "suboptimality"
mdp = { kind = "random", horizon = 3, states = 4, actions = 3 }
agents = [{ name = "ucb-hoeffding", c = [0, 0.03, 10] }]
tune = { variable = "sample_complexity", epsilon = 0.1, seeds = 9 }
report = { variable = "sample_complexity", epsilon = 0.1, per_client = true }
"""
    path = tmp_path / "e.toml"
    path.write_text(text.replace('record = "suboptimality"\n', ""))
    with pytest.raises(ValueError, match="epsilon requires the curve 'suboptimality'"):
        invoke_command("run", path, "--out", tmp_path / "out")
    path.write_text(text)
    assert "epsilon=0.1" in invoke_command("run", path, "--out", tmp_path / "out", "--workers", 1)
    assert "censored" in pd.read_csv(tmp_path / "out" / "tuned.csv")


def test_base_classes_are_not_agents_of_experiment_files():
    agents = get_built_in_agents()
    assert qg.FederatedAgent not in agents.values() and agents["fedq-hoeffding"] is qg.FedQHoeffding
