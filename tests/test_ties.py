"""The two rules that break ties between actions."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    EXPERIMENT_TOML,
    SHAPE,
    SMALL_BONUS_AGENTS,
    assert_close_means,
    get_small_mdp,
    run_lane,
    run_on_cpu,
)
from scipy import stats

import qgap_jax as qg
from qgap_jax.agents.ties import make_tie_keys, select_greedy_action
from qgap_jax.lane import prng
from qgap_jax.utils.jax_config import use_float64


@pytest.mark.parametrize("action_count", [1, 2, 5, 17, 300])
def test_tie_rules_apply_at_every_score_magnitude(action_count):
    rng = np.random.default_rng(action_count)
    magnitudes = np.array([0, 1e-3, 1, 1e5, 1e12, 1e200, np.inf])
    max_score = np.repeat(np.concatenate([magnitudes, -magnitudes]), 20)[:, None]
    is_maximal, available = rng.random((2, len(max_score), action_count)) < 0.6
    available[:, -1] = is_maximal[:, -1] = True
    is_maximal |= max_score == -np.inf
    scores = np.where(is_maximal, max_score, np.minimum(-1, 2 * -abs(max_score)))
    ranks = rng.permuted(np.broadcast_to(np.arange(action_count), scores.shape), axis=1)
    with use_float64():
        select = jax.jit(select_greedy_action)
        lowest_index_actions = select(scores, available, None)
        lowest_rank_actions = select(scores, available, jax.vmap(make_tie_keys)(ranks))
    np.testing.assert_array_equal(lowest_index_actions, (is_maximal & available).argmax(axis=1))
    np.testing.assert_array_equal(
        lowest_rank_actions, np.where(is_maximal & available, ranks, 999).argmin(axis=1)
    )


def test_action_permutations_are_uniform():
    with use_float64():
        keys = prng.splitmix64(jnp.uint64(1), jnp.arange(12_000))
        ranks = np.asarray(jax.vmap(lambda key: prng.sample_ranks(key, 4))(keys))
    orders, counts = np.unique(ranks, axis=0, return_counts=True)
    assert orders.tolist() == list(map(list, itertools.permutations(range(4))))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("ties", ["random", "first"])
@pytest.mark.extended
def test_run_and_lane_match_reference_tie_rule(ties):
    reference_agent = reference.PaperAgent("refined-amb", SHAPE, 0.2)
    expected = reference.replay_episodes(reference_agent, get_small_mdp(), 500, 3, ties=ties)
    result = run_on_cpu(SMALL_BONUS_AGENTS[2], get_small_mdp(), 500, [3], ties=ties)
    assert result.attrs["ties"] == ties
    np.testing.assert_array_equal(result.visits[0, 0, 0], expected)
    np.testing.assert_array_equal(
        run_lane(SMALL_BONUS_AGENTS[2], get_small_mdp(), 500, 3, ties=ties).visits, expected
    )


class ScoringAgent(qg.EpisodeAgent):
    """Returns each action's most recent reward, initially 0, as its score."""

    def init(self, task, key):
        return jnp.zeros(task.shape)

    def act(self, state, h, s):
        return state[h, s]

    def update(self, state, episode, task, key):
        visited = jnp.arange(task.horizon), episode.states, episode.actions
        return state.at[visited].set(episode.rewards)


class SelectingAgent(ScoringAgent):
    """Has the same scores, but computes its policy with `Task.select_actions`."""

    def init(self, task, key):
        rewards = super().init(task, key)
        return rewards, task.select_actions(rewards)

    def act(self, state, h, s):
        return state[1][h, s]

    def update(self, state, episode, task, key):
        rewards = super().update(state[0], episode, task, key)
        by_step = [task.select_actions(rewards[h], h) for h in range(task.horizon)]
        return rewards, jnp.stack(by_step)


