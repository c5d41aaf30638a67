"""The guarantees of `run` that hold for every agent."""

import os
import signal
import subprocess
import sys
import threading
import types

import jax
import numpy as np
import pytest
import reference
import xarray as xr
from helpers import (
    FORWARD_EVALUATION_SHAPE,
    PAPER_AGENTS,
    SHAPE,
    SMALL_BONUS_AGENTS,
    get_small_mdp,
    run_on_cpu,
)
from scipy import stats

import qgap_jax as qg
from qgap_jax.backends import recording
from qgap_jax.runner import scheduler, worker
from qgap_jax.runner.description import get_record_episodes


def test_result_has_expected_dimensions_and_labels():
    result = run_on_cpu(PAPER_AGENTS, get_small_mdp(), 1234, [5, 9, 2])
    assert result.regret.dims == ("agent", "instance", "seed", "episode")
    assert result.visits.dims == ("agent", "instance", "seed", "step", "state", "action")
    assert result.agent.values.tolist() == ["ucb-hoeffding", "ulcb-hoeffding", "refined-amb", "amb"]
    assert result.c.values.tolist() == [1, 1, 1, 2] and result.seed.values.tolist() == [5, 9, 2]
    assert result.episode.values[-4:].tolist() == [1000, 1100, 1200, 1234]
    assert result.visits.dtype == np.int64 and result.attrs["device"] == "cpu"
    assert (result.visits.sum(["state", "action"]) == 1234).all()
    assert (result.regret.diff("episode") >= 0).all()
    total = (result.visits * result.gap).sum(["step", "state", "action"])
    np.testing.assert_allclose(result.regret[..., -1], total)


def test_record_episodes_are_independent_of_the_episode_count():
    assert get_record_episodes(1) == (1,) and get_record_episodes(100) == (*range(1, 101),)
    assert set(get_record_episodes(98_765)[:-1]) < set(get_record_episodes(10**6))
    assert len(get_record_episodes(2**53)) < 1400


