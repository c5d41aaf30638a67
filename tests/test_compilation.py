"""Structural conditions for speed: few compilations, a single kernel, and no copies of tables."""

import json
import math
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    PAPER_AGENTS,
    SHAPE,
    SMALL_BONUS_AGENTS,
    get_small_mdp,
    make_family_plan,
    record_compilations,
    run_on_cpu,
)
from jax.scipy.special import gammaln

import qgap_jax as qg
from experiments.momentum_grid_agents import GreedyUCBVI
from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.backends.selection import select_backend
from qgap_jax.compiler.rules.registry import RULES
from qgap_jax.lane import state_arrays
from qgap_jax.runner import executable_cache
from qgap_jax.utils import devices
from qgap_jax.utils.jax_config import use_float64


@pytest.fixture
def reset_cache(monkeypatch):
    """Empty the executable cache. Return a function that does so again."""

    def reset():
        monkeypatch.setattr(executable_cache, "_cache", executable_cache.ExecutableCache())

    reset()
    return reset


def find_loop_copies(hlo, min_size):
    """Return the shapes of arrays of at least `min_size` floats that are copied inside a loop."""
    computations = re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M)
    bodies = set(re.findall(r"body=%([\w.-]+)", hlo))
    assert bodies and bodies <= {name for name, _ in computations}  # the patterns still match
    loop_code = "".join(code for name, code in computations if name in bodies)
    shapes = re.findall(r"= f64(\[[\d,]+\])\S* copy\(", loop_code)
    return [shape for shape in shapes if math.prod(json.loads(shape)) >= min_size]


