"""Rejects an agent with a method that nothing calls, such as a misspelt one."""

import contextlib
import difflib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from qgap_jax.agents.base import Agent, EpisodeAgent, StepAgent
from qgap_jax.agents.federated import FederatedAgent
from qgap_jax.agents.linear import LinearAgent
from qgap_jax.agents.planning import PlanningAgent

# The methods that are called before an agent is traced.
_SETUP_METHODS = ("__post_init__", "resolve")
# The built-in agents' own methods that a subclass may expect to override.
_BUILT_IN_METHODS = ("bonus", "eta", "average", "cap", "span", "plan")


def _is_user_function(value: object) -> bool:
    """Return whether a class attribute is a function that is defined outside this package."""
    return inspect.isfunction(value) and not (value.__module__ or "").startswith("qgap_jax.")


@contextlib.contextmanager
def reject_unused_methods(agent: Agent, reject_all: bool) -> Iterator[None]:
    """Record the calls of an agent's methods in this block, and then reject an unused one.

    A method counts as used if it is called, or if the user's other methods mention it: they may
    call it only with other hyperparameters.

    Args:
        agent: a temporary copy, in which the user's public methods are replaced by recorders.
        reject_all: whether to reject every unused public method. If false, only a name that
            resembles a library method's is rejected, since the user's program may call the others.

    Raises:
        TypeError: a method is unused.
    """
    used_names = _find_mentioned_names(type(agent))
    method_names = [
        name
        for name, value in inspect.getmembers_static(type(agent))
        if _is_user_function(value) and not name.startswith("_") and name not in vars(agent)
    ]

    def record_call(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        used_names.add(name)
        return method(*args, **kwargs)

    for name in method_names:
        vars(agent)[name] = functools.partial(record_call, name, getattr(agent, name))
    yield
    interfaces = (StepAgent, FederatedAgent, PlanningAgent, LinearAgent, EpisodeAgent)
    library_names = [
        *_BUILT_IN_METHODS,
        *(name for cls in interfaces for name in _list_methods(cls)),
    ]
    for name in method_names:
        if name in used_names or name in _SETUP_METHODS:
            continue
        # One letter turns a short name into another word, such as eta into beta.
        candidates = [other for other in library_names if len(other) > 3 or other == name.lower()]
        similar_names = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.8)
        if similar_names or reject_all:
            is_misspelt = bool(similar_names) and similar_names[0] != name
            hint = f" Did you mean {similar_names[0]}?" if is_misspelt else ""
            raise TypeError(
                f"{agent.name}: the method {name} is never called, so it would have no effect."
                f"{hint} Call it from a method that is used, or remove it. If only "
                f"your own program calls it, name it _{name}"
            )


def _list_methods(cls: type) -> list[str]:
    return [name for name in dir(cls) if not name.startswith("_")]


def _find_mentioned_names(cls: type) -> set[str]:
    """Return the attribute names in the user's methods, and in those that run before tracing."""
    names: set[str] = set()
    for base in cls.__mro__:
        for name, value in vars(base).items():
            function: Any = value.fget if isinstance(value, property) else value
            if _is_user_function(function) or name in _SETUP_METHODS:
                names |= _collect_code_names(inspect.unwrap(function).__code__) - {name}
    return names


def _collect_code_names(code: types.CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in its nested functions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _collect_code_names(constant)
    return names
