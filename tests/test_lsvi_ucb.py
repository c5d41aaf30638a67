"""LSVI-UCB, against a transcription of its paper that refits from all samples."""

import jax
import numpy as np
import pytest
from helpers import run_on_cpu

import qgap_jax as qg
from qgap_jax.runner.cost_model import estimate_job_seconds
from qgap_jax.runner.job import Job
from qgap_jax.utils.jax_config import use_float64

AGENT = qg.LSVIUCB(c=0.03, ridge=0.5, form="remaining")
RECORD = ["visits", "tables"]


def make_linear_mdp(**options):
    return qg.random_mdp(3, 5, 3, feature_dimension=4, **options)


def run_agent(agent, mdp, episodes=300, seeds=2, **options):
    return run_on_cpu(agent, mdp, episodes, seeds, record=RECORD, workers=1, **options)


def record_episodes(agent, mdp, episode_count):
    """Return the trajectories of a lane, and its Q before the first and after each episode."""
    with jax.enable_x64(True):
        lane = qg.Lane(agent, mdp)

        def run_episode(state, _):
            next_state, episode = lane.episode(state)
            return next_state, (episode, lane.tables(state).upper)

        scan = jax.jit(lambda: jax.lax.scan(run_episode, lane.init(3), length=episode_count)[1])
        return jax.device_get(scan())


def refit_q(agent, features, available, episodes, episode_count):
    """Return Q after `episode_count` episodes, by Algorithm 1 of Jin et al. 2020."""
    horizon, state_count, _ = available.shape
    d = features.shape[-1]
    q, values = np.zeros(available.shape), np.zeros(state_count)
    for h in reversed(range(horizon)):
        gram, moments = agent.ridge * np.eye(d), np.zeros(d)
        for k in range(episode_count):
            phi = features[episodes.states[k, h], episodes.actions[k, h]]
            gram += np.outer(phi, phi)
            moments += phi * (episodes.rewards[k, h] + values[episodes.next_states[k, h]])
        cap = horizon if agent.form == "printed" else horizon - h
        beta = agent.c * d * cap * np.sqrt(agent.iota)
        variances = np.einsum("sai,ij,saj->sa", features, np.linalg.inv(gram), features)
        q[h] = np.minimum(features @ np.linalg.solve(gram, moments) + beta * variances**0.5, cap)
        values = np.where(available[h], q[h], -np.inf).max(axis=1)
    return q


def make_mdp_with_unavailable_actions():
    mdp = make_linear_mdp()
    available = np.random.default_rng(0).random(mdp.shape) < 0.5
    available[..., 1] = True
    return qg.MDP(mdp.rewards, mdp.transitions, available=available, features=mdp.features)


@pytest.mark.parametrize(
    ("agent", "make_mdp"),
    [
        (qg.LSVIUCB(c=0.2, iota=2), lambda: make_linear_mdp(noise="gaussian")),
        (qg.LSVIUCB(c=0.3, ridge=0.5, form="remaining"), make_mdp_with_unavailable_actions),
        pytest.param(  # the sums over features have two blocks
            qg.LSVIUCB(c=0.01),
            lambda: qg.random_mdp(2, 3, 33, feature_dimension=27),
            marks=pytest.mark.extended,
        ),
        pytest.param(
            AGENT,
            lambda: qg.random_mdp(1, 1, 4, feature_dimension=2, noise="bernoulli"),
            marks=pytest.mark.extended,
        ),
    ],
    ids=["printed", "unavailable actions", "large", "bandit"],
)
def test_q_and_actions_equal_those_of_a_refit_from_all_samples(agent, make_mdp):
    mdp = make_mdp()
    available = np.ones(mdp.shape, bool) if mdp.available is None else mdp.available
    episodes, q_tables = record_episodes(agent, mdp, 60)
    for k, q in enumerate(q_tables):
        expected = refit_q(agent, mdp.features, available, episodes, k)
        np.testing.assert_allclose(q[available], expected[available], atol=1e-12)
        rows = np.where(available, expected, -np.inf)[range(mdp.horizon), episodes.states[k]]
        assert (rows[range(mdp.horizon), episodes.actions[k]] > rows.max(axis=1) - 1e-9).all()


@pytest.mark.extended
def test_one_hot_features_give_the_tabular_formula():
    mdp = qg.random_mdp(3, 4, 2, noise="bernoulli").with_features(np.eye(8).reshape(4, 2, 8))
    episodes, q_tables = record_episodes(AGENT, mdp, 201)
    values = np.zeros(4)
    for h in reversed(range(3)):
        counts, sums = np.zeros((2, 4, 2))
        index = episodes.states[:-1, h], episodes.actions[:-1, h]
        np.add.at(counts, index, 1)
        np.add.at(sums, index, episodes.rewards[:-1, h] + values[episodes.next_states[:-1, h]])
        bonus = AGENT.c * 8 * (3 - h) / np.sqrt(counts + AGENT.ridge)
        q = np.minimum(sums / (counts + AGENT.ridge) + bonus, 3 - h)
        np.testing.assert_allclose(q_tables[-1, h], q, atol=1e-12)
        values = q.max(axis=1)


@pytest.mark.extended
def test_rotating_or_scaling_the_features_changes_nothing():
    mdp = make_linear_mdp()
    expected = run_agent(AGENT, mdp)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4))).Q
    scaled_agent = qg.LSVIUCB(c=AGENT.c, ridge=AGENT.ridge * 0.3**2, form=AGENT.form)
    for agent, features in [(AGENT, mdp.features @ rotation), (scaled_agent, 0.3 * mdp.features)]:
        actual = run_agent(agent, mdp.with_features(features))
        np.testing.assert_array_equal(actual.visits, expected.visits)
        np.testing.assert_allclose(actual.upper, expected.upper, atol=1e-11)


