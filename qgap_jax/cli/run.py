"""The implementation of `qgap run`.

pandas and the reporting modules are slow to import. They are imported only where they are used, so
that compilation starts first.
"""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from qgap_jax import tuning
from qgap_jax.cli.experiment import Experiment
from qgap_jax.cli.job_execution import CommandOptions, run_jobs
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.cli.report_patterns import (
    MDP_REPORT_PATTERNS,
    OVERVIEW_PATTERNS,
    TUNING_PATTERNS,
    get_report_path,
)
from qgap_jax.cli.run_directory import JobOutputs, read_stored_runs, reserve_run_outputs
from qgap_jax.reporting import formatting
from qgap_jax.runner.job import Job

if TYPE_CHECKING:
    import xarray as xr

_TUNING_DIRECTORY = "tuning"


def run_experiment(
    experiment_path: Path, output_path: Path, options: CommandOptions
) -> dict[str, "xr.Dataset"]:
    """Run an experiment file, with tuning if it has `[tune]`, and write its results and report.

    Args:
        experiment_path: the experiment file.
        output_path: the output directory. The runs stored there are resumed or extended.
        options: how to run the jobs.

    Returns:
        The results, by the names of their MDPs.

    Raises:
        ValueError: the file is invalid, or conflicts with the contents of `output_path`.
    """
    experiment = Experiment(experiment_path, read_stored_runs(output_path))
    jobs = experiment.build_jobs()
    tuning_jobs = experiment.build_tuning_jobs(jobs)
    _check_report_options(experiment, jobs)

    tuning_results: dict[str, tuning.TuningResult] = {}
    with OutputDirectory.open(output_path) as directory:
        reserve_run_outputs(directory, _make_job_outputs(jobs, directory))
        if tuning_jobs:
            tuning_path = output_path / _TUNING_DIRECTORY
            tuning_results = _run_tuning_jobs(experiment, tuning_jobs, tuning_path, options)
            jobs = {name: job.with_agents(tuning_results[name]) for name, job in jobs.items()}
            _check_scaling(experiment, jobs)  # again: the best agents may differ between MDPs
        results = _run_and_report_jobs(experiment, jobs, directory, options)
        _write_overview(experiment, results, tuning_results, directory)
        directory.remove_stale_files()

    _print_summary(experiment, results, tuning_results)
    _warn_about_grid_edges(tuning_results)  # last, so that the table does not hide the warnings
    print(f"Results, figures and tables are in {output_path}")
    return results


def _make_job_outputs(jobs: dict[str, Job], directory: OutputDirectory) -> list[JobOutputs]:
    """Name the outputs of each job. With several MDPs, they include the MDP's name."""
    job_outputs = []
    for name, job in jobs.items():
        subdirectory = _get_report_subdirectory(name, jobs)
        mdp_patterns = [get_report_path(pattern, subdirectory) for pattern in MDP_REPORT_PATTERNS]
        outputs = JobOutputs(
            job,
            directory,
            result_name=f"result-{name}.nc" if len(jobs) > 1 else "result.nc",
            checkpoint_name=f"checkpoints/{name}",
            report_patterns=[*OVERVIEW_PATTERNS, *TUNING_PATTERNS, *mdp_patterns],
        )
        job_outputs.append(outputs)
    return job_outputs


def _get_report_subdirectory(name: str, jobs: dict[str, Job]) -> str:
    return name if len(jobs) > 1 else ""


def _run_tuning_jobs(
    experiment: Experiment, tuning_jobs: dict[str, Job], output_path: Path, options: CommandOptions
) -> dict[str, tuning.TuningResult]:
    """Run all candidates and select the best for each MDP.

    The tuning jobs have their own output directory, so they resume and extend like any others.
    """
    tuning_results = {}
    with OutputDirectory.open(output_path) as directory:
        job_outputs = [
            outputs._replace(report_patterns=())
            for outputs in _make_job_outputs(tuning_jobs, directory)
        ]
        reserve_run_outputs(directory, job_outputs)
        results = run_jobs(job_outputs, options)
        for (name, job), result in zip(tuning_jobs.items(), results, strict=True):
            tuning_results[name] = tuning.select_best_agents(
                job.input_agents,
                result,
                experiment.tune_options["statistic"],
                experiment.tune_options["variable"],
                experiment.tune_options.get("higher_is_better"),
                experiment.tune_options.get("epsilon"),
            )
    return tuning_results


