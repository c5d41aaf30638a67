"""Unfinished runs can be read, watched and shortened, and nothing that they computed is lost."""

import functools
import gc
import itertools
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import ROOT, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.cli import run as cli_run
from qgap_jax.cli.job_execution import CommandOptions
from qgap_jax.cli.report import get_default_report_path
from qgap_jax.runner import callback, interrupted_run, scheduler, worker
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.resume import checkpoint_archive, checkpoint_directory
from qgap_jax.runner.resume.checkpoint import CheckpointManager
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils import locking

DATA_DIRECTORY = ROOT / "tests" / "data"
AGENTS = [qg.UCBHoeffding(), qg.AMB()]
ARGUMENTS = (AGENTS, get_small_mdp(), 1000, 6)
CHUNK_EPISODES = 105


class FixedCallSize:
    """Replaces the measured speeds of kernels, so that a call runs `CHUNK_EPISODES` of 6 lanes."""

    def get(self, executable, default):
        return 6 * CHUNK_EPISODES

    def __setitem__(self, executable, episode_count):
        pass


@pytest.fixture(autouse=True)
def use_fixed_chunks(monkeypatch):
    monkeypatch.setattr(worker, "_lane_episodes_per_call", FixedCallSize())
    monkeypatch.setattr(scheduler, "_LOCAL_CHUNK_SECONDS", 0)


@pytest.fixture(scope="module")
def expected():
    return run_on_cpu(*ARGUMENTS)


@pytest.fixture
def interrupt(monkeypatch):
    """Return a function that calls `function`, and interrupts it after `chunk_count` chunks."""

    def call_and_interrupt(chunk_count, function, *arguments, **options):
        record_chunk_result = RunState.record_chunk_result
        counter = itertools.count(1)

        def record_and_interrupt(*arguments):
            episode_count = record_chunk_result(*arguments)
            if next(counter) == chunk_count:
                raise KeyboardInterrupt
            return episode_count

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RunState, "record_chunk_result", record_and_interrupt)
            function(*arguments, **options)

    return call_and_interrupt


@pytest.fixture
def interrupted_directory(tmp_path, interrupt):
    """A checkpoint in which the first agent has 420 of 1,000 episodes, and the second 315."""
    interrupt(7, run_on_cpu, *ARGUMENTS, checkpoint=tmp_path / "run", workers=1)
    return tmp_path / "run"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_is_prefix(partial, result):
    """Assert that each lane has the curve of `result` up to its count, and NaN afterwards."""
    regret = result.regret.sel(agent=partial.agent, seed=partial.seed)
    regret = regret.sel(episode=slice(partial.completed_episodes.max()))
    xr.testing.assert_equal(
        partial.regret, regret.where(regret.episode <= partial.completed_episodes)
    )


def test_load_gives_each_lane_as_far_as_it_got(interrupted_directory, expected):
    files = read_files(interrupted_directory)
    partial = qg.load(interrupted_directory)
    assert partial.completed_episodes.values.tolist() == [[[420] * 6], [[315] * 6]]
    assert_is_prefix(partial, expected)
    other_variables = partial.drop_vars(["regret", "episode", "completed_episodes"])
    assert other_variables.identical(expected.drop_vars(["regret", "episode", "visits"]))
    assert qg.load(interrupted_directory / "checkpoint-00000001.npz").identical(partial)
    assert qg.get_interrupted_result().identical(partial)
    assert read_files(interrupted_directory) == files
    qg.save(partial, interrupted_directory / "partial.nc")
    assert qg.load(interrupted_directory / "partial.nc").identical(partial)


@pytest.mark.parametrize("agents", [AGENTS[:1], AGENTS], ids=["one family", "two families"])
def test_load_ignores_records_that_are_ahead_of_the_stored_state(tmp_path, expected, agents):
    """A worker may extend a curve while the checkpoint is being written."""
    run_on_cpu(agents, *ARGUMENTS[1:], checkpoint=tmp_path)
    (path,) = tmp_path.glob("checkpoint-*")
    counts = [1000, 1000, 105, 105, 999, 1000]
    np.savez(path, **dict(np.load(path)) | {"0/done": np.array(counts)})
    partial = qg.load(tmp_path)
    assert partial.completed_episodes[0, 0].values.tolist() == counts
    assert_is_prefix(partial, expected)


