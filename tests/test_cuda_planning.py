"""`PlanningAgent` in the CUDA kernel, against the CPU kernel: on the emulator, and on a GPU."""

import functools
import io

import jax.numpy as jnp
import numpy as np
import pytest
from emulated_device import H100, T4, EmulatedDevice, needs_compiler
from helpers import run_on_cpu
from test_cpu_backends import sample_mdp
from test_cuda_kernel import check_no_undefined_behaviour, make_source  # noqa: F401 (autouse)
from test_planning_agents import GeneralAgent, MinimalAgent

import qgap_jax as qg
from qgap_jax.agents.blocks import BLOCK_SIZE
from qgap_jax.backends.cpu import LLVMBackend
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.backends.cuda.launch_config import choose_launch_config, fit_launch_config
from qgap_jax.compiler.cuda.layout import MAX_UINT32_COUNT
from qgap_jax.lane import state_arrays
from qgap_jax.lane.state_arrays import LaneInputs
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan
from qgap_jax.utils import devices
from qgap_jax.utils.jax_config import use_float64

PLANNING_AGENTS = [qg.UCBVI(), qg.StrongEuler(), qg.MVP(), qg.RLSVI(), qg.PSRL()]

slow = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not devices.list_gpus(), reason="there is no GPU")


class TransientNaNAgent(MinimalAgent):
    """Sets the error flags of some steps, each in a single state."""

    def backup(self, reward, model, step):
        return jnp.where(model.count == 15, jnp.nan, super().backup(reward, model, step))


def make_lane_inputs(lane, lane_count, instance_count):
    lane_indices = np.arange(lane_count)
    local_instances = (lane_indices % instance_count).astype(np.int32)
    hyperparameters = state_arrays.get_scalar_hyperparameters(lane.agent)
    return LaneInputs(
        hyperparameters=np.tile(hyperparameters, (lane_count, 1)),
        seeds=lane_indices.astype(np.uint64),
        instances=local_instances.astype(np.uint64),
        local_instances=local_instances,
        environment=lane.environment,
    )


def assert_matches_cpu_kernel(device, agent, shape, placement, threads_per_lane, options):
    """Compare the bits of a run whose state is reloaded once. Its last warp is incomplete."""
    lane_count = 32 // threads_per_lane + 1
    rng = np.random.default_rng(shape)
    mdp = sample_mdp(rng, shape[:3])
    if len(shape) == 4:
        features = rng.uniform(0, shape[3] ** -0.5, (mdp.instances, *shape[1:]))
        mdp = mdp.with_features(features, check_linearity=False)
    lane = qg.Lane(agent, mdp, **{"record": "switches", **options})
    lane_inputs = make_lane_inputs(lane, lane_count, mdp.instances)

    def run_with_reload(load_batch):
        lane_batch = load_batch(None)
        initial_state = {f"initial {name}": x.copy() for name, x in lane_batch.get_state().items()}
        lane_batch.run_episodes(0, [1, 10])
        lane_batch = load_batch(lane_batch.get_state())
        curves = lane_batch.run_episodes(10, [11, 20, 60])
        return initial_state | curves | lane_batch.get_state()

    with use_float64():
        backend = LLVMBackend(lane, state_arrays.get_abstract_state(lane))
        executable = backend.compile(lane_count, mdp.instances)
    expected = run_with_reload(lambda state: executable.load(lane_inputs, state, 0))

    source = make_source(lane)
    layout = source.make_layout(placement, False, threads_per_lane)
    limits = device.limits._replace(multiprocessor_count=1)
    config = fit_launch_config(source, lane_count, limits, layout)
    actual = run_with_reload(functools.partial(DeviceBuffers, source, device, config, lane_inputs))
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


PROBES = ["switches", "violations", "estimation_error"]
CASES = [
    # The agent, (H, S, A) and any d, the placement, the threads per lane, and the lane's options.
    (qg.UCBVI(c=0.1), (3, 5, 3), "shared", 8, {"regret": "policy", "record": PROBES}),
    (qg.MVP(c=0.1, pooled=True), (3, 4, 2), "split", 3, {"ties": "first"}),
    (qg.LSVIUCB(c=0.02, form="remaining"), (3, 5, 3, 4), "shared", 7, {"record": PROBES}),
    *(
        pytest.param(*case, marks=slow)
        for case in [
            (GeneralAgent(), (2, 3 * BLOCK_SIZE + 2, 2), "global", 16, {"regret": "realised"}),
            (GeneralAgent(pooled=True), (9, 3, 3), "shared", 10, {}),
            (qg.MVP(c=0.1), (35, 3, 2), "split", 32, {}),  # its last slot has three steps
            (qg.UCBVI(c=0.1, pooled=True), (33, 2, 2), "global", 17, {"record": "regret"}),
            (qg.StrongEuler(c=0.001), (1, 9, 17), "split", 5, {"ties": "first"}),
            (qg.UCBVI(bonus="bernstein"), (4, 37, 1), "split", 32, {}),
            (qg.RLSVI(pooled=True), (3, 3, 3), "shared", 9, {"regret": "policy"}),
            (TransientNaNAgent(), (3, 7, 2), "shared", 5, {"record": "regret"}),
            (qg.PSRL(prior=2), (2, 3, 2), "shared", 6, {}),
            (qg.LSVIUCB(c=0.002), (2, 50, 3, 51), "split", 32, {"ties": "first"}),
            (qg.LSVIUCB(c=0.01, ridge=0.3), (34, 3, 2, 1), "global", 17, {"regret": "policy"}),
        ]
    ),
]
parametrize_cases = pytest.mark.parametrize(
    ("agent", "shape", "placement", "threads_per_lane", "options"), CASES, ids=str
)


