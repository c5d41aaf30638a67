"""A lane's episodes depend neither on what is recorded nor on the other lanes in its batch."""

import dataclasses

import numpy as np
import optax
import pytest
from helpers import SHAPE, SMALL_BONUS_AGENTS, run_on_cpu

import qgap_jax as qg
from qgap_jax.lane.probes import BUILT_IN_PROBES
from qgap_jax.runner import scheduler, worker

AGENTS = [
    *SMALL_BONUS_AGENTS,
    qg.EpsilonGreedy(epsilon=optax.linear_schedule(1.0, 0.0, 100)),
    qg.UCBHoeffding(c=0.1, step_size=optax.exponential_decay(1.0, 50, 0.5)),
    qg.UCBBernstein(iota=0.3),
    qg.UCBMomentum(),
    qg.UCBVI(),
    qg.PSRL(),
]
MDP_OPTIONS = [{}, {"successors": 2}, {"stationary": True}]
REGRET_DEFINITIONS = ["gaps", "policy", "realised"]


def make_agent_of_same_family(agent):
    """Return an agent that differs in one numeric hyperparameter, and so shares lane batches."""
    name = next(name for name in ("c", "iota", "prior", "initial") if hasattr(agent, name))
    return dataclasses.replace(agent, **{name: 0.75})


@pytest.mark.parametrize("seed", range(len(AGENTS)), ids=[agent.name for agent in AGENTS])
@pytest.mark.extended
def test_lane_is_invariant_to_batching_and_probes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    agent = AGENTS[seed]
    mdp_options = MDP_OPTIONS[rng.integers(3)]
    small_mdp = qg.random_mdp(*SHAPE, seed=seed, instances=2, **mdp_options)
    large_mdp = qg.random_mdp(*SHAPE, seed=seed, instances=5, **mdp_options)
    if rng.random() < 0.5:
        small_mdp = small_mdp.with_noise()
        large_mdp = large_mdp.with_noise()
    regret = REGRET_DEFINITIONS[seed % 3]
    record = [
        "visits",
        "tables",
        *rng.choice([*BUILT_IN_PROBES, "switches", "policy"], 3, replace=False),
    ]

    without_probes = run_on_cpu(agent, small_mdp, 300, [7], workers=1)
    unbatched = run_on_cpu(agent, small_mdp, 300, [7], workers=1, regret=regret, record=record)
    np.testing.assert_array_equal(unbatched.visits, without_probes.visits)

    monkeypatch.setattr(scheduler, "_LOCAL_CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(worker, "_lane_episodes_per_call", {})
    agents = (
        [agent]
        if isinstance(agent, qg.EpsilonGreedy)
        else [make_agent_of_same_family(agent), agent]
    )
    seeds = rng.permutation(int(rng.integers(8, 14)))
    batched = run_on_cpu(agents, large_mdp, 300, seeds, workers=3, regret=regret, record=record)
    for name in unbatched.data_vars:
        if "seed" not in unbatched[name].dims:
            continue
        actual = batched[name].isel(agent=-1, instance=[0, 1]).sel(seed=[7])
        np.testing.assert_array_equal(actual, unbatched[name].isel(agent=0), err_msg=name)
