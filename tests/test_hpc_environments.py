"""Behaviour on Google Drive, Lustre and NFS, under Slurm, in containers, and with log files."""

import errno
import fcntl
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import PAPER_AGENTS, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.runner import job, progress
from qgap_jax.runner.description import StoredRunHeader
from qgap_jax.runner.resume import compatibility
from qgap_jax.runner.resume.checkpoint_directory import CheckpointDirectory
from qgap_jax.utils import locking, resources, signals


def write_checkpoints(directory, values):
    files = CheckpointDirectory(directory)
    files.read(lambda header: header["experiment"] == "current")
    for value in values:
        files.write({"experiment": "current"}, [("x", [np.full(1000, value)])])


def read_latest_value(directory):
    return CheckpointDirectory(directory).read(bool).arrays["x"][0]


def test_checkpoint_rotation_deletes_and_replaces_no_file(tmp_path, monkeypatch):
    """Google Drive would keep each such file in its trash."""

    def rename(path, target, original_rename=Path.rename):
        assert not target.exists()
        original_rename(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.setattr(Path, "replace", rename)
    monkeypatch.setattr(Path, "unlink", lambda path, **_: pytest.fail(f"{path} is deleted"))
    write_checkpoints(tmp_path, range(5))
    write_checkpoints(tmp_path, range(5, 10))
    assert len(os.listdir(tmp_path)) == 2 and read_latest_value(tmp_path) == 9


def test_crash_during_a_write_leaves_a_valid_checkpoint(tmp_path):
    def generate_arrays():
        yield "x", [np.zeros(1000)]
        raise KeyboardInterrupt

    write_checkpoints(tmp_path, range(3))
    for _ in range(3):
        files = CheckpointDirectory(tmp_path)
        files.read(bool)
        with pytest.raises(KeyboardInterrupt):
            files.write({"experiment": "current"}, generate_arrays())
        assert read_latest_value(tmp_path) == 2 and len(os.listdir(tmp_path)) == 2
    write_checkpoints(tmp_path, [3])
    assert read_latest_value(tmp_path) == 3 and len(list(tmp_path.glob("checkpoint-*"))) == 2


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_checkpoint_rotation_preserves_foreign_files_and_hard_links(tmp_path):
    np.savez(tmp_path / "checkpoint-00000001.npz", weights=np.ones(3))
    CheckpointDirectory(tmp_path).write({"experiment": "another"}, [])
    CheckpointDirectory(tmp_path).write({"experiment": "current"}, [])
    os.link(tmp_path / "checkpoint-00000003.npz", tmp_path / "backup")
    (tmp_path / "checkpoint-00000004.npz").write_text("user data")
    expected = {
        path: path.read_bytes() for path in tmp_path.iterdir() if not path.stem.endswith("3")
    }
    write_checkpoints(tmp_path, range(4))
    assert {path: path.read_bytes() for path in expected} == expected and read_latest_value(
        tmp_path
    ) == 3


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_run_and_save_work_without_flock(error_code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(error_code, os.strerror(error_code))

    def open_hdf5(self, name, *arguments, open_file=h5py.File.__init__, **options):
        assert not isinstance(name, str | os.PathLike), "HDF5 would call flock itself"
        open_file(self, name, *arguments, **options)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(h5py.File, "__init__", open_hdf5)
    with locking.lock_directory(tmp_path / "live"):
        with pytest.raises(OSError, match="another run"), locking.lock_directory(tmp_path / "live"):
            pass
        shutil.copytree(tmp_path / "live", tmp_path / "copy")  # its owner record is stale
        result = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, checkpoint=tmp_path / "copy")
    qg.save(result, tmp_path / "result.nc")
    assert qg.load(tmp_path / "result.nc").identical(result)


CGROUP_V2_FILES = {
    "job/memory.max": "3000",
    "job/memory.current": "2500",
    "job/memory.stat": "anon 1000\nactive_file 500\ninactive_file 1000\n",
    "job/cpu.max": "250000 100000",
    "job/task/memory.max": "max",
    "job/task/cpu.max": "max 100000",
}
CGROUP_V1_CONTAINER_FILES = {  # its cgroup is mounted as the root
    "memory/memory.limit_in_bytes": "3000",
    "memory/memory.usage_in_bytes": "1000",
    "cpu/cpu.cfs_quota_us": "300000",
    "cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/job/task", CGROUP_V2_FILES),
        ("4:memory:/docker/x\n2:cpu,cpuacct:/docker/x", CGROUP_V1_CONTAINER_FILES),
    ],
)
def test_cgroup_limits_are_detected(memberships, files, tmp_path, monkeypatch):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (resources.count_cores(), resources.get_available_memory()) == (3, 2000)


