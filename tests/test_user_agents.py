"""User-defined agents: running, resuming, and the errors for invalid ones."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SHAPE, get_small_mdp, record_compilations, run_on_cpu

import qgap_jax as qg
from experiments.my_agent import CountBonus
from qgap_jax.backends.cpu import compile_kernel


class ReferenceCountBonus(reference.TieBreaking):
    def __init__(self, c):
        self.c = c
        self.bonus = np.full(SHAPE, 1e9)
        self.q = np.zeros(SHAPE) + np.arange(SHAPE[0], 0, -1)[:, None, None]

    def act(self, h, s):
        is_unvisited = self.bonus[h, s] == 1e9
        scores = 1.0 * is_unvisited if is_unvisited.any() else (self.q + self.bonus)[h, s]
        return self.select_action(scores, h, s)

    def update(self, states, actions, rewards, visits):
        H = SHAPE[0]
        for h, s, a, r, next_state in reference.iterate_transitions(states, actions, rewards):
            t = visits[h, s, a]
            value = self.q[h + 1, next_state].max() if h + 1 < H else 0
            self.q[h, s, a] += (H + 1) / (H + t) * (r + value - self.q[h, s, a])
            self.bonus[h, s, a] = self.c * (H - h) / np.sqrt(t)


@pytest.mark.extended
def test_documented_agent_sweeps_and_resumes_in_the_kernel(tmp_path):
    qg.check_agent(CountBonus())
    agents = qg.sweep(CountBonus, c=[0.3, 1])
    run_on_cpu(agents, get_small_mdp(), 200, 5, checkpoint=tmp_path)
    result = run_on_cpu(agents, get_small_mdp(), 600, 5, checkpoint=tmp_path)
    assert result.agent.values.tolist() == ["count-bonus(c=0.3)", "count-bonus(c=1)"]
    expected = reference.replay_episodes(ReferenceCountBonus(0.3), get_small_mdp(), 600, 4)
    np.testing.assert_array_equal(result.visits[0, 0, 4], expected)
    assert result.attrs["backend"] == qg.check_agent(qg.UCBHoeffding())


def test_changed_code_is_not_resumed(tmp_path):
    def make_agent(scale):
        class MyAgent(qg.UCBHoeffding):
            def bonus(self, t, step):
                return scale / t

        return MyAgent()

    run_on_cpu(make_agent(1), get_small_mdp(), 10, 1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="the code or a schedule has changed"):
        run_on_cpu(make_agent(2), get_small_mdp(), 20, 1, checkpoint=tmp_path)


@pytest.mark.extended
def test_changed_global_invalidates_compiled_program():
    constants = {"c": 1.0, "epsilon": 0.1}

    class MyAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            return constants["c"] * super().bonus(t, step)

    agents = [MyAgent(), qg.EpsilonGreedy(epsilon=lambda k: constants["epsilon"] + 0 * k)]
    run_on_cpu(agents, get_small_mdp(), 300, 5)
    constants.update(c=0.25, epsilon=0.9)
    expected = run_on_cpu(
        [qg.UCBHoeffding(c=0.25), qg.EpsilonGreedy(epsilon=0.9)], get_small_mdp(), 300, 5
    )
    compile_kernel.cache_clear()  # another test may have compiled the same source
    with record_compilations() as compilations:
        np.testing.assert_array_equal(
            run_on_cpu(agents, get_small_mdp(), 300, 5).visits, expected.visits
        )
    assert compilations.count("LLVM") == 2
    with record_compilations() as compilations:
        run_on_cpu(agents, get_small_mdp(), 300, 5)
    assert not compilations


def test_a_new_default_needs_no_annotation():
    class SmallBonusAgent(qg.UCBHoeffding):
        c = 0.01

    assert (SmallBonusAgent().c, SmallBonusAgent(c=3).c, qg.UCBHoeffding().c) == (0.01, 3, 1)


@pytest.mark.parametrize(
    "identity",
    [
        lambda x: jnp.sort(jnp.stack([x + 1, x]))[0],
        lambda x: jax.pure_callback(np.copy, x, x, vmap_method="expand_dims"),
        lambda x: jnp.linalg.solve(jnp.eye(2), jnp.stack([x, x]))[0],
    ],
    ids=["sort", "callback", "solve"],
)
@pytest.mark.extended
def test_operations_unsupported_by_the_kernel_still_run(identity):
    class UnsupportedOperationAgent(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            return identity(super().learn(entry, visit, step))

    actual, expected = (
        run_on_cpu(agent, get_small_mdp(), 200, 5).visits.values
        for agent in (UnsupportedOperationAgent(), qg.UCBHoeffding())
    )
    np.testing.assert_array_equal(actual, expected)


class CyclingState(NamedTuple):
    next_state_counts: jax.Array
    action: jax.Array


class CyclingAgent(qg.EpisodeAgent):
    """Cycles through the actions, one per episode, and counts each step's next states."""

    period: int = dataclasses.field(default=3, metadata={"static": True})

    def init(self, task, key):
        return CyclingState(jnp.zeros(task.shape), jnp.int32(0))

    def act(self, state, h, s):
        return state.action

    def update(self, state, episode, task, key):
        next_state_counts = state.next_state_counts.at[
            jnp.arange(task.horizon), episode.next_states, 0
        ].add(1)
        return CyclingState(next_state_counts, (state.action + 1) % len(range(self.period)))

    def tables(self, state):
        return {"upper": state.next_state_counts}


