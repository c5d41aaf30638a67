"""The baseline agents, against reference agents and exact distributions."""

import numpy as np
import pytest
import reference
from helpers import SHAPE, assert_close_means, get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg

BASELINES = [
    qg.EpsilonGreedy(), qg.UCBBernstein(), qg.UCBMomentum(),
    qg.UCBVI(), qg.StrongEuler(), qg.PSRL(),
]  # fmt: skip


def decay_epsilon(k):
    return 30 / (30 + k)


@pytest.mark.parametrize(
    ("agent", "reference_agent"),
    [
        (qg.EpsilonGreedy(epsilon=decay_epsilon), reference.QLearning(SHAPE)),
        (qg.UCBBernstein(c1=0.1, c2=0.3), reference.UCBBernstein(SHAPE, 0.1, 0.3)),
        (qg.UCBMomentum(), reference.UCBMomentum(SHAPE)),
        (qg.UCBVI(c=0.7), reference.ModelBasedAgent(SHAPE, "hoeffding", 0.7)),
        (qg.UCBVI(bonus="bernstein"), reference.ModelBasedAgent(SHAPE, "bernstein")),
        (qg.StrongEuler(c=0.2, iota=0.5), reference.ModelBasedAgent(SHAPE, "euler", 0.2, 0.5)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_matches_reference(agent, reference_agent):
    mdp = get_small_mdp().with_noise()
    epsilon = getattr(agent, "epsilon", lambda k: 0)
    result = run_on_cpu(agent, mdp, 400, [3, 4, 5], record=["visits", "tables"])
    lane = result.isel(agent=0, instance=0, seed=0)
    np.testing.assert_array_equal(
        lane.visits, reference.replay_episodes(reference_agent, mdp, 400, 3, epsilon)
    )
    np.testing.assert_allclose(lane.upper, reference_agent.upper, rtol=0, atol=1e-9)


@pytest.mark.parametrize("agent", BASELINES, ids=lambda agent: agent.name)
@pytest.mark.extended
def test_regret_definitions_agree_and_run_resumes(agent, tmp_path):
    mdp = get_small_mdp()
    gaps, policy, realised = (
        run_on_cpu(agent, mdp, 300, 40, regret=definition, workers=8)
        for definition in ("gaps", "policy", "realised")
    )
    for other in (policy, realised):
        np.testing.assert_array_equal(other.visits, gaps.visits)
        assert stats.ttest_1samp((other.regret - gaps.regret)[0, 0, :, -1], 0).pvalue > 1e-4
    run_on_cpu(agent, mdp, 123, 40, checkpoint=tmp_path, workers=8)
    assert run_on_cpu(agent, mdp, 300, 40, checkpoint=tmp_path, workers=8).identical(gaps)


@pytest.mark.parametrize("agent", BASELINES, ids=lambda agent: agent.name)
@pytest.mark.slow
def test_gpu_and_cpu_give_equal_visits(agent, fake_gpus):
    cpu, gpu = (
        run_on_cpu(agent, get_small_mdp(), 30, 6, device=device) for device in ("cpu", "gpu")
    )
    np.testing.assert_array_equal(cpu.visits, gpu.visits)


def test_policy_regret_of_uniform_policy_is_exact():
    mdp = qg.random_mdp(*SHAPE, seed=3)
    mdp = qg.MDP(mdp.rewards, mdp.transitions, initial=[0, 1, 0, 0])
    value = np.zeros(SHAPE[1])
    for h in reversed(range(mdp.horizon)):
        value = (mdp.rewards[h] + mdp.transitions[h] @ value).mean(axis=1)
    result = run_on_cpu(qg.EpsilonGreedy(epsilon=1), mdp, 50, 40, regret="policy", workers=8)
    suboptimality = qg.solve(mdp).v[0, 1] - value[1]
    np.testing.assert_allclose(result.regret[0, 0, 0], suboptimality * result.episode)


@pytest.mark.extended
def test_psrl_matches_a_compiled_loop_on_mean_regret():
    from benchmarks import numba_baselines as loops

    mdp = get_small_mdp()
    arrays = np.array(mdp.rewards), mdp.transitions.cumsum(axis=-1)
    loop_visits = [
        loops.run_model_based_loop(loops.PSRL, *arrays, 300, seed) for seed in range(200)
    ]
    regret = run_on_cpu(qg.PSRL(), mdp, 300, 200).regret[0, 0, :, -1].values
    assert_close_means(regret, (loop_visits * qg.solve(mdp).gap).sum(axis=(1, 2, 3)))
