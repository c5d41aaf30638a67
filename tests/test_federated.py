"""Federated Q-learning, against a NumPy transcription in which each client has its own tables."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, get_small_mdp, run_lane, run_on_cpu

import qgap_jax as qg


class ReferenceFedQ(reference.TieBreaking):
    """The listing of Zheng et al. (2024), which stores every sample of a round."""

    def __init__(self, shape, clients, c, form="printed", is_bernstein=False):
        H, S, _ = self.shape = shape
        self.clients = clients
        self.c = c
        self.is_bernstein = is_bernstein
        self.cap = np.full(H, H) if form == "printed" else H - np.arange(H)
        self.span = self.cap if form == "printed" else self.cap - 1
        self.q = np.zeros(shape) + self.cap[:, None, None]
        self.v = np.vstack([self.q[..., 0], np.zeros(S)])
        self.server_counts = np.zeros(shape, int)
        self.next_values = {}  # of all rounds, by (h, s, a)
        self.samples = {}  # of this round: by (h, s, a), each client's list of (r, V(s'))
        self.episode = 0
        self.rounds = 0
        self.max_round_count = 0

    def act(self, h, s):
        return self.select_action(self.q[h, s], h, s)

    def update(self, states, actions, rewards, visits):
        H = self.shape[0]
        for h in range(H):
            by_client = self.samples.setdefault(
                (h, states[h], actions[h]), [[] for _ in range(self.clients)]
            )
            by_client[self.episode % self.clients].append(
                (rewards[h], self.v[h + 1, states[h + 1]])
            )
        self.episode += 1
        if self.episode % self.clients:
            return
        thresholds = np.maximum(1, self.server_counts // (self.clients * H * (H + 1)))
        excesses = [max(map(len, x)) - thresholds[index] for index, x in self.samples.items()]
        assert max(excesses) <= 0
        if max(excesses) == 0:
            self.end_round()

    def end_round(self):
        for index, by_client in self.samples.items():
            self.aggregate(index, [sample for samples in by_client for sample in samples])
        self.v[:-1] = np.minimum(self.cap[:, None], self.q.max(axis=-1))
        self.samples = {}
        self.rounds += 1

    def aggregate(self, index, samples):
        H = self.shape[0]
        t0 = self.server_counts[index]
        t1 = self.server_counts[index] = t0 + len(samples)
        self.max_round_count = max(self.max_round_count, len(samples))
        values = self.next_values.setdefault(index, [])
        values += [value for _, value in samples]
        eta = {t: (H + 1) / (H + t) for t in range(t0 + 1, t1 + 1)}

        def compute_hoeffding_bonus(t):
            return self.c * self.span[index[0]] * math.sqrt(H / t)

        if t0 < 2 * self.clients * H * (H + 1):
            for t, (reward, value) in zip(eta, samples, strict=True):
                bonus = compute_hoeffding_bonus(t)
                if self.is_bernstein:
                    old_beta = (1 - eta[t]) * self.compute_beta(values[: t - 1])
                    bonus = (self.compute_beta(values[:t]) - old_beta) / (2 * eta[t])
                self.q[index] = (1 - eta[t]) * self.q[index] + eta[t] * (reward + value + bonus)
            return
        keep = math.prod((t0 + j) / (t1 + j) for j in range(H + 1))
        weights = {t: eta[t] * math.prod(1 - eta[j] for j in range(t + 1, t1 + 1)) for t in eta}
        bonus = sum(weight * compute_hoeffding_bonus(t) for t, weight in weights.items())
        if self.is_bernstein:
            bonus = (self.compute_beta(values) - keep * self.compute_beta(values[:t0])) / 2
        self.q[index] = keep * self.q[index] + (1 - keep) * np.mean(samples, 0).sum() + bonus

    def compute_beta(self, values):
        H, S, A = self.shape
        t = len(values)
        if t == 0:
            return 0
        lower_order = math.sqrt(H**7 * S * A) + math.sqrt(self.clients * S * A * H**6)
        bernstein_term = math.sqrt(H * (np.var(values) + H) / t) + lower_order / t
        return self.c * min(bernstein_term, math.sqrt(H**3 / t))


class RoundRobinAverager(qg.FederatedAgent):
    """Averages each round's targets, and stores what the lane reports about its visits."""

    def start(self, step):
        return {"q": step.remaining, "client_visits": jnp.zeros(self.clients), "count_error": 0.0}

    def start_message(self, step):
        return {"total": 0.0, "client_visits": jnp.zeros(self.clients), "count_error": 0.0}

    def learn(self, message, visit, step):
        client = visit.episode % self.clients
        client_visits = message["client_visits"].at[client].add(1)
        error = abs(client_visits[client] - visit.client_count)
        error += abs(client_visits.sum() - visit.round_count)
        return {
            "total": message["total"] + visit.reward + visit.next_value,
            "client_visits": client_visits,
            "count_error": message["count_error"] + error,
        }

    def ends_round(self, message, visit, step):
        return (visit.client_count >= 4) & (step.h == 2)

    def aggregate(self, entry, message, count, round_count, step):
        return {
            "q": entry["q"] + (message["total"] - round_count * entry["q"]) / (count + 1),
            "client_visits": entry["client_visits"] + message["client_visits"],
            "count_error": entry["count_error"] + message["count_error"],
        }

    def estimate(self, entry):
        return entry["q"]


