"""`PlanningAgent`: its interface, and its CPU kernel against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_small_mdp, run_on_cpu
from test_cpu_backends import assert_matches_portable, sample_mdp

import qgap_jax as qg
from qgap_jax.agents.blocks import BLOCK_SIZE
from qgap_jax.backends import cpu
from qgap_jax.backends.selection import select_backend
from qgap_jax.lane import prng


class MinimalAgent(qg.PlanningAgent):
    def start(self, task):
        return 1.0

    def learn(self, reward, visit, step):
        return visit.reward

    def backup(self, reward, model, step):
        return reward + model.mean() + step.remaining * model.inverse_count


class GeneralAgent(qg.PlanningAgent):
    """Uses every method, vector entries, and indices that are computed or out of range."""

    c: float = 0.3

    def start(self, task):
        return {"rewards": jnp.array([0.9, 1.0, 0.8]), "last_state": 0.0}

    def learn(self, entry, visit, step):
        noise = jax.random.uniform(visit.key, (3,))
        rewards = entry["rewards"] + noise * (visit.reward - entry["rewards"]) / visit.count
        return {"rewards": rewards, "last_state": visit.next_state + step.h}

    def refreshes(self, entry, visit, step):
        return visit.count % 3 == 1

    def restarts(self):
        return True

    def terminal(self, task):
        return 0.5, 0.25

    def backup(self, entry, model, step):
        index = entry["last_state"].astype(int)
        indexed = model.transition_counts[index] * model.next_values[1][index + 1000]
        upper, lower = model.mean()
        noise = model.sum(lambda counts, values, key: jax.random.uniform(key, counts.shape))
        bonus = self.c * (model.normal + noise / step.states + jax.random.uniform(model.key))
        return entry["rewards"][index % 3] + upper + bonus, lower + indexed * model.inverse_count

    def priority(self, q):
        return q[0] + q[1] / 8

    def value(self, best, step):
        return jnp.minimum(best[0], step.remaining), best[1] / 2

    def exploration(self, episode):
        return 0.1


slow = pytest.mark.slow
CASES = [
    # The agent, the MDP's shape, the lane count, the vector width, and the regret.
    (qg.UCBVI(c=0.1), (3, 5, 3), 3, 8, "policy"),
    (qg.MVP(c=0.1, pooled=True), (3, 2, 2), 50, 4, "gaps"),
    pytest.param(GeneralAgent(), (2, 2 * BLOCK_SIZE + 2, 2), 3, 4, "realised", marks=slow),
    pytest.param(GeneralAgent(pooled=True), (4, 3, 3), 9, 8, "gaps", marks=slow),
    pytest.param(qg.StrongEuler(c=0.01), (1, 9, 17), 1, 4, "gaps", marks=slow),
    pytest.param(qg.UCBVI(bonus="bernstein"), (20, BLOCK_SIZE + 1, 1), 7, 8, "gaps", marks=slow),
    pytest.param(qg.UCBVI(c=0.01), (2, 2 * BLOCK_SIZE + 3, 2), 5, 8, "gaps", marks=slow),
    pytest.param(qg.RLSVI(pooled=True), (3, 3, 3), 5, 4, "policy", marks=slow),
    pytest.param(qg.PSRL(prior=2), (2, 3, 2), 5, 4, "gaps", marks=slow),
]


@pytest.mark.parametrize(("agent", "shape", "lane_count", "vector_width", "regret"), CASES, ids=str)
def test_cpu_kernel_matches_portable_backend(
    agent, shape, lane_count, vector_width, regret, monkeypatch
):
    rng = np.random.default_rng([*shape, lane_count])
    monkeypatch.setattr(cpu, "get_vector_width", lambda: vector_width)
    ties = "first" if lane_count == 3 else "random"
    mdp = sample_mdp(rng, shape)
    lane = qg.Lane(agent, mdp, regret=regret, record=["switches", "violations"], ties=ties)
    actual = assert_matches_portable(cpu.LLVMBackend, lane, lane_count, 150)
    assert actual["local_switches"].any() or shape[2] == 1


class NormalAgent(MinimalAgent):
    def backup(self, reward, model, step):
        return model.normal


@pytest.mark.parametrize(
    ("shape", "vector_width"),
    [
        ((3, 3, 3), 4),
        pytest.param((2, 1, 1), 8, marks=slow),
        pytest.param((5, 13, 5), 8, marks=slow),
    ],
)
def test_normal_samples_that_are_computed_in_pairs_equal_those_of_the_lane(
    shape, vector_width, monkeypatch
):
    monkeypatch.setattr(cpu, "get_vector_width", lambda: vector_width)
    lane = qg.Lane(NormalAgent(), qg.random_mdp(*shape), ties="first")
    assert select_backend(lane, gpu=False).executable.layout.normals is not None
    assert_matches_portable(cpu.LLVMBackend, lane, 3, 10)


def test_the_kernel_fuses_no_addition_of_the_agent():
    class CancellingAgent(MinimalAgent):
        def backup(self, reward, model, step):
            return reward * (reward + step.h) + -(reward * (reward + step.h))

    result = qg.run(CancellingAgent(), qg.random_mdp(2, 2, 1), 20, 1, record="tables")
    assert result.backend == "cpu-kernel" and not result.upper.any()


class SamplingAgent(MinimalAgent):
    scale: float = 2.0  # read only by the samples

    def backup(self, reward, model, step):
        def sample_terms(counts, values, key):
            weights = counts + self.scale * jax.random.uniform(key, counts.shape)
            return weights * values, weights

        weighted_sum, total_weight = model.sum(sample_terms)
        return reward * jax.random.uniform(model.key) + weighted_sum / total_weight


@pytest.mark.extended
def test_pooled_steps_share_samples_that_are_computed_once():
    lane = qg.Lane(SamplingAgent(pooled=True), qg.random_mdp(3, 2 * BLOCK_SIZE + 1, 2))
    assert_matches_portable(cpu.LLVMBackend, lane, 3, 30)
    samplers = select_backend(lane, gpu=False).executable.layout.samplers
    assert [sampler.iteration_count for sampler in samplers] == [1, 2, 2]


def test_two_refreshes_of_a_pooled_pair_in_one_episode_keep_its_model():
    # All three steps visit the only pair. Its counts 1 and 2 both request a refresh.
    lane = qg.Lane(qg.MVP(pooled=True), qg.random_mdp(3, 1, 1))
    with jax.enable_x64(True):
        state, _ = jax.jit(lambda: lane.episode(lane.init()))()
    observed, refreshed = state.agent.observed, state.agent.refreshed
    assert refreshed.pairs.count.item() == refreshed.transitions.item() == 3
    assert observed.pairs.count.item() == observed.transitions.item() == 0


def test_long_loop_of_a_pooled_agent_gets_no_sample_table():
    class EnsembleAgent(MinimalAgent):
        def backup(self, reward, model, step):
            def add_sample(carry):
                index, total = carry
                sample = jax.random.uniform(jax.random.fold_in(model.key, index))
                return index + 1, total + sample * step.h

            initial_carry = (jnp.int32(0), reward)
            return jax.lax.while_loop(lambda carry: carry[0] < 1000, add_sample, initial_carry)[1]

    backend = select_backend(qg.Lane(EnsembleAgent(pooled=True), get_small_mdp()), gpu=False)
    assert backend.executable.layout.lane_bytes < 8 * 1000


@pytest.mark.parametrize("state_count", [1, BLOCK_SIZE, BLOCK_SIZE + 1, 3 * BLOCK_SIZE + 5])
def test_pair_model_matches_numpy(state_count):
    rng = np.random.default_rng(state_count)
    counts = rng.integers(1, 4, state_count)
    values = rng.random(state_count)
    samples = np.repeat(values, counts)

    def compute_statistics(counts, values):
        key = jax.random.key(0)
        n = counts.sum()
        model = qg.PairModel(n, 1 / n, counts, values, False, 0.0, key, key)
        total = model.sum(lambda counts, values, key: counts + values)
        return model.mean(jnp.square), model.variance(), total

    with jax.enable_x64(True):
        actual = jax.jit(compute_statistics)(counts.astype(float), values)
    expected = np.mean(samples**2), samples.var(), counts.sum() + values.sum()
    np.testing.assert_allclose(actual, expected, atol=1e-14)


@pytest.mark.parametrize("size", [6, 7])
def test_normal_element_equals_that_of_the_array(size):
    def sample_both(bits):
        def get_element(index):
            return qg.draws.get_normal_element(lambda i: prng.get_random_word(bits, i), index, size)

        elements = jax.vmap(get_element)(jnp.arange(size, dtype=jnp.uint64))
        return elements, qg.draws.normal(prng.make_jax_key(bits), size)

    with jax.enable_x64(True):
        np.testing.assert_allclose(*jax.jit(sample_both)(jnp.uint64(3)), atol=1e-14)


def test_transient_nan_in_a_backup_stops_the_run():
    class NaNAgent(MinimalAgent):
        def backup(self, reward, model, step):
            return jnp.where(model.count == 20, jnp.nan, super().backup(reward, model, step))

    with pytest.raises((FloatingPointError, ValueError), match="NaN"):
        run_on_cpu(NaNAgent(), get_small_mdp(), 1000, 1)


def sum_block(counts, values, key):
    return counts @ values


def average_vector(self, entry, model, step):
    weights = jnp.ones(step.states)  # as long as the block of next states
    return model.mean(lambda value: weights * value).sum()


def return_pair_before_last_step(self, entry, model, step):
    return entry if model.is_terminal else (entry, entry)


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("backup", lambda self, entry, model, step: model.next_values, "backup.*scalars"),
        ("backup", lambda self, entry, model, step: (entry, entry), "priority.*one scalar"),
        ("value", lambda self, best, step: (best, best), r"value.*as terminal\(\)"),
        ("learn", lambda self, entry, visit, step: (entry, entry), r"learn.*as start\(\)"),
        ("backup", lambda self, entry, model, step: model.sum(sum_block), "one term for each"),
        ("backup", average_vector, "one term for each"),
        ("backup", return_pair_before_last_step, r"as the last step's backup\(\)"),
        ("restarts", lambda self: True, "must define refreshes"),
        ("refreshs", lambda self, entry, visit, step: True, "Did you mean refreshes"),
    ],
)
def test_error_names_the_invalid_method(method, function, message):
    agent = type("MyAgent", (MinimalAgent,), {method: function})()
    with pytest.raises(TypeError, match=message):
        run_on_cpu(agent, get_small_mdp(), 10, 1)