def test_a_finished_checkpoint_gives_the_result(tmp_path):
    mdp = qg.load_mdp(ROOT / "experiments" / "machine.csv", horizon=3, initial="new")
    agent = qg.UCBHoeffding(failure_probability=0.1)
    result = run_on_cpu(agent, mdp, 123, [7, 2], checkpoint=tmp_path, record=["visits", "switches"])
    loaded = qg.load(tmp_path)
    assert (loaded.completed_episodes == 123).all()
    assert loaded.drop_vars("completed_episodes").identical(result)


def test_statistics_use_the_episodes_of_the_compared_lanes(interrupted_directory, expected):
    partial = qg.load(interrupted_directory)
    shared = expected.sel(episode=slice(310))
    for function in (qg.summary, qg.compare, qg.rank, qg.tidy):
        pd.testing.assert_frame_equal(function(partial), function(shared))
    assert qg.intervals(partial).identical(qg.intervals(shared))
    assert qg.combine([partial.isel(seed=[0, 1]), shared]).regret.equals(shared.regret)
    first_agent = qg.summary(partial.sel(agent="ucb-hoeffding")).iloc[0]
    assert first_agent["episodes"] == 420
    assert first_agent["median"] == np.median(expected.regret[0].sel(episode=420))
    for episodes in (400, slice(400, None)):  # the slower agent must not be dropped silently
        with pytest.raises(ValueError, match="completed_episodes=315"):
            qg.summary(partial.sel(episode=episodes))


def test_lanes_that_have_not_started_are_omitted(tmp_path, interrupt):
    interrupt(1, run_on_cpu, *ARGUMENTS, checkpoint=tmp_path, workers=1)
    partial = qg.load(tmp_path)
    assert partial.completed_episodes.max(["instance", "seed"]).values.tolist() == [105, 0]
    assert qg.summary(partial)[["agent", "episodes"]].values.tolist() == [["ucb-hoeffding", 100]]
    with pytest.raises(ValueError, match="0 for every lane"):
        qg.summary(partial.sel(agent="amb"))


@pytest.mark.extended
def test_all_lanes_advance_together(tmp_path, interrupt):
    agents = [*AGENTS, qg.ULCBHoeffding(), qg.RefinedAMB(), qg.UCBHoeffding(form="remaining")]
    interrupt(5, run_on_cpu, agents, *ARGUMENTS[1:], checkpoint=tmp_path, workers=1)
    assert (qg.load(tmp_path).completed_episodes == CHUNK_EPISODES).all()


def test_load_reads_a_locked_directory_while_its_files_are_recycled(
    tmp_path, monkeypatch, expected
):
    """The reader opens a checkpoint, and is then suspended until the run has overwritten it."""
    read_array = checkpoint_archive._read_array
    is_suspended = threading.Event()
    may_continue = threading.Event()
    loaded = []
    reader = threading.Thread(target=lambda: loaded.append(qg.load(tmp_path)), daemon=True)

    def read_array_late(archive, member):
        if member.filename != "header.npy":
            is_suspended.set()
            assert may_continue.wait(60)
        return read_array(archive, member)

    def save_and_read(manager):
        manager.save()
        if (tmp_path / "checkpoint-00000001.npz").exists() and not is_suspended.is_set():
            reader.start()
            assert is_suspended.wait(60)
        if (tmp_path / "checkpoint-00000004.npz").exists():
            may_continue.set()
            reader.join()

    unbuffered_reader = functools.partial(checkpoint_archive._ErrorRecordingReader, buffer_size=1)
    monkeypatch.setattr(checkpoint_archive, "_ErrorRecordingReader", unbuffered_reader)
    monkeypatch.setattr(checkpoint_archive, "_read_array", read_array_late)
    monkeypatch.setattr(CheckpointManager, "save_if_due", save_and_read)
    assert run_on_cpu(*ARGUMENTS, checkpoint=tmp_path, workers=1).identical(expected)
    assert (loaded[0].completed_episodes == 2 * CHUNK_EPISODES).all()
    assert_is_prefix(loaded[0], expected)


