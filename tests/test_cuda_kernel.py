"""The CUDA kernel's source, built for the host and compared with the portable backend."""

import ctypes
import functools
import io
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulated_device import H100, T4, TINY, EmulatedDevice, needs_compiler
from helpers import SHAPE, get_small_mdp
from test_step_interface import RecordingAgent

import qgap_jax as qg
from qgap_jax.backends.cuda import driver
from qgap_jax.backends.cuda.device_buffers import DeviceBuffers
from qgap_jax.backends.cuda.launch_config import choose_launch_config, fit_launch_config
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.compiler.cuda.codegen import KernelSource
from qgap_jax.compiler.lane_lowering import lower_lane
from qgap_jax.lane import state_arrays
from qgap_jax.lane.state_arrays import LaneInputs
from qgap_jax.utils.jax_config import use_float64

PUBLIC_OBJECTS = [getattr(qg, name) for name in qg.__all__]
STEP_AGENTS = [
    cls()
    for cls in PUBLIC_OBJECTS
    if isinstance(cls, type)
    and issubclass(cls, qg.StepAgent)
    and cls not in (qg.StepAgent, qg.FederatedAgent)
]
PLACEMENTS = ["shared", "split", "global"]


class ControlFlowAgent(qg.UCBHoeffding):
    """Has a loop of random length, a branch, float32, a table and a call of the math library."""

    def learn(self, entry, visit, step):
        loop_key, noise_key = jax.random.split(visit.key)

        def sample_uniform(carry):
            return carry[0] + 1, jax.random.uniform(jax.random.fold_in(loop_key, carry[0]))

        iteration_count, _ = jax.lax.while_loop(
            lambda carry: carry[1] > 0.3, sample_uniform, (0, 1.0)
        )
        penalty = jnp.asarray(np.arange(9, dtype=np.float32) / 8)[iteration_count] * 3
        noise = jax.lax.cond(iteration_count > 2, lambda: jax.random.normal(noise_key), lambda: 0.0)
        return super().learn(entry, visit, step) - penalty + jnp.tanh(noise)


def make_source(lane):
    with use_float64():
        return KernelSource(lower_lane(lane, state_arrays.get_abstract_state(lane)))


def assert_matches_portable(
    agents, mdp, placements, lane_count=23, episodes=100, device=None, **options
):
    """Compare a run whose state is reloaded once, and return the final state and the curves."""
    device = device or EmulatedDevice(H100)
    lane = qg.Lane(agents[0], mdp, episodes=100, **options)
    source = make_source(lane)
    hyperparameters = np.array(
        [state_arrays.get_scalar_hyperparameters(agent.resolve(lane.task, 100)) for agent in agents]
    )
    lane_indices = np.arange(lane_count)
    local_instances = (lane_indices % mdp.instances).astype(np.int32)
    lane_inputs = LaneInputs(
        hyperparameters=hyperparameters[lane_indices % len(agents)],
        seeds=(2**62 + lane_indices).astype(np.uint64),
        instances=local_instances.astype(np.uint64) + 7,
        local_instances=local_instances,
        environment=lane.environment,
    )

    def run_with_reload(load_batch):
        lane_batch = load_batch(None)
        initial_state = {f"initial {name}": x for name, x in lane_batch.get_state().items()}
        lane_batch.run_episodes(0, [1, 10])
        lane_batch = load_batch(lane_batch.get_state())
        curves = lane_batch.run_episodes(10, [11, 20, episodes])
        return initial_state | curves | lane_batch.get_state()

    with use_float64():
        backend = PortableBackend(lane, state_arrays.get_abstract_state(lane), gpu=False)
        portable = backend.compile(lane_count, mdp.instances)
    expected = run_with_reload(lambda state: portable.load(lane_inputs, state, 0))
    for placement in placements:
        layout = source.make_layout(placement, use_64bit_counts=False)
        config = fit_launch_config(
            source, lane_count, H100._replace(multiprocessor_count=1), layout
        )
        actual = run_with_reload(
            functools.partial(DeviceBuffers, source, device, config, lane_inputs)
        )
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            assert actual[name].dtype == array.dtype
            tolerance = 0 if source.is_bit_exact else 1e-9
            np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name)
    return expected


