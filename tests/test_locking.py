"""A directory has one writer, whatever `flock` does and however long a writer is suspended."""

import contextlib
import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import PAPER_AGENTS, get_small_mdp, run_on_cpu

from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.runner.resume.checkpoint_directory import CheckpointDirectory
from qgap_jax.utils import atomic_io, locking

LEASE_SECONDS = 0.3
# Locks a directory until a line arrives on stdin, and then writes a file.
HOLDER_SCRIPT = f"""
import fcntl, socket, sys
from qgap_jax.utils import atomic_io, locking

directory, host = sys.argv[1:]
fcntl.flock = lambda *_: None
locking._LEASE_SECONDS = {LEASE_SECONDS}
if host == "remote":
    socket.gethostname = lambda: "another-host"
with locking.lock_directory(directory) as path:
    print("locked", flush=True)
    sys.stdin.readline()
    with atomic_io.write_atomically(path / "result") as temporary_path:
        temporary_path.write_text("holder")
"""


@pytest.fixture(autouse=True)
def use_short_lease(monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", LEASE_SECONDS)


@pytest.fixture(params=["flock fails", "flock always succeeds"])
def ineffective_flock(request, monkeypatch):
    def flock(*_):
        if request.param == "flock fails":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


@contextlib.contextmanager
def start_holder(directory, host):
    command = [sys.executable, "-c", HOLDER_SCRIPT, directory, host]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "locked\n"
            yield process
        finally:
            process.kill()


def assert_is_locked(directory):
    with pytest.raises(BlockingIOError, match="another run"), locking.lock_directory(directory):
        pass


def edit_owner(directory, **changes):
    path = directory / locking.OWNER_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_over(directory):
    edit_owner(directory, host="another-host", token="another-token")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def forbid_waiting(monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 60)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits for a lease"))


def test_a_local_holder_is_kept_while_suspended_and_replaced_once_killed(
    ineffective_flock, tmp_path, monkeypatch
):
    with start_holder(tmp_path, "local") as holder, monkeypatch.context() as patch:
        holder.send_signal(signal.SIGSTOP)
        os.waitpid(holder.pid, os.WUNTRACED)
        os.utime(tmp_path / locking.OWNER_FILE, (0, 0))
        assert_is_locked(tmp_path)

        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
        forbid_waiting(patch)
        with locking.lock_directory(tmp_path):
            pass


def test_a_remote_holder_is_kept_while_running_and_fenced_after_suspension(
    ineffective_flock, tmp_path, monkeypatch
):
    with start_holder(tmp_path, "remote") as holder:
        with monkeypatch.context() as patch:
            patch.setattr(locking, "_LEASE_SECONDS", 20 * LEASE_SECONDS)  # for a loaded machine
            assert_is_locked(tmp_path)
        holder.send_signal(signal.SIGSTOP)
        os.waitpid(holder.pid, os.WUNTRACED)
        with locking.lock_directory(tmp_path):
            expected = read_files(tmp_path)
            holder.send_signal(signal.SIGCONT)
            _, errors = holder.communicate("\n", timeout=30)
            assert "another run has taken over" in errors
            assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    "changes",
    [{}, {"pid": os.getppid(), "start_time": 0.0}, {"host": "another-host"}],
    ids=["release failed", "pid reused", "lease expired"],
)
def test_a_stale_record_causes_no_wait(changes, tmp_path, monkeypatch):
    path = tmp_path / locking.OWNER_FILE
    with locking.lock_directory(tmp_path):
        record = path.read_bytes()
    path.write_bytes(record)
    edit_owner(tmp_path, **changes)
    os.utime(path, (0, 0))
    forbid_waiting(monkeypatch)
    with locking.lock_directory(tmp_path):
        assert path.read_bytes() != record


def test_a_released_directory_is_free_on_every_host_and_no_file_is_deleted(tmp_path, monkeypatch):
    forbid_waiting(monkeypatch)
    for name in ("unlink", "replace", "rename"):
        monkeypatch.setattr(
            os, name, lambda path, *_: pytest.fail(f"{path} is deleted or replaced")
        )
    for host in ("first", "second"):
        monkeypatch.setattr(locking, "_get_host_id", lambda host=host: host)
        with locking.lock_directory(tmp_path):
            assert host in (tmp_path / locking.OWNER_FILE).read_text()


def write_checkpoint(output):
    CheckpointDirectory(output.path / "checkpoints").write({"experiment": "current"}, [])


@pytest.mark.parametrize(
    "operation",
    [
        lambda output: output.reserve_outputs("first", ["*.txt"]),
        lambda output: output.reserve_outputs("second", ["*.txt"], extends=True),
        lambda output: output.write_files({"a.txt": b"new"}),
        lambda output: output.rename_file("a.txt", "b.txt"),
        lambda output: output.remove_stale_files(["a.txt"]),
        lambda output: output.remove_stale_files(["legacy.txt"]),
        lambda output: locking.lock_directory(output.path / "tuning").__enter__(),
        write_checkpoint,
    ],
    ids=["cleanup", "manifest", "write", "rename", "remove", "move", "lock", "checkpoint"],
)
def test_a_superseded_writer_changes_nothing(operation, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "legacy.txt").write_text("legacy")
    with OutputDirectory.open(tmp_path) as output:
        output.reserve_outputs("first", ["*.txt"], inherit=["legacy.txt"])
        output.write_files({"a.txt": b"old"})
        output.reserve_outputs("first", ["*.txt"])
        take_over(tmp_path)
        for name in (".c.txt.12345678", "checkpoints/.checkpoint.12345678"):
            (tmp_path / (name + atomic_io.TEMPORARY_SUFFIX)).write_text("the new owner's")
        expected = read_files(tmp_path)
        with pytest.raises(locking.LockLostError, match="taken over"):
            operation(output)
    assert read_files(tmp_path) == expected


def test_a_file_is_not_replaced_after_a_takeover_during_its_write(tmp_path):
    with (
        locking.lock_directory(tmp_path),
        pytest.raises(locking.LockLostError),
        atomic_io.write_atomically(tmp_path / "result") as temporary_path,
    ):
        temporary_path.write_text("late")
        take_over(tmp_path)
    assert set(os.listdir(tmp_path)) == {locking.LOCK_FILE, locking.OWNER_FILE}


@pytest.mark.parametrize("new_owner_writes", [False, True])
def test_takeover_during_a_checkpoint_write_preserves_the_new_owners_files(
    new_owner_writes, tmp_path, monkeypatch
):
    def generate_arrays():
        yield "x", [np.zeros(10_000)]
        take_over(tmp_path)
        if new_owner_writes:
            with monkeypatch.context() as patch:
                patch.setattr(locking, "_held_directories", {})
                CheckpointDirectory(tmp_path).write(
                    {"experiment": "new"}, [("x", [np.ones(30_000)])]
                )
        expected.update({path: path.read_bytes() for path in tmp_path.glob("checkpoint-*")})
        yield "y", [np.zeros(10_000)]

    expected = {}
    with locking.lock_directory(tmp_path), pytest.raises(locking.LockLostError):
        CheckpointDirectory(tmp_path).write({"experiment": "old"}, generate_arrays())
    assert {path: path.read_bytes() for path in tmp_path.glob("*checkpoint*")} == expected


def test_a_superseded_run_stops_with_an_error(tmp_path, monkeypatch):
    def read_and_lose_lock(files, _):
        take_over(files.directory)

    monkeypatch.setattr(CheckpointDirectory, "read", read_and_lose_lock)
    with pytest.raises(locking.LockLostError):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, checkpoint=tmp_path)
    assert not list(tmp_path.glob("*checkpoint*"))
