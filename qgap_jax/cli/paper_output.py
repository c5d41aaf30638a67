"""The figures, tables and printed output of `qgap paper`."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from qgap_jax.analysis.paper_claims import evaluate_claims
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.reporting.figure_utils import PaperFigure
from qgap_jax.reporting.panel_figure import PanelOptions, draw_panels
from qgap_jax.reporting.report import make_figure_files, make_table_file
from qgap_jax.reporting.tables import format_table
from qgap_jax.reporting.verdicts import summarise_verdicts
from qgap_jax.results import dataset

_SINGLE_PANEL_WIDTH = 4.5  # inches
_FIGURE_DPI = 200


def write_summaries(
    results_by_form: Mapping[str, Mapping[int, xr.Dataset]],
    directories: Mapping[str, OutputDirectory],
) -> None:
    """Write each form's figure and summary, and write and print the verdicts of all forms.

    Args:
        results_by_form: the results, by form and scale.
        directories: the output directory of each form. The verdicts go into the first.
    """
    verdicts = {}
    for form, directory in directories.items():
        results = dict(sorted(results_by_form[form].items()))
        claims = {scale: evaluate_claims(result) for scale, result in results.items()}
        verdicts[f"{form} form"] = summarise_verdicts(claims)
        summary = pd.concat(claims, names=["scale"]).droplevel(1)
        directory.write_files(make_table_file(summary, "summary") | _render_figure(results, form))

    table = pd.DataFrame(verdicts).rename_axis("claim")
    heading = _format_verdict_heading(results_by_form)
    first_directory = next(iter(directories.values()))
    first_directory.write_files({"verdicts.md": f"{heading}\n\n{format_table(table)}".encode()})
    print(f"{heading}\n{format_table(table, 'text')}")
    for form, directory in directories.items():
        print(f"The {form} form's results, figure and summary.csv are in {directory.path}")


def _render_figure(results: Mapping[int, xr.Dataset], form: str) -> dict[str, bytes]:
    """Return the files of the paper's figure, which has one panel for each scale."""
    panels = {_format_title(result): result for result in results.values()}
    width: str | float = "page" if len(results) > 1 else _SINGLE_PANEL_WIDTH
    options = PanelOptions(columns=2, normalise="log", log_axes=False, note=f"{form} form")
    figure = draw_panels(PaperFigure, panels, width, options)
    return make_figure_files(figure, "figure", dpi=_FIGURE_DPI)


def _format_verdict_heading(results_by_form: Mapping[str, Mapping[int, xr.Dataset]]) -> str:
    scales = sorted({scale for results in results_by_form.values() for scale in results})
    has_several_instances = any(
        result.sizes["instance"] > 1
        for results in results_by_form.values()
        for result in results.values()
    )
    if has_several_instances:
        subject = "The share of random MDPs on which each claim holds (and fails)"
    else:
        subject = "The paper's claims"
    noun = "scales" if len(scales) > 1 else "scale"
    return f"{subject}, at {noun} {', '.join(map(str, scales))}:"


def _format_title(result: xr.Dataset) -> str:
    horizon, states, actions = (result.sizes[name] for name in dataset.STATE_ACTION_DIMENSIONS)
    episodes = result["episode"].values[-1]
    return f"H={horizon}, S={states}, A={actions}, K={episodes:,}"