def test_slurm_limits_are_detected(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert resources.count_cores() == 1
    with pytest.raises(MemoryError, match="GB is free"):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10**6, 50_000)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGXCPU])
def test_a_signal_during_garbage_collection_still_stops_the_run(signal_number, episode_counts):
    def interrupt(*_):
        gc.callbacks.remove(interrupt)
        signal.raise_signal(signal_number)

    def generate_agents():
        gc.callbacks.append(interrupt)
        gc.collect()
        yield PAPER_AGENTS[0]

    previous_handler = signal.signal(signal_number, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt):
        if signal_number == signal.SIGINT:
            run_on_cpu(generate_agents(), get_small_mdp(), 100, 5)
        with signals.handle_signals([signal_number]):  # as the command does
            run_on_cpu(generate_agents(), get_small_mdp(), 100, 5)
    assert not episode_counts and signal.signal(signal_number, previous_handler) == signal.SIG_DFL
    assert run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5).sizes["episode"] == 100


def test_progress_in_a_log_file_is_a_few_lines(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.show_progress("H=2", 4000, 400) as progress_bar:
        for now[0] in range(1, 3601):
            progress_bar.update(1)
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert lines[1] == "H=2: 10% of 4,000 episodes after 00:15, 59:45 to go"
    assert len(lines) == 17 and "100%" in lines[-1] and "\r" not in "".join(lines)


def test_the_remaining_time_excludes_compilation(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.show_progress("H=2", 4001, 0) as progress_bar:
        for now[0], episode_count in [(6, 1), (16, 1000), (46, 3000)]:
            progress_bar.update(episode_count)
    assert capsys.readouterr().err.splitlines() == [
        "H=2: 0% of 4,001 episodes after 00:06",
        "H=2: 25% of 4,001 episodes after 00:16, 00:30 to go",
        "H=2: 100% of 4,001 episodes after 00:46",
    ]


def test_progress_in_a_terminal_is_a_bar(monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.show_progress("H=2", 4000, 400) as progress_bar:
        assert "tqdm" in type(progress_bar).__name__


def test_error_for_a_changed_sweep_compares_only_a_few_agents(monkeypatch):
    stored, current = (
        job.Job(qg.sweep(qg.UCBHoeffding, c=np.arange(300) + shift), get_small_mdp(), 10, 1)
        for shift in (1.0, 1.5)
    )
    calls = []
    explain = compatibility._describe_agent_difference
    monkeypatch.setattr(
        compatibility, "_describe_agent_difference", lambda *x: calls.append(x) or explain(*x)
    )
    with pytest.raises(ValueError, match=r"c was 1, and is now 1\.5"):
        header = StoredRunHeader(stored.description, [stored.episodes] * len(stored.agents))
        compatibility.match_agents(current, [header], "here", allow_removed_agents=False)
    assert len(calls) == 5


def test_chunked_result_is_saved_completely_through_a_symlink(tmp_path):
    result = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5)
    (tmp_path / "link.nc").symlink_to(tmp_path / "result.nc")
    qg.save(result.chunk(seed=2), tmp_path / "link.nc")
    assert qg.load(tmp_path / "result.nc").identical(result)