@pytest.fixture(autouse=True)
def check_no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in capfd.readouterr().err


@functools.cache
def get_irregular_mdp():
    """Sparse and noisy, with missing actions and instances with different successor counts."""
    sparse = qg.random_mdp(*SHAPE, successors=2, instances=2)
    available = np.random.default_rng(0).random(SHAPE) < 0.7
    available[..., 1] = True
    return qg.MDP.from_successors(
        sparse.mean_rewards, sparse.successors, sparse.probabilities, available=available
    ).with_noise()


@needs_compiler
@pytest.mark.parametrize(
    "agent", [*STEP_AGENTS, RecordingAgent(), ControlFlowAgent()], ids=lambda x: x.name
)
@pytest.mark.slow
def test_step_agent_matches_portable_backend(agent):
    placement = PLACEMENTS[len(agent.name) % 3]
    record = ["switches", "estimation_error", "violations"]
    assert_matches_portable([agent], get_irregular_mdp(), [placement], record=record)


@needs_compiler
@pytest.mark.parametrize("regret", ["policy", "realised"])
@pytest.mark.extended
def test_all_placements_match_with_sweep_and_eliminated_actions(regret):
    agents = [qg.RefinedAMB(c=c) for c in (0.02, 0.05, 1)]
    options = {"regret": regret, "record": "estimation_error", "lane_count": 43}
    final_state = assert_matches_portable(agents, get_small_mdp(3), PLACEMENTS, **options)
    assert final_state["agent/decided"].all(axis=1).any() and not final_state["agent/decided"].all()


@needs_compiler
@pytest.mark.extended
def test_schedules_and_exploration_match_on_stationary_mdp():
    epsilon = optax.linear_schedule(1.0, 0.1, 50)
    step_size = optax.exponential_decay(0.5, 9, 0.7)
    agent = qg.EpsilonGreedy(epsilon=epsilon, step_size=step_size)
    assert_matches_portable([agent], qg.river_swim(horizon=7), ["shared"], regret="policy")


@needs_compiler
@pytest.mark.parametrize(
    ("shape", "placement"),
    [
        ((1, 3, 2), "shared"),
        ((1, 2, 50), "global"),
        ((32, 2, 2), "split"),
        ((100, 2, 2), "shared"),
        ((67, 2, 50), "split"),  # its last slot has threads without a step
        ((2, 2, 260), "shared"),  # an action takes two bytes
    ],
)
@pytest.mark.slow
def test_long_horizons_and_many_actions_match(shape, placement):
    horizon, _, actions = shape
    agent = qg.RefinedAMB(c=0.02 / horizon**1.5) if actions < 100 else qg.UCBHoeffding(c=0.01)
    lane_count = 35 // horizon + 2
    episodes = {2: 200, 50: 700, 260: 700}[actions]
    final_state = assert_matches_portable(
        [agent], qg.random_mdp(*shape), [placement], lane_count, episodes, record="switches"
    )
    if actions > 100:
        assert final_state["visits"][..., 256:].any()
    else:
        assert not final_state["agent/candidates"].all()


@needs_compiler
@pytest.mark.parametrize(
    ("successors", "uses_parallel_rollout"), [(None, True), (2, False)], ids=["dense", "sparse"]
)
@pytest.mark.extended
def test_rollout_is_parallel_only_where_trajectories_merge(successors, uses_parallel_rollout):
    """Either way, the results match. The horizon takes two slots, with one idle thread."""

    class CountingDevice(EmulatedDevice):
        def compile_kernel(self, source_code):
            counter = 'extern "C" { int parallel_slots; }\n'
            source_code = source_code.replace("  Carry guess;\n", "Carry guess; parallel_slots++;")
            self.library = super().compile_kernel(counter + source_code)
            return self.library

    device = CountingDevice(H100)
    mdp = qg.random_mdp(33, 40 if successors else 4, 2, successors=successors)
    assert_matches_portable([qg.UCBHoeffding()], mdp, ["split"], 1, device=device)
    parallel_slots = ctypes.c_int.in_dll(device.library, "parallel_slots").value
    parallel_episodes = parallel_slots / (2 * 32)  # of 100
    assert parallel_episodes > 90 if uses_parallel_rollout else 0 < parallel_episodes < 10


