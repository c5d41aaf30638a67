"""The implementation of `qgap report`."""

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from qgap_jax.analysis.options import POLICY_VALUE, SUBOPTIMALITY, ReportOptions
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.cli.report_patterns import (
    LEGACY_REPORT_PATTERNS,
    MDP_REPORT_PATTERNS,
    OVERVIEW_PATTERNS,
    get_report_path,
)
from qgap_jax.cli.run_directory import RUN_EXPERIMENT_PREFIX, list_legacy_results
from qgap_jax.loading import load
from qgap_jax.reporting.console_summary import format_console_summary
from qgap_jax.reporting.report import make_overview, make_report
from qgap_jax.results import dataset, partial, selection
from qgap_jax.results.combine import combine_named, group_by_mdp
from qgap_jax.utils import validation

_COMBINED_FILENAME = "combined.nc"
_RECORD_OPTION_BY_VARIABLE = {POLICY_VALUE: "policy", SUBOPTIMALITY: "suboptimality"}
# Every report of version 0.1.0 has these files.
_LEGACY_MARKER_FILES = ("summary.tex", "regret-over-sqrt.pdf", ".lock")

# A report's experiment name, which is stored in manifests and parsed again.
_EXPERIMENT_NAME_FORMAT = "the report of {} (H={}, S={}, A={})"
_EXPERIMENT_NAME_PATTERN = re.compile(r"the report of (.*) \(H=.*\)")
_SOURCE_SEPARATOR = " and "


def get_default_report_path(result_paths: Sequence[Path]) -> Path:
    """Return the output directory without `--out`: next to the first path, and never inside it."""
    first_path = result_paths[0]
    if first_path.name in ("", ".."):
        first_path = first_path.resolve()
    name = first_path.name if first_path.is_dir() else first_path.stem
    return first_path.with_name(f"{name}-report" if len(result_paths) == 1 else "combined-report")


def write_report(
    result_paths: Sequence[Path],
    output_path: Path,
    options: ReportOptions,
    *,
    by_mdp: bool,
    new_instances: bool,
) -> None:
    """Write the figures and tables of saved results, and print a summary.

    Args:
        result_paths: result files, checkpoint directories or output directories. Several are
            combined, and saved as "combined.nc".
        output_path: the output directory.
        options: the options of the figures and tables.
        by_mdp: whether to combine the files of each MDP separately, instead of all into one.
        new_instances: whether to treat different MDPs as instances of one family.

    Raises:
        ValueError: the results cannot be combined or do not support `options`, or a file in
            `output_path` would be lost.
    """
    results_by_name = _load_results(result_paths)
    if len(result_paths) == 1:  # an output directory has one result for each MDP
        groups = [{name: result} for name, result in results_by_name.items()]
    elif by_mdp:
        groups = group_by_mdp(results_by_name, new_instances)
    else:
        groups = [results_by_name]
    results = [
        combine_named(group, new_instances) if len(group) > 1 else next(iter(group.values()))
        for group in groups
    ]
    subdirectories = _make_subdirectory_names(results)
    for result in results:
        _check_variables(result, options)
    # This may reject `options.scaling`, so it precedes any write.
    overview_files = _make_overview_files(dict(zip(subdirectories, results, strict=True)), options)

    patterns = list(OVERVIEW_PATTERNS)
    for subdirectory in subdirectories:
        patterns += [get_report_path(pattern, subdirectory) for pattern in MDP_REPORT_PATTERNS]
        patterns.append(Path(subdirectory, _COMBINED_FILENAME).as_posix())

    with OutputDirectory.open(output_path) as directory:
        stale_patterns = _reserve_report_outputs(directory, result_paths, results[0], patterns)
        for subdirectory, group, result in zip(subdirectories, groups, results, strict=True):
            files = make_report(result, options)
            directory.write_files(
                {get_report_path(name, subdirectory): files[name] for name in files}
            )
            if len(group) > 1:
                combined_name = Path(subdirectory, _COMBINED_FILENAME).as_posix()
                with directory.write_atomically(combined_name) as temporary_path:
                    dataset.write_result(result, temporary_path)
        directory.write_files(overview_files)
        directory.remove_stale_files(stale_patterns)
    print(format_console_summary(results, options))
    print(f"Figures and tables are in {output_path}")


def _load_results(paths: Sequence[Path]) -> dict[str, xr.Dataset]:
    """Load results, by their names in messages, and print the progress of unfinished ones."""
    results: dict[str, xr.Dataset] = {}
    for path in paths:
        loaded = load(path)
        if isinstance(loaded, dict):
            results |= {f"{path} ({name})": result for name, result in loaded.items()}
        else:
            results[os.fspath(path)] = loaded
    for name, result in results.items():
        if dataset.COMPLETED_EPISODES in result:
            if description := partial.describe_progress(result):
                print(f"{name} is unfinished: {description}.")
            results[name] = selection.validate_result(result)
    return results


