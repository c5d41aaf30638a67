"""The CPU backends give the same results as the portable backend."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, SHAPE, SMALL_BONUS_AGENTS, get_small_mdp

import qgap_jax as qg
from experiments.momentum_grid_agents import GreedyUCBVI
from qgap_jax.backends import cpu, xla_workarounds
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.backends.selection import select_backend
from qgap_jax.backends.xla import XLABackend
from qgap_jax.compiler import ir
from qgap_jax.compiler.function import IRFunction
from qgap_jax.compiler.llvm import loop_fission, loop_nest
from qgap_jax.lane import state_arrays
from qgap_jax.lane.state_arrays import LaneInputs
from qgap_jax.utils.jax_config import use_float64
from qgap_jax.utils.jaxpr_utils import rewrite_function


def run_with_reload(make_backend, lane, lane_count, episodes):
    """Return all curves and tables of a run whose state moves to a new lane batch once."""
    instance_count = len(lane.environment.gap)
    instances = np.arange(lane_count) % instance_count
    scales = np.linspace(1, 0.5, lane_count)
    lane_inputs = LaneInputs(
        hyperparameters=np.outer(scales, state_arrays.get_scalar_hyperparameters(lane.agent)),
        seeds=np.arange(lane_count, dtype=np.uint64),
        instances=instances.astype(np.uint64),
        local_instances=instances.astype(np.int32),
        environment=lane.environment,
    )
    with use_float64():
        backend = make_backend(lane, state_arrays.get_abstract_state(lane))
        executable = backend.compile(lane_count, instance_count)
    lane_batch = executable.load(lane_inputs, None, 0)
    lane_batch.run_episodes(0, [episodes // 3])
    lane_batch = executable.load(lane_inputs, lane_batch.get_state(), 0)
    curves = lane_batch.run_episodes(episodes // 3, [episodes // 2, episodes])
    return curves | lane_batch.get_state()


def assert_matches_portable(backend_class, lane, lane_count, episodes):
    actual = run_with_reload(backend_class, lane, lane_count, episodes)
    make_portable = functools.partial(PortableBackend, gpu=False)
    expected = run_with_reload(make_portable, lane, lane_count, episodes)
    # XLA chooses the order of the sums of the other agents.
    tolerance = 0 if isinstance(lane.agent, qg.StepAgent | qg.LinearAgent) else 1e-9
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)
    return actual


def sample_mdp(rng, shape):
    options = [{}, {"successors": min(2, shape[1])}, {"stationary": True}][rng.integers(3)]
    mdp = qg.random_mdp(*shape, instances=2, seed=int(rng.integers(99)), **options)
    if rng.random() < 0.4:
        available = rng.random(shape) < 0.6
        available[..., -1] |= ~available.any(axis=-1)
        mdp = qg.MDP(mdp.rewards, mdp.transitions, available=available)
    return mdp.with_noise() if rng.random() < 0.5 else mdp


CASES = [
    # The agent, the MDP's shape, the lane count, and the vector width.
    (qg.RefinedAMB(c=0.05), (4, 3, 3), 3, 8),
    (qg.RefinedAMB(c=0.05), (3, 2, 2), 53, 4),
    (qg.AMB(c=0.05), (1, 3, 66), 1, 8),
    (qg.AMB(c=0.1), (3, 3, 1), 9, 8),
    (qg.ULCBHoeffding(c=0.05), (20, 2, 4), 19, 8),
    (qg.EpsilonGreedy(epsilon=0.4), (3, 11, 3), 7, 4),
    (qg.UCBHoeffding(c=0.3), (2, 9, 17), 11, 8),
    (qg.QEarlySettled(), (3, 3, 2), 5, 4),
    (qg.UCBMomentum(), (3, 5, 2), 10, 8),
]


@pytest.mark.parametrize("seed", range(len(CASES)), ids=[f"{x[0].name}-{x[1]}" for x in CASES])
def test_llvm_backend_matches_portable_backend(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    agent, shape, lane_count, vector_width = CASES[seed]
    monkeypatch.setattr(cpu, "get_vector_width", lambda: vector_width)
    record = [x for x in ("switches", "estimation_error", "violations") if rng.random() < 0.5]
    regret = ["policy", "gaps", "policy", "realised"][seed % 4]
    lane = qg.Lane(agent, sample_mdp(rng, shape), regret=regret, record=record)
    actual = assert_matches_portable(cpu.LLVMBackend, lane, lane_count, 600)
    if isinstance(agent, qg.ULCBHoeffding):
        assert actual["agent/decided"].any()


@pytest.mark.parametrize(
    "agent", [GreedyUCBVI(), qg.MVP(), SMALL_BONUS_AGENTS[2]], ids=lambda x: x.name
)
@pytest.mark.extended
def test_xla_backend_matches_portable_backend(agent):
    mdp = sample_mdp(np.random.default_rng(len(agent.name)), (3, 9, 3))
    lane = qg.Lane(agent, mdp, regret="policy", record="switches")
    assert_matches_portable(XLABackend, lane, 3, 200)


def test_load_that_depends_on_updated_row_sees_old_tables():
    class DependentLoadAgent(qg.StepAgent):
        def start(self, step):
            return jnp.ones(2)

        def estimate(self, entry):
            return entry[0]

        def learn(self, entry, visit, step):
            return entry + (visit.reward - entry) / (visit.count + jnp.arange(2) + visit.memory)

        def start_memory(self, step):
            return 0.0

        def remember(self, memory, value, visit, step):
            return visit.next_memories[(value * 1e3).astype(int) % step.states] / 2 + value

    assert_matches_portable(cpu.LLVMBackend, qg.Lane(DependentLoadAgent(), get_small_mdp()), 5, 300)


@pytest.mark.extended
def test_decided_steps_run_only_the_counting_loop(monkeypatch):
    """The counting loop is instrumented to count its visits in the error flags."""

    def split_and_instrument(lowered, layout):
        schedule = loop_fission.split_loops(lowered, layout)
        outputs = dict(schedule.count_only.outputs)
        outputs[lowered.error_flags] = ir.apply_op(ir.Op.ADD, outputs[lowered.error_flags], 1)
        return schedule._replace(count_only=IRFunction(outputs, schedule.count_only.stores))

    rewards = np.broadcast_to([0.05, 0.95, 0], SHAPE)
    lane = qg.Lane(SMALL_BONUS_AGENTS[2], qg.MDP(rewards, get_small_mdp().transitions))
    expected = assert_matches_portable(cpu.LLVMBackend, lane, 8, 6000)
    monkeypatch.setattr(loop_nest, "split_loops", split_and_instrument)
    instrumented = run_with_reload(cpu.LLVMBackend, lane, 8, 6000)
    skipped_counts = instrumented["tally/faults"][0]
    assert 1000 < skipped_counts[0] < skipped_counts[-1] < 6000  # the last step is decided first
    np.testing.assert_array_equal(instrumented["visits"], expected["visits"])


def test_scatter_rewrite_preserves_semantics():
    def apply_operations(x, y, index):
        return x.at[index].set(y[:3]), x.at[index].max(y[:3]), x.at[index].add(1, mode="clip")

    values = [np.nan, np.inf, -np.inf, 0.25, -1, 3, 2, 1]
    x, y = np.random.default_rng(0).choice(values, (2, 4, 16))
    index = np.array([7, -1, 0])
    with use_float64():
        actual = jax.jit(rewrite_function(apply_operations, xla_workarounds.rewrite_equation))(
            x, y, index
        )
        np.testing.assert_equal(*jax.device_get([actual, jax.jit(apply_operations)(x, y, index)]))


@pytest.mark.parametrize(
    ("transform", "backend", "reason"),
    [
        (lambda x: x, "cpu-kernel", None),
        (lambda x: jnp.full(5000, x).mean(), "cpu-xla", "5,000 elements"),
        (lambda x: jax.debug.print("{}", x) or x, "portable", "debug_"),
    ],
)
def test_selection_reports_fallback_reason(transform, backend, reason):
    class TransformedAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            return transform(super().learn(entry, visit, step))

    selected = select_backend(qg.Lane(TransformedAgent(), get_small_mdp()), gpu=False)
    assert selected.name == backend
    if reason is None:
        assert selected.fallback_reason is None
    else:
        assert reason in selected.fallback_reason


_FRAGMENTED_MEMORY_SCRIPT = """
import mmap, qgap_jax as qg
from qgap_jax.backends.selection import select_backend
from qgap_jax.backends.cpu import compile_kernel

lane = qg.Lane(qg.UCBHoeffding(), qg.random_mdp(2, 2, 2))
source = select_backend(lane, gpu=False).executable.source
compile_kernel(source)
mappings = []
pages = []
for _ in range(5):  # fill every gap, reserve one page, and skip 3 GB
    mappings += [mmap.mmap(-1, 4096 << n, prot=0) for n in range(16, -1, -1) for _ in range(200)]
    pages.append(mmap.mmap(-1, 4096, prot=0))
    mappings.append(mmap.mmap(-1, 3 * 2**30 + 4096, prot=0))
for page in pages:
    page.close()
for i in range(3):
    compile_kernel(source + "\\n" * (i + 1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
@pytest.mark.extended
def test_kernel_loads_in_fragmented_address_space():
    """The code addresses its constants with 32-bit offsets, and LLVM aborts if they do not fit."""
    subprocess.run([sys.executable, "-c", _FRAGMENTED_MEMORY_SCRIPT], check=True, cwd=ROOT)