def count_kernel_calls(executable, lane, profile_directory):
    """Return how many kernels XLA executes for 20 episodes, according to its profiler."""
    lane_batch = executable.load(
        state_arrays.make_example_inputs(lane.agent, lane.environment), None, 0
    )
    lane_batch.run_episodes(0, [1])
    with jax.profiler.trace(profile_directory):
        lane_batch.run_episodes(1, [21])
    profile = jax.profiler.ProfileData.from_file(str(next(profile_directory.rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    return sum("hlo_op" in dict(event.stats) for event in events)


def test_new_seeds_episodes_instances_and_hyperparameters_need_no_compilation():
    run_on_cpu([PAPER_AGENTS, qg.UCBVI()], get_small_mdp(), 10, 5)
    other_mdp = qg.random_mdp(*SHAPE, instances=3, seed=1)
    with record_compilations() as compilations:
        run_on_cpu([SMALL_BONUS_AGENTS, qg.UCBVI(c=0.5)], other_mdp, 4321, [11, 12, 13])
    assert compilations == []


def test_step_agent_sweep_compiles_one_llvm_kernel_and_no_xla_program():
    grid = qg.sweep(qg.AMB, c=np.linspace(0.1, 1, 12), iota=[1, 2])
    mdp = qg.random_mdp(2, 2, 7)
    with record_compilations() as compilations:
        assert run_on_cpu(grid, mdp, 10, 5).attrs["backend"] == "cpu-kernel"
    assert compilations == ["LLVM"]


def test_kernel_size_is_independent_of_horizon_and_state_count():
    def count_instructions(*shape):
        mdp = qg.random_mdp(*shape, 3, successors=2)
        return make_family_plan(PAPER_AGENTS[2], mdp).backend.executable.source.count("\n")

    assert count_instructions(300, 500) == pytest.approx(count_instructions(3, 5), rel=0.02)


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
@pytest.mark.parametrize(
    ("agent", "shape"),
    [(GreedyUCBVI(), SHAPE), (GreedyUCBVI(), (4, 150, 3)), (GreedyUCBVI(), (10, 60, 8))],
    ids=lambda value: getattr(value, "name", str(value)),
)
@pytest.mark.extended
def test_episode_agent_runs_as_one_kernel_without_copying_its_model(agent, shape, tmp_path):
    mdp = qg.random_mdp(*shape)
    lane = qg.Lane(agent, mdp)
    backend = select_backend(lane, gpu=False)
    assert count_kernel_calls(backend.executable, lane, tmp_path) == 1
    text = backend.executable.kernel.compile(devices.get_cpu_device()).as_text()
    assert not find_loop_copies(text, mdp.transitions.size)


def make_rare_branch_agent(branch):
    class RareBranchAgent(qg.EpisodeAgent):
        def init(self, task, key):
            return jnp.sort(gammaln(2 + jax.random.uniform(key, task.shape)))

        def act(self, state, h, s):
            return state[h, s]

        def update(self, state, episode, task, key):
            return jax.lax.cond(episode.counts[0] == 5, branch, lambda x: x, state)

    return RareBranchAgent()


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
@pytest.mark.parametrize(
    ("branch", "primitive"),
    [
        (lambda x: gammaln(x + 3), "lgamma"),
        (jnp.sort, "sort"),
        (lambda x: x + jnp.linalg.inv(jnp.eye(2) + x[0, :2, :2])[0, 0], "lu"),
        (lambda x: x + 1, None),  # library calls only in `init`
        pytest.param(
            lambda x: jax.jit(lambda: (x + (x[0] @ x[0, 0]).sum(), jnp.sort(x)))()[0],
            None,
            marks=pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="no dot in a kernel"),
        ),
    ],
    ids=["gammaln", "sort", "inv", "arithmetic", "dot and unused sort"],
)
@pytest.mark.extended
def test_warning_names_the_primitive_that_splits_the_kernel(branch, primitive, tmp_path):
    agent = make_rare_branch_agent(branch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        backend = make_family_plan(agent, get_small_mdp()).backend
    is_single_kernel = (
        backend.name == "cpu-xla"
        and count_kernel_calls(backend.executable, backend.lane, tmp_path) == 1
    )
    assert is_single_kernel == (primitive is None)
    assert len(caught) == (0 if is_single_kernel else 1)
    assert all(re.search(f"'{primitive}'.* only in init", str(x.message)) for x in caught)


@pytest.mark.slow
def test_run_warns_once_about_a_library_call_and_check_agent_always(reset_cache):
    agent = make_rare_branch_agent(jnp.sort)
    mdp = qg.random_mdp(3, 4, 2)
    with pytest.warns(match="'sort'") as caught:
        run_on_cpu(agent, mdp, 10, 2)
        run_on_cpu(agent, mdp, 10, 2)
    assert len(caught) == 1
    with pytest.warns(match="'sort'"):
        qg.check_agent(agent)


def test_many_lanes_of_an_episode_agent_are_split_into_small_batches():
    """With over 100 lanes in a batch, call overhead could reduce each call to one episode."""
    assert make_family_plan(GreedyUCBVI(), get_small_mdp(), seeds=1000).max_lane_count <= 32


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
def test_portable_backend_runs_several_kernels_without_copying_tables(tmp_path):
    mdp = qg.random_mdp(4, 150, 3, successors=2)
    lane = qg.Lane(PAPER_AGENTS[2], mdp)
    with use_float64():
        backend = PortableBackend(lane, state_arrays.get_abstract_state(lane), gpu=False)
        executable = backend.compile(1, 1)
    assert count_kernel_calls(executable, lane, tmp_path) > 1  # so a count of 1 is not vacuous
    assert not find_loop_copies(
        executable.loops[None].compile(devices.get_cpu_device()).as_text(), math.prod(mdp.shape)
    )


@pytest.mark.parametrize(
    "agent", [PAPER_AGENTS[2], qg.UCBVI(), GreedyUCBVI()], ids=lambda agent: agent.name
)
@pytest.mark.extended
def test_long_episodes_compile(agent):
    """Their programs have large constants, on which XLA aborts if a kernel is given them."""
    result = run_on_cpu(agent, qg.random_mdp(300, 2, 2), 10, 10, workers=1)
    assert (result.visits.sum(["state", "action"]) == 10).all()


@pytest.mark.filterwarnings("ignore:builtin type event_stats")
@pytest.mark.parametrize(
    "agent", [SMALL_BONUS_AGENTS[3], GreedyUCBVI()], ids=lambda agent: agent.name
)
@pytest.mark.extended
def test_unknown_jax_version_keeps_a_kernel_that_passes_verification(
    agent, monkeypatch, reset_cache, tmp_path
):
    expected = run_on_cpu(agent, get_small_mdp(), 300, 5)
    reset_cache()
    monkeypatch.setattr(xla_workarounds, "KNOWN_VERSIONS", ())
    monkeypatch.setitem(xla_workarounds.OPTIONS, "xla_cpu_no_such_option", True)
    with record_compilations() as compilations:
        actual = run_on_cpu(agent, get_small_mdp(), 300, 5)
    assert actual.identical(expected)
    assert actual.attrs["backend"].startswith("cpu-") and compilations
    if isinstance(agent, qg.EpisodeAgent):  # one kernel, so the known options were not dropped
        lane = qg.Lane(agent, qg.random_mdp(4, 150, 3))
        assert count_kernel_calls(select_backend(lane, gpu=False).executable, lane, tmp_path) == 1


@pytest.mark.parametrize(
    "broken_rule", [lambda context, x: x, lambda context, x: 1 / 0], ids=["wrong", "crash"]
)
@pytest.mark.extended
def test_unknown_jax_version_replaces_a_broken_kernel(broken_rule, monkeypatch, reset_cache):
    expected = run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 300, 5)
    reset_cache()
    monkeypatch.setattr(xla_workarounds, "KNOWN_VERSIONS", ())
    monkeypatch.setitem(RULES, "sqrt", RULES["sqrt"]._replace(lower=broken_rule))
    with pytest.warns(UserWarning, match=f"slower backend.*JAX {jax.__version__}"):
        actual = run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 300, 5)
    assert actual.attrs["backend"] != "cpu-kernel"
    np.testing.assert_array_equal(actual.visits, expected.visits)


def test_helpers_detect_a_compilation_and_a_copy():
    def swap_tables(tables):
        return jax.lax.fori_loop(0, 9, lambda i, x: (x[0].at[i].add(1), x[0]), tables)

    with record_compilations() as compilations, use_float64():
        text = jax.jit(swap_tables).lower((np.zeros(99), np.zeros(99))).compile().as_text()
    assert len(compilations) == 1 and find_loop_copies(text, 99)
