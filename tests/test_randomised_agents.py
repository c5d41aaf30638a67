"""The randomised agents, against the exact distributions of their updates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close_means, get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg
from qgap_jax.agents.base import as_float64
from qgap_jax.agents.model_based.rlsvi import RLSVIEntry
from qgap_jax.lane.planning_tables import EmpiricalModel, PairStatistics
from qgap_jax.lane.prng import make_jax_key

RUN_COUNT = 20_000
TASK = qg.Task(horizon=3, states=2, actions=2)
TARGETS = np.array([0.5, 2.0, 1.0, 0.0, 2.5, 1.5, 0.2])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def make_keys(count):
    return jax.random.split(make_jax_key(jnp.uint64(5)), count)


def assert_same_distribution(first, second):
    assert stats.ks_2samp(np.ravel(first), np.ravel(second)).pvalue > 1e-4


def simulate_entries(agent):
    """Return one entry after each visit, (visits, runs), with r + V' from `TARGETS`."""
    step = TASK.get_step(1.0)

    def apply_visit(entry, inputs):
        t, target, key = inputs
        updated_entry = agent.learn(
            entry, qg.Visit(t, target / 3, target * 2 / 3, False, key=key), step
        )
        return as_float64(updated_entry), updated_entry

    def simulate_run(key):
        visits = jnp.arange(1.0, 8), TARGETS, jax.random.split(key, 7)
        return jax.lax.scan(apply_visit, as_float64(agent.start(step)), visits)[1]

    return jax.device_get(jax.jit(jax.vmap(simulate_run, out_axes=1))(make_keys(RUN_COUNT)))


@pytest.mark.parametrize(
    ("hyperparameters", "n0", "kappa"),
    [({}, 1 / 2, 1), ({"prior": 1.5, "kappa": 5.0, "running_minimum": True}, 1.5, 5)],
)
@pytest.mark.extended
def test_randql_follows_its_equations(hyperparameters, n0, kappa):
    actual = simulate_entries(qg.RandQL(ensemble=3, **hyperparameters))
    rng = np.random.default_rng(0)
    members = np.full((RUN_COUNT, 3), 3.0)
    q = 3
    for t, target in enumerate(TARGETS, 1):
        n = t + kappa * n0
        p = rng.beta(n, n0, (RUN_COUNT, 3))
        w = rng.beta(4 / kappa, n / kappa, (RUN_COUNT, 3))
        members = (1 - w) * members + w * (p * target + (1 - p) * 3)
        q = np.minimum(q, members.max(axis=1)) if hyperparameters else members.max(axis=1)
        assert_same_distribution(actual.members[t - 1], members)
        assert_same_distribution(actual.q[t - 1], q)


@pytest.mark.parametrize("kappa", [1.0, 2.5])
@pytest.mark.extended
def test_a_stage_of_staged_randql_ends_with_dirichlet_mixtures(kappa):
    q = simulate_entries(qg.StagedRandQL(ensemble=3, kappa=kappa)).q
    rng = np.random.default_rng(0)
    for stage in (slice(0, 3), slice(3, 7)):
        weights = np.append(1 / 2, np.ones(len(TARGETS[stage]))) / kappa
        mixtures = rng.dirichlet(weights, (RUN_COUNT, 3)) @ np.append(3, TARGETS[stage])
        assert_same_distribution(q[stage.stop - 1], mixtures.max(axis=1))
    assert (q[:2] == 3).all() and (q[2:6] == q[2]).all()


def sample_first_plans(agent, transition_counts, entries):
    """Return the Q-values that `RUN_COUNT` seeds plan on one model, (RUN_COUNT, H, S, A)."""
    lane = qg.Lane(agent, qg.random_mdp(*TASK.shape))
    count = transition_counts.sum(axis=-1)
    pairs = PairStatistics(entries, count, inverse_count=1 / np.maximum(count, 1))
    model = EmpiricalModel(pairs, transition_counts)

    def sample_plan(seed):
        state = lane.init(seed)
        return lane.compute_plan(state._replace(agent=state.agent._replace(observed=model))).agent

    tables = jax.jit(jax.vmap(sample_plan))(jnp.arange(RUN_COUNT))
    np.testing.assert_array_equal(tables.policy, tables.q.argmax(axis=-1))
    return np.asarray(tables.q)