def test_episode_agent_receives_complete_episodes():
    lane = run_on_cpu(
        CyclingAgent(), get_small_mdp(), 300, 1, record=["visits", "tables"]
    ).squeeze()
    assert (lane.visits.sum("state") == 100).all()
    np.testing.assert_array_equal(lane.upper[:-1, :, 0], lane.visits.sum("action")[1:])
    assert (lane.upper[-1, :, 0] > 0).all() and lane.lower.isnull().all()


@pytest.mark.extended
def test_invalid_action_or_nan_raises_in_run_and_check_agent():
    class NegativeSqrtAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            return jnp.sqrt(3 - t)

    with pytest.raises(
        ValueError, match=r"cycling-agent \(instance 0, seed 0\) chose an action outside"
    ):
        run_on_cpu(CyclingAgent(period=4), get_small_mdp(), 10, 1)
    with pytest.raises(ValueError, match=r"act\(\) returned action 2.*0\.\.1"):
        qg.check_agent(CyclingAgent())
    with pytest.raises(ValueError, match="computed a NaN"):
        run_on_cpu(NegativeSqrtAgent(), get_small_mdp(), 500, 1)
    with pytest.raises(ValueError, match="returned NaN"):
        qg.check_agent(NegativeSqrtAgent())


@pytest.mark.parametrize(
    ("base", "method", "body", "message"),
    [
        (CountBonus, "learn", lambda *_: None, "missing return statement"),
        (CountBonus, "learn", lambda self, entry, *_: entry.q, "same structure"),
        (CountBonus, "start", lambda *_: jnp.zeros((3, 2)), r"scalars or vectors.*\(3, 2\)"),
        (CountBonus, "estimate", lambda self, entry: jnp.float32(entry.q), "float32"),
        (CountBonus, "priority", lambda self, entry: entry, r"priority\(\) must return one scalar"),
        (CountBonus, "value", lambda self, best, step: min(best, 3), "jnp.minimum instead of min"),
        (qg.StepAgent, "start", lambda *_: 0.0, "must define learn"),
        (qg.ULCBHoeffding, "exploration", lambda *_: 0.1, "cannot also explore"),
        (CyclingAgent, "act", lambda *_: 0.5, "one integer"),
        (
            CyclingAgent,
            "update",
            lambda self, state, *_: state._replace(action=state.action / 2),
            "int32.*float",
        ),
        (
            CyclingAgent,
            "tables",
            lambda self, state: {"upper": state.next_state_counts[0]},
            r"\(H, S, A\)",
        ),
    ],
)
def test_interface_errors_are_raised_before_running(base, method, body, message):
    agent = type("MyAgent", (base,), {method: body})()
    for entry_point in (qg.check_agent, lambda agent: run_on_cpu(agent, get_small_mdp(), 10**12)):
        with pytest.raises((TypeError, NotImplementedError), match=message):
            entry_point(agent)


def test_nan_is_attributed_to_the_first_method_that_returns_it():
    class NaNUpdate(qg.UCBHoeffding):
        def learn(self, entry, visit, step):
            return jnp.sqrt(-visit.count)

    with pytest.raises(ValueError, match=r"learn\(\) returned NaN"):
        qg.check_agent(NaNUpdate())
