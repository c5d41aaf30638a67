"""`check_agent`, a quick test of a user-defined agent."""

import warnings

from qgap_jax.agents.base import Agent
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.agents.validation import check_values, validate_agent
from qgap_jax.backends.base import Backend
from qgap_jax.lane import prng
from qgap_jax.mdp.generators.random_generator import random_mdp
from qgap_jax.runner import scheduler
from qgap_jax.runner.agent_warnings import list_warnings
from qgap_jax.runner.executable_cache import retry_after_mismatch
from qgap_jax.runner.job import Job
from qgap_jax.runner.plan import make_plan
from qgap_jax.runner.run_state import RunState
from qgap_jax.utils.jax_config import use_host_float64

_EPISODE_COUNT = 200  # of each client, if the agent is federated


def check_agent(
    agent: Agent,
    horizon: int = 3,
    states: int = 4,
    actions: int = 2,
    *,
    feature_dimension: int = 3,
    noise: str | None = None,
) -> str:
    """Call each method of an agent on synthetic inputs, and then run it briefly on the CPU.

    It warns if the agent cannot use the fastest backend.

    Args:
        agent: the agent to test.
        horizon: H of the random MDP on which it is run.
        states: S of that MDP.
        actions: A of that MDP.
        feature_dimension: the dimension of its features.
        noise: its reward noise: "bernoulli", "gaussian" or None.

    Returns:
        The name of the backend that `run` will select for the agent on a CPU.

    Raises:
        TypeError: if `agent` is not an agent, or violates the agent interface.
        ValueError: if it computes an invalid value, such as a NaN.
    """
    mdp = random_mdp(horizon, states, actions, noise=noise, feature_dimension=feature_dimension)
    episodes = _EPISODE_COUNT * (max(agent.clients, 1) if isinstance(agent, FederatedAgent) else 1)
    job = Job(validate_agent(agent), mdp, episodes, seeds=2)
    (family,) = job.families
    threefry = family.fingerprint.uses_threefry
    with use_host_float64():
        check_values(job.agents[0], job.task, lambda bits: prng.make_jax_key(bits, threefry))
    backend = retry_after_mismatch(lambda: _run_job(job))
    for message in list_warnings(family, backend):
        warnings.warn(message, stacklevel=2)
    return backend.name


def _run_job(job: Job) -> Backend:
    """Run a job with one family on one core, and return the backend that it used."""
    # `make_plan` warns only once per process, whereas `check_agent` warns on every call.
    with warnings.catch_warnings(action="ignore"):
        plan = make_plan(job, "cpu", workers=1)
    run_state = RunState(plan)
    run_state.schedule_remaining_lanes()
    list(scheduler.run_to_completion([run_state], None, lambda episode_count: None))
    return plan.family_plans[0].backend