@pytest.mark.filterwarnings("error:.*argmax")
@pytest.mark.slow
def test_regret_is_invariant_to_action_order():
    river = qg.river_swim(states=4, horizon=6)
    mirrored = qg.MDP(river.rewards[..., ::-1], river.transitions[:, :, ::-1], river.initial)
    agents = [qg.EpsilonGreedy(), qg.UCBHoeffding(c=0.01), qg.UCBVI(c=0.01), ScoringAgent()]
    original_regret, mirrored_regret = (
        run_on_cpu(agents, mdp, 100, seeds, record="regret").regret[:, 0, :, -1].values
        for mdp, seeds in [(river, range(300)), (mirrored, range(300, 600))]
    )
    for regrets in zip(original_regret, mirrored_regret, strict=True):
        assert_close_means(*regrets)
    biased = [
        run_on_cpu(agents[0], mdp, 100, 300, ties="first").regret for mdp in (river, mirrored)
    ]
    with pytest.raises(AssertionError):
        assert_close_means(*(regret[0, 0, :, -1].values for regret in biased))


def test_seeds_differ_on_a_deterministic_mdp():
    curves = run_on_cpu(qg.UCBHoeffding(c=0.01), qg.deep_sea(5), 300, 10).regret[0, 0]
    assert len(np.unique(curves, axis=0)) == 10


def test_episode_agent_action_indices_are_not_permuted():
    best_actions = qg.solve(get_small_mdp()).q.argmax(axis=-1)

    class OptimalAgent(ScoringAgent):
        def act(self, state, h, s):
            return jnp.asarray(best_actions)[h, s]

    assert not run_on_cpu(OptimalAgent(), get_small_mdp(), 20, 5).regret.any()


@pytest.mark.extended
def test_scores_and_select_actions_agree_and_skip_unavailable_actions():
    available = np.random.default_rng(0).random(SHAPE) < 0.5
    available[..., 1] = True
    mdp = qg.MDP(get_small_mdp().rewards, get_small_mdp().transitions, available=available)
    result = run_on_cpu([ScoringAgent(), SelectingAgent()], mdp, 50, 20)
    np.testing.assert_array_equal(result.visits[0], result.visits[1])
    np.testing.assert_array_equal(result.visits[0, 0].any("seed"), available)


@pytest.mark.extended
def test_argmax_in_episode_agent_warns():
    class ArgmaxAgent(ScoringAgent):
        def act(self, state, h, s):
            return state[h, s].argmax()

    with pytest.warns(match="argmax-agent calls argmax.*return the scores from act"):
        run_on_cpu(ArgmaxAgent(), get_small_mdp(), 5, 1)


def test_resumed_run_uses_stored_tie_rule(tmp_path):
    run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 100, 3, ties="first", checkpoint=tmp_path)
    resumed = run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 200, 3, checkpoint=tmp_path)
    assert resumed.identical(
        run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 200, 3, ties="first")
    )
    with pytest.raises(ValueError, match="ties was 'first', and is now 'random'"):
        run_on_cpu(
            SMALL_BONUS_AGENTS[0], get_small_mdp(), 200, 3, ties="random", checkpoint=tmp_path
        )
    with pytest.raises(ValueError, match="ties"):
        qg.combine([resumed, run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 200, [7])])
    with pytest.raises(ValueError, match="unknown ties 'last'"):
        run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 200, 3, ties="last")


@pytest.mark.extended
def test_experiment_file_sets_tie_rule(qgap):
    qgap("run", "e.toml", text='ties = "first"\n' + EXPERIMENT_TOML)
    result = qg.load("results/e/result.nc")
    assert result.attrs["ties"] == json.loads(result.attrs["experiment"])["ties"] == "first"


@pytest.mark.extended
def test_lane_runs_under_debug_nans():
    lane = qg.Lane(qg.RefinedAMB(), get_small_mdp())
    with jax.enable_x64(True), jax.debug_nans(True):
        assert lane.episode(lane.init(0))[0].visits.sum() == lane.task.horizon
