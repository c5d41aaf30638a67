"""A user-defined agent gives the same results in a kernel, on slower backends and in `Lane`."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, get_small_mdp, run_lane, run_on_cpu
from jax import lax

import qgap_jax as qg
from qgap_jax.backends import cpu, xla_workarounds
from qgap_jax.backends.aot import AOTFunction
from qgap_jax.backends.selection import select_backend
from qgap_jax.compiler.rules.registry import RULES
from qgap_jax.lane import arithmetic, state_arrays
from qgap_jax.utils import devices
from qgap_jax.utils.jax_config import use_float64
from qgap_jax.utils.jaxpr_utils import rewrite_function


class OptimisticAgent(qg.StepAgent):
    def start(self, step):
        return step.remaining

    def compute_bonus(self, visit):
        return 0.3 / jnp.sqrt(visit.count)

    def learn(self, q, visit, step):
        eta = (step.horizon + 1) / (step.horizon + visit.count)
        return q + eta * (visit.reward + visit.next_value + self.compute_bonus(visit) - q)


def run_unverified(agent, mdp, episodes, lane_count):
    """Return the fastest backend's name and final state, so that verification hides no error."""
    lane = qg.Lane(agent, mdp)
    backend = select_backend(lane, gpu=False)
    inputs = state_arrays.make_example_inputs(lane.agent, lane.environment)
    inputs = state_arrays.pad_batch(inputs, lane_count)
    with use_float64():
        batch = backend.compile(lane_count, 1).load(inputs, None, 0)
    batch.run_episodes(0, [episodes])
    return backend.name, batch.get_state()


class MultiStepLookupAgent(OptimisticAgent):
    def compute_bonus(self, visit):
        index = (2 * visit.next_value).astype(int)
        return jnp.asarray(np.linspace(0.1, 1, 8))[index] / jnp.sqrt(visit.count)

    def threshold(self, value):
        return value - 0.7

    def through_decided(self, reward, next_value):
        return reward + next_value


class MultiStepSkippingAgent(MultiStepLookupAgent):
    def learns(self, visit, step):
        return (visit.next_value * 100).astype(int) % 4 > 0


@pytest.mark.parametrize("agent", [MultiStepLookupAgent(), MultiStepSkippingAgent()], ids=repr)
@pytest.mark.extended
def test_scalar_bootstrap_value_is_never_stale(agent):
    expected = run_lane(agent, get_small_mdp(), 500)
    for lane_count in (1, 10):
        backend_name, state = run_unverified(agent, get_small_mdp(), 500, lane_count)
        assert backend_name == "cpu-kernel"
        np.testing.assert_array_equal(state["agent/entries"][0], expected.agent.entries)


def test_scatter_apply_calls_its_function():
    class ScatterApplyAgent(OptimisticAgent):
        def compute_bonus(self, visit):
            return 0.3 / jnp.stack([visit.reward, visit.count]).at[1].apply(jnp.sqrt)[1]

    backend_name, state = run_unverified(ScatterApplyAgent(), get_small_mdp(), 300, 1)
    assert backend_name == "cpu-xla"
    np.testing.assert_array_equal(
        state["visits"][0], run_lane(OptimisticAgent(), get_small_mdp(), 300).visits
    )


def test_out_of_bounds_scatter_is_dropped_as_under_jit():
    def write_element(x, index):
        return x.at[index].set(7.0, mode="promise_in_bounds")

    with use_float64():
        rewritten = rewrite_function(write_element, xla_workarounds.rewrite_equation)
        actual = jax.jit(rewritten)(np.zeros(3), np.array([5]))
        np.testing.assert_array_equal(actual, jax.jit(write_element)(np.zeros(3), np.array([5])))


@pytest.mark.parametrize(
    ("primitive", "parameter"),
    [("sqrt", "accuracy"), ("dynamic_slice", "slice_sizes"), ("cond", "branches")],
)
def test_undeclared_primitive_parameter_falls_back_to_xla(primitive, parameter, monkeypatch):
    monkeypatch.delitem(RULES[primitive].parameters, parameter)
    backend = select_backend(qg.Lane(MultiStepLookupAgent(), get_small_mdp()), gpu=False)
    assert backend.name == "cpu-xla"
    assert parameter in backend.fallback_reason


