"""The paper's four agents."""

import math

import numpy as np
import optax
import pytest
import reference
from helpers import (
    PAPER_AGENTS,
    SHAPE,
    SMALL_BONUS_AGENTS,
    assert_close_means,
    get_small_mdp,
    run_on_cpu,
)

import qgap_jax as qg

PAPER_AGENT_CLASSES = [type(agent) for agent in PAPER_AGENTS]


def assert_matches_reference(agent, mdp, episodes, device="cpu", **options):
    """Assert that one lane has the visits and tables of the reference agent, and return that."""
    result = run_on_cpu(agent, mdp, episodes, [7, 1, 2], record=["visits", "tables"], device=device)
    lane = result.isel(agent=0, instance=0, seed=0)
    reference_agent = reference.PaperAgent(
        agent.name, mdp.shape, agent.c, form=agent.form, **options
    )
    np.testing.assert_array_equal(
        lane.visits, reference.replay_episodes(reference_agent, mdp, episodes, 7)
    )
    np.testing.assert_allclose(lane.upper, reference_agent.upper, rtol=0, atol=1e-9)
    if agent.name != "ucb-hoeffding":
        np.testing.assert_allclose(lane.lower, reference_agent.lower, rtol=0, atol=1e-9)
        np.testing.assert_array_equal(lane.candidate, reference_agent.candidate)
    return reference_agent


@pytest.mark.parametrize("form", ["printed", "remaining"])
@pytest.mark.parametrize("cls", PAPER_AGENT_CLASSES)
def test_matches_reference_with_elimination_and_decided_states(cls, form):
    reference_agent = assert_matches_reference(cls(c=0.2, form=form), get_small_mdp(), 4000)
    if cls is not qg.UCBHoeffding:
        decided = reference_agent.candidate.sum(axis=-1) == 1
        assert decided[1:-1].any() and decided[-1].any() and not decided.all()


@pytest.mark.parametrize("agent", SMALL_BONUS_AGENTS, ids=lambda agent: agent.name)
def test_cuda_kernel_matches_reference(agent, fake_gpus):
    assert_matches_reference(agent, get_small_mdp(), 2000, device="gpu")


def test_matches_reference_with_schedule_noise_and_failure_probability():
    schedule = optax.linear_schedule(1.0, 0.02, 50)
    agent = qg.RefinedAMB(c=0.05, form="remaining", failure_probability=0.1, step_size=schedule)
    H, S, A = SHAPE
    assert_matches_reference(
        agent,
        get_small_mdp().with_noise(),
        1500,
        noisy=True,
        iota=math.log(2 * S * A * 1500 * H / 0.1),
        eta=lambda t: 1 - 0.98 * min(t - 1, 50) / 50,
    )


def test_matches_reference_on_sparse_stationary_mdp():
    mdp = qg.random_mdp(4, 6, 2, successors=2, stationary=True)
    assert_matches_reference(qg.RefinedAMB(c=0.1), mdp, 1500)


@pytest.mark.parametrize(
    ("form", "rewards", "upper", "lower"),
    [
        ("printed", [0.5], [1.5], [-0.5]),
        ("remaining", [0.5], [0.5], [0.5]),
        # b = sqrt(8), and the first step bootstraps from VU = 2 and VL = 0.
        ("printed", [0.5, 0.25], [2.5 + 8**0.5, 0.25 + 8**0.5], [0.5 - 8**0.5, 0.25 - 8**0.5]),
        # b = sqrt(2) and then 0, and the first step bootstraps from VU = 1.
        ("remaining", [0.5, 0.25], [1.5 + 2**0.5, 0.25], [0.5 - 2**0.5, 0.25]),
    ],
)
def test_tables_after_one_episode_match_hand_computed_values(form, rewards, upper, lower):
    H = len(rewards)
    mdp = qg.MDP(np.repeat(rewards, 2).reshape(H, 1, 2), np.ones((H, 1, 2, 1)))
    agents = [qg.UCBHoeffding(form=form), qg.AMB(c=1, form=form), qg.ULCBHoeffding(form=form)]
    ucb, amb, ulcb = (
        run_on_cpu(agent, mdp, 1, 1, record="tables").squeeze("state") for agent in agents
    )
    caps = [H] * H if form == "printed" else [*range(H, 0, -1)]
    for lane in (ucb, ulcb):
        np.testing.assert_allclose(lane.upper[0, 0, 0], np.transpose([upper, caps]))
    np.testing.assert_allclose(ulcb.lower[0, 0, 0, :, 0], lower)
    np.testing.assert_allclose(amb.upper[0, 0, 0, :, 0], np.minimum(upper, caps))
    np.testing.assert_allclose(amb.lower[0, 0, 0, :, 0], np.maximum(lower, 0))


