"""Device selection, job timing, and runs on emulated and real GPUs."""

import math
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from emulated_device import H100
from helpers import PAPER_AGENTS, SMALL_BONUS_AGENTS, get_small_mdp, run_on_cpu
from test_agents import assert_matches_reference
from test_cuda_kernel import STEP_AGENTS
from test_cuda_planning import PLANNING_AGENTS

import qgap_jax as qg
from experiments.momentum_grid_agents import GreedyUCBVI
from qgap_jax.backends.recording import RecordingExecutable, RecordingLaneBatch
from qgap_jax.runner import cost_model, device_selection, scheduler, timing, worker
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan
from qgap_jax.runner.progress import NullProgress
from qgap_jax.utils import devices, resources

needs_gpu = pytest.mark.skipif(not devices.list_gpus(), reason="there is no GPU")


def plan_small_job(seeds, episodes=10**6, device="auto", agent=PAPER_AGENTS[0], workers=2):
    job = Job(agent, get_small_mdp(), episodes, seeds)
    return device_selection.plan_on_device(job, device, workers)


def test_missing_gpu_raises_for_gpu_and_selects_cpu_for_auto(monkeypatch):
    monkeypatch.setattr(devices, "list_gpus", list)
    with pytest.raises(ValueError, match="finds no GPU"):
        run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10, device="gpu")
    assert not plan_small_job(100_000).gpu


@pytest.mark.extended
def test_run_works_without_a_jax_cpu_device(monkeypatch):
    def list_non_cpu_devices(backend=None, list_devices=jax.local_devices):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return list_devices()

    monkeypatch.setattr(jax, "local_devices", list_non_cpu_devices)
    monkeypatch.setattr(jax, "devices", list_non_cpu_devices)
    agent = qg.EpsilonGreedy(epsilon=lambda k: 1 / (k + 1))
    qg.check_agent(agent, 3, 4, 3)
    assert run_on_cpu(agent, qg.random_mdp(3, 4, 3), 10, 2).visits.sum() == 60


@pytest.mark.parametrize(
    ("episodes", "seconds", "expected_timed_devices", "gpu"),
    [
        (10, {}, [], False),
        (10**9, {False: 1}, [False], False),
        (10**9, {False: 100, True: 200}, [False, True], False),
        (10**9, {False: 100, True: 50}, [False, True], True),
    ],
)
def test_auto_times_only_long_jobs_and_selects_the_faster_device(
    fake_gpus, monkeypatch, episodes, seconds, expected_timed_devices, gpu
):
    timed_devices = []

    def get_fake_seconds(plan):
        timed_devices.append(plan.gpu)
        return seconds[plan.gpu]

    monkeypatch.setattr(timing, "measure_run_seconds", get_fake_seconds)
    assert plan_small_job(20, episodes).gpu == gpu and timed_devices == expected_timed_devices


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_timing_extrapolates_to_the_full_job(fake_gpus, monkeypatch, device):
    clock = [0.0]
    run_episodes = RecordingLaneBatch.run_episodes

    def run_with_fake_clock(self, start, record_episodes, end):
        clock[0] += 1e-4 * (end - start) * self.lane_count
        return run_episodes(self, start, record_episodes, end)

    monkeypatch.setattr(RecordingLaneBatch, "run_episodes", run_with_fake_clock)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    seconds = timing.measure_run_seconds(plan_small_job(60, 10**9, device, workers=3))
    assert seconds == pytest.approx(1e-4 * 10**9 * 60 / 3) and clock[0] < 1


@pytest.mark.parametrize(("seeds", "expected_seconds"), [(10, 1), (5000, 2)])
def test_timing_overlaps_only_kernels_that_leave_the_gpu_unfilled(
    single_gpu, monkeypatch, seeds, expected_seconds
):
    monkeypatch.setattr(timing, "_measure_item_seconds", lambda *arguments: 1.0)
    plan = plan_small_job(seeds, device="gpu", agent=PAPER_AGENTS[:2])
    assert timing.measure_run_seconds(plan) == expected_seconds