@pytest.mark.extended
def test_a_sweep_equals_lane_on_the_second_instance():
    mdp = make_linear_mdp(instances=2)
    agents = qg.sweep(qg.LSVIUCB, c=[0.01, 0.1], ridge=[0.1, 1], form="remaining")
    assert len(Job(agents, mdp, 300, 2).families) == 1
    result = run_agent(agents, mdp)
    with use_float64():
        lane = qg.Lane(agents[2], mdp)
        run_seeds = jax.vmap(lambda seed: lane.run_episodes(lane.init(seed, 1), 300))
        states = jax.jit(run_seeds)(np.arange(2))
    np.testing.assert_array_equal(states.visits, result.visits[2, 1])


def test_a_resumed_run_is_bit_identical(tmp_path):
    mdp = make_linear_mdp()
    run_agent(AGENT, mdp, 70, checkpoint=tmp_path)
    resumed, expected = run_agent(AGENT, mdp, checkpoint=tmp_path), run_agent(AGENT, mdp)
    np.testing.assert_array_equal(resumed.upper, expected.upper)
    np.testing.assert_array_equal(resumed.regret[..., -1], expected.regret[..., -1])


@pytest.mark.extended
def test_ties_follow_the_rule_of_the_run():
    mdp = make_linear_mdp()
    agent = qg.LSVIUCB(c=100, form="remaining")  # every Q is at its cap
    assert not run_agent(agent, mdp, ties="first").visits[..., 1:].any()
    assert run_agent(agent, mdp).visits.sum(["step", "state"]).all()


def test_failure_probability_sets_the_theorems_log_factor():
    lane = qg.Lane(qg.LSVIUCB(failure_probability=0.05), make_linear_mdp(), episodes=1000)
    assert lane.agent.iota == pytest.approx(np.log(2 * 4 * 3000 / 0.05))


def test_the_error_for_an_mdp_without_features_shows_how_to_add_them():
    mdp = qg.random_mdp(2, 3, 2)
    with pytest.raises(ValueError, match="needs an MDP with features") as error:
        qg.run(AGENT, mdp, 10)
    remedy = str(error.value).partition("one-hot features with ")[2]
    assert qg.Lane(AGENT, eval(remedy, {"mdp": mdp, "np": np})).task.feature_dimension == 6


@pytest.mark.parametrize("settings", [{"ridge": 0}, {"c": -1}, {"form": "x"}, {"iota": -1}])
def test_invalid_hyperparameters_are_rejected(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        qg.LSVIUCB(**settings)


def refit_q_from_visits(agent, mdp, visits):
    """Return Q and its bonus in extended precision, for a deterministic `mdp`."""
    features = mdp.features.reshape(-1, mdp.features.shape[-1]).astype(np.longdouble)
    d = features.shape[1]
    q, bonus = np.zeros((2, mdp.horizon, len(features)))
    values = np.zeros(mdp.states)
    for h in reversed(range(mdp.horizon)):
        weighted = features.T * visits[h].ravel()
        system = np.hstack([weighted @ features + agent.ridge * np.eye(d), features.T])
        for i in range(d):  # Gauss-Jordan elimination, since `np.linalg` has no long double
            pivot_row = system[i] / system[i, i]
            system -= np.outer(system[:, i], pivot_row)
            system[i] = pivot_row
        kernel = features @ system[:, d:]
        targets = (mdp.rewards[h] + mdp.transitions[h] @ values).ravel()
        bonus[h] = agent.c * d * mdp.horizon * np.sqrt(kernel.diagonal())
        q[h] = np.minimum(kernel @ (visits[h].ravel() * targets) + bonus[h], mdp.horizon)
        values = q[h].reshape(mdp.shape[1:]).max(axis=1)
    return q.reshape(mdp.shape), bonus.reshape(mdp.shape)


def make_ill_conditioned_mdp():
    """Rotate one-hot features, so that G mixes counts of about K with counts of about ln K."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6))).Q
    return qg.random_mdp(2, 3, 2, successors=1).with_features(rotation.reshape(3, 2, 6))


@pytest.mark.parametrize(("ridge", "tolerance"), [(1, 1e-7), (1e-6, 1e-3)])
@pytest.mark.extended
def test_a_million_rank_one_updates_agree_with_a_fresh_factorisation(ridge, tolerance):
    agent, mdp = qg.LSVIUCB(c=0.1, ridge=ridge), make_ill_conditioned_mdp()
    result = run_agent(agent, mdp, 10**6, seeds=1).squeeze()
    expected, bonus = refit_q_from_visits(agent, mdp, result.visits.values)
    assert (abs(result.upper.values - expected) / bonus).max() < tolerance


def test_the_estimated_time_is_linear_in_the_state_count():
    small, large = (
        estimate_job_seconds(Job(AGENT, qg.random_mdp(2, states, 4, feature_dimension=8), 10, 1))
        for states in (20, 200)
    )
    assert 2 < large / small <= 10


@pytest.mark.extended
def test_the_benchmarks_numba_loop_makes_the_same_visits():
    linear = pytest.importorskip("benchmarks.linear", reason="numba is missing")
    linear.assert_same_visits(linear.compile_loop(linear.multiply_by_rows))