def test_the_checksum_of_a_large_array_is_verified(tmp_path):
    """`zipfile` stops verifying checksums after a seek outside its buffer."""
    path = tmp_path / "checkpoint.npz"
    checkpoint_archive.write_archive(path, {"experiment": {}}, [("curve", [np.zeros(100_000)])])
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] = 1
    path.write_bytes(contents)
    with pytest.raises(checkpoint_archive.DamagedCheckpointError, match="CRC"):
        checkpoint_archive.read_archive(path)


def test_load_skips_a_damaged_checkpoint_and_reports_an_empty_directory(tmp_path):
    with pytest.raises(ValueError, match="no checkpoint and no result"):
        qg.load(tmp_path)
    for episodes in (100, 200):
        run_on_cpu(AGENTS, get_small_mdp(), episodes, 6, checkpoint=tmp_path)
    (tmp_path / "checkpoint-00000002.npz").write_bytes(b"")
    with pytest.raises(ValueError, match="Pass its directory"):
        qg.load(tmp_path / "checkpoint-00000002.npz")
    with pytest.warns(UserWarning, match="damaged"):
        assert (qg.load(tmp_path).completed_episodes == 100).all()


@pytest.mark.filterwarnings("ignore:.*but not visits")
@pytest.mark.parametrize(
    ("episodes", "seeds", "episode_count", "has_visits"),
    [
        (300, range(6), 0, False),
        (200, [4, 1], 0, False),
        (400, range(6), 6 * (400 - 315), False),
        (420, [5, 0], 2 * (420 - 315), True),
        (315, range(6), 12 * 315, True),  # episode 315 was not recorded
        (1000, [3], 2000 - 420 - 315, True),
    ],
)
def test_a_smaller_request_loses_nothing(
    interrupted_directory, expected, episode_counts, episodes, seeds, episode_count, has_visits
):
    arguments = (AGENTS, get_small_mdp(), episodes, seeds)
    fresh_result = run_on_cpu(*arguments, record=["visits" if has_visits else "regret"])
    stored = qg.load(interrupted_directory)
    episode_counts.clear()
    assert run_on_cpu(*arguments, checkpoint=interrupted_directory).identical(fresh_result)
    assert sum(episode_counts) == episode_count

    partial = qg.load(interrupted_directory).sel(seed=stored.seed)
    assert (partial.completed_episodes >= stored.completed_episodes).all()
    assert_is_prefix(partial, expected)
    episode_counts.clear()
    assert run_on_cpu(*ARGUMENTS, checkpoint=interrupted_directory).identical(expected)
    assert sum(episode_counts) == (1000 - partial.completed_episodes).sum()
    assert checkpoint_directory.read_newest_header(interrupted_directory)["left_out"] == []


def test_a_shorter_request_warns_about_its_tables(tmp_path):
    options = {"checkpoint": tmp_path, "record": ["visits", "policy"]}
    run_on_cpu(AGENTS[0], get_small_mdp(), 200, 6, **options)
    with pytest.warns(UserWarning, match="episodes=100.*not visits, policy"):
        result = run_on_cpu(AGENTS[0], get_small_mdp(), 100, 6, **options)
    assert not {"visits", "policy", "policy_value"} & set(result)


def test_the_callback_gets_independent_partial_results(monkeypatch, expected):
    monkeypatch.setattr(callback, "_INTERVAL_SECONDS", 0)
    results = []
    assert run_on_cpu(*ARGUMENTS, callback=results.append, workers=1).identical(expected)
    totals = [result.completed_episodes.sum().item() for result in results]
    assert totals[0] == 6 * CHUNK_EPISODES and totals == sorted(totals)
    for result in results[::7]:
        assert_is_prefix(result, expected)
    assert qg.summary(results[2])["episodes"].tolist() == [100, 100]
    assert (
        results[4].regret[1, 0, 0, -1].isnull()
        and results[4].regret[0, 0, [4, 1], -1].notnull().all()
    )
    results[6].regret[:] = 0  # does not modify other partial results
    assert_is_prefix(results[8], expected)
    assert results[-1].drop_vars("completed_episodes").identical(expected.drop_vars("visits"))
    with pytest.raises(TypeError, match="callback must be callable, not list"):
        run_on_cpu(*ARGUMENTS, callback=results)


