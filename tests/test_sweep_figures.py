"""Figures of hyperparameter sweeps, their legends, and Matplotlib's state after plotting."""

import itertools

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from test_analysis import make_result

import qgap_jax as qg
from qgap_jax.analysis.options import ReportOptions
from qgap_jax.reporting import report, styles
from qgap_jax.utils.labels import extend_labels

C_VALUES = [0.3, 0.01, 1.0, 0.03, 0.1]  # unsorted
FORMS = ["printed", "remaining"]
C_TEXTS = ["c=0.01", "c=0.03", "c=0.1", "c=0.3", "c=1"]


def make_sweep(algorithms=("ucb-hoeffding",), baselines=(), **grid):
    """Make a synthetic result with 3 seeds, in which agent i has the regret (i + 10) * K."""
    rows = list(itertools.product(algorithms, *grid.values()))
    labels = extend_labels(
        [row[0] for row in rows], [dict(zip(grid, row[1:], strict=True)) for row in rows]
    )
    rows += [(name, *rows[0][1:]) for name in baselines]
    regret = np.arange(10.0, 10 + len(rows)).reshape(-1, 1, 1, 1) * np.ones((1, 1, 3, 1))
    result = make_result(regret * np.arange(1, 31), agents=[*labels, *baselines])
    columns = zip(["algorithm", *grid], zip(*rows, strict=True), strict=True)
    return result.assign_coords({name: ("agent", list(values)) for name, values in columns})


def get_legend_styles(legend):
    """Return the handle of each nonblank legend entry, by its text."""
    entries = zip(legend.texts, legend.legend_handles, strict=True)
    return {text.get_text(): handle for text, handle in entries if text.get_text()}


def compute_luminance(line):
    return np.dot(to_rgb(line.get_color()), [0.2126, 0.7152, 0.0722])


def test_numeric_hyperparameter_sets_the_colour_and_the_second_sets_the_line_style():
    result = make_sweep(c=C_VALUES, form=FORMS)
    ax = qg.plot_regret(result, normalise=None)
    handles = get_legend_styles(ax.get_legend())
    assert list(handles) == [*C_TEXTS, "form=printed", "form=remaining"]
    assert (np.diff([compute_luminance(handles[text]) for text in C_TEXTS]) > 0.1).all()
    assert handles["form=printed"].get_linestyle() != handles["form=remaining"].get_linestyle()
    assert ax.get_legend().get_title().get_text().startswith("UCB-Hoeffding\n")
    for index, line in enumerate(ax.lines):
        agent = result.isel(agent=index)
        assert line.get_ydata()[0] == index + 10
        assert line.get_color() == handles[f"c={agent.c.item():g}"].get_color()
        assert line.get_linestyle() == handles[f"form={agent.form.item()}"].get_linestyle()
    assert len(ax.lines) == len(ax.collections) == 10


def test_colour_by_selects_the_hyperparameter():
    result = make_sweep(c=C_VALUES, iota=[1.0, 2.0])
    ax = qg.plot_regret(result, colour_by="iota")
    assert len({line.get_color() for line in ax.lines}) == 2
    assert list(get_legend_styles(ax.get_legend()))[:3] == ["iota=1", "iota=2", "c=0.3"]
    with pytest.raises(ValueError, match=r"colour_by 'iot'.*Did you mean 'iota'"):
        qg.plot_regret(result, colour_by="iot")


def test_large_sweep_has_a_colour_bar_with_correct_ticks_and_no_bands():
    result = make_sweep(c=np.geomspace(0.01, 1, 101).tolist())
    ax, colour_bar_ax = qg.plot_panels(result).axes
    assert len(ax.lines) == 101 and not ax.collections
    assert ax.figure.legends[0].get_title().get_text() == "UCB-Hoeffding: median of 3 seeds"
    texts = [label.get_text() for label in colour_bar_ax.get_yticklabels()]
    positions = dict(zip(texts, colour_bar_ax.get_yticks(), strict=True))
    assert positions["0.1"] == pytest.approx(50) and positions["1"] == pytest.approx(100)
    assert to_hex(colour_bar_ax.collections[-1].to_rgba(50)) == ax.lines[50].get_color()


def test_very_large_sweep_is_one_collection_within_the_axis_limits():
    ax = qg.plot_regret(
        make_sweep(c=np.linspace(1, 2, 300).tolist()), normalise=None, log_axes=True
    )
    (collection,) = ax.collections
    assert [points[-1, 1] for points in collection.get_segments()] == list(range(300, 9300, 30))
    assert ax.get_xlim()[0] <= 1 and ax.get_xlim()[1] >= 30 and not ax.lines
    assert 5 < ax.get_ylim()[0] <= 10 and 9270 <= ax.get_ylim()[1] < 20_000