@pytest.mark.parametrize(
    ("agent", "regret"),
    [
        (SMALL_BONUS_AGENTS[0], "policy"),
        (SMALL_BONUS_AGENTS[3], "gaps"),
        (qg.UCBBernstein(iota=0.3), "realised"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.extended
def test_lane_is_bit_identical_in_any_batch(agent, regret):
    def run_and_select_lane(agents, mdp, seeds, workers):
        result = run_on_cpu(
            agents, mdp, 3000, seeds, workers=workers, regret=regret, record="tables"
        )
        lane = result.isel(agent=0, instance=0).sel(seed=3)
        return lane.regret.values, lane.upper.values

    unbatched = run_and_select_lane(agent, get_small_mdp(), [3], 1)
    others = [
        run_and_select_lane(agent, get_small_mdp(), 5, 1),
        run_and_select_lane([agent, type(agent)(iota=3)], get_small_mdp(), 10, 2),
        run_and_select_lane(agent, get_small_mdp(3), range(19, -1, -1), 3),
    ]
    for other in others:
        np.testing.assert_equal(other, unbatched)


def test_lane_is_invariant_to_the_sparsity_of_other_instances():
    sparse = qg.random_mdp(*SHAPE, successors=2)
    dense = get_small_mdp()
    both = qg.MDP([sparse.rewards, dense.rewards], [sparse.transitions, dense.transitions])
    unbatched, batched = (
        run_on_cpu(PAPER_AGENTS[0], mdp, 500, 3).regret[0, 0] for mdp in (sparse, both)
    )
    np.testing.assert_array_equal(unbatched, batched)


def test_instances_have_separate_tables_and_random_streams():
    mdp = get_small_mdp(23)
    result = run_on_cpu(PAPER_AGENTS[0], mdp, 300, 2)
    total = (result.visits * result.gap).sum(["step", "state", "action"])
    np.testing.assert_allclose(result.regret[..., -1], total)
    fewer = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(3), 300, 20, workers=3)
    np.testing.assert_array_equal(fewer.regret[:, :, :2], result.regret[:, :3])
    identical_instances = qg.MDP([get_small_mdp().rewards] * 3, get_small_mdp().transitions)
    first, second, _ = run_on_cpu(PAPER_AGENTS[0], identical_instances, 300, 20, workers=3).visits[
        0
    ]
    assert (first != second).any()


def test_result_is_invariant_to_chunk_length(monkeypatch):
    expected = run_on_cpu(SMALL_BONUS_AGENTS, get_small_mdp(), 1500, 5)
    monkeypatch.setattr(scheduler, "_LOCAL_CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(worker, "_TARGET_CALL_SECONDS", 5e-5)
    assert run_on_cpu(SMALL_BONUS_AGENTS, get_small_mdp(), 1500, 5).identical(expected)


def test_agents_with_the_same_seed_have_the_same_initial_states():
    first = run_on_cpu(PAPER_AGENTS, get_small_mdp(), 500, 5).visits.isel(step=0).sum("action")
    assert (first == first[0]).all() and (first[0, 0, 0] != first[0, 0, 1]).any()


@pytest.mark.parametrize(
    ("shape", "successors"), [(SHAPE, None), (SHAPE, 2), (FORWARD_EVALUATION_SHAPE, None)]
)
@pytest.mark.extended
def test_policy_and_realised_regret_match_a_replay(shape, successors):
    base_mdp = qg.random_mdp(*shape, successors=successors)
    mdp = qg.MDP(10 * base_mdp.rewards - 4, base_mdp.transitions)
    reference_agent = reference.PaperAgent("amb", shape, 0.2)
    optimal_values = qg.solve(mdp).v[0]
    H, S, _ = shape
    episode_regrets = {"policy": [], "realised": []}

    def record_episode_regret(states, actions, rewards):
        value = np.zeros(S)
        for h in reversed(range(H)):
            state_actions = np.arange(S), [reference_agent.act(h, s) for s in range(S)]
            value = mdp.rewards[h][state_actions] + mdp.transitions[h][state_actions] @ value
        episode_regrets["policy"].append(optimal_values[states[0]] - value[states[0]])
        episode_regrets["realised"].append(
            optimal_values[states[0]] - mdp.rewards[range(H), states[:H], actions].sum()
        )

    reference.replay_episodes(reference_agent, mdp, 1000, 0, on_episode=record_episode_regret)
    for definition, expected in episode_regrets.items():
        regret = run_on_cpu(SMALL_BONUS_AGENTS[3], mdp, 1000, 5, regret=definition).regret[0, 0, 0]
        np.testing.assert_allclose(regret, np.cumsum(expected)[regret.episode - 1], atol=1e-8)


def test_regret_definitions_agree_in_expectation():
    definitions = ("gaps", "policy", "realised")
    gaps, *others = (
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 2000, 400, regret=definition).regret[
            0, 0, :, -1
        ]
        for definition in definitions
    )
    for other in others:
        assert stats.ttest_1samp(other - gaps, 0).pvalue > 1e-3
        assert stats.ttest_1samp(other - 1.01 * gaps, 0).pvalue < 1e-3  # the test has power


@pytest.mark.parametrize("regret", ["gaps", "policy"])
@pytest.mark.extended
def test_optimal_agent_has_exactly_zero_regret(regret):
    class FixedActionAgent(qg.StepAgent):
        action: float = 0

        def start(self, step):
            return 0.0

        def learn(self, entry, visit, step):
            return 1.0 * (visit.action == self.action) - 0.5

    # The agent may try the other action in its first episode, and never again.
    rewards = np.broadcast_to([0.1, 0.7], (3, 1, 2))
    mdp = qg.MDP(rewards, np.ones((3, 1, 2, 1)))
    result = run_on_cpu(
        [FixedActionAgent(action=0), FixedActionAgent(action=1)], mdp, 500, 5, regret=regret
    )
    late_regret = result.regret.sel(episode=500) - result.regret.sel(episode=1)
    np.testing.assert_allclose(late_regret[0], 499 * 3 * 0.6)
    assert not late_regret[1].any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 2), (2, 1, 2), (2, 3, 1), (2, 2, 40)])
@pytest.mark.extended
def test_degenerate_shapes_match_the_reference(shape):
    mdp = qg.random_mdp(*shape)
    result = run_on_cpu(SMALL_BONUS_AGENTS[2], mdp, 300, 1)
    reference_agent = reference.PaperAgent("refined-amb", shape, 0.2)
    np.testing.assert_array_equal(
        result.visits[0, 0, 0], reference.replay_episodes(reference_agent, mdp, 300, 0)
    )
    assert run_on_cpu(SMALL_BONUS_AGENTS[2], mdp, 1, 1).regret.shape == (1, 1, 1, 1)


@pytest.mark.extended
def test_every_agent_type_runs_on_the_smallest_mdp():
    agents = [qg.EpsilonGreedy(), qg.UCBMomentum(), qg.StrongEuler(), qg.PSRL()]
    result = run_on_cpu(agents, qg.random_mdp(1, 1, 1), 5, 3, regret="policy")
    assert (result.visits == 5).all() and not result.regret.any()


def test_regret_is_in_unnormalised_reward_units():
    unit = get_small_mdp()
    scaled = qg.MDP(unit.rewards * 8 - 4, unit.transitions, reward_range=(-4, 4))
    first, second = (run_on_cpu(PAPER_AGENTS[0], mdp, 1000, 5) for mdp in (unit, scaled))
    np.testing.assert_array_equal(first.visits, second.visits)
    np.testing.assert_allclose(second.regret, 8 * first.regret)


@pytest.mark.parametrize("x64", [False, True])
def test_run_neither_changes_nor_depends_on_jax_config(x64):
    expected = run_on_cpu(PAPER_AGENTS[3], get_small_mdp(), 500, 5)
    before = (dict(jax.config.values), dict(os.environ))
    with jax.enable_x64(x64), jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        assert run_on_cpu(PAPER_AGENTS[3], qg.random_mdp(*SHAPE), 500, 5).identical(expected)
    assert (dict(jax.config.values), dict(os.environ)) == before


