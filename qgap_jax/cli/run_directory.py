"""The results and checkpoints in an output directory, and the jobs to which they belong."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.cli.report_patterns import LEGACY_REPORT_PATTERNS
from qgap_jax.cli.result_cache import ARCHIVE_PATTERN, list_archived_files
from qgap_jax.results import dataset
from qgap_jax.runner.description import Description
from qgap_jax.runner.job import Job
from qgap_jax.runner.resume import compatibility
from qgap_jax.runner.resume.overwrite_check import read_run_headers
from qgap_jax.utils import locking

# The prefix of every experiment name of `qgap run`. It is stored in manifests, and parsed again.
RUN_EXPERIMENT_PREFIX = "the run"


class JobOutputs(NamedTuple):
    """A job and the locations of its outputs.

    Attributes:
        job: the job.
        directory: the open output directory. The other fields are relative to it.
        result_name: the result file.
        checkpoint_name: the checkpoint directory.
        report_patterns: the files that become stale when the result is replaced.
    """

    job: Job
    directory: OutputDirectory
    result_name: str
    checkpoint_name: str
    report_patterns: Sequence[str] = ()

    @property
    def result_path(self) -> Path:
        """The path of the result file."""
        return self.directory.path / self.result_name

    @property
    def checkpoint_path(self) -> Path:
        """The path of the checkpoint directory."""
        return self.directory.path / self.checkpoint_name


def reserve_run_outputs(directory: OutputDirectory, job_outputs: Sequence[JobOutputs]) -> None:
    """Reserve a directory that is new, or whose stored runs these jobs extend.

    Output names change when an experiment lists more MDPs, so stored results and checkpoints are
    renamed as needed.

    Args:
        directory: the open output directory.
        job_outputs: all jobs that write to `directory`.

    Raises:
        ValueError: the jobs do not extend a stored run, or a file would be lost.
    """
    legacy_results = list_legacy_results(directory)
    archived_files = list_archived_files(directory)
    stored_names = [*legacy_results, *_list_results_and_checkpoints(directory)]
    for name in stored_names:
        if Path(name).name.startswith("scale-"):
            raise ValueError(
                f"{directory.path / name} was written by qgap paper. Choose another directory "
                "with --out"
            )
    stored_name_by_output = _match_stored_outputs(directory.path, stored_names, job_outputs)
    is_run_directory = (directory.experiment or "").startswith(RUN_EXPERIMENT_PREFIX)

    patterns = []
    for outputs in job_outputs:
        patterns += [outputs.result_name, *outputs.report_patterns]
    inherited_patterns = []
    if legacy_results:
        inherited_patterns = [*legacy_results, *patterns, *_list_legacy_reports(legacy_results)]
    directory.reserve_outputs(
        _make_experiment_name(job_outputs),
        [*patterns, ARCHIVE_PATTERN],
        extends=is_run_directory and bool(stored_name_by_output),
        keep=archived_files,
        inherit=inherited_patterns,
    )

    for output_name, stored_name in stored_name_by_output.items():
        locking.check_ownership(directory.path)
        if output_name == stored_name:
            continue
        if (directory.path / stored_name).is_dir():  # checkpoints are not in the manifest
            (directory.path / stored_name).rename(directory.path / output_name)
        else:
            directory.rename_file(stored_name, output_name)


def read_stored_runs(output_path: Path) -> list[Description]:
    """Return the descriptions of the results and checkpoints in the directory `output_path`.

    Invalid files are skipped here. `reserve_run_outputs` reports those that conflict with outputs.
    """
    descriptions = []
    for pattern in ("checkpoints/*/", "result*.nc", "tuning/checkpoints/*/", "tuning/result*.nc"):
        for path in sorted(output_path.glob(pattern)):
            with contextlib.suppress(ValueError):
                descriptions += [description for description, _ in read_run_headers(path)]
    return descriptions


def list_legacy_results(directory: OutputDirectory) -> list[str]:
    """List the result files in `directory` if version 0.1.0, which had no manifest, wrote it."""
    if directory.experiment:
        return []
    names = []
    for pattern in ("result.nc", "result-H*.nc", "scale-?.nc"):
        for path in sorted(directory.path.glob(pattern)):
            with contextlib.suppress(ValueError), dataset.open_result(path) as result:
                if result.attrs["format_version"] == 1:
                    names.append(path.name)
    return names


def _list_legacy_reports(legacy_results: Sequence[str]) -> list[str]:
    """Return the patterns of the reports: next to "result.nc", or in NAME/ for "result-NAME.nc"."""
    patterns = []
    for name in legacy_results:
        subdirectory = Path(name).stem.removeprefix("result").removeprefix("-")
        patterns += [Path(subdirectory, pattern).as_posix() for pattern in LEGACY_REPORT_PATTERNS]
    return patterns


def _list_results_and_checkpoints(directory: OutputDirectory) -> list[str]:
    """List the manifest's result files, except archives, and the checkpoint directories."""
    archived_files = list_archived_files(directory)
    result_names = [
        name
        for name in directory.list_files()
        if name.endswith(".nc") and name not in archived_files
    ]
    checkpoint_paths = sorted(directory.path.glob("checkpoints/*/"))
    return result_names + [f"checkpoints/{path.name}" for path in checkpoint_paths]


def _make_experiment_name(job_outputs: Sequence[JobOutputs]) -> str:
    descriptions = json.dumps([outputs.job.description for outputs in job_outputs])
    digest = hashlib.sha256(descriptions.encode()).hexdigest()
    return f"{RUN_EXPERIMENT_PREFIX} {digest[:12]}"


def _match_stored_outputs(
    output_path: Path, stored_names: Sequence[str], job_outputs: Sequence[JobOutputs]
) -> dict[str, str]:
    """Match each stored result or checkpoint directory with the job that extends it.

    Returns:
        The stored names, by the name that the job uses for that output.
    """
    outputs_by_name = {}
    for outputs in job_outputs:
        outputs_by_name[outputs.result_name] = outputs
        outputs_by_name[outputs.checkpoint_name] = outputs

    stored_name_by_output: dict[str, str] = {}
    for stored_name in stored_names:
        stored_path = output_path / stored_name
        stored_runs = read_run_headers(stored_path)
        if not stored_runs:
            continue
        if stored_name in outputs_by_name:
            outputs = outputs_by_name[stored_name]
        else:
            description, _ = stored_runs[0]
            outputs = _find_job_with_mdp(description, stored_path, job_outputs)
        compatibility.match_agents(outputs.job, stored_runs, stored_path)  # raises on a mismatch

        output_name = outputs.checkpoint_name if stored_path.is_dir() else outputs.result_name
        would_overwrite = output_name != stored_name and (output_path / output_name).exists()
        if would_overwrite or output_name in stored_name_by_output:
            raise ValueError(
                f"{stored_path} and {output_path / output_name} have the same MDP. Move one of "
                "them out of the directory"
            )
        stored_name_by_output[output_name] = stored_name
    return stored_name_by_output


def _find_job_with_mdp(
    description: Description, stored_path: Path, job_outputs: Sequence[JobOutputs]
) -> JobOutputs:
    """Return the job with the MDP of the stored run `description`, or raise `ValueError`."""
    closest = min(
        job_outputs, key=lambda outputs: len(outputs.job.list_mdp_differences(description))
    )
    if differences := closest.job.list_mdp_differences(description):
        raise ValueError(
            f"{stored_path} has an MDP that the experiment does not list (compared with the most "
            f"similar one, {'; '.join(differences)}). List that MDP again, or choose another "
            "directory with --out"
        )
    return closest