def test_the_callback_cannot_modify_the_result(expected):
    def normalize_regret(partial):
        partial["regret"] /= partial.episode

    assert run_on_cpu(*ARGUMENTS, callback=normalize_regret).identical(expected)


def test_an_error_in_the_last_callback_loses_no_episode(expected, episode_counts):
    with pytest.raises(ZeroDivisionError, match="get_interrupted_result"):
        run_on_cpu(*ARGUMENTS, callback=lambda partial: 1 / (1000 - partial.episode[-1].item()))
    episode_counts.clear()
    assert run_on_cpu(*ARGUMENTS).identical(expected) and not episode_counts


def test_an_error_in_the_callback_stops_the_run_and_saves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(callback, "_INTERVAL_SECONDS", 0)
    with pytest.raises(ZeroDivisionError):
        run_on_cpu(*ARGUMENTS, callback=lambda _: 1 / 0, checkpoint=tmp_path, workers=1)
    assert qg.load(tmp_path).completed_episodes.max() == CHUNK_EPISODES


def test_an_interrupted_run_continues_without_a_checkpoint(interrupt, expected, episode_counts):
    results = []
    interrupt(19, run_on_cpu, *ARGUMENTS, callback=results.append, workers=1)
    assert results[-1].identical(qg.get_interrupted_result())
    assert results[-1].completed_episodes[:, 0, 0].values.tolist() == [1000, 945]
    other_result = run_on_cpu(AGENTS, qg.random_mdp(3, 4, 3, seed=1), 1000, 6)
    assert not np.array_equal(other_result.regret[0], expected.regret[0])
    episode_counts.clear()
    assert run_on_cpu(*ARGUMENTS).identical(expected)
    assert sum(episode_counts) == 6 * 55
    with pytest.raises(ValueError, match="no interrupted run"):
        qg.get_interrupted_result()


def test_an_interrupted_run_continues_into_a_checkpoint(
    tmp_path, interrupt, expected, episode_counts
):
    interrupt(19, run_on_cpu, *ARGUMENTS, workers=1)
    (tmp_path / "file").touch()
    with pytest.raises((OSError, ValueError)):
        run_on_cpu(*ARGUMENTS, checkpoint=tmp_path / "file")
    episode_counts.clear()
    assert run_on_cpu(*ARGUMENTS, checkpoint=tmp_path / "run").identical(expected)
    assert sum(episode_counts) == 6 * (1000 + 55)  # the finished lanes have discarded their states
    assert qg.load(tmp_path / "run").drop_vars("completed_episodes").identical(expected)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_an_interrupt_while_a_run_is_continued_keeps_its_curves(
    tmp_path, monkeypatch, interrupt, expected, episode_counts, has_checkpoint
):
    options = {"checkpoint": tmp_path if has_checkpoint else None}
    interrupt(7, run_on_cpu, *ARGUMENTS, workers=1)
    partial = qg.get_interrupted_result()
    schedule_lanes = RunState.schedule_lanes

    def schedule_and_interrupt(*arguments):
        schedule_lanes(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunState, "schedule_lanes", schedule_and_interrupt)
        run_on_cpu(*ARGUMENTS, **options)
    assert qg.get_interrupted_result().identical(partial)
    assert run_on_cpu(*ARGUMENTS, **options).identical(expected)


@pytest.mark.slow
def test_an_interrupted_run_is_not_continued_with_other_code(interrupt):
    scale = 1.0

    class ScaledAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            return scale * super().learn(entry, visit, step)

    arguments = (ScaledAgent(c=0.1), *ARGUMENTS[1:])
    expected_result = run_on_cpu(*arguments)
    scale = 0.5
    interrupt(2, run_on_cpu, *arguments, workers=1)
    scale = 1.0
    assert run_on_cpu(*arguments).identical(expected_result)


