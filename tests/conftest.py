import shutil
import signal

import jax
import matplotlib
import pytest
from emulated_device import EmulatedDevice
from helpers import EXPERIMENT_TOML
from hypothesis import settings
from typer.testing import CliRunner

from qgap_jax.cli.app import app
from qgap_jax.runner import interrupted_run
from qgap_jax.runner.run_state import RunState

matplotlib.use("Agg")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for background jobs
jax.config.update("jax_num_cpu_devices", 3)  # to emulate several GPUs
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def fake_gpus(monkeypatch):
    """Emulate three GPUs on the host for `device="gpu"`, and return their devices."""
    if not shutil.which("g++"):
        pytest.skip("g++ is missing")
    monkeypatch.setattr("qgap_jax.utils.devices.list_gpus", lambda: jax.devices("cpu"))
    emulated_devices = [EmulatedDevice() for _ in range(3)]
    monkeypatch.setattr(
        "qgap_jax.backends.cuda.driver.get_worker_device", lambda i: emulated_devices[i % 3]
    )
    monkeypatch.setattr("qgap_jax.backends.cuda.backend._SELF_CHECK_STEPS", 200)
    return emulated_devices


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture(autouse=True)
def discard_interrupted_run():
    """Prevent a test from continuing a run that an earlier test has interrupted."""
    interrupted_run._retained_run = None


@pytest.fixture
def episode_counts(monkeypatch):
    """Return a list that gets the number of episodes of each chunk, summed over its lanes."""
    counts = []
    record_chunk_result = RunState.record_chunk_result

    def record_and_count(*arguments):
        episode_count = record_chunk_result(*arguments)
        counts.append(episode_count)
        return episode_count

    monkeypatch.setattr(RunState, "record_chunk_result", record_and_count)
    return counts


@pytest.fixture
def qgap(tmp_path, monkeypatch):
    """Return a function that runs `qgap` in-process, with `text` as e.toml, for its output."""
    monkeypatch.chdir(tmp_path)

    def run_qgap(*arguments, text=EXPERIMENT_TOML):
        (tmp_path / "e.toml").write_text(text)
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run_qgap