@needs_compiler
@parametrize_cases
def test_emulated_kernel_matches_cpu_kernel(agent, shape, placement, threads_per_lane, options):
    device = EmulatedDevice(H100)
    assert_matches_cpu_kernel(device, agent, shape, placement, threads_per_lane, options)


@slow
def test_pooled_counts_switch_to_64_bits_before_they_overflow(fake_gpus):
    """Both steps visit the only state and action, so its counts are twice the episodes."""
    mdp = qg.MDP(np.ones((2, 1, 1)), np.ones((2, 1, 1, 1)))
    plan = make_plan(Job(qg.UCBVI(pooled=True), mdp, 10, 1), "gpu")
    (family_plan,) = plan.family_plans
    lane_inputs = plan.make_lane_inputs(family_plan, np.arange(1))
    state = family_plan.executable.load(lane_inputs).get_state()
    completed_episodes = MAX_UINT32_COUNT // 2 - 5
    state["visits"][...] = completed_episodes
    count_names = "pooled_visits", "observed/pairs/count", "observed/transitions"
    for name in count_names:
        state[f"agent/{name}"][...] = 2 * completed_episodes
    for episodes in (5, 5, 5):
        lane_batch = family_plan.executable.load(lane_inputs, state)
        lane_batch.run_episodes(completed_episodes, [], completed_episodes + episodes)
        state = lane_batch.get_state()
        completed_episodes += episodes
        assert lane_batch.fallback_reason is None
        assert all(state[f"agent/{name}"] == 2 * completed_episodes for name in count_names)


@pytest.mark.parametrize(
    ("shape", "placement"),
    [((5, 5, 5), "shared"), ((40, 15, 10), "split"), ((9, 500, 9), "global")],
)
@pytest.mark.extended
def test_launch_config_fits_the_device(shape, placement):
    source = make_source(qg.Lane(qg.UCBVI(), qg.random_mdp(*shape, successors=2)))
    assert choose_launch_config(source, 10_000, H100, False).layout.placement == placement
    for limits in (H100, T4):
        for lane_count in (1, 1000, 10**6):
            config = choose_launch_config(source, lane_count, limits, False)
            lanes_per_warp = 32 // config.layout.threads_per_lane
            assert 0 < config.lanes_per_block <= config.threads_per_block // 32 * lanes_per_warp
            assert config.shared_bytes <= limits.max_shared_bytes_per_block


@pytest.mark.extended
@pytest.mark.parametrize(
    "agent", [qg.StrongEuler(), qg.MVP(pooled=True), qg.LSVIUCB()], ids=lambda x: x.name
)
def test_nvrtc_compiles_kernel_without_warnings(agent):
    pytest.importorskip("cuda.core")
    source = make_source(
        qg.Lane(agent, qg.random_mdp(3, 4, 3, feature_dimension=5), record="switches")
    )
    layout = choose_launch_config(source, 16_384, H100, False).layout
    log = io.StringIO()
    code = driver.compile_cubin("sm_90", source.generate_source(layout), log).code
    assert code.startswith(b"\x7fELF") and "warning" not in log.getvalue()


@pytest.mark.gpu
@needs_gpu
@parametrize_cases
def test_real_gpu_matches_cpu_kernel(agent, shape, placement, threads_per_lane, options):
    device = driver.get_worker_device(0)
    assert_matches_cpu_kernel(device, agent, shape, placement, threads_per_lane, options)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("agent", "shape", "episodes", "lane_count"),
    [
        (qg.UCBVI(c=0.1), (2, 3, 3), 2000, 20_000),
        (qg.MVP(c=0.1), (5, 5, 5), 2000, 5000),
        (qg.StrongEuler(c=0.001, pooled=True), (10, 15, 10), 300, 1000),
        (qg.RLSVI(), (100, 3, 2), 100, 1000),
        (qg.UCBVI(c=0.01, pooled=True), (3, 500, 2), 200, 3),
        (GeneralAgent(), (4, 20, 3), 200, 300),
        (qg.LSVIUCB(c=0.03), (5, 20, 4), 500, 3000),
        (qg.LSVIUCB(c=0.03), (3, 300, 5), 200, 100),
    ],
    ids=str,
)
def test_real_gpu_run_matches_cpu(agent, shape, episodes, lane_count):
    is_linear = isinstance(agent, qg.LinearAgent)
    options = {"feature_dimension": 6} if is_linear else {"stationary": agent.pooled}
    arguments = agent, qg.random_mdp(*shape, **options), episodes, lane_count
    gpu, cpu = (run_on_cpu(*arguments, device=device, workers=None) for device in ("gpu", "cpu"))
    assert gpu.attrs["backend"] == "cuda" and gpu.equals(cpu)
