"""With `text.usetex`, every string that a figure passes to LaTeX is escaped."""

import re
import shutil
import subprocess

import matplotlib
import pytest
from helpers import SHAPE, run_on_cpu
from matplotlib.texmanager import TexManager
from matplotlib.text import Text

import qgap_jax as qg
from qgap_jax.reporting import formatting

LABEL = r"top 5% a_b & #1 {x} ^ ~ <\> $ --"
ESCAPED_LABEL = (
    r"top 5\% a\_b \& \#1 \{x\} \textasciicircum{} \textasciitilde{} "
    r"\textless{}\textbackslash{}\textgreater{} \$ -{}-"
)
FIGURES = {
    "regret": lambda results: qg.plot_regret(results[0], band="mean", normalise="sqrt").figure,
    "panels": lambda results: qg.plot_panels({LABEL: results[0]}, band="median", width=2),
    "setting": lambda results: qg.plot_setting(results[0], "free_text").figure,
    "heatmap": lambda results: qg.plot_heatmap(results[0], "free_text", "c").figure,
    "split": lambda results: qg.plot_regret_split(results[0]).figure,
    "visits": lambda results: qg.plot_visits(results[0]).figure,
    "bounds": lambda results: qg.plot_bounds(results[0]).figure,
    "scaling": lambda results: qg.plot_scaling(results, "min_gap").figure,
}


@pytest.fixture(scope="module")
def results():
    mdps = [qg.mdp_with_gaps(*SHAPE, min_gap=gap) for gap in (0.1, 0.2)]
    runs = [run_on_cpu(qg.UCBHoeffding(label=LABEL), mdp, 100, 6) for mdp in mdps]
    return [result.assign_coords(free_text=("agent", [LABEL])) for result in runs]


@pytest.mark.parametrize("name", FIGURES)
def test_no_special_character_reaches_latex_unescaped(name, results, monkeypatch):
    monkeypatch.setattr(TexManager, "get_text_width_height_descent", lambda *_, **__: (9, 9, 2))
    with matplotlib.rc_context({"text.usetex": True}):
        figure = FIGURES[name](results)
    strings = [text.get_text() for text in figure.findobj(Text)]
    assert any(ESCAPED_LABEL in string for string in strings)
    for string in strings:
        without_escapes = re.sub(r"\\[%_&#{}$]|\\text[a-z]+\{\}|\{[\[*]?\}", "", string)
        without_formulas = re.sub(r"\$[^$]+\$", "", without_escapes)
        assert not re.search(r"[%_&#{}^~<>\\$]", without_formulas), string


def test_formulas_with_math_prefix_are_not_escaped():
    with matplotlib.rc_context({"text.usetex": True}):
        assert formatting.escape_for_matplotlib(r"math:$\epsilon_t$, 5%") == r"$\epsilon_t$, 5\%"


def test_dollar_signs_are_not_escaped_if_matplotlib_parses_no_formulas():
    with matplotlib.rc_context({"text.parse_math": False}):
        assert formatting.escape_for_matplotlib("$5") == "$5"


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["latex", "pdftotext"])), reason="needs TeX")
def test_latex_renders_the_complete_legend(results, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        FIGURES["regret"](results).savefig(tmp_path / "figure.pdf")
    pdf_text = subprocess.check_output(["pdftotext", tmp_path / "figure.pdf", "-"], text=True)
    assert "95%interval" in "".join(pdf_text.split())
    assert "&#1" in "".join(pdf_text.split())
