"""In a program on a GPU, `Lane.run_episodes` runs the CUDA kernel, with the CPU's results."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHAPE, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.runner import episode_loop, kernel_callback, kernel_dispatch
from qgap_jax.utils import devices, resources

AGENT = qg.UCBHoeffding(c=0.2)
EPISODES = 150

needs_gpu = pytest.mark.skipif(not devices.list_gpus(), reason="there is no GPU")


class UserAgent(qg.UCBHoeffding):
    pass


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def emulated_gpus(fake_gpus, monkeypatch):
    """Treat the default device as a GPU, which is used for 6 or more lanes."""
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(kernel_callback, "_GPU_PLATFORM", "cpu")
    monkeypatch.setattr(kernel_dispatch, "_MIN_GPU_LANES_PER_CORE", 3)
    monkeypatch.setattr(resources, "count_cores", lambda: 2)
    monkeypatch.setattr(episode_loop, "_jitted_loops", weakref.WeakKeyDictionary())
    return fake_gpus


@pytest.fixture
def gpu_lane_counts(monkeypatch):
    """Return a list that gets the number of lanes of each CUDA launch of `EPISODES` episodes."""
    counts = []
    run_episodes = DeviceBuffers.run_episodes

    def run_and_count(self, start_episode, sync_episodes):
        totals = run_episodes(self, start_episode, sync_episodes)
        if list(sync_episodes) == [start_episode + EPISODES]:
            counts.append(totals["regret"].size)
        return totals

    monkeypatch.setattr(DeviceBuffers, "run_episodes", run_and_count)
    return counts


def make_run_function(agent=AGENT):
    """Return a jitted function of each lane's seed, episode count and initial visit count."""
    lane = qg.Lane(agent, get_small_mdp())

    def run_lane(seed, episode_count, visit_count):
        state = lane.init(seed)
        return lane.run_episodes(state._replace(visits=state.visits + visit_count), episode_count)

    return jax.jit(jax.vmap(run_lane, (0, 0, None)))


def get_expected_visits(seed_count, agent=AGENT):
    return run_on_cpu(agent, get_small_mdp(), EPISODES, seed_count).visits.values[0, 0]


def test_many_lanes_run_on_all_gpus_and_few_on_the_cpu(emulated_gpus, gpu_lane_counts):
    run_lanes = functools.partial(make_run_function(), jnp.arange(9))
    expected = get_expected_visits(9)
    np.testing.assert_array_equal(run_lanes(np.full(9, EPISODES), 0.0).visits, expected)
    assert gpu_lane_counts == [3, 3, 3]
    assert all(device.launches for device in emulated_gpus)

    gpu_lane_counts.clear()
    is_long = np.arange(9) % 2 == 0
    state = run_lanes(np.where(is_long, EPISODES, 1), 0.0)
    np.testing.assert_array_equal(state.visits[is_long], expected[is_long])
    assert not gpu_lane_counts

    for visit_count in [0.5, 2.0**32 - 3]:  # which the CUDA kernel cannot store
        visits = run_lanes(np.full(9, EPISODES), visit_count).visits - visit_count
        np.testing.assert_array_equal(visits.sum(axis=(2, 3)), np.full((9, SHAPE[0]), EPISODES))
    assert not gpu_lane_counts


@pytest.mark.slow
def test_planning_agent_runs_on_the_gpu_if_its_counts_fit(emulated_gpus, gpu_lane_counts):
    agent = qg.UCBVI(c=0.2, pooled=True)
    lane = qg.Lane(agent, get_small_mdp())

    def run_lane(seed, extra_count):
        state = lane.init(seed)
        tables = state.agent._replace(pooled_visits=state.agent.pooled_visits + extra_count)
        return lane.run_episodes(state._replace(agent=tables), EPISODES)

    run_lanes = functools.partial(jax.jit(jax.vmap(run_lane, (0, None))), jnp.arange(6))
    np.testing.assert_array_equal(run_lanes(0.0).visits, get_expected_visits(6, agent))
    assert gpu_lane_counts == [2, 2, 2]

    gpu_lane_counts.clear()
    for extra_count in [0.5, 2.0**32 - 2 * EPISODES]:  # a pooled count can grow by H per episode
        counts = run_lanes(extra_count).agent.pooled_visits - extra_count
        np.testing.assert_array_equal(counts.sum(axis=(1, 2, 3)), SHAPE[0] * EPISODES)
    assert not gpu_lane_counts


def test_a_program_on_the_cpu_uses_no_gpu(emulated_gpus, monkeypatch):
    monkeypatch.setattr(kernel_callback, "_GPU_PLATFORM", "cuda")
    with jax.default_device(devices.get_cpu_device()):
        state = make_run_function()(jnp.arange(9), np.full(9, EPISODES), 0.0)
    np.testing.assert_array_equal(state.visits, get_expected_visits(9))
    assert not any(device.launches for device in emulated_gpus)


def test_a_gpu_failure_warns_and_uses_the_cpu_kernel(emulated_gpus, monkeypatch):
    def fail_to_import(worker):
        raise ImportError("No module named 'cuda'")

    monkeypatch.setattr(driver, "get_worker_device", fail_to_import)
    with pytest.warns(UserWarning, match="on the CPU instead of the GPU: No module named 'cuda'"):
        state = jax.device_get(make_run_function()(jnp.arange(9), np.full(9, EPISODES), 0.0))
    np.testing.assert_array_equal(state.visits, get_expected_visits(9))


@pytest.mark.slow
def test_verification_checks_the_cuda_kernel(emulated_gpus, monkeypatch):
    monkeypatch.setattr(kernel_dispatch, "_MIN_GPU_LANES_PER_CORE", 10)  # exceeds the sample
    run_lanes = functools.partial(make_run_function(UserAgent()), jnp.arange(20))
    expected = get_expected_visits(20, UserAgent())
    np.testing.assert_array_equal(run_lanes(np.full(20, EPISODES), 0.0).visits, expected)

    monkeypatch.setattr(DeviceBuffers, "run_episodes", lambda *_: None)
    monkeypatch.setattr("qgap_jax.backends.cuda.backend._check_kernel_once", lambda *_: None)
    with pytest.warns(UserWarning, match="different values of"):
        state = jax.device_get(run_lanes(np.full(20, EPISODES), 0.0))
    np.testing.assert_array_equal(state.visits, expected)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "agent",
    [qg.RefinedAMB(c=0.2), UserAgent(), qg.UCBVI(c=0.2)],
    ids=["built-in", "verified", "planning"],
)
def test_real_gpu_runs_the_cuda_kernel(agent, gpu_lane_counts):
    lane_count = 100 * resources.count_cores()
    state = make_run_function(agent)(jnp.arange(lane_count), np.full(lane_count, EPISODES), 0.0)
    np.testing.assert_array_equal(state.visits, get_expected_visits(lane_count, agent))
    assert sum(gpu_lane_counts) == lane_count


@pytest.mark.gpu
@needs_gpu
def test_real_gpu_draws_mdps_and_runs_few_lanes():
    @jax.jit
    @jax.vmap
    def count_visits(mdp_seed):
        lane = qg.Lane(AGENT, qg.random_mdp(*SHAPE, seed=mdp_seed))
        return lane.run_episodes(lane.init(), EPISODES).visits

    np.testing.assert_array_equal(count_visits(jnp.arange(2))[0], get_expected_visits(1)[0])