@pytest.mark.parametrize(
    ("agent", "shape", "options", "noise"),
    [
        (qg.FedQHoeffding(clients=3, c=0.3), (2, 2, 2), {}, "bernoulli"),
        (qg.FedQHoeffding(clients=2, c=0.3, form="remaining"), SHAPE, {"form": "remaining"}, None),
        # Here the Bernstein term is the smaller one from t = 1,200 or so.
        (qg.FedQBernstein(clients=2, c=0.5), (3, 1, 2), {"is_bernstein": True}, "bernoulli"),
    ],
    ids=["printed", "remaining", "bernstein"],
)
def test_agent_matches_the_transcription(agent, shape, options, noise):
    episodes = 6001 if "is_bernstein" in options else 3001
    mdp = qg.random_mdp(*shape, noise=noise)
    expected = ReferenceFedQ(shape, agent.clients, agent.c, **options)
    visits = reference.replay_episodes(expected, mdp, episodes, seed=0)
    assert expected.max_round_count > 3 * agent.clients  # so both cases of the update occur

    result = run_on_cpu(agent, mdp, episodes, 1, record=["visits", "tables", "rounds"])
    result = result.isel(agent=0, instance=0, seed=0)
    assert result.backend == "cpu-kernel"
    np.testing.assert_array_equal(result.visits, visits)
    np.testing.assert_allclose(result.upper, expected.q, rtol=1e-11)
    assert result.rounds[-1] == expected.rounds


@pytest.mark.extended
def test_one_client_equals_ucb_hoeffding_while_every_episode_is_a_round():
    class AlwaysEnds(qg.FedQHoeffding):
        def ends_round(self, message, visit, step):
            return jnp.bool(True)

    mdp = get_small_mdp()
    early_episodes = 2 * mdp.horizon * (mdp.horizon + 1)
    for agent, episodes in [(qg.FedQHoeffding, early_episodes), (AlwaysEnds, 2000)]:
        agents = [agent(clients=1, c=0.2), qg.UCBHoeffding(c=0.2)]
        result = run_on_cpu(agents, mdp, episodes, 3, record=["visits", "tables", "rounds"])
        np.testing.assert_array_equal(result.visits[0], result.visits[1])
        np.testing.assert_allclose(result.upper[0], result.upper[1], rtol=1e-12)
        assert (result.rounds[0] == result.episode).all() and result.rounds[1].isnull().all()


def test_rounds_grow_with_the_predicted_slope_and_bound_the_switches():
    agents = qg.sweep(qg.FedQHoeffding, clients=[2, 8], c=[0.5], form=["remaining"])
    result = run_on_cpu(agents, qg.random_mdp(2, 2, 2), 10**6, 4, record=["rounds", "switches"])
    assert list(result.clients) == [2, 8]
    assert (result.global_switches <= result.rounds).all() and result.global_switches.max() > 5
    late_rounds = result.rounds.sel(episode=slice(10**5, None)).mean(["instance", "seed"])
    slopes = np.polyfit(np.log(late_rounds.episode), late_rounds.T, 1)[0]
    np.testing.assert_allclose(slopes, 1 / math.log(1 + 1 / 6), rtol=0.06)