def test_timing_runs_each_family_with_its_own_hyperparameters():
    agents = [qg.UCBHoeffding(), qg.UCBVI(c=0.5)]
    plan = plan_small_job(3, 100, "cpu", agents, workers=1)
    item_lanes = [timing.list_item_lanes(plan, family_plan) for family_plan in plan.family_plans]
    assert [np.concatenate(lanes).tolist() for lanes in item_lanes] == [[0, 1, 2], [3, 4, 5]]
    assert timing.measure_run_seconds(plan) > 0


def test_auto_selects_cpu_if_gpu_is_slower(fake_gpus):
    assert not plan_small_job(20, 10**10).gpu  # the emulator is far slower
    assert fake_gpus[0].launches


@pytest.mark.parametrize(
    "agent", [SMALL_BONUS_AGENTS[3], qg.UCBVI(), GreedyUCBVI()], ids=lambda agent: agent.name
)
@pytest.mark.slow
def test_several_gpus_share_the_lanes_and_match_the_cpu(agent, fake_gpus, monkeypatch):
    workers = []
    load = RecordingExecutable.load
    barrier = threading.Barrier(3, timeout=60)

    def load_after_barrier(self, lane_inputs, state, worker):
        """Wait for all workers, so that none takes the work item of another."""
        if state is None:
            workers.append((worker, len(lane_inputs.seeds)))
            barrier.wait()
        return load(self, lane_inputs, state, worker)

    cpu = run_on_cpu(agent, get_small_mdp(3), 111, 20)
    monkeypatch.setattr(RecordingExecutable, "load", load_after_barrier)
    gpu = run_on_cpu(agent, get_small_mdp(3), 111, 20, device="gpu")
    has_kernel = not isinstance(agent, qg.EpisodeAgent)
    assert sorted(workers) == [(0, 20), (1, 20), (2, 20)]
    assert [bool(device.launches) for device in fake_gpus] == [has_kernel] * 3
    assert gpu.attrs["device"] == "gpu"
    assert gpu.attrs["backend"] == ("cuda" if has_kernel else "portable")
    np.testing.assert_array_equal(gpu.visits, cpu.visits)
    np.testing.assert_allclose(gpu.regret, cpu.regret, atol=1e-9)


def make_two_jobs(episodes=30, seeds=4):
    """Return jobs with three kernels in all: two agents on one MDP, and one on another."""
    return [
        Job(PAPER_AGENTS[:2], get_small_mdp(), episodes, seeds),
        Job(PAPER_AGENTS[0], get_small_mdp(2), episodes, seeds),
    ]


@pytest.fixture
def single_gpu(fake_gpus, monkeypatch):
    monkeypatch.setattr(devices, "list_gpus", lambda: jax.devices("cpu")[:1])
    fake_gpus[:] = [fake_gpus[0]] * 3
    return fake_gpus[0]


def test_kernels_of_several_agents_and_jobs_share_one_gpu(single_gpu, monkeypatch, tmp_path):
    barrier = threading.Barrier(3, timeout=60)
    launch_kernel = single_gpu.launch_kernel

    def launch_after_barrier(kernel, blocks, threads, shared_bytes, arguments):
        """Each launch that follows the self-checks waits for those of the other two kernels."""
        lane_count, _, sync_count = arguments[5:8]
        if lane_count in (12, 24) and sync_count:
            barrier.wait()
        launch_kernel(kernel, blocks, threads, shared_bytes, arguments)

    single_gpu.limits = H100._replace(multiprocessor_count=12)
    monkeypatch.setattr(single_gpu, "launch_kernel", launch_after_barrier)
    jobs = make_two_jobs(episodes=1, seeds=12)
    options = ExecutionOptions("gpu", progress=False)
    results = dict(options.run_jobs(jobs, [tmp_path / "first", None]))
    for index, expected in ExecutionOptions("cpu", progress=False).run_jobs(jobs, [None, None]):
        assert results[index].attrs["backend"] == "cuda" and results[index].equals(expected)