def test_while_loop_on_bootstrap_value_falls_back_to_slower_backend():
    class LoopingAgent(MultiStepLookupAgent):
        def through_decided(self, reward, next_value):
            return lax.while_loop(lambda x: x > 3, lambda x: x - 1, reward + next_value)

    backend = select_backend(qg.Lane(LoopingAgent(), get_small_mdp()), gpu=False)
    assert "through_decided" in backend.fallback_reason


EXPRESSIONS = {
    "constant divisor": lambda xp, x, y: x / 0.7,
    "two divisions": lambda xp, x, y: x / y / x,
    "root as divisor": lambda xp, x, y: 3 / xp.sqrt(x),
    "quotient as divisor": lambda xp, x, y: x / (y / 3),
    "product and sum": lambda xp, x, y: x * y + x,
    "constant terms": lambda xp, x, y: x + 0.1 + 0.2,
    "constant factors": lambda xp, x, y: x * 0.1 * 0.7,
    "integer factor": lambda xp, x, y: x.astype(np.int32) * 0.3 + y,
    "square": lambda xp, x, y: x**2 - y,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_rewritten_arithmetic_matches_numpy_rounding(name):
    x, y = np.random.default_rng(0).uniform(0.5, 9, (2, 1000))
    rules = [arithmetic.round_all_operations]
    if "divis" in name:
        rules.append(arithmetic.round_divisions)
    with use_float64():
        for rule in rules:
            actual = jax.jit(rewrite_function(lambda x, y: EXPRESSIONS[name](jnp, x, y), rule))(
                x, y
            )
            np.testing.assert_array_equal(actual, EXPRESSIONS[name](np, x, y))


@pytest.mark.filterwarnings("ignore:.*slower backend")
@pytest.mark.extended
def test_doubling_agent_has_same_visits_on_every_backend():
    class LogDoublingAgent(OptimisticAgent):
        def reconsiders(self, q, visit, step):
            return jnp.log(visit.count) / jnp.log(2.0) % 1 == 0

    class IntegerDoublingAgent(OptimisticAgent):
        def reconsiders(self, q, visit, step):
            count = visit.count.astype(int)
            return count & (count - 1) == 0

    expected = run_lane(IntegerDoublingAgent(), get_small_mdp(), 1000).visits
    np.testing.assert_array_equal(
        run_lane(LogDoublingAgent(), get_small_mdp(), 1000).visits, expected
    )
    median = qg.Probe("median", per_visit=lambda row, a: {"median": jnp.median(row.upper)})
    sorting_backend = "cpu-xla" if jax.__version_info__ >= (0, 12) else "portable"
    for record, backend_name in [("visits", "cpu-kernel"), (["visits", median], sorting_backend)]:
        result = run_on_cpu(LogDoublingAgent(), get_small_mdp(), 1000, 1, record=record)
        assert result.attrs["backend"] == backend_name
        np.testing.assert_array_equal(result.visits[0, 0, 0], expected)


def test_episode_agent_division_matches_numpy():
    class DividingAgent(qg.EpisodeAgent):
        def init(self, task, key):
            return jnp.zeros(())

        def act(self, state, h, s):
            return 0

        def update(self, state, episode, task, key):
            return state + 1

        def quantities(self, state):
            return {"quotient": state / 0.7}

    result = run_on_cpu(DividingAgent(), get_small_mdp(), 99, 1, record="quantities")
    np.testing.assert_array_equal(result.quotient[0, 0, 0], np.arange(1, 100) / 0.7)


def test_rounding_rules_preserve_derivatives():
    straight_through = jax.custom_jvp(lambda x: jnp.round(x) / 3)
    straight_through.defjvps(lambda tangent, output, x: tangent)

    def compute_output(x):
        return jnp.log(x) * jnp.exp(x / 2) + jnp.log2(x) + straight_through(x)

    with use_float64():
        rewritten = rewrite_function(compute_output, arithmetic.round_all_operations)
        np.testing.assert_allclose(
            jax.grad(rewritten)(1.3), jax.grad(compute_output)(1.3), rtol=1e-14
        )


LOOPING_AGENT_SCRIPT = """
import jax, jax.numpy as jnp, qgap_jax as qg

def compute_stage_end(count, growth):
    return jax.lax.while_loop(lambda n: n < count, lambda n: jnp.ceil(n * growth), 1.0)

class StagedAgent(qg.UCBHoeffding):
    growth: float = 2.0

    def learns(self, visit, step):
        growth = jnp.where(visit.reward > 0.5, self.growth, 1)
        end = jax.lax.cond(
            growth > 1, lambda: compute_stage_end(visit.count, growth), lambda: visit.count
        )
        return (compute_stage_end(visit.count + 1, self.growth) == visit.count + 1) & (end > 0)

print(qg.run(StagedAgent(), qg.random_mdp(3, 3, 3), 300, 10, workers=1).backend)
"""


@pytest.mark.extended
def test_loop_does_not_run_in_padding_lanes_or_inactive_branches():
    output = subprocess.check_output(
        [sys.executable, "-c", LOOPING_AGENT_SCRIPT], cwd=ROOT, timeout=90
    )
    assert output.strip() == b"cpu-kernel"


def test_kernel_supports_log2_interp_searchsorted_and_diagonal():
    class TableLookupAgent(OptimisticAgent):
        def compute_bonus(self, visit):
            knots = jnp.array([1.0, 4, 9, 50])
            t = visit.count
            level = jnp.searchsorted(knots, t) + jnp.searchsorted(knots, t, side="right")
            scale = jnp.diagonal(jnp.outer(knots, knots / t))[level % 4]
            return jnp.log2(t + 1) / t + jnp.interp(t, knots, 1 / knots) + 1e-3 * scale

    backend_name, state = run_unverified(TableLookupAgent(), get_small_mdp(), 300, 1)
    assert backend_name == "cpu-kernel"
    expected = run_lane(TableLookupAgent(), get_small_mdp(), 300).agent.entries
    np.testing.assert_array_equal(state["agent/entries"][0], expected)


def test_machine_code_in_a_reference_cycle_is_freed_before_its_context(monkeypatch):
    disposed = []
    for cls in (cpu.llvm.ExecutionEngine, cpu.llvm.ContextRef):

        def dispose(self, original=cls._dispose):
            disposed.append(type(self).__name__)
            if disposed[0] == "ExecutionEngine":  # the other order would crash
                original(self)

        gc.collect()
        monkeypatch.setattr(cls, "_dispose", dispose)
    cycle = [cpu.compile_kernel.__wrapped__("define void @run_lanes(i64 %arguments) { ret void }")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert disposed == ["ExecutionEngine", "ContextRef"]


@pytest.mark.parametrize(("platform", "code_model"), [("darwin", "jitdefault"), ("linux", "small")])
def test_code_model_depends_on_platform(platform, code_model, monkeypatch):
    monkeypatch.setattr(
        cpu.llvm.Target, "create_target_machine", lambda *_, **options: options["codemodel"]
    )
    monkeypatch.setattr(cpu.sys, "platform", platform)
    assert cpu.create_target_machine() == code_model


def test_only_unknown_compiler_options_are_ignored(tmp_path):
    options = {"xla_no_such_option": True, "xla_dump_to": str(tmp_path)}
    AOTFunction(jnp.sin, np.float64(0), options=options).compile(devices.get_cpu_device())
    assert list(tmp_path.iterdir())
    invalid = {"xla_cpu_prefer_vector_width": "wide"}
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_cpu_prefer_vector_width"):
        AOTFunction(jnp.sin, np.float64(0), options=invalid).compile(devices.get_cpu_device())
