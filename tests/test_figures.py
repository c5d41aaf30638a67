"""Figures and tables for papers, scaling plots, and reports."""

import io
import itertools
import shutil
import subprocess

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import EXPERIMENT_TOML, SHAPE, get_small_mdp, run_on_cpu
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from scipy import stats
from test_analysis import SPECIAL_LABELS, make_result

import qgap_jax as qg
from qgap_jax.cli.agent_config import get_built_in_agents
from qgap_jax.reporting import formatting, report_figures, styles

FORMULA_LABEL = r"math:$\epsilon_t$-greedy, 5% & more"


@pytest.fixture(scope="module")
def results():
    agents = [qg.UCBHoeffding(), qg.RefinedAMB(), qg.AMB()]
    mdps = [qg.random_mdp(*SHAPE, seed=seed) for seed in range(3)]
    return [run_on_cpu(agents, mdp, 500, 5, record=["decided"]) for mdp in mdps]


def get_line_style(line):
    return line.get_color(), line.get_linestyle(), line.get_marker()


def test_every_algorithm_has_a_display_name_and_a_unique_style():
    assert get_built_in_agents().keys() <= formatting.DISPLAY_NAMES.keys()
    names = [*formatting.DISPLAY_NAMES, "count-bonus"]
    line_styles = styles.make_series_styles(names)
    colours = {style["color"] for style in line_styles}
    greyscale_styles = {
        (style["marker"], style["linestyle"], style["markerfacecolor"]) for style in line_styles
    }
    assert len(colours) == len(greyscale_styles) == len(names)
    assert styles.make_series_styles(names[::-1]) == line_styles[::-1]


def test_algorithm_style_is_invariant_to_figure_and_slicing(results):
    amb_result = results[0].sel(agent="amb")
    lines = [
        qg.plot_regret(results[0]).lines[2],
        qg.plot_regret(amb_result).lines[0],
        qg.plot_setting(amb_result, "c").lines[0],
        qg.plot_panels([results[1], amb_result]).axes[1].lines[0],
    ]
    assert len(set(map(get_line_style, lines))) == 1 and lines[0].get_label() == "AMB"


@pytest.mark.parametrize(("width", "inches"), [("column", 3.25), ("page", 6.75), (5, 5)])
def test_panels_have_requested_width_and_one_legend_without_overlap(width, inches):
    curves = np.random.default_rng(0).random((len(formatting.DISPLAY_NAMES), 1, 3, 30)).cumsum(-1)
    result = make_result(curves, agents=list(formatting.DISPLAY_NAMES))
    figure = qg.plot_panels(dict.fromkeys("abc", result), width=width)
    figure.canvas.draw()
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert figure.get_figwidth() == inches and 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert not any(ax.get_legend() or box.overlaps(ax.get_tightbbox()) for ax in figure.axes)
    assert [text.get_text() for text in legend.texts] == list(formatting.DISPLAY_NAMES.values())


def test_plots_accept_any_curve_and_band(results):
    figure = qg.plot_panels(results, variable="decided", band="iqm", names={"amb": "Original"})
    expected = stats.trim_mean(results[1].decided[2, 0], 0.25)
    np.testing.assert_allclose(figure.axes[1].lines[1].get_ydata(), expected)
    assert figure.axes[1].get_title() == "Random MDP, seed 1"
    # UCB-Hoeffding eliminates no actions, so it has no such curve.
    assert [text.get_text() for text in figure.legends[0].texts] == ["Refined AMB", "Original"]
    assert "Interquartile mean and 95% interval of 5" in figure.legends[0].get_title().get_text()
    band = qg.plot_regret(results[0], normalise=None, band="mean").collections[0]
    assert (
        band.get_paths()[0].vertices[:, 1].max() == qg.intervals(results[0], "mean").high[0].max()
    )
    with pytest.raises(ValueError, match=r"'gap' is not a curve.*regret, decided"):
        qg.plot_regret(results[0], variable="gap")


