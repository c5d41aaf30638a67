"""A run resumes from its checkpoints bit for bit, and rejects those of another experiment."""

import errno
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest
from helpers import PAPER_AGENTS, ROOT, SHAPE, SMALL_BONUS_AGENTS, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.runner import scheduler, worker
from qgap_jax.runner.description import get_record_episodes
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils import locking

DATA_DIRECTORY = ROOT / "tests" / "data"


def list_checkpoints(directory):
    return sorted(directory.glob("checkpoint-*.npz"))


def test_extending_every_dimension_computes_only_the_new_episodes(tmp_path, episode_counts):
    record = ["visits", "decided", "estimation_error"]
    run_on_cpu(
        SMALL_BONUS_AGENTS[2], get_small_mdp(2), 1234, [4, 1], checkpoint=tmp_path, record=record
    )
    arguments = (
        [qg.RefinedAMB(c=0.5), SMALL_BONUS_AGENTS[0], SMALL_BONUS_AGENTS[2]],
        get_small_mdp(3),
        2500,
        5,
    )
    episode_counts.clear()
    extended = run_on_cpu(*arguments, checkpoint=tmp_path, record=record, workers=3)
    assert sum(episode_counts) == 3 * 3 * 5 * 2500 - 2 * 2 * 1234
    assert extended.identical(run_on_cpu(*arguments, record=record))
    episode_counts.clear()
    assert run_on_cpu(*arguments, checkpoint=tmp_path, record=record).identical(extended)
    assert sum(episode_counts) == 0


def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, monkeypatch, episode_counts):
    arguments = SMALL_BONUS_AGENTS, get_small_mdp(), 3000, 5
    expected = run_on_cpu(*arguments)
    monkeypatch.setattr(scheduler, "_LOCAL_CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(worker, "_TARGET_CALL_SECONDS", 1e-4)

    class InterruptingExecutor(ThreadPoolExecutor):
        remaining_submissions = 9

        def submit(self, work):
            worker._lane_episodes_per_call[work.args[0]] = 16
            self.remaining_submissions -= 1
            if self.remaining_submissions < 0:
                raise KeyboardInterrupt
            return super().submit(work)

    episode_counts.clear()
    with pytest.raises(KeyboardInterrupt):
        run_on_cpu(
            *arguments, checkpoint=tmp_path, checkpoint_every=0, executor=InterruptingExecutor(2)
        )
    assert 0 < sum(episode_counts) < 20 * 3000 and 1 <= len(list_checkpoints(tmp_path)) <= 2
    assert run_on_cpu(*arguments, checkpoint=tmp_path, workers=1).identical(expected)
    assert sum(episode_counts) == 20 * 3000

    with pytest.raises(KeyboardInterrupt):  # a very long run, which is resumed with fewer episodes
        run_on_cpu(
            SMALL_BONUS_AGENTS,
            get_small_mdp(),
            10**12,
            5,
            checkpoint=tmp_path / "long",
            executor=InterruptingExecutor(2),
        )
    assert run_on_cpu(*arguments, checkpoint=tmp_path / "long").identical(expected)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_chunk_does_not_modify_its_input_state(device, fake_gpus):
    """A checkpoint may be reading that state concurrently."""
    run_state = RunState(
        make_plan(Job(SMALL_BONUS_AGENTS[3], get_small_mdp(3), 10**12, 20), device, 3)
    )
    run_state.schedule_remaining_lanes()
    executable = run_state.items[0].family_plan.executable
    run_state.record_chunk_result(
        0, worker.run_chunk(executable, scheduler.make_chunk(run_state, 0, 0))
    )
    state_copy = {name: np.array(array) for name, array in run_state.items[0].state.items()}
    chunk_result = worker.run_chunk(executable, scheduler.make_chunk(run_state, 0, 0))
    assert chunk_result.state["visits"].sum() > state_copy["visits"].sum()
    np.testing.assert_equal(run_state.items[0].state, state_copy)


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "deleted"])
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(
    tmp_path, episode_counts, damage, recwarn
):
    for episodes in (100, 200, 300):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), episodes, 5, checkpoint=tmp_path)
    previous, newest = list_checkpoints(tmp_path)
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes({"truncated": data[:-300], "flipped": data}.get(damage, b""))
    if damage == "deleted":
        newest.unlink()
    episode_counts.clear()
    resumed = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 400, 5, checkpoint=tmp_path)
    assert (
        sum(episode_counts) == 5 * 200
        and previous.exists()
        and len(list_checkpoints(tmp_path)) == 2
    )
    assert resumed.identical(run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 400, 5))
    assert any("damaged" in str(warning.message) for warning in recwarn) == (damage != "deleted")