def test_concurrent_gpu_jobs_resume_after_ctrl_c(single_gpu, monkeypatch, tmp_path, episode_counts):
    def interrupt_after_first_launches(episode_count):
        reported_counts.append(episode_count)
        if sum(reported_counts) > 40:
            raise KeyboardInterrupt

    reported_counts = []
    jobs = make_two_jobs(episodes=300)
    directories = [tmp_path / "first", tmp_path / "second"]
    options = ExecutionOptions("gpu", progress=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "_TARGET_CALL_SECONDS", 1e-9)  # a launch for each episode
        patch.setattr(worker, "_lane_episodes_per_call", {})
        patch.setattr(NullProgress, "update", staticmethod(interrupt_after_first_launches))
        list(options.run_jobs(jobs, directories))
    assert 40 < sum(episode_counts) < 16 * 300
    results = dict(options.run_jobs(jobs, directories))
    assert sum(episode_counts) == 16 * 300
    for index, expected in ExecutionOptions("cpu", progress=False).run_jobs(jobs, [None, None]):
        assert results[index].equals(expected)


def test_auto_groups_jobs_by_device(single_gpu, monkeypatch):
    monkeypatch.setattr(timing, "measure_run_seconds", lambda plan: 1 if plan.gpu else 100)
    jobs = [Job(PAPER_AGENTS[0], get_small_mdp(), episodes, 20) for episodes in (10, 10**9) * 2]
    groups = ExecutionOptions("auto", 2)._group_concurrent_jobs(dict(enumerate(jobs)), [None] * 4)
    assert [{index: plan.device for index, plan in plans.items()} for plans in groups] == [
        {1: "gpu", 3: "gpu"},
        {0: "cpu", 2: "cpu"},
    ]


def test_concurrent_work_items_fit_in_gpu_memory(single_gpu, monkeypatch):
    def make_gpu_plan(memory_bytes):
        monkeypatch.setattr(devices, "get_gpu_memory", lambda: memory_bytes)
        return plan_small_job(100, device="gpu")

    plan = make_gpu_plan(10**10)
    item_bytes = plan.family_plans[0].peak_item_bytes
    assert plan.worker_count == cost_model.STREAMS_PER_GPU
    assert [make_gpu_plan(4 * count * item_bytes).worker_count for count in (1, 3)] == [1, 3]


@pytest.mark.parametrize("agent", STEP_AGENTS, ids=lambda agent: agent.name)
@pytest.mark.slow
def test_every_step_agent_passes_the_cuda_self_check(agent, fake_gpus):
    assert run_on_cpu(agent, get_small_mdp(), 1, 1, device="gpu").attrs["backend"] == "cuda"


def test_state_is_copied_to_host_only_for_checkpoints_and_at_the_end(
    fake_gpus, monkeypatch, tmp_path, episode_counts
):
    monkeypatch.setattr(scheduler, "_LOCAL_CHUNK_SECONDS", 0)
    monkeypatch.setattr(worker, "_TARGET_CALL_SECONDS", 1e-9)  # a launch for each episode
    monkeypatch.setattr(worker, "_lane_episodes_per_call", {})
    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 40, 1, device="gpu")
    assert episode_counts == [40] and len(fake_gpus[0].launches) > 20
    run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 40, 1, device="gpu", checkpoint=tmp_path)
    assert len(episode_counts) > 20


def test_nan_on_gpu_stops_the_run_early(fake_gpus):
    class NaNBonusAgent(qg.UCBHoeffding):
        def bonus(self, t, step):
            return jax.numpy.sqrt(99 - t)

    with pytest.raises(ValueError, match="computed a NaN"):
        run_on_cpu(NaNBonusAgent(), get_small_mdp(), 10**12, 1, device="gpu")


