"""The docs' examples and the notebooks run, and the docs name what exists."""

import ast
import doctest
import inspect
import re
import shutil
import sys
from unittest import mock

import nbclient
import nbformat
import pytest
from helpers import ROOT
from IPython.core.inputtransformer2 import TransformerManager

import qgap_jax as qg
from qgap_jax.agents import hyperparameters
from qgap_jax.cli.experiment import Experiment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "experiments", tmp_path / "experiments")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks(page, "python")), {"__name__": "__main__"})
    for text in find_code_blocks(page, "toml"):
        (tmp_path / "experiments" / "e.toml").write_text(text)
        assert Experiment(tmp_path / "experiments" / "e.toml").build_jobs()


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_docs_show_the_agent_that_is_tested():
    source = (ROOT / "experiments" / "my_agent.py").read_text()
    assert source.split('"""\n\n')[1] in find_code_blocks(ROOT / "docs" / "own-agents.md", "python")


def test_docstring_examples():
    assert doctest.testmod(hyperparameters, extraglobs={"UCBHoeffding": qg.UCBHoeffding})[:2] == (
        0,
        1,
    )


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "library.md").read_text()
    for name in qg.__all__:
        assert re.search(f"`{name}[`(]", reference), name


def test_every_public_name_has_a_docstring_in_its_source():
    # Not `__doc__`, which `dataclass` and `NamedTuple` generate if there is none.
    undocumented = []
    for name in qg.__all__:
        value = getattr(qg, name)
        tree = ast.parse(inspect.getsource(value))
        if not ast.get_docstring(tree if inspect.ismodule(value) else tree.body[0]):
            undocumented.append(name)
    assert not undocumented


@pytest.mark.parametrize(
    "file", sorted((ROOT / "experiments").glob("*.toml")), ids=lambda x: x.stem
)
@pytest.mark.slow
def test_experiment_files_of_the_studies_are_valid(file):
    experiment = Experiment(file)
    assert experiment.build_job(experiment.mdp_tables[0], experiment.build_agents()).lane_count > 1


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
@pytest.mark.notebook
def test_notebook_runs_and_shows_figures(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[1].source == nbformat.read(NOTEBOOKS[0], as_version=4).cells[1].source
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.parametrize("state", ["new", "uploaded", "installed"])
def test_the_first_cell_installs_an_uploaded_wheel_only_where_needed(state, tmp_path, monkeypatch):
    wheel = tmp_path / "qgap_jax-1.0-py3-none-any.whl"
    colab = mock.Mock()
    colab.files.upload.return_value = {wheel.name: b""}
    monkeypatch.chdir(tmp_path)
    if state != "installed":
        monkeypatch.setitem(sys.modules, "google.colab", colab)
        monkeypatch.setitem(sys.modules, "qgap_jax", None)  # find_spec then returns None
    if state == "uploaded":
        wheel.touch()

    shell = mock.Mock()
    namespace = {"get_ipython": lambda: shell}
    cell = nbformat.read(NOTEBOOKS[0], as_version=4).cells[1].source
    exec(TransformerManager().transform_cell(cell), namespace)

    commands = [" ".join(x.args).format(**namespace) for x in shell.run_line_magic.call_args_list]
    expected = [f'pip install --quiet "./{wheel.name}[gymnasium]"']
    assert commands == (expected if state in ("new", "uploaded") else [])
    assert colab.files.upload.called == (state == "new")
