"""Memories, vector entries, indices, keys and quantities in user-defined agents."""

import additional_reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg

H, S, A = SHAPE


class RecordingAgent(qg.StepAgent):
    """Selects the action with the fewest updates, and accumulates the fields of each visit."""

    def start(self, step):
        return {"update_count": 0.0, "next_counts": jnp.zeros(step.states), "sums": jnp.zeros(4)}

    def start_memory(self, step):
        return jnp.array([step.h, 1.0])

    def learns(self, visit, step):
        return visit.count % 5 != 0

    def learn(self, entry, visit, step):
        state_action = visit.state * 10 + visit.action
        sums = [
            state_action,
            visit.memory[1],
            visit.next_memory[0],
            visit.next_memories[:, 1].sum(),
        ]
        return {
            "update_count": entry["update_count"] + 1,
            "next_counts": entry["next_counts"].at[visit.next_state].add(1),
            "sums": entry["sums"] + jnp.array(sums),
        }

    def estimate(self, entry):
        return -entry["update_count"]

    def remember(self, memory, value, visit, step):
        return memory + jnp.array([visit.reward, value])

    def reconsiders(self, entry, visit, step):
        return entry["update_count"] % 3 == 0

    def quantities(self, entries, memories):
        sums = {f"sums_{i}": entries["sums"][..., i] for i in range(4)}
        return sums | {
            "last_state_count": entries["next_counts"][..., -1],
            "reward_sum": memories[..., 0],
            "update_count": entries["update_count"].sum(),
        }


class ReferenceRecordingAgent(reference.TieBreaking):
    def __init__(self):
        self.update_count = np.zeros(SHAPE)
        self.last_state_count = np.zeros(SHAPE)
        self.sums = np.zeros((*SHAPE, 4))
        self.policy = np.full((H, S), -1)
        self.curve = []
        self.memory = np.zeros((H + 1, S, 2))
        self.memory[:H] = [[[h + 1, 1]] for h in range(H)]

    def act(self, h, s):
        if self.policy[h, s] >= 0:
            return self.policy[h, s]
        return self.select_action(np.zeros(A), h, s)

    def update(self, states, actions, rewards, visits):
        for h, s, a, r, next_state in reference.iterate_transitions(states, actions, rewards):
            if visits[h, s, a] % 5:
                memory = self.memory[h, s]
                next_memories = self.memory[h + 1]
                self.sums[h, s, a] += (
                    s * 10 + a,
                    memory[1],
                    next_memories[next_state, 0],
                    next_memories[:, 1].sum(),
                )
                self.update_count[h, s, a] += 1
                self.last_state_count[h, s, a] += next_state == S - 1
                memory += r, -self.update_count[h, s].min()
                if self.update_count[h, s, a] % 3 == 0:
                    self.policy[h, s] = self.select_action(-self.update_count[h, s], h, s)
        self.curve.append(self.update_count.sum())


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.extended
def test_visit_fields_and_quantities_match_reference(device, fake_gpus):
    record = ["visits", "quantities", "switches"]
    reference_agent = ReferenceRecordingAgent()
    result = run_on_cpu(
        RecordingAgent(), get_small_mdp(), 300, [3, 4], record=record, device=device
    )
    lane = result.isel(agent=0, instance=0, seed=0)
    switch_counter = additional_reference.SwitchCounter(reference_agent, SHAPE)
    np.testing.assert_array_equal(
        lane.visits, reference.replay_episodes(switch_counter, get_small_mdp(), 300, 3)
    )
    for i in range(4):
        np.testing.assert_allclose(lane[f"sums_{i}"], reference_agent.sums[..., i])
    np.testing.assert_array_equal(lane.last_state_count, reference_agent.last_state_count)
    np.testing.assert_allclose(
        lane.reward_sum, np.repeat(reference_agent.memory[:H, :, :1], A, axis=2)
    )
    np.testing.assert_array_equal(
        lane.update_count, np.array(reference_agent.curve)[lane.episode - 1]
    )
    np.testing.assert_array_equal(
        lane.local_switches, switch_counter.compute_switching_costs()[0][lane.episode - 1]
    )


class ReportingUCBVI(qg.UCBVI):
    def quantities(self, entries, q):
        values = q.max(axis=-1)
        return {"values": values, "first_value": values[0].mean()}


@pytest.mark.extended
def test_planning_agent_quantities_match_reference():
    reference_agent = additional_reference.UCBVI(get_small_mdp(), c=1)
    curve = []
    reference.replay_episodes(
        reference_agent,
        get_small_mdp(),
        101,
        3,
        on_episode=lambda *_: curve.append(reference_agent.v.copy()),
    )
    result = run_on_cpu(ReportingUCBVI(), get_small_mdp(), 100, [3, 4], record="quantities")
    lane = result.isel(agent=0, instance=0, seed=0)
    values = np.array(curve)
    np.testing.assert_allclose(lane.first_value, values[lane.episode, 0].mean(axis=-1))
    np.testing.assert_allclose(lane["values"][..., 0], values[-1, :H])


class SamplingAgent(qg.StepAgent):
    """Each entry stores its latest visit's samples, and the previous visit's normal sample."""

    def start(self, step):
        return jnp.zeros(5)

    def learn(self, entry, visit, step):
        normal_key, gamma_key, beta_key = jax.random.split(visit.key, 3)
        gammas = qg.draws.gamma(gamma_key, jnp.array([0.3, 1.0]))
        return jnp.array(
            [qg.draws.normal(normal_key), *gammas, qg.draws.beta(beta_key, 0.5, 2), entry[0]]
        )

    def estimate(self, entry):
        return 0.0

    def quantities(self, entries, memories):
        return {f"sample_{i}": entries[..., i] for i in range(5)}


@pytest.mark.slow
def test_samples_are_independent_across_steps_episodes_and_seeds():
    result = run_on_cpu(SamplingAgent(), qg.random_mdp(2, 1, 1), 2, 5000, record="quantities")
    samples = np.array([result[f"sample_{i}"].values.reshape(-1, 2).T for i in range(5)])
    distributions = stats.norm, stats.gamma(0.3), stats.gamma(1), stats.beta(0.5, 2), stats.norm
    quantiles = np.concatenate(
        [distribution.cdf(row) for distribution, row in zip(distributions, samples, strict=True)]
    )
    assert min(stats.kstest(row, "uniform").pvalue for row in quantiles) > 1e-4
    assert abs(np.corrcoef(quantiles) - np.eye(10)).max() < 4.5 / 5000**0.5


@pytest.mark.slow
def test_additional_step_agents_use_cpu_kernel():
    agents = qg.UCB2, qg.UCBAdvantage, qg.QEarlySettled, qg.RandQL, qg.StagedRandQL, qg.UCBMomentum
    assert {qg.check_agent(agent()) for agent in agents} == {"cpu-kernel"}