def test_shared_bytes_equal_manual_count():
    source = make_source(
        qg.Lane(qg.RefinedAMB(), qg.random_mdp(5, 5, 5), ties="first", episodes=100)
    )
    state_action_count = 125
    state_count = 25
    table_bytes = state_action_count * (8 + 8 + 4) + state_count * (
        8 + 8 + 1 + 1 + 1
    )  # 2,975, padded to 373 words
    sizes = [source.make_layout(x, use_64bit_counts=False).shared_bytes for x in PLACEMENTS]
    assert sizes == [table_bytes + 9, table_bytes - 4 * state_action_count + 13, 0] and all(
        x // 8 % 2 for x in sizes[:2]
    )
    assert (
        source.make_layout("shared", use_64bit_counts=True).shared_bytes
        == table_bytes + 4 * state_action_count + 5
    )


@pytest.mark.parametrize(
    ("shape", "lane_count", "limits", "placement"),
    [
        ((5, 5, 5), 100_000, H100, "shared"),
        ((10, 15, 10), 10, H100, "split"),
        ((10, 15, 10), 16_384, H100, "split"),
        ((10, 15, 10), 16_384, T4, "global"),
        ((10, 200, 10), 1, H100, "global"),
    ],
)
def test_placement_respects_shared_memory_limits(shape, lane_count, limits, placement):
    source = make_source(
        qg.Lane(qg.RefinedAMB(), qg.random_mdp(*shape, successors=2), ties="first", episodes=100)
    )
    assert choose_launch_config(source, lane_count, limits, False).layout.placement == placement
    for other_limits in (H100, T4, TINY):
        for other_lane_count in (1, 7, 1000, 10**6):
            config = choose_launch_config(source, other_lane_count, other_limits, False)
            assert (
                0
                < config.lanes_per_block
                <= config.threads_per_block // 32 * (32 // shape[0])
                <= 128
            )
            assert config.shared_bytes <= other_limits.max_shared_bytes_per_block
            assert (
                config.resident_lane_count * config.layout.shared_bytes
                <= other_limits.shared_bytes_per_multiprocessor
            )


@pytest.mark.parametrize(
    ("agent", "shape", "regret", "architecture"),
    [
        *((qg.RefinedAMB(), (10, 15, 10), "gaps", x) for x in ("sm_75", "sm_90")),
        *((qg.RefinedAMB(), (100, 5, 5), "policy", x) for x in ("sm_75", "sm_90")),
        (qg.RefinedAMB(), (1, 2, 50), "gaps", "sm_75"),
        *(
            (agent, SHAPE, "gaps", "sm_90")
            for agent in [*STEP_AGENTS, RecordingAgent(), ControlFlowAgent()]
        ),
    ],
    ids=lambda x: getattr(x, "name", str(x)),
)
@pytest.mark.extended
def test_nvrtc_compiles_kernel_with_few_spills(agent, shape, regret, architecture):
    """Run with -rP to see each report."""
    pytest.importorskip("cuda.core")
    source = make_source(qg.Lane(agent, qg.random_mdp(*shape), regret=regret, episodes=100))
    limits = {"sm_75": T4, "sm_90": H100}[architecture]
    layout = choose_launch_config(source, 16_384, limits, False).layout
    log = io.StringIO()
    start = time.perf_counter()
    code = driver.compile_cubin(architecture, source.generate_source(layout), log).code
    seconds = time.perf_counter() - start
    report = log.getvalue()
    registers = re.search(r"Used (\d+) registers", report)[1]
    spilled_bytes = int(re.search(r"(\d+) bytes spill stores", report)[1])
    print(
        f"{layout.placement}: {seconds:.1f} s, {registers} registers, {spilled_bytes} bytes spilled"
    )
    assert code.startswith(b"\x7fELF") and "warning" not in report
    assert spilled_bytes < (2000 if shape[2] == 50 else 100)
