"""A GPU that fails its self-check, or cannot run the kernel, never changes a result."""

import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from emulated_device import EmulatedDevice, needs_compiler
from helpers import ROOT, SMALL_BONUS_AGENTS, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.cuda import driver
from qgap_jax.compiler.cuda import layout
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan
from qgap_jax.utils import devices

ARGUMENTS = SMALL_BONUS_AGENTS[2], get_small_mdp(3), 100, 5


def assert_matches_cpu(result, backend):
    cpu = run_on_cpu(*ARGUMENTS)
    assert result.attrs["backend"] == backend
    np.testing.assert_array_equal(result.visits, cpu.visits)
    np.testing.assert_allclose(result.regret, cpu.regret, atol=1e-9)


class MiscompilingDevice(EmulatedDevice):
    def compile_kernel(self, source_code):
        assert " sqrt(" in source_code
        return super().compile_kernel(source_code.replace(" sqrt(", " 1.000000000000001 * sqrt("))


class MissingCompilerDevice(EmulatedDevice):
    def compile_kernel(self, source_code):
        raise OSError("no such\nlibrary")


class LaunchFailureDevice(EmulatedDevice):
    def launch_kernel(self, *arguments):
        raise RuntimeError("too many resources")


class OutOfMemoryDevice(EmulatedDevice):
    """Has enough memory for the self-check, but not for the run."""

    def allocate_memory(self, size):
        if len(self.launches) >= 3:
            raise RuntimeError("out of memory")
        return super().allocate_memory(size)


@pytest.mark.parametrize(
    ("device_class", "reason"),
    [
        (MiscompilingDevice, "its CUDA and CPU kernels computed different values of agent/entries"),
        (MissingCompilerDevice, "failed to compile or launch: no such library$"),
        (LaunchFailureDevice, "failed to compile or launch: too many resources$"),
        (OutOfMemoryDevice, "out of memory$"),
    ],
)
@pytest.mark.extended
def test_device_failure_warns_once_and_uses_portable_backend(fake_gpus, device_class, reason):
    fake_gpus[:] = [device_class()] * 3
    pattern = f"^Agent 'refined-amb' uses the slower backend 'portable': .*{reason}"
    with pytest.warns(match=pattern) as caught_warnings:
        result = run_on_cpu(*ARGUMENTS, device="gpu")
    assert len(caught_warnings) == 1
    assert_matches_cpu(result, "portable")


@pytest.mark.extended
def test_self_check_on_emulated_device_detects_a_missing_barrier(fake_gpus):
    class MissingBarrierDevice(EmulatedDevice):
        def compile_kernel(self, source_code):
            return super().compile_kernel(
                re.sub(r"__syncwarp\S+(?=\s+return is_enabled)", "", source_code)
            )

    fake_gpus[:] = [MissingBarrierDevice()] * 3
    with pytest.warns(match="computed different values"):
        run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 1, 1, device="gpu")


@pytest.mark.extended
def test_warning_names_a_missing_cuda_library(fake_gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(driver, "get_worker_device", driver.CUDADevice)
    with pytest.warns(match="cuda.bindings.*install the cuda12 or cuda13 extra"):
        assert_matches_cpu(run_on_cpu(*ARGUMENTS, device="gpu"), "portable")


def test_self_check_runs_once_per_kernel_and_device(fake_gpus):
    launches = []
    for _ in range(2):
        run_on_cpu(SMALL_BONUS_AGENTS[2], get_small_mdp(), 1, 1, device="gpu")
        launches.append(len(fake_gpus[0].launches) - sum(launches))
    assert launches == [3 + 2, 2]


def test_unsupported_agent_uses_portable_backend(fake_gpus):
    class DigammaAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            return jax.scipy.special.digamma(visit.count) / 9

    with pytest.warns(match="'portable': .*digamma"):
        result = run_on_cpu(DigammaAgent(), get_small_mdp(), 5, 1, device="gpu")
    assert result.attrs["backend"] == "portable"
    assert not fake_gpus[0].launches


def test_counts_switch_to_64_bits_before_they_overflow(fake_gpus):
    """The lane has completed almost 2^32 episodes, all with the only state and action."""
    mdp = qg.MDP(np.ones((2, 1, 1)), np.ones((2, 1, 1, 1)))
    completed_episodes = layout.MAX_UINT32_COUNT - 5
    plan = make_plan(Job(qg.UCBHoeffding(), mdp, 10, 1), "gpu")
    (family_plan,) = plan.family_plans
    lane_inputs = plan.make_lane_inputs(family_plan, np.arange(1))
    state = family_plan.executable.load(lane_inputs).get_state()
    state["visits"][...] = completed_episodes
    for episodes in (5, 5, 5):
        lane_batch = family_plan.executable.load(lane_inputs, state)
        lane_batch.run_episodes(completed_episodes, [], completed_episodes + episodes)
        state = lane_batch.get_state()
        completed_episodes += episodes
        assert (state["visits"] == completed_episodes).all() and lane_batch.fallback_reason is None


@needs_compiler
@pytest.mark.skipif(bool(devices.list_gpus()), reason="the real driver would be found first")
@pytest.mark.extended
def test_mock_driver_receives_valid_calls_and_frees_all_memory():
    pytest.importorskip("cuda.core")
    script = [sys.executable, ROOT / "tests" / "mock_driver.py"]
    process = subprocess.run(script, capture_output=True, text=True, timeout=120)
    assert process.stdout == "cuda True 0 not freed\n", process.stderr
    assert "Error" not in process.stderr, process.stderr


def install_emulated_device(device_class):
    """In a worker process: emulate a GPU, and run the exported JAX functions on the CPU."""
    device = device_class()
    devices.list_gpus = lambda: jax.devices("cpu")
    driver.get_worker_device = lambda worker: device


@needs_compiler
@pytest.mark.slow
def test_remote_worker_uses_its_gpu_or_reports_the_fallback(monkeypatch):
    export = AOTFunction.export
    monkeypatch.setattr(AOTFunction, "export", lambda self, platform: export(self, "cpu"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(install_emulated_device, EmulatedDevice).result()
        assert_matches_cpu(run_on_cpu(*ARGUMENTS, device="gpu", executor=pool), "cuda")
        pool.submit(install_emulated_device, LaunchFailureDevice).result()
        with pytest.warns(match="'portable': .*too many resources"):
            assert_matches_cpu(run_on_cpu(*ARGUMENTS, device="gpu", executor=pool), "portable")
