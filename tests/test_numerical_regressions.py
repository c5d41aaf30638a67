"""Regression tests for cases in which a bug would give a plausible but wrong result."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import run_on_cpu

import qgap_jax as qg
from qgap_jax.lane import alias_sampling
from qgap_jax.utils.jax_config import use_float64


@pytest.mark.extended
def test_policy_regret_does_not_change_visits_when_epsilon_decays_to_zero():
    agent = qg.EpsilonGreedy(epsilon=optax.linear_schedule(1.0, 0.0, 1000))
    mdp = qg.random_mdp(2, 3, 3)
    gaps_result = run_on_cpu(agent, mdp, 5000, 5, regret="gaps")
    policy_result = run_on_cpu(agent, mdp, 5000, 5, regret="policy")
    assert (policy_result.visits.sum(["state", "action"]) == 5000).all()
    np.testing.assert_array_equal(policy_result.visits, gaps_result.visits)
    assert (policy_result.regret.diff("episode") >= 0).all()


@pytest.mark.parametrize(
    "agent",
    [
        *(cls(c=10) for cls in (qg.UCBHoeffding, qg.AMB, qg.UCBMomentum, qg.UCBVI, qg.StrongEuler)),
        qg.RefinedAMB(c=10, form="remaining"),
        qg.UCBBernstein(c1=10, c2=10),
        qg.UCBVI(c=10, bonus="bernstein"),
    ],
    ids=repr,
)
@pytest.mark.extended
def test_large_bonus_keeps_every_seed_optimistic_under_noise(agent):
    bandit = qg.MDP([[[0.4, 0.6]]], np.ones((1, 1, 2, 1)), noise="bernoulli")
    result = run_on_cpu(agent, bandit, 2000, 200, record="tables")
    assert (result.upper >= [0.4, 0.6]).all()


@pytest.mark.parametrize("high_bits", [0, 2**32 - 1])
def test_alias_sampling_compares_only_low_bits_with_threshold(high_bits):
    threshold = 1000
    primary = 7
    alias = 9
    with use_float64():
        entry = jnp.uint64(threshold << 32 | primary << 16 | alias)
        outcomes = [
            int(alias_sampling.select_outcome(entry, jnp.uint64(high_bits << 32 | low_bits), 12))
            for low_bits in (threshold - 1, threshold)
        ]
    assert outcomes == [primary, alias]
