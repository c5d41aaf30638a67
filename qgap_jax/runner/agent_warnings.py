"""The warnings about a slow backend, ignored tie rules, and pooled steps that differ."""

import warnings

from qgap_jax.agents.planning import PlanningAgent
from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.base import Backend
from qgap_jax.backends.xla import XLABackend
from qgap_jax.runner.job import AgentFamily, Job


def list_warnings(family: AgentFamily, backend: Backend) -> list[str]:
    """Return the warning messages for `family`, given the `backend` that was selected for it."""
    messages = []
    if backend.fallback_reason:
        messages.append(format_fallback_warning(family, backend.name, backend.fallback_reason))
    elif isinstance(backend, XLABackend):
        messages += _list_library_call_warnings(family, backend)
    if family.fingerprint.ignores_ties:
        messages.append(
            f"{family.template.name} calls argmax or argmin, which select the first of tied "
            'actions even with ties="random". To follow that rule, return the scores from act, '
            "or select with task.select_actions(scores)."
        )
    return messages


def warn_if_pooling_is_invalid(job: Job) -> None:
    """Warn if an agent pools its steps, although the MDP differs between them."""
    labels = [
        label
        for label, agent in zip(job.labels, job.agents, strict=True)
        if isinstance(agent, PlanningAgent) and agent.pooled
    ]
    tables = job.mdp.mean_rewards, job.mdp.successors, job.mdp.probabilities
    if labels and any((table != table[:, :1]).any() for table in tables):
        warnings.warn(
            f"Agent {labels[0]!r} has pooled=True, but the MDP's rewards or transitions differ "
            "between steps, as they do with discount or terminal_rewards. Its model is then wrong, "
            "and its regret may be linear. Use pooled=False.",
            stacklevel=2,
        )


def format_fallback_warning(family: AgentFamily, backend_name: str, reason: str) -> str:
    """Return the message that `family` runs on the slower `backend_name` because of `reason`."""
    return f"Agent {family.template.name!r} uses the slower backend {backend_name!r}: {reason}"


def _list_library_call_warnings(family: AgentFamily, backend: XLABackend) -> list[str]:
    """Return one message that names all library calls in the family's episode, if it has any."""
    primitives = xla_workarounds.list_library_calls(backend.executable.kernel)
    if not primitives:
        return []
    return [
        f"Agent {family.template.name!r} does not run as one XLA kernel, and may be many times "
        f"slower: its episode uses {', '.join(map(repr, primitives))}. Sorting, jnp.linalg, FFTs "
        "and gamma functions split the kernel, even in a branch that is rarely taken. "
        f"{xla_workarounds.LIBRARY_CALL_REMEDY}"
    ]
