"""Checkpoints of format 1 resume to the result that version 0.1.0 would have given."""

import json
import shutil

import numpy as np
import pytest
from helpers import get_small_mdp, run_on_cpu
from v1_fixtures import (
    AGENTS,
    DATA_DIRECTORY,
    RESUMED_EPISODES,
    RUN_OPTIONS,
    SEED_COUNT,
    STORED_EPISODES,
    OwnStep,
)

from qgap_jax.runner.resume import replay


@pytest.mark.parametrize("name", RUN_OPTIONS)
@pytest.mark.extended
def test_every_agent_resumes_to_the_expected_result(name, tmp_path, episode_counts):
    shutil.copytree(DATA_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
    result = run_on_cpu(
        AGENTS,
        get_small_mdp(),
        RESUMED_EPISODES,
        SEED_COUNT,
        checkpoint=tmp_path,
        **RUN_OPTIONS[name],
    )
    assert sum(episode_counts) == len(AGENTS) * SEED_COUNT * (RESUMED_EPISODES - STORED_EPISODES)
    for variable, expected in np.load(DATA_DIRECTORY / name / "longer.npz").items():
        actual = result[variable].isel(episode=-1, missing_dims="ignore")
        is_compared = result.agent.values != "psrl"  # which continues with another sampler
        np.testing.assert_allclose(
            actual[is_compared], expected[is_compared], rtol=1e-9, atol=1e-9, err_msg=variable
        )


def test_lanes_are_replayed_once_and_removed_agents_keep_their_format(
    tmp_path, episode_counts, monkeypatch
):
    shutil.copytree(DATA_DIRECTORY / "plain", tmp_path, dirs_exist_ok=True)
    run_on_cpu(AGENTS[:2], get_small_mdp(), STORED_EPISODES, SEED_COUNT, checkpoint=tmp_path)
    header = json.loads(np.load(tmp_path / "checkpoint-00000002.npz")["header"].tobytes())
    assert header["format_version"] == 3 and header["left_out"][0]["format_version"] == 1
    with monkeypatch.context() as patch:
        patch.setattr(replay, "_ReplayQueue", None)
        run_on_cpu(AGENTS[:2], get_small_mdp(), STORED_EPISODES, SEED_COUNT, checkpoint=tmp_path)
    resumed = run_on_cpu(
        AGENTS[1:4], get_small_mdp(), STORED_EPISODES, SEED_COUNT, checkpoint=tmp_path
    )
    assert sum(episode_counts) == 0
    expected = run_on_cpu(AGENTS[1:4], get_small_mdp(), STORED_EPISODES, SEED_COUNT, ties="first")
    assert resumed.identical(expected)


@pytest.mark.parametrize(("max_seconds", "seed"), [(0, 1), (1, 0)], ids=["one lane", "all lanes"])
def test_replay_rejects_an_edited_agent(max_seconds, seed, tmp_path, monkeypatch):
    shutil.copytree(DATA_DIRECTORY / "plain", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(replay, "_MAX_FULL_REPLAY_SECONDS", max_seconds)
    monkeypatch.setattr(OwnStep, "priority", lambda self, entry: entry["q"] + 2 * entry["bonus"])
    with pytest.raises(ValueError, match=rf"code has changed.*own-step.*seed {seed}"):
        run_on_cpu(OwnStep(), get_small_mdp(), RESUMED_EPISODES, SEED_COUNT, checkpoint=tmp_path)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1
