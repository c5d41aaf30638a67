"""Atomic file writes: a crash, a full disk or a concurrent run leaves the previous file intact."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qgap_jax.utils.locking import check_ownership

FORMAT_VERSION = 3  # of results, checkpoints, MDP files and manifests
# The default interval between checkpoints. `qgap --help` shows it, and must not import the runner.
CHECKPOINT_SECONDS = 30.0
TEMPORARY_SUFFIX = ".qgap-part"  # of a file that is still being written

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Create or replace a file atomically.

    Args:
        path: the destination. Missing parent directories are created. If it is a symbolic link,
            the link's target is replaced.

    Yields:
        A temporary path to write to. If the block succeeds, that file is flushed to disk and
        renamed to `path`. Otherwise it is deleted.

    Raises:
        LockLostError: if another run has taken over the lock on the directory.
        OSError: if the write fails. Its `filename` is `path`.
    """
    target = Path(os.path.realpath(path))
    check_ownership(target.parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        fsync_file(temporary_path)
        check_ownership(target.parent)
        temporary_path.replace(target)
    except OSError as error:
        check_ownership(target.parent)  # a run that takes over deletes the temporary file
        if error.errno:
            error.filename = os.fspath(path)  # an error from write() has no file name
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def fsync_file(path: Path) -> None:
    """Block until the file at `path` has been flushed to disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def check_format_version(version: int, path: PathLike) -> None:
    """Check that this release can read a file.

    Args:
        version: the format version stored in the file.
        path: identifies the file in the error message.

    Raises:
        ValueError: if `version` is greater than `FORMAT_VERSION`.
    """
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but the installed qgap_jax reads only versions "
            f"up to {FORMAT_VERSION}: upgrade qgap_jax"
        )
