"""Programs, checkpoints and results depend on what the code currently computes."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import EXPERIMENT_TOML, SHAPE, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.agents import ties
from qgap_jax.agents.model_free.hoeffding import Bounds
from qgap_jax.lane import agent_tables, environment
from qgap_jax.lane.config import make_task
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.runner import description, fingerprint
from qgap_jax.runner.job import Job
from qgap_jax.runner.resume.replay import needs_replay

TABLE = np.ones(1000)


def get_fingerprint(agent, **options):
    return Job(agent, get_small_mdp(), 10, 1, **options).families[0].fingerprint


def read_table(count):
    """Read the last entry of `TABLE`, inside a loop, a jit and a branch."""
    read_entry = jax.jit(
        lambda i: jax.lax.cond(i >= 0, lambda: jnp.asarray(TABLE)[999 + i], lambda: 0.0)
    )
    return jax.lax.fori_loop(0, 1, lambda i, _: read_entry(0 * i), 0.0 * count)


class TableReadingAgent(qg.UCBHoeffding):
    def bonus(self, t, step):
        return read_table(t) * super().bonus(t, step)


@pytest.fixture
def upgrade(monkeypatch):
    """A function that simulates an upgrade of JAX."""
    return lambda: monkeypatch.setitem(description.get_package_versions(), "jax", "99.0")


@pytest.mark.parametrize(
    ("agent", "record"),
    [
        (TableReadingAgent(), "visits"),
        (qg.EpsilonGreedy(epsilon=lambda episode: read_table(episode)), "visits"),
        (
            qg.UCBHoeffding(),
            qg.Probe("custom", lambda inputs: {"read": read_table(inputs.visits.sum())}),
        ),
    ],
    ids=["agent", "schedule", "probe"],
)
@pytest.mark.extended
def test_a_changed_global_array_changes_the_result_and_rejects_the_checkpoint(
    agent, record, tmp_path, monkeypatch
):
    before = run_on_cpu(agent, get_small_mdp(), 200, 5, record=record, checkpoint=tmp_path)
    monkeypatch.setitem(globals(), "TABLE", np.append(np.ones(999), 0.25))
    after = run_on_cpu(agent, get_small_mdp(), 200, 5, record=record)
    if "read" in after:
        assert (before.read == 1).all() and (after.read == 0.25).all()
    else:
        if isinstance(agent, TableReadingAgent):
            reference_agent = qg.UCBHoeffding(c=0.25)
        else:
            reference_agent = qg.EpsilonGreedy(epsilon=0.25)
        expected = run_on_cpu(reference_agent, get_small_mdp(), 200, 5)
        np.testing.assert_array_equal(after.visits, expected.visits)
    with pytest.raises(ValueError, match="has changed"):
        run_on_cpu(agent, get_small_mdp(), 200, 5, record=record, checkpoint=tmp_path)


@pytest.mark.extended
def test_a_built_in_agent_is_traced_again_after_any_edit(monkeypatch):
    def get_fingerprints():
        return get_fingerprint(qg.UCBVI()), get_fingerprint(qg.UCBHoeffding())

    before = get_fingerprints()
    scale = [1.0]
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "_trace_lane", None)  # unchanged, so not traced
        assert get_fingerprints() == before
    with monkeypatch.context() as patch:
        patch.setattr(ties, "TOLERANCE", 1e-3)
        assert set(get_fingerprints()).isdisjoint(before)
    with monkeypatch.context() as patch:
        patch.setattr(agent_tables, "select_greedy_action", lambda scores, *_: scores.argmin())
        assert get_fingerprints()[1].agent_digest != before[1].agent_digest
    with monkeypatch.context() as patch:
        patch.setattr(LaneProgram, "_sample_reward", lambda *_: jnp.float64(0))
        assert {item.agent_digest for item in get_fingerprints()}.isdisjoint(
            item.agent_digest for item in before
        )
    with monkeypatch.context() as patch:
        patch.setattr(qg.UCBHoeffding, "eta", lambda self, t, step: scale[0] / t)
        edited = get_fingerprints()[1]
        scale[0] = 0.5
        assert len({before[1], edited, get_fingerprints()[1]}) == 3
    with monkeypatch.context() as patch:
        patch.setattr(qg.UCBHoeffding.eta, "__code__", (lambda self, t, step: 1 / t).__code__)
        assert get_fingerprints()[1] != before[1]
    assert get_fingerprints() == before


@pytest.mark.extended
def test_a_fingerprint_is_the_same_in_another_process():
    agents = "qg.AMB(), qg.PSRL(), qg.EpsilonGreedy(epsilon=lambda k: 1 / (k + 1))"
    expression = (
        f"[f.fingerprint for f in Job([{agents}], qg.random_mdp(*{SHAPE}), 10, 1).families]"
    )
    imports = "import qgap_jax as qg; from qgap_jax.runner.job import Job"
    output = subprocess.check_output([sys.executable, "-c", f"{imports}; print({expression})"])
    assert output.decode().strip() == str(eval(expression))


@pytest.mark.parametrize("upgraded", [False, True])
def test_an_edited_built_in_agent_is_rejected_and_an_unchanged_one_resumes(
    upgraded, upgrade, tmp_path, monkeypatch, episode_counts
):
    run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 200, 5, checkpoint=tmp_path)
    if upgraded:
        upgrade()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="has changed"):
        patch.setattr(qg.UCBHoeffding, "eta", lambda self, t, step: 1 / t)
        run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 300, 5, checkpoint=tmp_path)
    run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 300, 5, checkpoint=tmp_path)
    assert sum(episode_counts) == 5 * 300


@pytest.mark.extended
def test_a_result_file_is_replayed_after_an_upgrade(qgap, upgrade, monkeypatch):
    qgap("run", "e.toml", "--no-checkpoint")
    before = Path("results/e/result.nc").read_bytes()
    upgrade()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="code has changed"):
        patch.setattr(qg.UCBHoeffding, "eta", lambda self, t, step: 1 / t)
        qgap("run", "e.toml", "--no-checkpoint")
    assert Path("results/e/result.nc").read_bytes() == before
    qgap("run", "e.toml", "--no-checkpoint", text=EXPERIMENT_TOML.replace("500", "600"))


@pytest.mark.filterwarnings("ignore:.*slower backend")
@pytest.mark.extended
def test_an_agent_with_a_callback_is_verified_by_replay(tmp_path):
    scale = [np.float32(1)]

    class CallbackAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            shape = jax.ShapeDtypeStruct((), np.float32)
            return jax.pure_callback(lambda: scale[0], shape) * super().bonus(t, step)

    run_on_cpu(CallbackAgent(), get_small_mdp(), 50, 1, checkpoint=tmp_path)
    scale[0] = np.float32(0.01)
    with pytest.raises(ValueError, match="code has changed"):
        run_on_cpu(CallbackAgent(), get_small_mdp(), 60, 1, checkpoint=tmp_path)


@pytest.mark.filterwarnings("ignore:.*slower backend")
@pytest.mark.extended
def test_a_planning_agent_with_a_float64_callback_runs_and_resumes(tmp_path):
    dtypes = set()

    def copy_array(array):
        dtypes.add(array.dtype.name)
        return array

    class CallbackUCBVI(qg.UCBVI):
        def backup(self, entry, model, step):
            q = super().backup(entry, model, step)
            return jax.pure_callback(copy_array, q, q, vmap_method="expand_dims")

    for episodes in (20, 30):
        result = run_on_cpu(CallbackUCBVI(), get_small_mdp(), episodes, 1, checkpoint=tmp_path)
    assert dtypes == {"float64"}
    np.testing.assert_array_equal(
        result.visits, run_on_cpu(qg.UCBVI(), get_small_mdp(), 30, 1).visits
    )


@pytest.mark.extended
def test_a_psrl_subclass_with_a_callback_needs_replay():
    class CallbackPSRL(qg.PSRL):
        def learn(self, successes, visit, step):
            shape = jax.ShapeDtypeStruct((), np.float32)
            scale = jax.pure_callback(lambda: np.float32(1), shape)
            return scale * super().learn(successes, visit, step)

    for agent, expected in [(CallbackPSRL(), True), (qg.PSRL(), False)]:
        family_plan = SimpleNamespace(family=Job(agent, get_small_mdp(), 10, 1).families[0])
        assert needs_replay(None, family_plan) is expected


# What an agent can read. Many of these are equal at a first visit to the first state.
OPERANDS = [
    *(f"visit.{name}" for name in ("count", "reward", "state", "action", "next_state", "decided")),
    *(f"visit.{name}" for name in ("next_value", "memory", "next_memory", "next_memories[0]")),
    *("entry.upper", "entry.lower", "step.h", "step.remaining", "self.c", "self.iota"),
    *("jax.random.uniform(visit.key)", "0.0", "0.5", "1.0", "1.0000000000000002"),
]


def make_agent_from(operands):
    expression = "1.0 * ({}) + 2.0 * ({}) * ({})".format(*operands)

    class Generated(qg.UCBHoeffding):
        def start(self, step):
            return Bounds(1.0, 1.0)

        def start_memory(self, step):
            return 1.0

        def estimate(self, entry):
            return entry.upper

        def learn(self, entry, visit, step):
            names = {"self": self, "entry": entry, "visit": visit, "step": step, "jax": jax}
            return Bounds(eval(expression, names), entry.lower)

    return Generated()


def test_replacing_any_input_or_constant_changes_the_fingerprint():
    rng = np.random.default_rng(0)
    operands, position = rng.choice(OPERANDS[:16], 3).tolist(), rng.integers(3)
    digests = set()
    for operand in OPERANDS:
        operands[position] = operand
        digests.add(get_fingerprint(make_agent_from(operands)).agent_digest)
    assert len(digests) == len(OPERANDS)
    assert get_fingerprint(make_agent_from(operands)).agent_digest in digests


def test_the_fingerprint_is_traced_on_the_tables_of_a_real_mdp():
    transitions = np.broadcast_to([0.5, 0.5, 0, 0], (*SHAPE, 4))
    available = np.broadcast_to([True, False, True], SHAPE)
    rewards = np.broadcast_to(np.arange(4.0), transitions.shape)
    mdp = qg.MDP.from_arrays(
        rewards, transitions, axes="hsan", reward_axes="hsan", available=available
    )
    mdp = mdp.with_noise("gaussian").with_features(np.eye(12).reshape(4, 3, 12))
    abstract = environment.make_abstract_environment(
        make_task(mdp), has_unavailable_actions=True, has_outcomes=True
    )
    tables = {}
    for regret in ("policy", "realised"):
        arrays = qg.Lane(
            qg.UCBHoeffding(), mdp, regret=regret, record="suboptimality"
        ).environment._asdict()
        tables |= {name: (x.shape, x.dtype) for name, x in arrays.items() if x is not None}
    assert tables == {name: (x.shape, x.dtype) for name, x in abstract._asdict().items()}