@pytest.mark.extended
def test_import_changes_neither_jax_config_nor_environment():
    code = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
from qgap_jax import *
assert before == (dict(jax.config.values), dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ctrl_c_stops_an_endless_run_and_its_threads():
    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 1, 5)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10**15, 5)
    for thread in threading.enumerate():
        if thread.name.startswith("qgap"):
            thread.join(60)
            assert not thread.is_alive()


def test_sweep_labels_name_the_differing_hyperparameters():
    grid = qg.sweep(qg.UCBHoeffding, c=np.array([0.5, 2]), iota=(1, 4))
    result = run_on_cpu([grid, qg.AMB(label="custom")], get_small_mdp(), 200, 5)
    assert result.agent.values[[1, 4]].tolist() == ["ucb-hoeffding(c=0.5, iota=4)", "custom"]
    unbatched = run_on_cpu(qg.UCBHoeffding(c=0.5, iota=4), get_small_mdp(), 200, 5)
    np.testing.assert_array_equal(unbatched.regret[0], result.regret[1])


def test_jax_scalars_are_accepted_as_numbers():
    agents = [
        qg.AMB(c=jax.numpy.float32(0.5), label="x"),
        qg.sweep(qg.AMB, c=jax.numpy.array([0.3]), label="x"),
    ]
    result = run_on_cpu(agents, get_small_mdp(), jax.numpy.int32(10), np.array(5))
    assert result.agent.values.tolist() == ["x(c=0.5)", "x(c=0.3)"] and result.c[1] == 0.3


def test_saved_result_round_trips_with_load_and_with_xarray(tmp_path):
    mdp = qg.river_swim()
    result = run_on_cpu(
        qg.UCBHoeffding(step_size=lambda t: 1 / (t + 1), label="η $x$"), mdp, 100, 1
    )
    qg.save(result, tmp_path / "new" / "result.nc")
    assert qg.load(tmp_path / "new" / "result.nc").identical(result)
    assert xr.load_dataset(tmp_path / "new" / "result.nc").identical(result)
    assert result.step_size.item() == "lambda" and "0.25" in result.attrs["experiment"]
    np.testing.assert_array_equal(qg.mdp_of(result).transitions[0], mdp.transitions)


def test_failed_save_preserves_the_file_and_invalid_files_raise(tmp_path):
    result = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10, 5)
    path = tmp_path / "result.nc"
    qg.save(result, path)
    with pytest.raises(TypeError):
        qg.save(result.assign_attrs(bad=object()), path)
    assert qg.load(path).identical(result) and os.listdir(tmp_path) == ["result.nc"]
    result.assign_attrs(format_version=99).to_netcdf(path)
    with pytest.raises(ValueError, match="upgrade"):
        qg.load(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="damaged"):
        qg.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 2.5}, "episodes must be"),
        ({"episodes": 2**60}, "episodes must be"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": []}, "empty"),
        ({"seeds": [1, 1]}, "twice"),
        ({"seeds": [-1]}, "each seed"),
        ({"seeds": 10**8}, r"GB of memory.*fewer seeds"),
        ({"agents": []}, "agents is empty"),
        ({"agents": qg.AMB}, r"Pass AMB\(\)"),
        ({"agents": "amb"}, "must be a StepAgent"),
        ({"agents": [qg.AMB(), qg.AMB(c=2)]}, "twice"),
        ({"mdp": np.ones(3)}, "must be an MDP"),
        ({"regret": "realized"}, "Did you mean 'realised'"),
        ({"record": ["table"]}, "Did you mean 'tables'"),
        ({"workers": 0}, "workers"),
        ({"device": "tpu"}, "device"),
        ({"executor": 4}, "Executor"),
    ],
)
def test_invalid_argument_raises_with_its_name(change, message):
    arguments = {
        "agents": PAPER_AGENTS[0],
        "mdp": get_small_mdp(),
        "episodes": 10**6,
        "seeds": 2,
    } | change
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        run_on_cpu(**arguments)


@pytest.mark.parametrize("seeds", [range(10**9), range(10**30)])
def test_too_many_seeds_are_rejected_without_listing_them(seeds):
    with pytest.raises(ValueError, match="more than 100,000,000 seeds"):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10, seeds)


def test_slow_kernel_runs_few_episodes_per_call(monkeypatch):
    """On the fake clock an episode takes 20 ms, as with policy regret on a large MDP."""
    clock = [0.0]
    episode_counts = []
    run_episodes = recording.RecordingLaneBatch.run_episodes

    def run_with_fake_clock(self, start, record_episodes, end):
        episode_counts.append(end - start)
        clock[0] += 0.02 * (end - start)
        return run_episodes(self, start, record_episodes, end)

    monkeypatch.setattr(recording.RecordingLaneBatch, "run_episodes", run_with_fake_clock)
    monkeypatch.setattr(worker, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(worker, "_lane_episodes_per_call", {})
    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, workers=1)
    assert sum(episode_counts) == 100 and max(episode_counts) <= 5