def test_batch_size_is_limited_by_gpu_memory(fake_gpus, monkeypatch):
    monkeypatch.setattr(devices, "get_gpu_memory", lambda: 10**7)
    family_plan = plan_small_job(5000, device="gpu").family_plans[0]
    assert 10**5 < 3 * family_plan.batch_size * family_plan.backend.lane_bytes <= 10**7 / 4
    assert family_plan.batch_size < 5000 / 3


def test_low_memory_reduces_batch_size_and_workers_before_raising(monkeypatch):
    job = Job(PAPER_AGENTS[0], qg.random_mdp(10, 500, 4, successors=2), 10, 40, record="regret")
    monkeypatch.setattr(resources, "get_available_memory", lambda: 12 * 10**6)
    plan = make_plan(job, "cpu", 8)
    assert plan.family_plans[0].max_lane_count == 1 and plan.worker_count < 8
    with pytest.raises(MemoryError, match="without checkpoints"):
        make_plan(job, "cpu", 8, keep_states=True)


def test_checkpoint_resumes_on_another_device(fake_gpus, tmp_path, episode_counts):
    for episodes, device in [(100, "gpu"), (200, "cpu"), (300, "gpu")]:
        resumed = run_on_cpu(
            SMALL_BONUS_AGENTS[3],
            get_small_mdp(3),
            episodes,
            20,
            device=device,
            checkpoint=tmp_path,
        )
    assert sum(episode_counts) == 60 * 300
    assert resumed.equals(run_on_cpu(SMALL_BONUS_AGENTS[3], get_small_mdp(3), 300, 20))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("agent", SMALL_BONUS_AGENTS, ids=lambda agent: agent.name)
def test_real_gpu_matches_reference_implementation(agent):
    assert_matches_reference(agent, get_small_mdp(), 3000, device="gpu")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "agent", [*STEP_AGENTS, *PLANNING_AGENTS, GreedyUCBVI()], ids=lambda agent: agent.name
)
def test_real_gpu_matches_cpu_and_resumes(agent, tmp_path):
    for episodes, device in [(100, "gpu"), (200, "cpu"), (300, "gpu")]:
        gpu = run_on_cpu(agent, get_small_mdp(3), episodes, 500, device=device, checkpoint=tmp_path)
    assert gpu.attrs["backend"] == ("portable" if isinstance(agent, qg.EpisodeAgent) else "cuda")
    np.testing.assert_array_equal(gpu.visits, run_on_cpu(agent, get_small_mdp(3), 300, 500).visits)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("shape", [(1, 3, 2), (5, 5, 5), (10, 15, 10), (100, 3, 2), (4, 200, 50)])
@pytest.mark.parametrize("regret", ["gaps", "policy"])
def test_real_gpu_matches_cpu_with_many_lanes_and_eliminated_actions(shape, regret):
    agent = qg.RefinedAMB(c=0.3 / shape[0] ** 1.5)
    lane_count = 10**7 // math.prod(shape) // 4
    arguments = agent, qg.random_mdp(*shape), 1000, min(lane_count, 20_000)
    gpu, cpu = (
        run_on_cpu(*arguments, regret=regret, device=device, workers=None)
        for device in ("gpu", "cpu")
    )
    assert gpu.attrs["backend"] == "cuda"
    np.testing.assert_array_equal(gpu.visits, cpu.visits)
    np.testing.assert_array_equal(gpu.regret, cpu.regret)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("successors", [None, 2])
def test_real_gpu_matches_cpu_with_concurrent_kernels(successors, tmp_path):
    mdp = qg.random_mdp(10, 15, 10, successors=successors, instances=3)
    arguments = SMALL_BONUS_AGENTS, mdp, 20_000, 50
    gpu = run_on_cpu(*arguments, device="gpu", checkpoint=tmp_path)
    assert gpu.attrs["backend"] == "cuda" and gpu.equals(run_on_cpu(*arguments, workers=None))
