"""Exclusive directory locks that also work where `flock` is unavailable or local to one host.

A writer takes `flock` if it can, and always writes an owner record with a random token. It renews
the record's modification time as a heartbeat. A record from this host is valid while its process
exists; one from another host, until the heartbeat has stopped for `_LEASE_SECONDS`.

A suspended writer can therefore be superseded. Every write is fenced by `check_ownership`, which
compares the token. Neither file is ever deleted or replaced, so Google Drive's trash stays empty.
"""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LOCK_FILE = ".qgap-lock"
OWNER_FILE = ".qgap-owner"  # empty while the directory has no writer

_LEASE_SECONDS = 15.0
_HEARTBEATS_PER_LEASE = 5
_POLLS_PER_LEASE = 50
_START_TIME_TOLERANCE_SECONDS = 5.0  # a process's start time shifts when the clock is adjusted
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class LockLostError(RuntimeError):
    """Another run has taken over the directory. Not an `OSError`, which callers may tolerate."""


class _Owner(NamedTuple):
    host: str
    pid: int
    start_time: float  # distinguishes a later process with the same pid
    inode: int  # of the owner file, which distinguishes a copy of the directory
    token: str


_held_directories: dict[_Owner, Path] = {}  # of this process, with symbolic links resolved


@contextlib.contextmanager
def lock_directory(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Lock a directory for exclusive writing within a block.

    Args:
        directory: created if it does not exist.

    Yields:
        The directory.

    Raises:
        BlockingIOError: if another run holds the directory.
    """
    path = Path(directory)
    check_ownership(path)
    path.mkdir(parents=True, exist_ok=True)
    with _hold_flock(path), _hold_owner_record(path.resolve()):
        yield path


def check_ownership(directory: Path) -> None:
    """Fence a write. Call this just before the write takes effect.

    Args:
        directory: the write's destination. This process's locks on it and its parents are checked.

    Raises:
        LockLostError: if another run has taken over one of those locks.
    """
    resolved = directory.resolve()
    for owner, held_directory in _held_directories.copy().items():
        if resolved.is_relative_to(held_directory):
            _check_owner(held_directory, owner)


@contextlib.contextmanager
def _hold_flock(directory: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with (directory / LOCK_FILE).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another run is writing to {directory}") from None
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
        try:
            yield
        finally:  # closing would not release the lock if a forked child shares the descriptor
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def _hold_owner_record(directory: Path) -> Iterator[None]:
    import psutil

    path = directory / OWNER_FILE
    if _has_live_owner(directory):
        raise BlockingIOError(f"another run is writing to {directory}")
    with path.open("w", encoding="utf-8") as file:
        owner = _Owner(
            host=_get_host_id(),
            pid=os.getpid(),
            start_time=psutil.Process().create_time(),
            inode=os.fstat(file.fileno()).st_ino,
            token=uuid.uuid4().hex,
        )
        json.dump(owner._asdict(), file)

    released = threading.Event()
    heartbeat = threading.Thread(
        target=_send_heartbeats, args=(directory, owner, released), daemon=True
    )
    try:
        _held_directories[owner] = directory
        heartbeat.start()
        yield
    finally:
        released.set()
        del _held_directories[owner]
        with contextlib.suppress(OSError, LockLostError):
            _check_owner(directory, owner)
            os.truncate(path, 0)


def _send_heartbeats(directory: Path, owner: _Owner, released: threading.Event) -> None:
    """Renew the lease until `released` is set.

    Only the modification time changes, so a late heartbeat cannot restore a superseded token.
    """
    while not released.wait(_LEASE_SECONDS / _HEARTBEATS_PER_LEASE):
        try:
            _check_owner(directory, owner)
            os.utime(directory / OWNER_FILE)
        except LockLostError:
            return
        except OSError:  # the file system may become available again
            continue


def _check_owner(directory: Path, owner: _Owner) -> None:
    if _parse_owner((directory / OWNER_FILE).read_bytes()) != owner:
        raise LockLostError(
            f"another run has taken over {directory}, so this run stops without writing to it. "
            f"That happens when a run is suspended for more than {_LEASE_SECONDS:g} seconds"
        )


def _has_live_owner(directory: Path) -> bool:
    """Return whether the directory's owner record is still valid.

    For an owner on another host, this waits for its next heartbeat or for the end of its lease.
    """
    record, modified_time = _read_record(directory)
    if not record:
        return False
    owner = _parse_owner(record)
    if owner and owner.host == _get_host_id():
        return owner.inode == (directory / OWNER_FILE).stat().st_ino and _is_running(owner)

    # The file system's clock is used, since the clocks of the hosts may differ.
    (directory / LOCK_FILE).touch()
    age = max(0.0, (directory / LOCK_FILE).stat().st_mtime - modified_time)
    deadline = time.monotonic() + _LEASE_SECONDS - age
    while time.monotonic() < deadline:
        time.sleep(_LEASE_SECONDS / _POLLS_PER_LEASE)
        current_record, current_time = _read_record(directory)
        if (current_record, current_time) != (record, modified_time):
            return bool(current_record)
    return False


def _read_record(directory: Path) -> tuple[bytes, float]:
    """Return the contents and the modification time. Opening refreshes NFS's cached attributes."""
    try:
        with (directory / OWNER_FILE).open("rb") as file:
            return file.read(), os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return b"", 0.0


def _parse_owner(record: bytes) -> _Owner | None:
    try:
        return _Owner(**json.loads(record))
    except (ValueError, TypeError):
        return None


def _is_running(owner: _Owner) -> bool:
    import psutil

    if owner.pid == os.getpid():
        return owner in _held_directories
    try:
        process = psutil.Process(owner.pid)
        start_time_difference = abs(process.create_time() - owner.start_time)
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:  # no such process, or one of another user
        return psutil.pid_exists(owner.pid)
    return start_time_difference < _START_TIME_TOLERANCE_SECONDS and not is_zombie


def _get_host_id() -> str:
    """Identify the scope of process ids. Containers and cloned machines may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux only
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)
