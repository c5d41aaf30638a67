"""The additional agents, pooling and unavailable actions, against references and identities."""

import functools

import additional_reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.agents.base import Agent, as_float64

STEP_AGENTS = [qg.UCB2(), qg.UCBAdvantage(), qg.QEarlySettled(), qg.RandQL(), qg.StagedRandQL()]
ADDITIONAL_AGENTS = [*STEP_AGENTS, qg.MVP(), qg.RLSVI()]


def format_agent_id(value):
    return repr(value) if isinstance(value, Agent) else ""


@functools.cache
def get_masked_mdp():
    """Return a noisy MDP that is stationary, except for its available actions."""
    base_mdp = get_small_mdp()
    rng = np.random.default_rng(1)
    available = rng.random(SHAPE) < 0.6
    available[..., 2] |= ~available.any(axis=-1)
    rewards = np.broadcast_to(base_mdp.rewards[0], base_mdp.rewards.shape)
    transitions = np.broadcast_to(base_mdp.transitions[0], base_mdp.transitions.shape)
    return qg.MDP(rewards, transitions, available=available, noise="bernoulli", reward_range=(0, 1))


def assert_matches_reference(agent, reference_agent, mdp, episodes, tolerance=1e-9):
    """Assert that one lane has the visits, switching costs and final Q of the reference agent."""
    record = ["visits", "tables", "switches"]
    lane = run_on_cpu(agent, mdp, episodes, [3, 4], record=record).isel(agent=0, instance=0, seed=0)
    switch_counter = additional_reference.SwitchCounter(reference_agent, mdp.shape)
    np.testing.assert_array_equal(
        lane.visits, reference.replay_episodes(switch_counter, mdp, episodes, 3)
    )
    available = mdp.available
    np.testing.assert_allclose(
        lane.upper.values[available], reference_agent.upper[available], rtol=0, atol=tolerance
    )
    local_cost, global_cost = switch_counter.compute_switching_costs()
    np.testing.assert_array_equal(lane.local_switches, local_cost[lane.episode - 1])
    np.testing.assert_array_equal(lane.global_switches, global_cost[lane.episode - 1])
    return lane


parametrize_mdps = pytest.mark.parametrize("get_mdp", [get_small_mdp, get_masked_mdp])


@pytest.mark.parametrize(("get_mdp", "growth"), [(get_small_mdp, None), (get_masked_mdp, 0.5)])
def test_ucb2_matches_reference(get_mdp, growth):
    agent = qg.UCB2(c=0.4, form="remaining", growth=growth)
    lane = assert_matches_reference(
        agent, additional_reference.UCB2(get_mdp(), c=0.4, growth=growth), get_mdp(), 2000
    )
    assert (lane.visits > 200).sum() > 5


@parametrize_mdps
def test_ucb_advantage_matches_reference(get_mdp):
    hyperparameters = {"c": 0.3, "c3": 0.5, "iota": 1.5, "reference_visits": 40}
    reference_agent = additional_reference.UCBAdvantage(get_mdp(), **hyperparameters)
    # The square root amplifies the rounding error of a variance that should be 0.
    assert_matches_reference(
        qg.UCBAdvantage(**hyperparameters), reference_agent, get_mdp(), 1500, tolerance=1e-7
    )
    assert reference_agent.minimisers == {0, 1, 2}


@parametrize_mdps
def test_q_early_settled_matches_reference(get_mdp):
    hyperparameters = {"c": 0.2, "cl": 0.7, "iota": 1.5, "beta": 0.4}
    reference_agent = additional_reference.QEarlySettled(get_mdp(), **hyperparameters)
    lane = assert_matches_reference(
        qg.QEarlySettled(**hyperparameters), reference_agent, get_mdp(), 1000, tolerance=1e-7
    )
    np.testing.assert_allclose(lane.lower, reference_agent.lower, atol=1e-9)
    assert reference_agent.minimisers == {0, 1, 2} and reference_agent.is_settled.any()


@pytest.mark.parametrize(
    ("cls", "get_mdp", "hyperparameters"),
    [
        (qg.MVP, get_small_mdp, {"c": 0.8, "iota": 1.5, "data": "latest-half"}),
        (qg.MVP, get_masked_mdp, {"c": 1, "iota": 1, "data": "at-doubling"}),
        (qg.MVP, get_masked_mdp, {"c": 1, "iota": 1, "data": "latest-half", "pooled": True}),
        (qg.UCBVI, get_masked_mdp, {"c": 0.7}),
        (qg.UCBVI, get_masked_mdp, {"c": 0.7, "pooled": True}),
        (qg.StrongEuler, get_masked_mdp, {"c": 0.05, "pooled": True}),
    ],
)
def test_model_based_agent_matches_reference(cls, get_mdp, hyperparameters):
    reference_agent = getattr(additional_reference, cls.__name__)(get_mdp(), **hyperparameters)
    assert_matches_reference(cls(**hyperparameters), reference_agent, get_mdp(), 200)


