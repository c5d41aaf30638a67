"""`load`: reads a result file, or the progress in a checkpoint directory or an output directory.

Nothing here takes a lock or writes a file, so a run that is in progress is not affected.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qgap_jax.results import dataset, partial
from qgap_jax.runner.description import Description
from qgap_jax.runner.resume import checkpoint_directory, checkpoint_result
from qgap_jax.runner.resume.checkpoint_archive import DamagedCheckpointError, read_archive
from qgap_jax.runner.resume.migrations.headers import migrate_description
from qgap_jax.runner.resume.stored_run import StoredRun, convert_result
from qgap_jax.utils import atomic_io

if TYPE_CHECKING:
    import xarray as xr


# `Any` stands for the dict, so that type checkers do not make every caller narrow the union.
def load(path: atomic_io.PathLike) -> xr.Dataset | Any:
    """Read a saved result, or the result so far of a run that may still be in progress.

    Args:
        path: a file written by `save`, a checkpoint directory or one of its files, or the output
            directory of `qgap run` or `qgap paper`.

    Returns:
        The result, which keeps no file open. Unless `path` is a result file, it has the variable
        `completed_episodes` (agent, instance, seed), after which each lane's curves are NaN. An
        output directory with several MDPs gives a dict of such results, by name.

    Raises:
        ValueError: if the file is damaged, is not a result, or has a newer format; or if the
            directory contains neither a checkpoint nor a result.
    """
    path = Path(path)
    if path.is_dir():
        return _load_directory(path)
    if not checkpoint_directory.is_checkpoint_path(path):
        return dataset.load(path)
    try:
        checkpoint = read_archive(path, checkpoint_result.is_result_array)
    except DamagedCheckpointError as error:
        raise ValueError(
            f"{path} is damaged: {error}. Pass its directory, to read the newest valid checkpoint"
        ) from error
    return checkpoint_result.build_result(checkpoint)


def _load_directory(directory: Path) -> xr.Dataset | dict[str, xr.Dataset]:
    if (result := _load_checkpoint(directory)) is not None:
        return result
    paths_by_name = _list_job_outputs(directory)
    results = {
        name: result
        for name, paths in paths_by_name.items()
        if (result := _load_job_result(*paths)) is not None
    }
    if not results:
        raise ValueError(
            f"{directory} contains no checkpoint and no result. If a run is writing to it, wait "
            "for its first checkpoint, or start it with a smaller checkpoint_every"
        )
    return results if len(paths_by_name) > 1 else results.popitem()[1]


def _list_job_outputs(directory: Path) -> dict[str, tuple[Path, Path | None]]:
    """Return the checkpoint directory and any result file of each MDP of an output directory."""
    result_paths = {
        path.stem.removeprefix("result-"): path
        for pattern in ("result-*.nc", "scale-?.nc")
        for path in directory.glob(pattern)
    }
    names = {path.name for path in directory.glob("checkpoints/*/")}
    if (directory / "result.nc").exists() and len(names) <= 1:  # an experiment with one MDP
        result_paths = {min(names, default="result"): directory / "result.nc"}
    return {
        name: (directory / "checkpoints" / name, result_paths.get(name))
        for name in sorted(names | result_paths.keys(), key=_get_natural_sort_key)
    }


def _get_natural_sort_key(name: str) -> str:
    """Pad the integers in `name`, so that "H5" precedes "H10"."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def _load_checkpoint(directory: Path, saved_run: StoredRun | None = None) -> xr.Dataset | None:
    checkpoint = checkpoint_directory.peek_newest(directory, checkpoint_result.is_result_array)
    return None if checkpoint is None else checkpoint_result.build_result(checkpoint, saved_run)


def _load_job_result(directory: Path, result_path: Path | None) -> xr.Dataset | None:
    """Read one MDP's result file or, if a later run extends it, that run's checkpoint."""
    if result_path is None:
        return _load_checkpoint(directory)
    checkpoint = checkpoint_directory.peek_newest(directory, checkpoint_result.is_progress_array)
    with dataset.open_result(result_path) as saved_result:
        saved = migrate_description(json.loads(saved_result.attrs["experiment"]))
        if checkpoint is None:
            return partial.mark_finished(saved_result.compute())
        run = checkpoint_result.get_latest_run(checkpoint)
        if _is_superseded(run, saved):
            return partial.mark_finished(saved_result.compute())
        # A command that adds agents does not run those in the result file again.
        if run.description | {"agents": []} == saved | {"agents": []}:
            return _load_checkpoint(directory, convert_result(saved_result, saved))
    return _load_checkpoint(directory)


def _is_superseded(run: StoredRun, saved: Description) -> bool:
    """Return whether the result that `saved` describes makes a checkpoint's `run` obsolete."""
    description = run.description
    if (
        description["episodes"] > saved["episodes"]
        or description["mdp"]["instances"] > saved["mdp"]["instances"]
        or not set(description["seeds"]) <= set(saved["seeds"])
    ):
        return False
    # The result lacks an agent of a finished run only if the experiment has since removed it.
    return run.is_finished or None not in checkpoint_result.match_agents(description, saved)