def test_a_full_disk_warns_and_keeps_the_existing_checkpoints(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, checkpoint=tmp_path)
    expected = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 400, 5)
    file_names = sorted(os.listdir(tmp_path))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        resumed = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 400, 5, checkpoint=tmp_path)
    assert resumed.identical(expected)
    assert sorted(os.listdir(tmp_path)) == file_names
    resumed = run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 400, 5, checkpoint=tmp_path)
    assert resumed.identical(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mdp": qg.random_mdp(*SHAPE, seed=1)}, "or initial state have changed"),
        ({"mdp": qg.random_mdp(2, 2, 2)}, "shape was"),
        ({"mdp": get_small_mdp().with_noise()}, "noise was None"),
        ({"regret": "policy"}, "regret was 'gaps'"),
        ({"record": "decided"}, "probes were"),
        ({"record": "switches"}, "switches"),
    ],
)
def test_another_experiment_raises_an_error_that_names_the_difference(tmp_path, change, message):
    arguments = {"agents": PAPER_AGENTS[0], "mdp": get_small_mdp(), "episodes": 100, "seeds": 5}
    run_on_cpu(**arguments, checkpoint=tmp_path)
    saved = list_checkpoints(tmp_path)[0].read_bytes()
    with pytest.raises(ValueError, match=message):
        run_on_cpu(**arguments | change, checkpoint=tmp_path)
    assert [path.read_bytes() for path in list_checkpoints(tmp_path)] == [saved]


def test_an_iota_that_depends_on_k_is_recomputed_for_a_longer_run(tmp_path):
    agent = qg.UCBHoeffding(failure_probability=0.05)
    result = run_on_cpu(agent, get_small_mdp(), 100, 5, checkpoint=tmp_path)
    assert result.iota.item() == pytest.approx(np.log(2 * 4 * 3 * 300 / 0.05))
    assert result.failure_probability.item() == 0.05
    longer = run_on_cpu(agent, get_small_mdp(), 200, 5, checkpoint=tmp_path)
    assert longer.identical(run_on_cpu(agent, get_small_mdp(), 200, 5))


def test_a_schedule_is_identified_by_what_it_computes(tmp_path):
    def make_agent(boundary):
        return qg.UCBHoeffding(step_size=optax.piecewise_constant_schedule(0.5, {boundary: 0.1}))

    run_on_cpu(make_agent(40), get_small_mdp(), 100, 5, checkpoint=tmp_path)
    assert (
        run_on_cpu(make_agent(40), get_small_mdp(), 100, 5, checkpoint=tmp_path).sizes["episode"]
        == 100
    )
    with pytest.raises(ValueError, match="a schedule has changed"):
        run_on_cpu(make_agent(50), get_small_mdp(), 100, 5, checkpoint=tmp_path)


def test_a_retuned_or_removed_agent_stays_in_the_checkpoint(tmp_path, episode_counts):
    def count_computed_episodes(c_values, episodes, seeds):
        episode_counts.clear()
        arguments = qg.sweep(qg.UCBHoeffding, c=c_values), get_small_mdp(), episodes, seeds
        result = run_on_cpu(*arguments, checkpoint=tmp_path)
        episode_count = sum(episode_counts)
        assert result.identical(run_on_cpu(*arguments))
        return episode_count

    assert count_computed_episodes([1, 2, 3], 234, 2) == 3 * 2 * 234
    assert count_computed_episodes([4, 2], 300, 3) == 2 * 3 * 300 - 2 * 234
    assert count_computed_episodes([5], 100, 3) == 3 * 100
    assert count_computed_episodes([5, 4, 3, 2, 1], 300, 3) == 3 * 200 + 2 * (3 * 300 - 2 * 234)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("agent/policy", lambda policy: policy + 3, "action that does not exist"),
        ("agent/entries", lambda entries: entries[:, :-1], "as have its state arrays"),
        ("agent/value", np.float32, "as have its state arrays"),
        ("visits", lambda visits: visits + 1, "do not sum"),
    ],
)
def test_a_stored_state_is_validated_before_it_is_resumed(tmp_path, name, change, message):
    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, checkpoint=tmp_path)
    path = list_checkpoints(tmp_path)[0]
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {f"0/state/{name}": change(arrays[f"0/state/{name}"])})
    with pytest.raises(ValueError, match=message):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 200, 5, checkpoint=tmp_path)