@pytest.mark.parametrize("agent", PAPER_AGENTS, ids=lambda agent: agent.name)
@pytest.mark.extended
def test_mean_regret_matches_the_compiled_loop(agent):
    from benchmarks import numba_paper_agents as loops

    mdp = get_small_mdp()
    agent_id = loops.AGENT_IDS[agent.name]
    arrays = np.array(mdp.rewards), np.array(mdp.transitions)
    loop_visits = [
        loops.run_plain_loop(agent_id, *arrays, 50_000, agent.c, seed) for seed in range(20)
    ]
    regret = run_on_cpu(agent, mdp, 50_000, 20).regret[0, 0, :, -1].values
    assert_close_means(regret, (loop_visits * qg.solve(mdp).gap).sum(axis=(1, 2, 3)))


def test_refined_amb_is_ulcb_until_a_state_is_decided():
    result = run_on_cpu(SMALL_BONUS_AGENTS[1:3], get_small_mdp(), 4000, 3, record="decided")
    undecided = (result.decided[1] == 0).values
    ulcb, refined = result.regret.values
    assert undecided.any() and (ulcb != refined).any()
    np.testing.assert_array_equal(ulcb[undecided], refined[undecided])


@pytest.mark.parametrize("form", ["printed", "remaining"])
def test_rounding_error_does_not_eliminate_tied_optimal_actions(form):
    rewards = np.broadcast_to([0.05, 0.1, 0.1], SHAPE)
    mdp = qg.MDP(rewards, get_small_mdp().transitions)
    agents = [cls(c=0.2, form=form) for cls in PAPER_AGENT_CLASSES[1:]]
    result = run_on_cpu(agents, mdp, 100_000, 3, record=["visits", "tables"])
    assert result.candidate[..., 1:].all() and not result.candidate[..., -1, :, 0].any()
    assert (result.upper >= result.lower - 1e-12).all()


@pytest.mark.parametrize(
    ("create_agent", "message"),
    [
        (lambda: qg.AMB(c=-1), "c must be"),
        (lambda: qg.AMB(c=float("nan")), "c must be"),
        (lambda: qg.AMB(c="2"), "c must be"),
        (lambda: qg.AMB(iota=2, failure_probability=0.1), "not both"),
        (lambda: qg.AMB(failure_probability=0), "failure_probability"),
        (lambda: qg.AMB(form="remainig"), "Did you mean 'remaining'"),
        (lambda: qg.AMB(stepsize=0.1), "Did you mean 'step_size'"),
        (lambda: qg.AMB(step_size=1.5), "step_size must be"),
        (lambda: qg.AMB(step_size=lambda t: 1 / t), r"step_size\(0\) is inf"),
        (lambda: qg.AMB(step_size=lambda t: 1 / math.sqrt(t + 1)), "jax.numpy"),
        (lambda: qg.EpsilonGreedy(epsilon=2), "epsilon"),
        (lambda: qg.UCBVI(bonus="x"), "bernstein"),
        (lambda: qg.sweep(qg.AMB, c=[]), "empty"),
        (lambda: qg.sweep(qg.AMB(), c=[1]), "class"),
    ],
)
def test_invalid_hyperparameter_raises_descriptive_error(create_agent, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_agent()