def test_pdfs_use_truetype_fonts_without_changing_rc_params(results):
    original_rc_params = dict(matplotlib.rcParams)
    for figure in (qg.plot_regret(results[0], normalise="sqrt").figure, qg.plot_panels(results)):
        pdf = io.BytesIO()
        figure.savefig(pdf, format="pdf")
        assert b"/Type3" not in pdf.getvalue() and b"/FontFile2" in pdf.getvalue()
    assert dict(matplotlib.rcParams) == original_rc_params
    pdf = io.BytesIO()
    with PdfPages(pdf) as pages:
        pages.savefig(figure)
    assert b"/Type3" in pdf.getvalue()  # the pages must use the font type that PdfPages embeds


def test_rank_marks_best_and_tied_agents():
    rng = np.random.default_rng(0)
    seed_effect = 50 * rng.random(10)
    noise = rng.normal(size=(3, 10))
    noise -= noise.mean(axis=1, keepdims=True)
    result = make_result((100 + seed_effect + noise + [[5], [0], [0.1]])[:, None, :, None])
    ranks = qg.rank({"one": result, "two": result.isel(agent=[0, 2])}, statistic="mean")
    assert ranks.mark.tolist() == ["", "best", "tied", "", "best"]
    assert ranks.low[0] < ranks.high[1]  # the paired test separates overlapping intervals
    text = qg.results_table(result, statistic="mean")
    assert f"**{ranks.estimate[1]:.0f}** [{ranks.low[1]:.0f}, {ranks.high[1]:.0f}]" in text
    assert f" *{ranks.estimate[2]:.0f}* [" in text and "over 10 seeds" in text and "95%" in text
    assert qg.rank(result.isel(seed=[0])).mark.tolist().count("tied") == 2


@pytest.mark.parametrize("statistic", ["mean", "iqm", "median"])
@pytest.mark.parametrize("seeds", [3, 10])
def test_equal_agents_are_marked_at_the_nominal_rate(statistic, seeds):
    runs = np.random.default_rng(0).lognormal(size=(100, 3, 1, seeds, 1))
    ranks = qg.rank(dict(enumerate(map(make_result, runs))), statistic=statistic)
    assert (ranks.mark != "").mean() >= 0.93


def test_table_header_states_episode_count_once():
    result = run_on_cpu(qg.AMB(), get_small_mdp(), 200, 5)
    header = qg.results_table([result, result.sel(episode=[100])]).splitlines()[0]
    assert header.count("K=200") == header.count("K=100") == 1


def test_labels_are_literal_without_math_prefix():
    result = make_result(
        np.ones((2, 1, 2, 3)), agents=[FORMULA_LABEL, FORMULA_LABEL.removeprefix("math:")]
    )
    texts = [text.get_text() for text in qg.plot_panels(result).legends[0].texts]
    assert texts == [r"$\epsilon_t$-greedy, 5% & more", r"\$\epsilon_t\$-greedy, 5% & more"]
    latex = qg.results_table(result, "latex")
    assert r"$\epsilon_t$-greedy, 5\% \& more" in latex and r"\$\textbackslash{}epsilon" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_compiles(tmp_path):
    curves = np.random.default_rng(0).random((6, 1, 3, 8)).cumsum(-1)
    curves[0, 0, 0] *= 100  # a heavy tail
    result = make_result(curves, agents=[*SPECIAL_LABELS, FORMULA_LABEL])
    tables = [
        qg.results_table(dict.fromkeys(SPECIAL_LABELS[:count], result), "latex") for count in (1, 5)
    ]
    tables += [
        qg.format_table(table, "latex") for table in (qg.summary(result), qg.compare(result))
    ]
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text("\n\n".join([preamble, *tables, r"\end{document}"]))
    arguments = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    process = subprocess.run(
        arguments, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:]


def test_tidy_returns_one_row_per_lane():
    result = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=[0.5, 1]), get_small_mdp(3), 500, 5)
    table = qg.tidy(result).set_index(["c", "instance", "seed"])
    assert len(table) == 30 and table.regret[1.0, 2, 3] == result.regret[1, 2, 3, -1]
    assert qg.tidy(result, [10, 500]).episode.tolist() == [10, 500] * 30


@pytest.fixture(scope="module")
def grid():
    """Results on real MDPs, with a synthetic regret of about S^2 / gap^0.5."""
    rng = np.random.default_rng(0)
    results = []
    for states, gap in itertools.product((2, 4), (0.01, 0.04, 0.2)):
        mdp = qg.mdp_with_gaps(2, states, 2, min_gap=gap, instances=3)
        result = run_on_cpu(qg.UCBHoeffding(), mdp, 10, 2, record=["regret"])
        power_law = states**2 / gap**0.5 * rng.lognormal(0, 0.05, size=(1, 3, 1, 1))
        results.append(result.assign(regret=result.regret * 0 + power_law))
    return results