def test_crowded_sweep_is_divided_into_panels_that_each_have_the_baseline():
    result = make_sweep(baselines=["amb"], c=C_VALUES, form=FORMS)
    figure = qg.plot_panels(result, names={"ucb-hoeffding": "Ours"})
    assert [ax.get_title() for ax in figure.axes] == ["form=printed", "form=remaining"]
    for first_regret, ax in zip([10, 11], figure.axes, strict=True):
        assert [line.get_ydata()[0] for line in ax.lines] == [*range(first_regret, 20, 2), 20]
        assert ax.lines[-1].get_color() == styles.get_algorithm_style("amb")["color"]
        assert ax.get_ylim() == figure.axes[0].get_ylim() and ax.get_ylim()[1] >= 20 * 30
    expected_texts = [*(f"Ours ({text})" for text in C_TEXTS), "AMB"]
    assert list(get_legend_styles(figure.legends[0])) == expected_texts
    assert len(qg.plot_panels(result, panel_by="mdp").axes) == 1
    with pytest.raises(ValueError, match="panel_by 'iota'"):
        qg.plot_panels(result, panel_by="iota")


def test_comparison_of_algorithms_keeps_their_styles():
    algorithms = ["ucb-hoeffding", "amb", "refined-amb"]
    expected_colours = [styles.get_algorithm_style(name)["color"] for name in algorithms]
    lines = qg.plot_regret(make_sweep(algorithms, form=FORMS)).lines
    assert [line.get_color() for line in lines[::2]] == expected_colours
    figure = qg.plot_panels(make_sweep(algorithms, c=C_VALUES), panel_by="c")
    assert [ax.get_title() for ax in figure.axes] == C_TEXTS
    assert [line.get_color() for line in figure.axes[3].lines] == expected_colours
    assert list(get_legend_styles(figure.legends[0])) == ["UCB-Hoeffding", "AMB", "Refined AMB"]


def test_name_of_one_swept_agent_appears_in_the_legend():
    figure = qg.plot_panels(make_sweep(c=[0.1, 1.0]), names={"ucb-hoeffding(c=1)": "Default"})
    assert list(get_legend_styles(figure.legends[0])) == ["UCB-Hoeffding (c=0.1)", "Default"]


def test_plot_setting_colours_its_lines_by_the_other_hyperparameter():
    ax = qg.plot_setting(make_sweep(c=C_VALUES, iota=[4.0, 1.0, 2.0]), "c")
    handles = get_legend_styles(ax.get_legend())
    assert list(handles) == ["iota=1", "iota=2", "iota=4"]
    assert ax.lines[0].get_color() == handles["iota=4"].get_color()
    assert ax.lines[0].get_ydata().tolist() == [30 * value for value in (13, 19, 22, 10, 16)]


def test_legend_lists_only_what_is_drawn():
    values = np.array([1.0, np.nan, 0.0]).reshape(3, 1, 1, 1) * np.ones((1, 1, 3, 5))
    result = make_result(values, agents=["positive", "missing", "zero"])
    assert list(get_legend_styles(qg.plot_regret(result).get_legend())) == ["positive", "zero"]
    (legend,) = qg.plot_panels(result, log_axes=True).legends
    assert list(get_legend_styles(legend)) == ["positive"]
    assert legend.get_title().get_text().endswith("not shown: zero")


def test_sweep_with_distant_curves_has_log_axes_by_default():
    result = make_sweep(c=C_VALUES)
    assert qg.plot_regret(result).get_yscale() == "linear"
    result["regret"] = result.regret * result.c
    assert qg.plot_regret(result).get_yscale() == "log"
    assert qg.plot_regret(result, log_axes=False).get_yscale() == "linear"


@pytest.mark.parametrize(("value_count", "line_count"), [(4, 16), (14, 10)])
def test_report_draws_a_whole_sweep_or_says_that_it_does_not(value_count, line_count, monkeypatch):
    monkeypatch.setattr(report, "make_figure_files", lambda figure, stem, dpi: {stem: figure})
    values = np.arange(1.0, value_count + 1).tolist()
    result = make_sweep(c=values, iota=values)
    figure = report.make_overview({"": result}, ReportOptions())["panels"]
    assert sum(len(ax.lines) for ax in figure.axes) == line_count
    caption = " ".join(figure.legends[0].get_title().get_text().split())
    assert ("10 of 196 agents" in caption) == (line_count == 10)


def test_invalid_argument_leaves_no_figure():
    result = make_sweep(c=C_VALUES)
    for plot in (
        lambda: qg.plot_setting(result, "iota"),
        lambda: qg.plot_panels(result, colour_by="iota"),
        lambda: qg.plot_panels(result, columns=0),
    ):
        with pytest.raises(ValueError, match=r"iota|columns"):
            plot()
    assert not plt.get_fignums()


@pytest.mark.slow
@pytest.mark.notebook
def test_jupyter_displays_figures_after_a_first_call_of_plot_panels(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    make_sweep(c=C_VALUES).to_netcdf(tmp_path / "sweep.nc", engine="h5netcdf")
    sources = [
        "import qgap_jax as qg, xarray as xr\n"
        "result = xr.load_dataset('sweep.nc')\n"
        "qg.plot_panels(result);",
        "import matplotlib.pyplot as plt\nplt.plot([0, 1]);",
        "assert plt.isinteractive() and plt.rcParams['font.size'] == 10\n"
        "original_rc_params = dict(plt.rcParams)\n"
        "qg.plot_panels(result).savefig('panels.pdf')\n"
        "assert dict(plt.rcParams) == original_rc_params",
        "qg.plot_regret(result);",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)
    for cell in notebook.cells:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