def test_switching_costs_with_elimination_match_reference():
    reference_agent = reference.PaperAgent("refined-amb", SHAPE, c=0.2)
    lane = assert_matches_reference(qg.RefinedAMB(c=0.2), reference_agent, get_small_mdp(), 500)
    assert 0 < lane.global_switches[-1] < lane.local_switches[-1]


@pytest.mark.parametrize(
    "agent",
    [qg.RandQL(), qg.StagedRandQL(), qg.PSRL(), qg.RLSVI(), qg.UCBMomentum()],
    ids=format_agent_id,
)
@pytest.mark.extended
def test_unavailable_actions_are_never_selected(agent):
    mdp = get_masked_mdp()
    visits = run_on_cpu(agent, mdp, 200, [3, 4], record="visits").visits.values[0, 0]
    assert not visits[:, ~mdp.available].any()


@pytest.mark.parametrize("agent", [qg.PSRL(), qg.RLSVI(pooled=True)], ids=format_agent_id)
@pytest.mark.extended
def test_sampled_values_exclude_unavailable_actions(agent):
    """Action 0 leads to a state whose only action has reward 0, and whose others are unvisited."""
    rewards = np.zeros((3, 6))
    rewards[2, 0] = 0.3
    transitions = np.zeros((3, 6, 3))
    transitions[:, 0, 1] = 1
    transitions[:, 1:, 2] = 1
    available = np.arange(6) < np.array([[2], [1], [1]])
    mdp = qg.MDP(
        [rewards] * 2, [transitions] * 2, [1, 0, 0], available=available, reward_range=(0, 1)
    )
    assert run_on_cpu(agent, mdp, 1000, 10, record="visits").visits[0, 0, :, 0, 0, 0].mean() < 200


def find_visit_counts(agent, horizon, predicate, max_count=300):
    """Return the visit counts at which `predicate(entry, updated_entry, visit, step)` is true."""
    step = qg.Task(horizon, 2, 2).get_step(1.0)

    def apply_visit(entry, t):
        memory = agent.start_memory(step)
        visit = qg.Visit(t, 0.0, 0.0, False, next_memory=memory, key=jax.random.key(0))
        updated_entry = as_float64(agent.learn(entry, visit, step))
        return updated_entry, predicate(entry, updated_entry, visit, step)

    with jax.enable_x64(True):
        start = as_float64(agent.start(step))
        is_true = jax.lax.scan(apply_visit, start, jnp.arange(1.0, max_count + 1))[1]
        return (np.flatnonzero(is_true) + 1).tolist()


@pytest.mark.extended
def test_stages_end_at_the_known_counts():
    def has_stage_ended(entry, updated_entry, *_):
        return entry.length != updated_entry.length

    assert find_visit_counts(qg.UCBAdvantage(), 2, has_stage_ended)[:8] == [
        2,
        5,
        9,
        15,
        24,
        37,
        56,
        84,
    ]
    assert find_visit_counts(qg.UCBAdvantage(), 5, has_stage_ended)[:8] == [
        5,
        11,
        18,
        26,
        35,
        45,
        57,
        71,
    ]
    assert find_visit_counts(qg.UCBAdvantage(), 49, has_stage_ended)[:3] == [49, 99, 150]
    assert find_visit_counts(qg.StagedRandQL(ensemble=1), 2, has_stage_ended)[:6] == [
        2,
        5,
        9,
        15,
        25,
        40,
    ]
    assert find_visit_counts(qg.StagedRandQL(ensemble=1), 49, has_stage_ended)[:3] == [49, 99, 150]


def test_ucb2_triggers_at_the_known_counts():
    def find_triggers(horizon, max_count, growth=None):
        agent = qg.UCB2(growth=growth)
        return find_visit_counts(
            agent, horizon, lambda _, *arguments: agent.reconsiders(*arguments), max_count
        )

    assert find_triggers(2, 55) == [*range(1, 45), 47, 51, 55]
    assert find_triggers(5, 267) == [*range(1, 255), 259, 263, 267]
    for horizon, growth in [(1, None), (7, None), (1, 1.0), (3, 2.0), (1, 0.01)]:
        assert find_triggers(horizon, 10**5, growth) == sorted(
            additional_reference.compute_ucb2_triggers(horizon, 10**5, growth)
        )


def test_ucb2_is_ucb_hoeffding_while_every_count_is_a_trigger():
    agents = [qg.UCBHoeffding(), qg.UCB2(growth=1e-6), qg.UCB2()]
    result = run_on_cpu(agents, get_small_mdp(), 20_000, [3, 4], record="switches")
    hoeffding_regret, tiny_growth_regret, default_regret = result.regret.values
    np.testing.assert_array_equal(tiny_growth_regret, hoeffding_regret)
    is_early = result.episode.values <= 90
    np.testing.assert_array_equal(default_regret[..., is_early], hoeffding_regret[..., is_early])
    assert (result.local_switches[2, ..., -1] < result.local_switches[0, ..., -1] / 2).all()


