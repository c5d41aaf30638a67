"""The implementation of `qgap run --dry-run`."""

import datetime
from pathlib import Path

from qgap_jax import tuning
from qgap_jax.cli.experiment import Experiment
from qgap_jax.cli.job_execution import CommandOptions
from qgap_jax.runner.estimate import estimate_cost
from qgap_jax.runner.job import Job


def print_cost_estimates(experiment_path: Path, options: CommandOptions) -> None:
    """Print the lane count, backend, memory and time of each job of an experiment.

    Args:
        experiment_path: the experiment file.
        options: how the jobs would run. No file is written.
    """
    experiment = Experiment(experiment_path)
    jobs = experiment.build_jobs()
    tuning_jobs = experiment.build_tuning_jobs(jobs)
    for name, job in jobs.items():
        if not tuning_jobs:
            _print_cost_estimate(str(job.mdp), job, options)
            continue
        tuning_job = tuning_jobs[name]
        _print_cost_estimate(f"Tuning on {tuning_job.mdp}", tuning_job, options)
        # The best agents are not known yet, so any one agent represents its tuning group.
        agent_by_group = {tuning.get_tuning_group(agent): agent for agent in job.input_agents}
        evaluation_job = job.with_agents(agent_by_group.values())
        _print_cost_estimate(f"Evaluating on {job.mdp}", evaluation_job, options)


def _print_cost_estimate(heading: str, job: Job, options: CommandOptions) -> None:
    execution = options.execution
    cost = estimate_cost(job, execution.device, execution.workers, options.checkpoint)
    duration = datetime.timedelta(seconds=max(1, round(cost.seconds)))
    agent_count, instance_count, seed_count = job.shape
    print(
        f"{heading}\n"
        f"  lanes:   {job.lane_count:,} = {agent_count:,} agents x {instance_count:,} instances "
        f"x {seed_count:,} seeds, of {job.episodes:,} episodes each\n"
        f"  backend: {cost.backend}\n"
        f"  memory:  about {cost.peak_bytes / 1e6:,.1f} MB, excluding JAX itself\n"
        f"  time:    about {duration} from the first episode, as measured on this machine "
        f"({cost.device}, workers: {cost.worker_count})"
    )