def _run_and_report_jobs(
    experiment: Experiment,
    jobs: dict[str, Job],
    directory: OutputDirectory,
    options: CommandOptions,
) -> dict[str, "xr.Dataset"]:
    """Run the jobs, and write each MDP's report as its result arrives."""
    job_outputs = _make_job_outputs(jobs, directory)
    results = run_jobs(job_outputs, options, preload_module="qgap_jax.reporting.report")
    results_by_name = {}
    for name, result in zip(jobs, results, strict=True):
        from qgap_jax.reporting import report

        files = report.make_report(result, experiment.report_options)
        subdirectory = _get_report_subdirectory(name, jobs)
        directory.write_files({get_report_path(file, subdirectory): files[file] for file in files})
        results_by_name[name] = result
    return results_by_name


def _write_overview(
    experiment: Experiment,
    results: dict[str, "xr.Dataset"],
    tuning_results: dict[str, tuning.TuningResult],
    directory: OutputDirectory,
) -> None:
    """Write the figures and tables that cover all MDPs."""
    from qgap_jax.reporting import report

    overview_files = report.make_overview(results, experiment.report_options)
    tuning_tables = {name: best_agents.table for name, best_agents in tuning_results.items()}
    directory.write_files(overview_files | report.make_tuning_files(tuning_tables))


def _print_summary(
    experiment: Experiment,
    results: dict[str, "xr.Dataset"],
    tuning_results: dict[str, tuning.TuningResult],
) -> None:
    from qgap_jax.reporting.console_summary import format_console_summary

    print(format_console_summary(list(results.values()), experiment.report_options), flush=True)
    if tuning_results:
        print("The selected hyperparameters are in tuned.md", flush=True)


def _warn_about_grid_edges(tuning_results: dict[str, tuning.TuningResult]) -> None:
    for name, best_agents in tuning_results.items():
        prefix = f"on {name}, " if len(tuning_results) > 1 else ""
        for message in best_agents.describe_grid_edges():
            warnings.warn(prefix + message, stacklevel=1)


def _check_report_options(experiment: Experiment, jobs: dict[str, Job]) -> None:
    """Raise `ValueError` before the run if the report would fail after it."""
    variables = [name for name in experiment.report_options.required_variables if name != "regret"]
    first_job = next(iter(jobs.values()))  # all jobs have the same agents and probes
    recorded_names = tuning.list_recorded_variables(first_job) if variables else []
    for variable in variables:
        if variable in recorded_names:
            continue
        if variable != experiment.report_options.variable:
            raise ValueError(
                f"{experiment.path}, [report]: epsilon requires the curve {variable!r}. Add it to "
                "record"
            )
        raise ValueError(
            f"{experiment.path}, [report]: variable={variable!r} is not recorded. Choose one "
            f"of {', '.join(recorded_names)}, or add it to record"
        )
    _check_scaling(experiment, jobs)
    mdp_names = [job.mdp.name for job in jobs.values()]
    for label in [*first_job.labels, *mdp_names]:
        formatting.validate_formulas(label)


def _check_scaling(experiment: Experiment, jobs: dict[str, Job]) -> None:
    """Raise `ValueError` if `jobs` cannot determine an exponent that `[report]` requests."""
    if not experiment.report_options.scaling:
        return
    import pandas as pd

    from qgap_jax.analysis import scaling_design

    ties = ""  # all jobs of a file have the same tie rule, so its value does not matter
    frames = [
        scaling_design.describe_points(name, job.mdp, job.episodes, ties)
        for name, job in jobs.items()
    ]
    points = pd.concat(frames, ignore_index=True)
    hyperparameters_by_label = _collect_hyperparameters(jobs)
    for quantity in experiment.report_options.scaling:
        if points[quantity].nunique() < 2:
            raise ValueError(
                f"{experiment.path}, [report]: scaling={quantity!r} requires MDPs that differ in "
                f"{quantity}. Add such an MDP, or remove {quantity} from scaling"
            )
        for index, (label, hyperparameters_by_mdp) in enumerate(hyperparameters_by_label.items()):
            is_constant = len(set(map(str, hyperparameters_by_mdp.values()))) == 1
            if index > 0 and is_constant:
                continue  # only the MDPs vary, and the first agent's check has covered those
            try:
                groups, _ = scaling_design.find_groups(points, quantity, hyperparameters_by_mdp)
                scaling_design.check_duplicates(points, quantity, groups)
            except scaling_design.ScalingError as error:
                raise ValueError(
                    f"{experiment.path}, [report]: cannot fit the exponent of {label}: {error} "
                    f"Alternatively, remove {quantity} from scaling"
                ) from None


def _collect_hyperparameters(jobs: dict[str, Job]) -> dict[str, dict[str, dict[str, str]]]:
    """Return hyperparameter values as strings, indexed by agent label, MDP name and key."""
    values_by_label: dict[str, dict[str, dict[str, str]]] = {}
    for name, job in jobs.items():
        for label, hyperparameters in zip(job.labels, job.input_hyperparameters, strict=True):
            values = {key: str(value) for key, value in hyperparameters.items()}
            values_by_label.setdefault(label, {})[name] = values
    return values_by_label