def _check_variables(result: xr.Dataset, options: ReportOptions) -> None:
    """Raise `ValueError` unless `result` has the variables that the report needs."""
    for name in options.required_variables:
        if name in _RECORD_OPTION_BY_VARIABLE:
            if name not in result:
                raise ValueError(
                    f"the report requires the variable {name!r}, which the result does not have. "
                    f"Run with record={_RECORD_OPTION_BY_VARIABLE[name]!r}"
                )
        else:
            validation.validate_choice("curve", name, selection.list_curve_names(result))


def _make_overview_files(
    results: dict[str, xr.Dataset], options: ReportOptions
) -> dict[str, bytes]:
    if len(results) > 1 and not all("mdp_rewards" in result for result in results.values()):
        warnings.warn(
            "the MDPs are not compared, because checkpoints of qgap_jax 0.3.0 or earlier do not "
            "contain them. To compare them, resume the run first",
            stacklevel=1,
        )
        return {}
    return make_overview(results, options)


def _make_subdirectory_names(results: list[xr.Dataset]) -> list[str]:
    """Name each MDP's subdirectory by its number and title. A single MDP has none."""
    if len(results) == 1:
        return [""]
    titles = selection.key_by_mdp_title(results)
    safe_titles = [re.sub(r"[^\w.=-]+", "_", title).strip(".") for title in titles]
    return [f"{number}-{title}" for number, title in enumerate(safe_titles, 1)]


def _reserve_report_outputs(
    directory: OutputDirectory,
    result_paths: Sequence[Path],
    first_result: xr.Dataset,
    patterns: list[str],
) -> list[str] | None:
    """Reserve the files that match `patterns`.

    A report is identified by the paths of its results and the shape of their MDP. It can therefore
    be rewritten after the results were extended, or with additional result files.

    Returns:
        The patterns of the files that the report makes stale, or None for all files.
    """
    sources = _list_relative_paths(result_paths, directory.path)
    legacy_results = list_legacy_results(directory)
    _check_sources(directory, sources, legacy_results)

    stored_experiment = directory.experiment or ""
    is_run_directory = bool(legacy_results) or stored_experiment.startswith(RUN_EXPERIMENT_PREFIX)
    rewrites_run_report = is_run_directory and sources == ["result.nc"]
    if rewrites_run_report:  # the directory and its other files still belong to `qgap run`
        experiment = stored_experiment or RUN_EXPERIMENT_PREFIX
    else:
        shape = json.loads(first_result.attrs["experiment"])["mdp"]["shape"]
        experiment = _EXPERIMENT_NAME_FORMAT.format(_SOURCE_SEPARATOR.join(sources), *shape)

    inherited_patterns = []
    if legacy_results or _has_legacy_report(directory):
        inherited_patterns = [*legacy_results, *LEGACY_REPORT_PATTERNS]
    directory.reserve_outputs(
        experiment,
        patterns,
        extends=_extends_report(stored_experiment, sources, directory.path),
        keep=sources,
        inherit=inherited_patterns,
    )
    return patterns if rewrites_run_report else None


def _list_relative_paths(paths: Sequence[Path], start: Path) -> list[str]:
    """Return the distinct `paths` relative to `start`, sorted and in POSIX form."""
    relative_paths = (os.path.relpath(path.resolve(), start.resolve()) for path in paths)
    return sorted({Path(path).as_posix() for path in relative_paths})


def _check_sources(
    directory: OutputDirectory, sources: Sequence[str], legacy_results: Sequence[str]
) -> None:
    """Raise `ValueError` if the report would replace a source or another result's report."""
    for name in legacy_results:
        if name != "result.nc" or name not in sources:
            raise ValueError(
                f"{directory.path} contains the report of another result, {name}. Choose another "
                "directory with --out"
            )
    for source in map(Path, sources):
        if source.name == _COMBINED_FILENAME and ".." not in source.parts:
            raise ValueError(
                f"the input {directory.path / source} would be replaced. Choose another directory "
                "with --out"
            )


def _extends_report(stored_experiment: str, sources: Sequence[str], start: Path) -> bool:
    """Return whether `sources`, relative to `start`, may have more than the stored report's."""
    match = _EXPERIMENT_NAME_PATTERN.fullmatch(stored_experiment)
    if match is None:
        return False
    stored_sources = set(match[1].split(_SOURCE_SEPARATOR))
    if stored_sources == set(sources):  # a directory may have gained an MDP
        return any((start / source).is_dir() for source in sources)
    return stored_sources < set(sources)


def _has_legacy_report(directory: OutputDirectory) -> bool:
    if directory.experiment:
        return False
    return all((directory.path / name).exists() for name in _LEGACY_MARKER_FILES)