@pytest.mark.parametrize("offset", [-3, 3])
def test_a_planning_agent_with_an_action_out_of_range_is_rejected(tmp_path, offset):
    run_on_cpu(qg.UCBVI(), get_small_mdp(), 10, 2, checkpoint=tmp_path)
    path = list_checkpoints(tmp_path)[0]
    arrays = dict(np.load(path))
    arrays["0/state/agent/policy"][-1, -1, -1] += offset
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=r"seed 1.*action that does not exist"):
        run_on_cpu(qg.UCBVI(), get_small_mdp(), 20, 2, checkpoint=tmp_path)


def test_a_locked_directory_rejects_a_second_run(tmp_path):
    with locking.lock_directory(tmp_path), pytest.raises(OSError, match="another run"):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, checkpoint=tmp_path)


class UnpickleDetector:
    """Creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    detector = UnpickleDetector(str(tmp_path / "unpickled"))
    np.savez(tmp_path / "checkpoint-00000001.npz", header=np.array([detector]))
    (tmp_path / "checkpoint-00000002.npz").write_bytes(pickle.dumps(detector))
    np.savez(tmp_path / "mdp.npz", rewards=np.array([detector]), transitions=np.ones(1))
    with pytest.warns(UserWarning, match="damaged"):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10, 5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="Pickles are never loaded"):
        qg.load_mdp(tmp_path / "mdp.npz")
    assert not (tmp_path / "unpickled").exists()


def test_counts_can_exceed_32_bits(tmp_path):
    """The checkpoint is edited to have almost 2^32 episodes, on a single state-action pair."""
    mdp = qg.random_mdp(1, 1, 1)
    episodes = 2**32 - 10
    agent = qg.UCBHoeffding(c=0, step_size=lambda t: (t == episodes + 15) * 1.0)
    run_on_cpu(agent, mdp, 1, 1, checkpoint=tmp_path, record=["visits", "tables"])
    path = list_checkpoints(tmp_path)[0]
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes())
    header["experiment"]["episodes"] = episodes
    header["reached"] = [episodes]
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    arrays["0/done"][:] = arrays["0/state/visits"][:] = episodes
    arrays["0/curve/regret"] = np.zeros((1, len(get_record_episodes(episodes))))
    np.savez(path, **arrays)
    result = run_on_cpu(
        agent, mdp, episodes + 20, 1, checkpoint=tmp_path, record=["visits", "tables"]
    )
    assert result.visits.item() == result.episode[-1] == 2**32 + 10
    assert result.upper.item() == pytest.approx(mdp.rewards.item())


def test_files_of_format_version_1_load_and_resume(tmp_path, episode_counts):
    stored = qg.load(DATA_DIRECTORY / "v1" / "result.nc")
    mdp = qg.load_mdp(DATA_DIRECTORY / "v1" / "mdp.npz")
    assert stored.attrs["format_version"] == 1 and stored.regret.shape == (5, 1, 2, 141)
    np.testing.assert_array_equal(qg.mdp_of(stored).transitions[0], mdp.transitions)
    shutil.copytree(DATA_DIRECTORY / "v1" / "checkpoints", tmp_path, dirs_exist_ok=True)
    agents = [SMALL_BONUS_AGENTS[3], qg.UCBBernstein(), qg.UCBMomentum(), qg.UCBVI(), qg.PSRL()]
    resumed = run_on_cpu(agents, mdp, 600, 2, checkpoint=tmp_path)
    assert sum(episode_counts) == 10 * (600 - 505)
    np.testing.assert_array_equal(resumed.regret[..., :140], stored.regret[..., :140])
    np.testing.assert_array_equal(
        resumed.visits[:4], run_on_cpu(agents[:4], mdp, 600, 2, ties="first").visits
    )