def test_q_early_settled_bonuses_telescope():
    """R is the weighted mean of its targets and lower-order terms, plus B."""
    agent = qg.QEarlySettled(form="printed")
    step = qg.Task(4, 2, 2).get_step(1.0)
    v, w = np.random.default_rng(0).random((2, 30)) * 3
    t = np.arange(1.0, 31)
    eta = 5 / (4 + t)
    weights = eta * np.append(np.cumprod((1 - eta)[::-1])[-2::-1], 1)
    with jax.enable_x64(True):
        entry = agent.start(step)
        memory = agent.start_memory(step)
        for count, value, reference_value in zip(t, v, w, strict=True):
            next_memory = memory._replace(reference=reference_value)
            value = agent.estimate(entry)._replace(upper=value)
            entry = agent.learn(
                entry, qg.Visit(count, 0.5, value, False, next_memory=next_memory), step
            )
    advantage_std = np.sqrt(weights @ (v - w - weights @ (v - w)) ** 2)
    last_bonus = 2 / 30**0.5 * (w.std() + 2 * advantage_std)
    expected = weights @ (0.5 + v - w + w.cumsum() / t + 16 / t**0.75) + last_bonus
    assert float(entry.refined) == pytest.approx(expected, rel=1e-12)


@pytest.mark.extended
def test_mvp_with_all_data_equals_ucbvi():
    agents = [qg.MVP(data="all"), qg.UCBVI(bonus="bernstein")]
    result = run_on_cpu(agents, get_small_mdp(), 400, [3, 4, 5], record=["visits", "tables"])
    np.testing.assert_array_equal(*result.visits)
    np.testing.assert_allclose(*result.upper, atol=1e-9)


def test_mvp_switches_only_when_a_count_has_doubled():
    lanes = run_on_cpu(qg.MVP(c=3), get_small_mdp(), 20_000, [3, 4], record=["visits", "switches"])
    doublings = np.frexp(lanes.visits.values)[1].sum(axis=(-3, -2, -1))
    assert (lanes.global_switches[..., -1] <= doublings).all()
    iota = qg.MVP(failure_probability=0.1).resolve(qg.Task(5, 5, 5), 10**5).iota
    assert iota == pytest.approx(np.log(200 * 25 * 25 * 1e10 / 0.1))


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("agent", ADDITIONAL_AGENTS, ids=format_agent_id)
@pytest.mark.extended
def test_default_hyperparameters_give_sublinear_regret(agent, noise):
    mdp = get_small_mdp().with_noise() if noise else get_small_mdp()
    episodes = 20_000
    regret = run_on_cpu(agent, mdp, episodes, 10).regret[0, 0]
    uniform_policy_regret = qg.solve(mdp).gap.mean(axis=(1, 2)).sum() * episodes
    second_half_regret = regret[:, -1] - regret.sel(episode=episodes // 2, method="nearest")
    assert (
        second_half_regret.max() < 0.1 * uniform_policy_regret / 2
        and second_half_regret.mean() < 0.4 * regret[:, -1].mean()
    )


@pytest.mark.parametrize(
    "agent",
    [
        qg.UCB2(c=10, form="remaining"), qg.UCBAdvantage(c=10), qg.UCBAdvantage(c1=20, cb=10, c3=0),
        qg.QEarlySettled(c=10, cl=0), qg.MVP(c2=20, c3=0), qg.RandQL(prior=1000),
        qg.StagedRandQL(prior=1000),
    ],
    ids=format_agent_id,
)  # fmt: skip
@pytest.mark.extended
def test_large_constant_preserves_optimism_with_noisy_rewards(agent):
    bandit = qg.MDP([[[0.4, 0.6]]], np.ones((1, 1, 2, 1)), noise="bernoulli")
    assert (run_on_cpu(agent, bandit, 2000, 200, record="tables").upper >= [0.4, 0.6]).all()


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (qg.UCB2, "growth", 0), (qg.UCBAdvantage, "reference_visits", 0), (qg.MVP, "data", "half"),
        (qg.QEarlySettled, "beta", -1), (qg.RandQL, "ensemble", 2.5), (qg.RandQL, "kappa", 0),
        (qg.StagedRandQL, "running_minimum", "no"), (qg.PSRL, "pooled", "no"), (qg.RLSVI, "c", -1),
    ],
)  # fmt: skip
def test_error_names_invalid_hyperparameter(cls, name, value):
    with pytest.raises(ValueError, match=name):
        cls(**{name: value})
