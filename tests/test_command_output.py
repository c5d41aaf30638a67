"""What `qgap run` and `qgap report` print, and where they write their files."""

from pathlib import Path

import numpy as np
import pytest
from helpers import EXPERIMENT_TOML
from matplotlib.figure import Figure
from test_analysis import make_result

from qgap_jax.analysis.options import ReportOptions
from qgap_jax.reporting.console_summary import format_console_summary
from qgap_jax.reporting.report_figures import select_panel_agents


def list_names(directory):
    return {path.name for path in Path(directory).iterdir() if not path.name.startswith(".")}


def make_constant_result(final_values, name="MDP"):
    """Make a result with 6 seeds, in which agent i has the regret `final_values[i]`."""
    values = np.reshape(final_values, (-1, 1, 1, 1)) * np.ones((1, 1, 6, 1))
    return make_result(values).assign_attrs(mdp_name=name)


def test_secondary_files_of_one_mdp_are_in_a_subdirectory(qgap, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    output = qgap("run", "e.toml", "--out", "out", text=EXPERIMENT_TOML + "iota = [1, 2]\n")
    assert len(output.splitlines()) < 12 and output.endswith(" are in out\n")
    primary_names = {"panels.pdf", "panels.png", "summary.csv", "comparisons.csv", "lanes.csv"}
    primary_names |= {"results-table.csv", "results-table.md", "results-table.tex"}
    primary_names |= {"details", "qgap-manifest.jsonl"}
    assert list_names("out") == primary_names | {"result.nc", "checkpoints"}

    stems = ["regret", "regret-over-log", "regret-over-sqrt", "setting-c", "setting-iota"]
    stems.append("heatmap-ucb-hoeffding")
    secondary_names = {f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf")}
    secondary_names |= {"summary.md", "summary.tex", "comparisons.md", "comparisons.tex"}
    assert list_names("out/details") == secondary_names

    assert qgap("report", "out/result.nc").splitlines()[:-1] == output.splitlines()[:-1]
    assert list_names("out/result-report") == primary_names


def test_summary_of_a_large_sweep_lists_the_best_agents():
    result = make_constant_result(np.arange(100.0, 0, -1))
    lines = format_console_summary([result], ReportOptions()).splitlines()
    assert [line.split()[0] for line in lines[2:-1]] == [f"a{i}" for i in range(99, 79, -1)]
    assert "20 of 100 agents" in lines[-1]


@pytest.mark.parametrize("agent_count", [3, 30])
def test_summary_of_one_mdp_shows_the_requested_variable(agent_count):
    result = make_constant_result(np.arange(agent_count) + 1.0)
    result["score"] = 100 * result.regret
    text = format_console_summary([result], ReportOptions(variable="score", higher_is_better=True))
    assert "score" in text and "highest" in text and f"{100 * agent_count:,}" in text


def test_panels_select_the_best_agents_by_the_requested_variable():
    result = make_constant_result(np.arange(12) + 1.0).assign_coords(
        algorithm=("agent", ["amb"] * 12)
    )
    result["score"] = -abs(result.regret - 6.5)
    options = ReportOptions(variable="score", higher_is_better=True)
    subset = select_panel_agents({"MDP": result}, options)["MDP"]
    assert subset.agent.values.tolist() == [f"a{i}" for i in range(1, 11)]


def test_summary_of_a_few_mdps_is_the_results_table():
    results = [
        make_constant_result([1.0, 2.0], "first"),
        make_constant_result([4.0, 3.0], "second"),
    ]
    header, *rows = format_console_summary(results, ReportOptions()).splitlines()[:3]
    assert header.split() == ["Agent", "first", "second"]
    assert "*1" in rows[0] and "*3" in rows[1]


@pytest.mark.parametrize(("higher_is_better", "expected"), [(False, "a1"), (True, "a2")])
def test_summary_of_many_mdps_lists_the_best_agent_of_each(higher_is_better, expected):
    results = [make_constant_result([2.0, 1.0, 3.0 + index], f"m{index}") for index in range(5)]
    text = format_console_summary(results, ReportOptions(higher_is_better=higher_is_better))
    rows = [line.split()[:2] for line in text.splitlines()[2:]]
    assert rows == [[f"m{index}", expected] for index in range(5)]
