"""A command replaces or removes only unmodified files that it wrote for the same experiment."""

import itertools
import shutil
from pathlib import Path

import pytest
import xarray as xr
from helpers import EXPERIMENT_TOML
from matplotlib.figure import Figure

import qgap_jax as qg
from qgap_jax.cli import output_directory
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.utils import atomic_io, locking

TWO_MDPS_TOML = EXPERIMENT_TOML.replace("horizon = 3", "horizon = [2, 3]").replace("500", "600")
PAPER_COMMAND = ("paper", "--scale", 1, "--form", "printed", "--out", "out")
RUN_COMMAND = ("run", "e.toml", "--out", "out")


@pytest.fixture(autouse=True)
def stub_savefig(monkeypatch):
    """Skip rendering, and give every saved figure distinct content."""
    counter = itertools.count()

    def savefig(figure, file, **_):
        file.write(b"figure %d" % next(counter))

    monkeypatch.setattr(Figure, "savefig", savefig)


def read_files(directory="out"):
    lock_files = (locking.LOCK_FILE, locking.OWNER_FILE)
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name not in lock_files
    }


def add_variable(path):
    xr.load_dataset(path).assign(user_variable=1.0).to_netcdf(path, engine="h5netcdf")


def convert_to_legacy_layout(directory=Path("out")):
    """Convert an output directory to the layout of version 0.1.0."""
    (directory / output_directory.MANIFEST_FILENAME).unlink()
    (directory / "verdicts.md").unlink(missing_ok=True)
    (directory / ".qgap-lock").rename(directory / ".lock")
    for path in directory.glob("*.nc"):
        xr.load_dataset(path).assign_attrs(format_version=1).to_netcdf(path, engine="h5netcdf")


def assert_rejected(qgap, arguments, message, episode_counts, **options):
    before = read_files()
    episode_counts.clear()
    with pytest.raises(ValueError, match=message):
        qgap(*arguments, **options)
    assert read_files() == before and not episode_counts


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (PAPER_COMMAND, "figure.pdf"),
        (PAPER_COMMAND, "summary.csv"),
        (RUN_COMMAND, "details/setting-c.png"),
        (RUN_COMMAND, "result.nc"),
    ],
)
def test_conflicting_user_file_raises_before_running(qgap, episode_counts, arguments, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("user data")
    assert_rejected(qgap, arguments, f"{name} was not written by", episode_counts)


def test_modified_file_raises_until_it_is_moved(qgap, episode_counts):
    qgap(*RUN_COMMAND)
    add_variable("out/result.nc")
    assert_rejected(qgap, RUN_COMMAND, "result.nc has changed", episode_counts)
    Path("out/result.nc").rename("out/result-Huser.nc")
    Path("out/details/summary.tex").write_text("edited")
    assert_rejected(
        qgap, RUN_COMMAND, "summary.tex has changed", episode_counts, text=TWO_MDPS_TOML
    )
    Path("out/details/summary.tex").rename("out/table.tex")
    qgap(*RUN_COMMAND)
    assert not sum(episode_counts) and "user_variable" in qg.load("out/result-Huser.nc")


def test_run_and_report_reject_a_directory_of_qgap_paper(qgap, episode_counts):
    qgap(*PAPER_COMMAND)
    assert_rejected(
        qgap, ("report", "out/scale-1.nc", "--out", "out"), "qgap paper", episode_counts
    )
    assert_rejected(qgap, RUN_COMMAND, "qgap paper", episode_counts)
    convert_to_legacy_layout()
    assert_rejected(
        qgap, ("report", "out/scale-1.nc", "--out", "out"), "another directory", episode_counts
    )


def test_report_stays_protected_after_its_result_is_moved(qgap, episode_counts):
    qgap(*RUN_COMMAND, "--no-checkpoint")
    qgap("report", "out/result.nc", "--out", "out", "--log-axes")
    Path("out/result.nc").rename("moved.nc")
    assert_rejected(
        qgap,
        RUN_COMMAND,
        "contains the files of",
        episode_counts,
        text=EXPERIMENT_TOML.replace("0.5", "0.7"),
    )
    assert_rejected(
        qgap, ("report", "moved.nc", "--out", "out"), "contains the files of", episode_counts
    )
    qgap(*RUN_COMMAND)


@pytest.mark.extended
def test_stale_report_files_are_removed_and_user_files_are_preserved(qgap):
    qgap(*RUN_COMMAND)
    user_files = ["notes.md", "regret-user.png", ".film.download.part", ".lock", "user/summary.csv"]
    for name in user_files:
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("user data")
    qgap(*RUN_COMMAND, text=TWO_MDPS_TOML)
    qgap("run", "e.toml", "--out", "new", text=TWO_MDPS_TOML)
    actual, expected = (
        {name for name in read_files(path) if not name.startswith("checkpoints")}
        for path in ("out", "new")
    )
    assert actual == expected | set(user_files)
    assert {read_files()[name] for name in user_files} == {b"user data"}


@pytest.mark.parametrize(
    ("arguments", "result_name"), [(PAPER_COMMAND, "scale-1.nc"), (RUN_COMMAND, "result.nc")]
)
@pytest.mark.extended
def test_legacy_directory_is_extended_and_its_files_are_backed_up(qgap, arguments, result_name):
    qgap(*arguments)
    convert_to_legacy_layout()
    add_variable(f"out/{result_name}")
    Path("out/summary.csv").write_text("edited")
    Path("out/notes.md").write_text("user data")
    before = read_files()
    for _ in range(2):
        qgap(*arguments, text=TWO_MDPS_TOML)
    after = read_files()
    assert {before[name] for name in before if "checkpoints" not in name} <= set(after.values())
    assert after["from-0.1.0/summary.csv"] == b"edited" != after["summary.csv"]
    assert after["notes.md"] == b"user data" and "summary.md" not in after


def test_directory_is_usable_after_a_kill_between_any_two_writes(tmp_path, monkeypatch):
    def write_outputs(path, files):
        with OutputDirectory.open(path) as directory:
            directory.reserve_outputs("one experiment", ["*.txt"])
            directory.write_files(files)
            directory.remove_stale_files()

    def take_snapshot(path):
        """Copy the state that a kill at this point would leave."""
        snapshots.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(snapshots))))

    snapshots = []
    write_outputs(tmp_path / "out", {"a.txt": b"1", "b.txt": b"1"})
    with monkeypatch.context() as patch:
        patch.setattr(atomic_io, "fsync_file", take_snapshot)
        write_outputs(tmp_path / "out", {"a.txt": b"2", "c.txt": b"2"})
    assert len(snapshots) >= 5
    for path in snapshots:
        with (path / output_directory.MANIFEST_FILENAME).open("a") as manifest:
            manifest.write('\n{"file": "a.t')
        for _ in range(2):
            write_outputs(path, {"a.txt": b"3"})
        assert read_files(path).keys() == {"a.txt", output_directory.MANIFEST_FILENAME}


def test_file_edited_during_the_run_is_not_replaced(tmp_path):
    with OutputDirectory.open(tmp_path) as directory:
        directory.reserve_outputs("one experiment", ["a.txt"])
        (tmp_path / "a.txt").write_text("user data")
        with pytest.raises(ValueError, match="would be lost"):
            directory.write_files({"a.txt": b"new"})
    assert (tmp_path / "a.txt").read_text() == "user data"