@pytest.mark.extended
def test_custom_agent_sees_the_counts_of_its_round_and_runs_in_the_kernel():
    agent = RoundRobinAverager(clients=3)
    assert qg.check_agent(agent) == "cpu-kernel"
    state = run_lane(agent, get_small_mdp(), 500)
    entries = state.agent.entries
    assert not entries["count_error"].any()
    visits = entries["client_visits"].sum(axis=(1, 2)) + state.agent.round.messages[
        "client_visits"
    ].sum(axis=1)
    np.testing.assert_array_equal(visits, [[167, 167, 166]] * 3)
    assert 10 < state.tally.round.completed_rounds[0] <= 500 / 12


def test_a_run_resumes_in_the_middle_of_a_round(tmp_path):
    arguments = ([qg.FedQHoeffding(clients=3), qg.UCBHoeffding()], get_small_mdp())
    options = {"seeds": 3, "record": ["visits", "rounds", "suboptimality"]}
    run_on_cpu(*arguments, 1000, checkpoint=tmp_path, **options)
    resumed = run_on_cpu(*arguments, 3000, checkpoint=tmp_path, **options)
    assert resumed.equals(run_on_cpu(*arguments, 3000, **options))


def test_run_episodes_survives_a_corrupt_list_of_visited_states():
    with jax.enable_x64(True):
        lane = qg.Lane(qg.FedQHoeffding(clients=3), get_small_mdp())
        state = lane.run_episodes(lane.init(), 2)
        tables = state.agent.round
        tables = tables._replace(visited_states=tables.visited_states - 2**30)
        tally = state.tally.round._replace(visited_state_count=jnp.int32([2**30, -5, 0]))
        state = state._replace(
            agent=state.agent._replace(round=tables), tally=state.tally._replace(round=tally)
        )
        assert lane.run_episodes(state, 100).visits.sum() == 102 * lane.task.horizon


@pytest.mark.extended
def test_the_gradient_matches_finite_differences():
    def sum_q(c):
        lane = qg.Lane(qg.FedQBernstein(clients=2, c=c), get_small_mdp())
        return lane.run_episodes(lane.init(), 30).agent.entries.q.sum()

    with jax.enable_x64(True):
        expected = (sum_q(0.3 + 1e-7) - sum_q(0.3 - 1e-7)) / 2e-7
        np.testing.assert_allclose(jax.grad(sum_q)(0.3), expected, rtol=1e-5)


@pytest.mark.parametrize("clients", [0, 2049, 2.5, True, "3"])
def test_invalid_client_count_is_rejected(clients):
    with pytest.raises((TypeError, ValueError), match="clients"):
        qg.FedQHoeffding(clients=clients)


def test_a_subclass_may_change_the_default_or_replace_the_validation():
    class FourClients(RoundRobinAverager):
        clients: int = 4

        def __post_init__(self):
            pass

    assert jax.tree.leaves(FourClients()) == [] and FourClients().clients == 4
    with pytest.raises(ValueError, match="clients"):
        qg.Lane(FourClients(clients=0), get_small_mdp())


def test_check_agent_simulates_rounds_of_several_visits():
    class NaNInLongRounds(qg.FedQHoeffding):
        def aggregate(self, q, message, count, round_count, step):
            return q + jnp.sqrt(2 - round_count)

    with pytest.raises(ValueError, match=r"aggregate\(\) returned NaN"):
        qg.check_agent(NaNInLongRounds())


def test_method_that_would_change_the_policy_in_a_round_is_rejected():
    class Exploring(qg.FedQHoeffding):
        def exploration(self, episode):
            return 0.1

    with pytest.raises(TypeError, match=r"defines exploration\(\).*FederatedAgent"):
        qg.check_agent(Exploring())


def test_nan_in_an_aggregation_stops_the_run():
    class LateNaN(qg.FedQHoeffding):
        def aggregate(self, q, message, count, round_count, step):
            return jnp.where(count > 50, jnp.nan, q)

    with pytest.raises(ValueError, match="NaN"):
        run_on_cpu(LateNaN(), get_small_mdp(), 2000, 2)