def test_the_states_of_an_interrupted_run_with_a_checkpoint_are_released(interrupted_directory):
    gc.collect()
    plan = interrupted_run._retained_run.builder.plan
    assert not any(isinstance(x, RunState) for x in gc.get_referrers(plan))


@pytest.mark.slow
@pytest.mark.notebook
def test_an_interrupted_notebook_cell_keeps_its_progress(tmp_path, monkeypatch):
    """The kernel is interrupted as by its stop button, as soon as the live plot is updated."""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    page = (ROOT / "docs" / "long-runs.md").read_text()
    live_plot = page.split("## Live plots")[1].split("```py\n")[1].split("```")[0]
    sources = [
        "import qgap_jax as qg\nagents, mdp = qg.UCBHoeffding(), qg.random_mdp(3, 4, 3)",
        live_plot.replace("10**8", "10**12"),
        "first = qg.get_interrupted_result()",
        live_plot.replace("10**8", "10**12"),
        """second = qg.get_interrupted_result()
assert (second.completed_episodes > first.completed_episodes).all()
expected = qg.run(agents, mdp, 1000).regret
assert first.regret.sel(episode=slice(1000)).equals(expected)""",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in sources])
    interrupted_cells = []

    class InterruptingClient(nbclient.NotebookClient):
        def process_message(self, message, cell, cell_index):
            if message["msg_type"] == "update_display_data" and cell_index not in interrupted_cells:
                interrupted_cells.append(cell_index)
                self.km.provisioner.process.send_signal(signal.SIGINT)
            return super().process_message(message, cell, cell_index)

    InterruptingClient(notebook, timeout=120, allow_error_names=["KeyboardInterrupt"]).execute(
        cwd=tmp_path
    )
    assert interrupted_cells == [1, 3]
    outputs = notebook.cells[1].outputs
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    (error,) = [output for output in outputs if output.output_type == "error"]
    assert "get_interrupted_result" in error.traceback[-1]


def test_old_checkpoints_give_their_curves_and_visits(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "v2" / "stored.tar.xz", tmp_path, filter="data")
    for directory, result_path in [
        (DATA_DIRECTORY / "v1" / "checkpoints", DATA_DIRECTORY / "v1" / "result.nc"),
        (tmp_path / "probed", tmp_path / "probed" / "result.nc"),
    ]:
        loaded = qg.load(directory)
        result = qg.load(result_path)
        for name in result.data_vars:
            if name == "visits" or "episode" in result[name].dims:
                xr.testing.assert_equal(loaded[name], result[name])
        assert loaded.attrs["ties"] == "first"
        pd.testing.assert_frame_equal(qg.summary(loaded), qg.summary(result))
        with pytest.raises(ValueError, match="resume that run"):
            qg.mdp_of(loaded)
    loaded = qg.load(tmp_path / "paper-output").drop_vars("completed_episodes")
    assert loaded.identical(qg.load(tmp_path / "paper-output" / "scale-1.nc"))


def test_a_shorter_request_verifies_the_curves_of_an_old_checkpoint(tmp_path):
    shutil.copytree(DATA_DIRECTORY / "v1" / "plain", tmp_path, dirs_exist_ok=True)
    arguments = (qg.UCBHoeffding(c=0.2), get_small_mdp(), 200, [1])
    result = run_on_cpu(*arguments, record=["regret"], checkpoint=tmp_path)
    np.testing.assert_allclose(result.regret, run_on_cpu(*arguments, ties="first").regret)
    (path,) = tmp_path.glob("checkpoint-*")
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"0/curve/regret": arrays["0/curve/regret"] + 1})
    with pytest.raises(ValueError, match="different values of regret"):
        run_on_cpu(*arguments, record=["regret"], checkpoint=tmp_path)


@pytest.mark.slow
def test_load_imports_no_jax(interrupted_directory):
    code = "import sys, qgap_jax; qgap_jax.load(sys.argv[1]); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, interrupted_directory], check=True)


