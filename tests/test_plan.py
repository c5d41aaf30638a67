"""The distribution of work among cores, and the reporting of the selected backend."""

import re
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PAPER_AGENTS, get_small_mdp, make_family_plan, run_on_cpu

import qgap_jax as qg
from qgap_jax.cli import paper
from qgap_jax.cli.experiment import Experiment
from qgap_jax.runner import cost_model
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.job import Job
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils import resources


def list_work_items(plan):
    run_state = RunState(plan)
    run_state.schedule_remaining_lanes()
    return run_state.items


@pytest.mark.parametrize(("cores", "max_lane_count"), [(2, 10), (16, 3), (64, 1)])
def test_paper_jobs_are_balanced_across_cores(cores, max_lane_count, monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 10**11)
    experiment = Experiment(Path(paper.__file__).with_name("paper.toml"))
    jobs = [
        experiment.build_job(table, PAPER_AGENTS[:1] + PAPER_AGENTS[2:])
        for table in experiment.mdp_tables
    ]
    options = ExecutionOptions("cpu", cores)
    (plans_by_index,) = options._group_concurrent_jobs(dict(enumerate(jobs)), ["checkpoints"] * 4)
    plans = list(plans_by_index.values())
    seconds = [
        len(item.lane_indices)
        * cost_model.estimate_episode_seconds(plan.job.task, item.family_plan.family.template)
        * item.end_episode
        for plan in plans
        for item in list_work_items(plan)
    ]
    assert {plan.worker_count for plan in plans} == {cores}
    assert (
        max(family_plan.max_lane_count for family_plan in plans[-1].family_plans) <= max_lane_count
    )
    # No work item takes much longer than total time / cores, unless a single lane does.
    longest_lane_seconds = max(
        cost_model.estimate_episode_seconds(job.task, family.template) * job.episodes
        for job in jobs
        for family in job.families
    )
    assert max(seconds) <= max(1.4 * sum(seconds) / cores, longest_lane_seconds)


@pytest.mark.parametrize("cores", [16, 64])
def test_every_core_gets_a_work_item_unless_the_run_is_tiny(cores):
    def count_items(episodes, seeds):
        job = Job(PAPER_AGENTS[0], mdp, episodes, seeds)
        return len(list_work_items(ExecutionOptions("cpu", cores).plan_job(job, keep_states=False)))

    mdp = get_small_mdp()
    assert (
        count_items(10**8, 10) == 10
        and count_items(10**8, 128) == cores
        and count_items(100, 10) == 1
    )
    assert count_items(1000, 50_000) % cores == 0


def test_jobs_run_concurrently_with_unchanged_results_unless_memory_is_low(monkeypatch):
    jobs = [
        Job(PAPER_AGENTS[0], mdp, 400, 5) for mdp in (get_small_mdp(), get_small_mdp().with_noise())
    ]
    options = ExecutionOptions("cpu", 2, progress=False)
    for index, result in options.run_jobs(jobs, [None, None]):
        assert result.identical(run_on_cpu(PAPER_AGENTS[0], jobs[index].mdp, 400, 5))
    monkeypatch.setattr(resources, "get_available_memory", lambda: 10**4)
    concurrent_plans = options._group_concurrent_jobs(dict(enumerate(jobs)), [None, None])
    assert [list(plans) for plans in concurrent_plans] == [[0], [1]]


def test_result_and_dry_run_name_the_backend(qgap):
    name = qg.check_agent(PAPER_AGENTS[0])
    assert run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 10, 5).attrs["backend"] == name
    assert re.search(f"backend: +{name}", qgap("run", "e.toml", "--dry-run"))


@pytest.mark.extended
def test_slower_backend_warns_once_in_run_and_again_in_check_agent():
    class Solving(qg.UCBHoeffding):
        def bonus(self, t, step):
            return jnp.linalg.solve(t * jnp.eye(2), jnp.ones(2))[0]

    with pytest.warns(
        UserWarning, match="Agent 'solving' uses the slower backend"
    ) as caught_warnings:
        results = [run_on_cpu(Solving(), get_small_mdp(), 10, 2, workers=1) for _ in range(2)]
    assert sum("slower" in str(warning.message) for warning in caught_warnings) == 1
    with pytest.warns(UserWarning, match="has no lowering rule"):
        assert qg.check_agent(Solving(), 3, 4, 3) == results[0].attrs["backend"] != "cpu-kernel"


def test_pooling_warns_only_if_the_steps_differ():
    river = qg.river_swim(horizon=3)
    arrays = np.array(river.rewards), np.array(river.transitions)
    with warnings.catch_warnings(action="error"):
        make_family_plan(qg.UCBVI(pooled=True), qg.MDP(*arrays))
    with pytest.warns(UserWarning, match="'ucbvi.*pooled=True, but the MDP"):
        make_family_plan(qg.UCBVI(pooled=True), qg.MDP(*arrays, discount=0.9))