def test_mean_exponents_match_least_squares(grid):
    table = qg.scaling_table(grid[:3], statistic="mean")
    assert table.min_gap.tolist() == np.repeat([0.01, 0.04, 0.2], 3).tolist()
    assert table.loc[0, ["horizon", "states", "actions"]].tolist() == [2, 2, 2]
    line = stats.linregress(np.log(table.min_gap), np.log(table.regret))
    fit = qg.fit_scaling(grid[:3], "min_gap", statistic="mean").set_index("name")
    margin = stats.t.ppf(0.975, 7) * line.stderr
    expected = line.slope + np.array([0, -margin, margin])
    np.testing.assert_allclose(
        fit.loc["ucb-hoeffding", ["exponent", "low", "high"]].astype(float), expected
    )
    assert fit.exponent["coarse"] == pytest.approx(-1) and fit.exponent["worst_case"] == 0
    with pytest.raises(ValueError, match="same states"):
        qg.fit_scaling(grid[:3], "states")


def test_fit_on_a_grid_holds_other_quantities_fixed(grid):
    for against, expected_exponent, fixed_name in [
        ("min_gap", -0.5, "states"),
        ("states", 2, "min_gap"),
    ]:
        fit = qg.fit_scaling(grid[1:], against).iloc[0]  # with a corner missing
        assert (
            fit.exponent == pytest.approx(expected_exponent, rel=0.05)
            and fit.held_fixed == fixed_name
        )
    ax = qg.plot_scaling(grid[1:], "min_gap")
    for line in ax.lines[:2]:  # the points, and the fit
        assert np.polyfit(*np.log(line.get_data()), 1)[0] == pytest.approx(-0.5, abs=0.03)
    assert "coarse bound: -1.00" in [text.get_text() for text in ax.get_legend().texts]


@pytest.mark.slow
def test_experiment_with_several_mdps_writes_panels_table_and_exponents(qgap, tmp_path):
    text = (
        EXPERIMENT_TOML.replace("horizon = 3", "horizon = [2, 3]") + '[report]\nstatistic = "iqm"'
    )
    qgap("run", "e.toml", "--out", "out", text=text)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"panels.pdf", "results-table.tex", "scaling-horizon.pdf", "exponents.md"} <= names
    assert "Interquartile mean" in (tmp_path / "out/results-table.md").read_text()
    assert pd.read_csv("out/summary.csv").horizon.tolist() == [2, 2, 3, 3]
    files = sorted(tmp_path.glob("out/*.nc"))
    with pytest.raises(ValueError, match=r"different MDPs.*--by-mdp"):
        qgap("report", *files)
    qgap("report", *files, "--by-mdp", "--statistic", "iqm", "--out", "again")
    for name in ("results-table.tex", "exponents.csv"):
        assert (tmp_path / "again" / name).read_text() == (tmp_path / "out" / name).read_text()


def test_large_sweep_plot_fixes_other_hyperparameters_at_best_values():
    result = run_on_cpu(
        qg.sweep(qg.UCBHoeffding, c=[0.1, 1], iota=range(1, 25)), get_small_mdp(), 500, 5
    )
    means = qg.summary(result)["mean"].values
    draw_functions = dict(report_figures._list_sweep_figures(result, means))
    ax = Figure().subplots()
    draw_functions["setting-c"](ax=ax)
    best = result.sel(agent=result.iota == result.iota[means.argmin()])
    (line,) = ax.lines
    np.testing.assert_allclose(line.get_ydata(), best.regret[:, 0, :, -1].median("seed"))


@pytest.mark.extended
def test_report_command_combines_files(qgap, results):
    qg.save(results[0].isel(seed=[0, 1]), "first.nc")
    qg.save(results[0].isel(seed=[2, 3, 4]), "second.nc")
    qgap("report", "first.nc", "second.nc")
    assert qg.load("combined-report/combined.nc").identical(results[0])
    assert len(pd.read_csv("combined-report/lanes.csv")) == 15
