"""The implementation of `qgap paper`. Its figures and tables are in `paper_output`."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qgap_jax.cli.experiment import Experiment
from qgap_jax.cli.job_execution import CommandOptions, run_jobs
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.cli.result_cache import ARCHIVE_PATTERN
from qgap_jax.cli.run_directory import JobOutputs, list_legacy_results
from qgap_jax.results import dataset
from qgap_jax.runner.job import Job
from qgap_jax.utils import validation

if TYPE_CHECKING:
    import xarray as xr

_FORMS = ("printed", "remaining")
# The files that cover all scales, as version 0.1.0 wrote them and as they are now.
_LEGACY_REPORT_FILES = ("summary.csv", "figure.png", "figure.pdf")
_REPORT_FILES = (*_LEGACY_REPORT_FILES, "verdicts.md")


def get_output_paths(form: str | None, instances: int | None, out: Path | None) -> dict[str, Path]:
    """Return the output directory of each form to run.

    Args:
        form: "printed", "remaining", or None for both.
        instances: the option `--instances`. If it is set, the default directories differ.
        out: the option `--out`, or None for the default directories.

    Returns:
        The directories, by form.
    """
    if form is not None:
        validation.validate_choice("form", form, _FORMS)
    if out is not None:
        return {form: out} if form else {"printed": out, "remaining": out / "remaining"}
    name = "paper" if instances is None else "paper-instances"
    paths = {"printed": Path("results", name), "remaining": Path("results", f"{name}-remaining")}
    return {form: paths[form]} if form else paths


def reproduce_paper(
    scales: Sequence[int],
    instances: int | None,
    output_paths: Mapping[str, Path],
    options: CommandOptions,
) -> None:
    """Run the paper's experiment, and write its figure, summary and verdicts.

    These also cover the scales that previous calls stored in the output directories.

    Args:
        scales: the MDP sizes to run, from 1 to 4. If empty, all of them.
        instances: the number of random MDPs per scale, or None for one, as in the paper.
        output_paths: the output directory of each form to run.
        options: how to run the jobs.

    Raises:
        ValueError: a scale is unknown, or a directory has the results of another experiment.
    """
    experiment = Experiment(Path(__file__).with_name("paper.toml"))
    all_scales = range(1, len(experiment.mdp_tables) + 1)
    for scale in scales:
        validation.validate_choice("scale", scale, all_scales)
    scales = sorted(set(scales or all_scales))
    jobs = _build_jobs(experiment, output_paths.keys(), scales, instances)

    with contextlib.ExitStack() as stack:
        directories = {
            form: stack.enter_context(OutputDirectory.open(path))
            for form, path in output_paths.items()
        }
        results_by_form = {
            form: _reserve_and_load(directory, form, scales, all_scales)
            for form, directory in directories.items()
        }
        job_outputs = [
            JobOutputs(
                job,
                directories[form],
                result_name=_get_result_name(scale),
                checkpoint_name=f"checkpoints/scale-{scale}",
                report_patterns=_REPORT_FILES,
            )
            for (form, scale), job in jobs.items()
        ]
        results = run_jobs(job_outputs, options, preload_module="qgap_jax.cli.paper_output")
        for (form, scale), result in zip(jobs, results, strict=True):
            results_by_form[form][scale] = result

        from qgap_jax.cli import paper_output  # slow, so imported after compilation starts

        paper_output.write_summaries(results_by_form, directories)


def _get_result_name(scale: int) -> str:
    return f"scale-{scale}.nc"


def _build_jobs(
    experiment: Experiment, forms: Iterable[str], scales: Sequence[int], instances: int | None
) -> dict[tuple[str, int], Job]:
    """Build one job for each (form, scale)."""
    mdp_overrides = {}
    if instances is not None:
        mdp_overrides["instances"] = validation.validate_integer("instances", instances)
        # The claims need no visit counts, which would exhaust the memory with many instances.
        experiment.config["record"] = ["regret"]
    jobs = {}
    for form in forms:
        for scale in scales:
            table = experiment.mdp_tables[scale - 1] | mdp_overrides
            jobs[form, scale] = experiment.build_job(table, experiment.build_agents(form=form))
    return jobs


def _reserve_and_load(
    directory: OutputDirectory, form: str, scales: Sequence[int], all_scales: Sequence[int]
) -> dict[int, "xr.Dataset"]:
    """Reserve the outputs for `scales`, and return the directory's stored results by scale."""
    result_names = {scale: _get_result_name(scale) for scale in all_scales}
    legacy_results = list_legacy_results(directory)
    if unrelated_results := set(legacy_results) - set(result_names.values()):
        raise ValueError(
            f"{directory.path / min(unrelated_results)} belongs to another experiment. Choose "
            "another directory with --out"
        )

    stored_results = {}
    for scale, name in result_names.items():
        path = directory.path / name
        if not path.exists():
            continue
        result = dataset.load(path)
        if "form" not in result.coords or (result["form"] != form).any():
            raise ValueError(
                f"{path} is not a result of the paper's experiment in the {form} form. Choose "
                "another directory with --out"
            )
        stored_results[scale] = result

    directory.reserve_outputs(
        f"qgap paper in the {form} form",  # stored in manifests
        [*_REPORT_FILES, *(result_names[scale] for scale in scales), ARCHIVE_PATTERN],
        keep=[name for scale, name in result_names.items() if scale not in scales],
        inherit=[*legacy_results, *_LEGACY_REPORT_FILES] if legacy_results else [],
    )
    return stored_results