def make_transition_counts(pooled):
    """Return the counts of two episodes in state 0, with the actions 1, 0 and 1."""
    counts = np.zeros((3, 2, 2, 2))
    for index in [(0, 0, 1, 0), (1, 0, 0, 0), (2, 0, 1, 1)]:
        counts[index] = 2
    return counts.sum(axis=0, keepdims=True) if pooled else counts


def get_next_values(q, cap=np.inf):
    values = np.minimum(cap, q.max(axis=-1))[:, 1:]
    return np.concatenate([values, np.zeros((RUN_COUNT, 1, 2))], axis=1)


@pytest.mark.parametrize("pooled", [False, True])
def test_rlsvi_adds_independent_normal_noise_to_its_model(pooled):
    counts = make_transition_counts(pooled)
    n = counts.sum(axis=-1) + 1
    reward_sum = (n - 1) * [0, 1]
    entries = RLSVIEntry(reward_sum, 1 / n, 1 / np.sqrt(n))
    q = sample_first_plans(qg.RLSVI(c=0.7, pooled=pooled), counts, entries)
    v = np.array([3, 2, 1])[:, None, None]
    weights = np.broadcast_to(counts + 1 / 2, (3, 2, 2, 2))
    mean = (reward_sum + np.einsum("hsax,khx->khsa", weights, get_next_values(q, cap=3))) / n
    z = ((q - mean) / (0.7 * (1 / np.sqrt(n) + v / n))).reshape(RUN_COUNT, -1)
    assert min(stats.kstest(column, "norm").pvalue for column in z.T) > 1e-4
    assert abs(np.corrcoef(z.T) - np.eye(12)).max() < 4.5 / RUN_COUNT**0.5


@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.extended
def test_psrl_plans_on_a_sample_of_its_posterior(pooled):
    counts = make_transition_counts(pooled)
    successes = counts.sum(axis=-1) * [0, 1]
    q = sample_first_plans(qg.PSRL(pooled=pooled), counts, successes)
    rng = np.random.default_rng(0)
    size = (RUN_COUNT, *successes.shape)
    rewards = rng.beta(successes + 1, counts.sum(axis=-1) - successes + 1, size)
    to_first_state = rng.beta(counts[..., 0] + 0.5, counts[..., 1] + 0.5, size)
    values = np.zeros((RUN_COUNT, 2, 1, 1))
    for h in reversed(range(3)):
        layer = 0 if pooled else h
        p = to_first_state[:, layer]
        expected = rewards[:, layer] + p * values[:, 0] + (1 - p) * values[:, 1]
        for s, a in np.ndindex(2, 2):
            assert_same_distribution(q[:, h, s, a], expected[:, s, a])
        values = expected.max(axis=-1)[..., None, None]


@pytest.mark.extended
def test_psrl_samples_each_reward_as_zero_or_one():
    lane = qg.Lane(qg.PSRL(), qg.MDP([[[0.3]]], [[[[1.0]]]], reward_range=(0, 1)))
    state = lane.run_episodes(lane.init(), 2000)
    successes = state.agent.observed.pairs.entries.item()
    assert successes.is_integer() and stats.binomtest(int(successes), 2000, 0.3).pvalue > 1e-4


@pytest.mark.parametrize("agent", [qg.RandQL(), qg.RLSVI()], ids=lambda agent: agent.name)
@pytest.mark.extended
def test_mean_regret_matches_an_independent_loop(agent):
    from benchmarks.numba_additional_agents import get_loop

    mdp = get_small_mdp()
    arrays = np.array(mdp.rewards), mdp.transitions.cumsum(axis=-1)
    loop_visits = [get_loop(agent)(*arrays, 200, seed) for seed in range(200)]
    regret = run_on_cpu(agent, mdp, 200, 200).regret[0, 0, :, -1].values
    assert_close_means(regret, (loop_visits * qg.solve(mdp).gap).sum(axis=(1, 2, 3)))
