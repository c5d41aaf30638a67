"""Files of format 2 load, and resume to the result that version 0.2.0 would have given."""

import shutil

import numpy as np
import pytest
import v2_planning_fixtures
from helpers import get_small_mdp, run_on_cpu
from v2_fixtures import (
    AGENTS,
    DATA_DIRECTORY,
    EXPERIMENT,
    RESUMED_EPISODES,
    RUN_OPTIONS,
    SEED_COUNT,
    STORED_EPISODES,
)

import qgap_jax as qg


@pytest.fixture
def fixture_directory(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "stored.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["plain", pytest.param("probed", marks=pytest.mark.slow)])
@pytest.mark.extended
def test_every_agent_resumes_with_the_stored_tie_rule(name, fixture_directory, episode_counts):
    options = RUN_OPTIONS[name] | {"checkpoint": fixture_directory / name}
    result = run_on_cpu(AGENTS, get_small_mdp(), RESUMED_EPISODES, SEED_COUNT, **options)
    assert sum(episode_counts) == len(AGENTS) * SEED_COUNT * (RESUMED_EPISODES - STORED_EPISODES)
    stored_result = qg.load(fixture_directory / name / "result.nc")
    assert result.attrs["ties"] == stored_result.attrs["ties"] == "first"
    np.testing.assert_array_equal(
        result.regret.sel(episode=stored_result.episode), stored_result.regret
    )
    for variable, expected in np.load(fixture_directory / name / "expected.npz").items():
        actual = result[variable].isel(episode=-1, missing_dims="ignore")
        is_compared = result.agent.values != "psrl"  # which continues with another sampler
        np.testing.assert_allclose(
            actual[is_compared], expected[is_compared], rtol=1e-9, atol=1e-9, err_msg=variable
        )


@pytest.mark.slow
def test_model_based_agents_resume_with_all_their_options(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "planning.tar.xz", tmp_path, filter="data")
    arguments = v2_planning_fixtures.AGENTS, v2_planning_fixtures.make_mdp()
    result = run_on_cpu(
        *arguments, RESUMED_EPISODES, SEED_COUNT, checkpoint=tmp_path / "checkpoint"
    )
    np.testing.assert_array_equal(result.visits, np.load(tmp_path / "visits.npy"))


@pytest.mark.extended
def test_psrl_keeps_its_posterior(fixture_directory):
    directory = fixture_directory / "plain"
    (path,) = directory.glob("checkpoint-*.npz")
    stored = dict(np.load(path))
    (posterior,) = (array for name, array in stored.items() if name.endswith("posterior"))
    run_on_cpu(qg.PSRL(), get_small_mdp(), STORED_EPISODES + 1, SEED_COUNT, checkpoint=directory)
    resumed = dict(np.load(max(directory.glob("checkpoint-*.npz"))))
    added_counts = resumed["0/state/agent/observed/transitions"] + 1 / 4 - posterior[..., :-2]
    added_successes = resumed["0/state/agent/observed/pairs/entries"] + 1 - posterior[..., -2]
    assert added_counts.min() == 0 and (added_counts.sum(axis=(2, 3, 4)) == 1).all()
    assert added_successes.min() == 0 and (added_successes <= added_counts.sum(axis=-1)).all()


def test_a_run_on_mean_rewards_resumes_on_them(fixture_directory):
    mdp = qg.load_mdp(fixture_directory / "robot.csv", horizon=3)
    arguments = RESUMED_EPISODES, SEED_COUNT
    with pytest.warns(match="mean reward over the next states, and is resumed with it"):
        resumed = run_on_cpu(
            AGENTS[:2], mdp, *arguments, checkpoint=fixture_directory / "robot-checkpoint"
        )
    from_file = run_on_cpu(
        AGENTS[:2], qg.load_mdp(fixture_directory / "robot.npz"), *arguments, ties="first"
    )
    for result in (resumed, from_file):
        np.testing.assert_array_equal(
            result.visits, np.load(fixture_directory / "robot-visits.npy")
        )


@pytest.mark.filterwarnings("ignore:.*(mean reward|edge of its grid)")
@pytest.mark.extended
def test_an_output_directory_of_qgap_run_is_extended(fixture_directory, qgap):
    stored_result = qg.load(fixture_directory / "run-output" / "result.nc")
    text = EXPERIMENT.replace(str(STORED_EPISODES), str(RESUMED_EPISODES)) + "seeds = 10\n"
    qgap("run", "e.toml", "--out", "run-output", text=text)
    result = qg.load(fixture_directory / "run-output" / "result.nc")
    assert result.episode[-1] == RESUMED_EPISODES and result.attrs["ties"] == "first"
    np.testing.assert_array_equal(
        result.regret.sel(episode=stored_result.episode), stored_result.regret
    )


def test_an_output_directory_of_qgap_paper_is_reused(fixture_directory, qgap, episode_counts):
    stored_result = qg.load(fixture_directory / "paper-output" / "scale-1.nc")
    qgap("paper", "--scale", 1, "--form", "printed", "--out", "paper-output")
    assert not sum(episode_counts)
    assert qg.load(fixture_directory / "paper-output" / "scale-1.nc").regret.equals(
        stored_result.regret
    )