def run_experiment(episodes, seeds=6, c=(0.5,)):
    """Do what `qgap run e.toml --out out` does, but let `KeyboardInterrupt` propagate."""
    Path("e.toml").write_text(
        f"episodes = {episodes}\nseeds = {seeds}\n"
        'mdp = {kind = "random", horizon = 3, states = 4, actions = 3}\n'
        f'agents = [{{name = "ucb-hoeffding", c = {list(c)}}}]'
    )
    options = CommandOptions(ExecutionOptions(device="cpu", workers=1, progress=False))
    cli_run.run_experiment(Path("e.toml"), Path("out"), options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*but not visits")
def test_an_output_directory_gives_the_progress_of_its_experiment(
    tmp_path, monkeypatch, interrupt, episode_counts
):
    monkeypatch.chdir(tmp_path)
    result = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=[0.5, 1]), get_small_mdp(), 500, 6)
    run_experiment(500)
    interrupt(2, run_experiment, 500, c=[0.5, 1])
    partial = qg.load("out")
    assert partial.completed_episodes[:, 0, 0].values.tolist() == [500, 210]
    assert_is_prefix(partial, result)
    run_experiment(500, c=[0.5, 1])
    assert qg.load("out").drop_vars("completed_episodes").equals(result)
    run_experiment(500)  # removes the only agent of the checkpoint's last run
    assert qg.load("out").c.values.tolist() == [0.5]

    episode_counts.clear()
    run_experiment(200, seeds=3, c=[0.5, 1])
    shorter = result.regret.sel(episode=slice(200), seed=[0, 1, 2])
    assert qg.load("out/result.nc").regret.equals(shorter)
    shutil.rmtree("out/checkpoints")
    run_experiment(500, c=[0.5, 1])
    assert qg.load("out/result.nc").equals(result) and not sum(episode_counts)


@pytest.mark.slow
def test_qgap_report_reads_a_locked_checkpoint_directory(interrupted_directory, qgap, expected):
    with locking.lock_directory(interrupted_directory):
        files = read_files(interrupted_directory)
        output = qgap("report", "run")
        assert read_files(interrupted_directory) == files
    assert "its lanes have 315 to 420 of 1,000 episodes" in output
    summary = pd.read_csv("run-report/summary.csv")
    assert summary["episodes"].tolist() == [310, 310]
    np.testing.assert_allclose(
        summary["median"], np.median(expected.regret.sel(episode=310), (1, 2))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The report omits")
def test_qgap_report_follows_a_directory_with_several_mdps(qgap, interrupt):
    Path("out/checkpoints/H2-S4-A3").mkdir(parents=True)
    options = {"checkpoint": "out/checkpoints/H3-S4-A3", "workers": 1}
    interrupt(2, run_on_cpu, AGENTS[0], *ARGUMENTS[1:], **options)
    assert list(qg.load("out")) == ["H3-S4-A3"]
    qgap("report", "out")
    run_on_cpu(AGENTS[0], qg.random_mdp(2, 4, 3), 1000, 6, checkpoint="out/checkpoints/H2-S4-A3")
    assert "out (H3-S4-A3) is unfinished: its lanes have 210 of" in qgap("report", "out")
    assert pd.read_csv("out-report/summary.csv")["episodes"].tolist() == [1000, 210]


def test_the_default_report_directory_is_outside_the_run(tmp_path, monkeypatch):
    directory = tmp_path / "c=0.1"
    directory.mkdir()
    monkeypatch.chdir(directory)
    for path in (directory, Path(".")):
        assert get_default_report_path([path]) == tmp_path / "c=0.1-report"


@pytest.mark.parametrize("name", ["x.csv", "x.CSV", "x.npz", "x.json", "x.csv.gz"])
def test_save_rejects_the_suffix_of_another_format(tmp_path, expected, name):
    with pytest.raises(ValueError, match=r"suffix \.nc.*tidy\(result\)\.to_csv"):
        qg.save(expected, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_save_accepts_other_names(tmp_path, expected):
    qg.save(expected, tmp_path / "c=0.1")
    assert qg.load(tmp_path / "c=0.1").identical(expected)
