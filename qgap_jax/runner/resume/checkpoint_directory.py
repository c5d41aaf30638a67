"""The numbered files of a checkpoint directory, whatever arrays they contain.

Two checkpoints are kept, and a new one is written over the older. No checkpoint is deleted or
replaced, since Google Drive would keep each such file in its trash, within the user's quota.
"""

import contextlib
import os
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from qgap_jax.runner.resume.checkpoint_archive import (
    ArrayFilter,
    Checkpoint,
    DamagedCheckpointError,
    Header,
    NamedArray,
    has_checkpoint_signature,
    read_archive,
    write_archive,
)
from qgap_jax.utils import atomic_io, locking

_FILE_PREFIX = "checkpoint-"
_NUMBER_DIGITS = 8
_FILE_PATTERN = f"{_FILE_PREFIX}{'[0-9]' * _NUMBER_DIGITS}.npz"


class CheckpointDirectory:
    """Reads and writes the checkpoints in `directory`. The caller must hold its lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._newest_path: Path | None = None  # known to be valid
        self._recycled_path: Path | None = None  # the next file to be overwritten
        # Unique, since a superseded writer may still have its own temporary file open.
        temporary_name = f".checkpoint.{uuid.uuid4().hex[:8]}{atomic_io.TEMPORARY_SUFFIX}"
        self._temporary_path = directory / temporary_name

    def read(self, may_overwrite: Callable[[Header], bool]) -> Checkpoint | None:
        """Read the newest valid checkpoint, with a warning for each newer one that is damaged.

        Args:
            may_overwrite: is called with the header of the second-newest valid checkpoint, and
                returns whether `write` may recycle its file.

        Returns:
            The checkpoint, or None if there is no valid one.

        Raises:
            OSError: if a file cannot be read.
        """
        paths = _list_checkpoint_paths(self.directory)
        checkpoint = None
        while paths and checkpoint is None:
            path = paths.pop()
            try:
                checkpoint = read_archive(path)
            except DamagedCheckpointError as error:
                _warn_about_damage(path, error)
                if has_checkpoint_signature(path):
                    self._recycled_path = path
            else:
                self._newest_path = path
        if paths and self._recycled_path is None:
            previous_path = paths[-1]
            header = _read_header(previous_path)
            if header is None:
                is_recyclable = has_checkpoint_signature(previous_path)
            else:
                is_recyclable = may_overwrite(header)
            if is_recyclable:
                self._recycled_path = previous_path
        return checkpoint

    def write(self, header: Header, arrays: Iterable[NamedArray]) -> None:
        """Write a checkpoint. The newest existing one is never modified.

        Args:
            header: JSON values.
            arrays: each array's name, and its parts along the first axis.

        Raises:
            LockLostError: if another run has taken over the directory.
            OSError: if the file cannot be written.
        """
        try:
            self._prepare_temporary_file()
            write_archive(self._temporary_path, header, arrays)
            path = _make_next_path(self.directory)
            locking.check_ownership(self.directory)
            self._temporary_path.rename(path)
        except (OSError, locking.LockLostError):
            with contextlib.suppress(OSError):
                _discard_file(self._temporary_path)
            locking.check_ownership(self.directory)  # a run that takes over removes the file
            raise
        self._recycled_path = self._newest_path
        self._newest_path = path

    def _prepare_temporary_file(self) -> None:
        """Remove the temporary files of earlier writers, and recycle the older checkpoint."""
        for path in self.directory.glob(f".checkpoint*{atomic_io.TEMPORARY_SUFFIX}"):
            locking.check_ownership(self.directory)
            _discard_file(path)
        locking.check_ownership(self.directory)
        if self._recycled_path is None:
            return
        with contextlib.suppress(FileNotFoundError):
            if _is_linked(self._recycled_path):
                self._recycled_path.unlink()  # writing to it would change a user's backup too
            else:
                self._recycled_path.rename(self._temporary_path)
        self._recycled_path = None


def read_newest_header(directory: Path) -> Header | None:
    """Read the newest valid checkpoint header in `directory`, if any, without the arrays."""
    for path in reversed(_list_checkpoint_paths(directory)):
        if header := _read_header(path):
            return header
    return None


def peek_newest(directory: Path, should_read: ArrayFilter) -> Checkpoint | None:
    """Read the newest valid checkpoint without the lock, even while a run writes further ones.

    Args:
        directory: the checkpoint directory, which need not exist.
        should_read: selects the arrays.

    Returns:
        The checkpoint, or None if there is no valid one.
    """
    paths = _list_checkpoint_paths(directory)
    while paths:
        path = paths.pop()
        try:
            return read_archive(path, should_read)
        except (DamagedCheckpointError, OSError) as error:
            if not os.path.lexists(path):  # the writer has recycled it, so there is a newer one
                paths = _list_checkpoint_paths(directory)
            elif isinstance(error, OSError):
                raise
            else:
                _warn_about_damage(path, error)
    return None


def is_checkpoint_path(path: Path) -> bool:
    """Return whether `path` has the name of a checkpoint file."""
    return path.match(_FILE_PATTERN)


def _warn_about_damage(path: Path, error: DamagedCheckpointError) -> None:
    warnings.warn(f"{path} is damaged, and is skipped: {error}", stacklevel=3)


def _list_checkpoint_paths(directory: Path) -> list[Path]:
    """List the numbered files, oldest first."""
    return sorted(directory.glob(_FILE_PATTERN))


def _make_next_path(directory: Path) -> Path:
    paths = _list_checkpoint_paths(directory)
    last_number = int(paths[-1].stem.removeprefix(_FILE_PREFIX)) if paths else 0
    return directory / f"{_FILE_PREFIX}{last_number + 1:0{_NUMBER_DIGITS}}.npz"


def _read_header(path: Path) -> Header | None:
    """Return a file's header, or None if the file is damaged."""
    try:
        return read_archive(path, lambda header, name: False).header
    except DamagedCheckpointError:
        return None


def _is_linked(path: Path) -> bool:
    return path.is_symlink() or path.stat().st_nlink > 1


def _discard_file(path: Path) -> None:
    """Truncate a file before removing it, so that a trash directory has no contents to keep."""
    with contextlib.suppress(FileNotFoundError):
        if not _is_linked(path):
            os.truncate(path, 0)
        path.unlink()
