"""Recorded switching costs and policies, and the validation of lanes after each chunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, SMALL_BONUS_AGENTS, get_small_mdp, make_family_plan, run_on_cpu

import qgap_jax as qg
from qgap_jax.runner.worker import find_invalid_lane


def test_switches_and_final_policy_match_numpy_reference(tmp_path):
    mdp = get_small_mdp()
    H, S, _ = SHAPE
    reference_agent = reference.PaperAgent("ucb-hoeffding", SHAPE, 0.2)
    policies = []

    def record_policy(*_):
        policies.append([[reference_agent.act(h, s) for s in range(S)] for h in range(H)])

    reference.replay_episodes(reference_agent, mdp, 400, 3, on_episode=record_policy)
    switch_counts = (np.diff(policies, axis=0) != 0).sum(axis=(1, 2))
    run_on_cpu(SMALL_BONUS_AGENTS[0], mdp, 150, 5, record="switches", checkpoint=tmp_path)
    result = run_on_cpu(
        SMALL_BONUS_AGENTS[0], mdp, 400, 5, record=["switches", "policy"], checkpoint=tmp_path
    )
    lane = result.isel(agent=0, instance=0, seed=3, episode=-1)
    assert (lane.local_switches, lane.global_switches) == (
        switch_counts.sum(),
        (switch_counts > 0).sum(),
    )

    record_policy()
    value = np.zeros(S)
    for h in reversed(range(H)):
        index = (np.arange(S), policies[-1][h])
        value = mdp.rewards[h][index] + mdp.transitions[h][index] @ value
    assert lane.policy.dtype == np.int64
    assert lane.policy.values.tolist() == policies[-1]
    assert lane.policy.dims == ("step", "state")
    assert lane.policy_value == pytest.approx(mdp.initial @ value)


@pytest.mark.parametrize("name", ["policy_value", "global_switches", "gap", "twice"])
def test_duplicate_probe_output_name_raises(name):
    probe = qg.Probe(
        "custom", over_time=lambda _: {name: 0.0}, final=lambda tables: {"twice": tables.visits}
    )
    with pytest.raises(ValueError, match=f"'{name}' is already in use"):
        run_on_cpu(
            SMALL_BONUS_AGENTS[0], get_small_mdp(), 10, 1, record=["switches", "policy", probe]
        )


def inject_nan(count):
    """Return NaN after 500 visits, which is too late for the initial check of an agent."""
    return jnp.where(count > 500, jnp.nan, 9.0)


class NanEntryAgent(qg.UCBHoeffding):
    def learn(self, entry, visit, step):
        return jnp.minimum(super().learn(entry, visit, step), inject_nan(visit.count))


class NanPriorityAgent(qg.StepAgent):
    def start(self, step):
        return 0.0

    def learn(self, entry, visit, step):
        return visit.count

    def priority(self, entry):
        return inject_nan(entry)


class NanStateAgent(qg.EpisodeAgent):
    def init(self, task, key):
        return {"count": 0.0, "minimum": 9.0}

    def act(self, state, h, s):
        return 0

    def update(self, state, episode, task, key):
        minimum = jnp.minimum(state["minimum"], inject_nan(state["count"]))
        return {"count": state["count"] + 1, "minimum": minimum}


@pytest.mark.parametrize(
    "agent", [NanEntryAgent(), NanPriorityAgent(), NanStateAgent()], ids=lambda agent: agent.name
)
@pytest.mark.extended
def test_late_nan_raises_error_that_identifies_lane(agent):
    run_on_cpu(agent, get_small_mdp(), 400, [4])
    with pytest.raises(ValueError, match=rf"{agent.name} \(instance 0, seed 4\) computed a NaN"):
        run_on_cpu(agent, get_small_mdp(), 20_000, [4])


def test_lane_is_invalid_if_visits_do_not_sum_to_episode_count():
    shapes = make_family_plan(SMALL_BONUS_AGENTS[0], get_small_mdp()).backend.shapes
    state = {name: np.zeros((3, *array.shape), array.dtype) for name, array in shapes.items()}
    state["visits"][:, :, 1, 2] = 7
    assert find_invalid_lane(state, 7) is None
    state["visits"][2, 1, 0, 0] = 1
    assert find_invalid_lane(state, 7) == (2, "has visits that do not sum to its episodes")


class PoissonAgent(qg.EpisodeAgent):
    """Stores a key, samples from a Poisson distribution, and has an array hyperparameter."""

    actions: np.ndarray
    mean: float = 2.0

    def init(self, task, key):
        return key, jnp.int32(0)

    def act(self, state, h, s):
        return self.actions[state[1]]

    def update(self, state, episode, task, key):
        next_key, sample_key = jax.random.split(state[0])
        return next_key, (jax.random.poisson(sample_key, self.mean) % 2).astype(jnp.int32)


@pytest.mark.slow
def test_agent_with_stored_key_poisson_samples_and_array_hyperparameter_resumes(tmp_path):
    qg.check_agent(PoissonAgent(actions=np.array([0, 1])))
    agents = qg.sweep(PoissonAgent, actions=np.array([[0, 1], [2, 2]]), mean=[1, 2])
    run_on_cpu(agents, get_small_mdp(), 50, 2, checkpoint=tmp_path)
    result = run_on_cpu(agents, get_small_mdp(), 100, 2, checkpoint=tmp_path)
    assert result.identical(run_on_cpu(agents, get_small_mdp(), 100, 2))
    assert result.agent.values[2] == "poisson-agent(actions=[2, 2], mean=1)"
    is_visited = result.visits.sum(["instance", "seed", "step", "state"]) > 0
    assert is_visited.values.tolist() == [[True, True, False]] * 2 + [[False, False, True]] * 2
    qg.save(result, tmp_path / "result.nc")
