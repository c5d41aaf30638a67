"""Validates an agent against its interface, by calling every method on synthetic inputs."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qgap_jax.agents import output_checks as checks
from qgap_jax.agents.array_ops import broadcast_tree
from qgap_jax.agents.base import (
    Agent,
    Episode,
    EpisodeAgent,
    PyTree,
    Step,
    StepAgent,
    Task,
    Visit,
    as_float64,
)
from qgap_jax.agents.bounds import find_bounds
from qgap_jax.agents.federated import UNSUPPORTED_METHODS, FederatedAgent
from qgap_jax.agents.linear import LinearAgent, LinearFit
from qgap_jax.agents.planning import PairModel, PlanningAgent
from qgap_jax.agents.schedules import is_in_unit_interval
from qgap_jax.agents.unused_methods import reject_unused_methods

KeyFactory = Callable[[Array], Array]  # creates a PRNG key from a uint64 scalar
# One {method name: output} for each call. A list keeps its order under `jit`, unlike a dict.
_MethodOutputs = list[dict[str, PyTree]]

_VALUE_CHECK_UPDATE_COUNT = 6
_SYNTHETIC_REWARD = 0.5


def validate_agent(agent: object) -> Agent:
    """Return `agent`, or raise `TypeError` if it implements none of the interfaces."""
    if isinstance(agent, type) and issubclass(agent, Agent):
        raise TypeError(f"{agent.__name__} is a class, not an instance. Pass {agent.__name__}()")
    if not isinstance(agent, StepAgent | PlanningAgent | LinearAgent | EpisodeAgent):
        raise TypeError(
            "An agent must be a StepAgent, PlanningAgent, LinearAgent or EpisodeAgent, "
            f"not {agent!r}"
        )
    return agent


def check_shapes(agent: Agent, task: Task, make_key: KeyFactory) -> None:
    """Trace every method of an agent, and check the structure, shapes and dtypes of its output.

    Args:
        agent: the agent to check.
        task: the properties of the MDP.
        make_key: creates the kind of PRNG key that the agent will receive.

    Raises:
        TypeError: a method cannot be traced or has an invalid output, or is never called although
            its name resembles one of the interface.
        NotImplementedError: a required method is missing.
    """
    try:
        dry_run = _make_dry_run(agent, task, make_key, update_count=1, reject_all_unused=False)
        placeholders = [np.float64(0) for leaf in jax.tree.leaves(agent) if np.ndim(leaf) == 0]
        jax.make_jaxpr(dry_run)(*placeholders)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"{agent.name} uses a traced value as a Python or NumPy value. Use jnp.where instead "
            "of if, jnp.minimum instead of min, and jax.numpy instead of math and numpy"
        ) from error


def check_values(agent: Agent, task: Task, make_key: KeyFactory) -> None:
    """Run an agent on a few synthetic visits or episodes, and check the values that it returns.

    Args:
        agent: the agent to check.
        task: the properties of the MDP.
        make_key: creates the kind of PRNG key that the agent will receive.

    Raises:
        ValueError: a method returns NaN, an action out of range, or an invalid probability.
        TypeError: a method has an invalid output, or is public and never called.
    """
    dry_run = _make_dry_run(
        agent, task, make_key, update_count=_VALUE_CHECK_UPDATE_COUNT, reject_all_unused=True
    )
    scalars = [np.float64(leaf) for leaf in jax.tree.leaves(agent) if np.ndim(leaf) == 0]
    for call in jax.jit(dry_run)(*scalars):
        ((method_name, output),) = call.items()
        for leaf in jax.tree.leaves(output):
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                continue
            if problem := _find_invalid_value(method_name, np.asarray(leaf), task.actions):
                raise ValueError(f"{agent.name}.{method_name}() {problem}")


def _find_invalid_value(method_name: str, value: np.ndarray, action_count: int) -> str | None:
    """Describe what is wrong with one leaf of a method's output, or return None."""
    if np.isnan(value).any():
        return "returned NaN. Check for 0/0, or sqrt or log of a negative value"
    if method_name == "act" and value.ndim == 0 and not 0 <= value < action_count:
        return (
            f"returned action {value}, but with actions={action_count} it must lie in "
            f"0..{action_count - 1}"
        )
    if method_name == "exploration" and not is_in_unit_interval(value):
        return f"returned {value}, but a probability must lie in [0, 1]"
    return None


class _CheckedCaller:
    """Calls an agent's methods, checks each output, and records it in `outputs`."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.outputs: _MethodOutputs = []

    def __call__(
        self, method_name: str, *arguments: PyTree, check: checks.OutputCheck | None
    ) -> PyTree:
        output = getattr(self.agent, method_name)(*arguments)
        problem = None if check is None else check(output)
        if problem:
            raise TypeError(f"{self.agent.name}.{method_name}() {problem}")
        self.outputs.append({method_name: output})
        return output


def _make_dry_run(
    agent: Agent, task: Task, make_key: KeyFactory, update_count: int, reject_all_unused: bool
) -> Callable[..., _MethodOutputs]:
    """Return a function of the agent's scalar hyperparameters that calls all its methods.

    Array hyperparameters are constants, as in a run.
    """

    def dry_run(*scalars: Array) -> _MethodOutputs:
        scalar_iterator = iter(scalars)
        traced_agent = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if np.ndim(leaf) else next(scalar_iterator), agent
        )
        available = None if task.available is None else jnp.asarray(task.available)
        features = None
        if task.feature_dimension is not None and isinstance(agent, EpisodeAgent):
            shape = (task.states, task.actions, task.feature_dimension)
            features = jnp.full(shape, 1 / task.feature_dimension)
        traced_task = dataclasses.replace(task, available=available, features=features)
        with reject_unused_methods(traced_agent, reject_all_unused):
            return _call_methods(traced_agent, traced_task, make_key(jnp.uint64(0)), update_count)

    return dry_run


def _call_methods(agent: Agent, task: Task, key: Array, update_count: int) -> _MethodOutputs:
    call = _CheckedCaller(agent)
    epsilon = call("exploration", jnp.int64(0), check=checks.allow_none(checks.check_scalar))
    if isinstance(agent, EpisodeAgent):
        _call_episode_methods(call, task, key, update_count)
        return call.outputs
    if isinstance(agent, PlanningAgent):
        _call_planning_methods(call, task, key, update_count)
        return call.outputs
    if isinstance(agent, LinearAgent):
        _call_linear_methods(call, task, update_count)
        return call.outputs
    if isinstance(agent, FederatedAgent):
        _call_federated_methods(call, task, key, update_count)
        return call.outputs
    _call_step_methods(call, task, key, update_count)
    has_threshold = any(output.get("threshold") is not None for output in call.outputs)
    if epsilon is not None and has_threshold:
        raise TypeError(
            f"{agent.name} defines both threshold() and exploration(), but an agent that "
            "eliminates actions cannot also explore at random. Remove one of them"
        )
    return call.outputs


def _call_step_methods(call: _CheckedCaller, task: Task, key: Array, visit_count: int) -> None:
    """Simulate `visit_count` visits to state 0 and action 0 at the first step."""
    step = task.get_step(jnp.float64(1))
    check_optional_boolean = checks.allow_none(checks.check_boolean)
    entry = as_float64(call("start", step, check=checks.check_entry))
    memory = as_float64(call("start_memory", step, check=checks.allow_none(checks.check_entry)))
    check_entry = partial(checks.check_same_entry, entry, "start")
    check_memory = partial(checks.check_same_entry, memory, "start_memory")
    for t in range(1, visit_count + 1):
        value = _call_value_methods(call, entry, step)
        visit = _make_synthetic_visit(t, value, memory, task, key)
        call("learns", visit, step, check=check_optional_boolean)
        entry = as_float64(call("learn", entry, visit, step, check=check_entry))
        call("reconsiders", entry, visit, step, check=check_optional_boolean)
        memory = as_float64(call("remember", memory, value, visit, step, check=check_memory))
    entries = broadcast_tree(entry, task.shape)
    memories = broadcast_tree(memory, task.shape[:2])
    call("quantities", entries, memories, check=partial(checks.check_quantities, task))


def _call_federated_methods(call: _CheckedCaller, task: Task, key: Array, visit_count: int) -> None:
    """Simulate `visit_count` visits to one state and action, in rounds of 1, 2, 3, ... visits."""
    agent = call.agent
    assert isinstance(agent, FederatedAgent)
    FederatedAgent.__post_init__(agent)  # which a subclass may have replaced
    for name in UNSUPPORTED_METHODS:
        if getattr(type(agent), name) is not getattr(StepAgent, name):
            raise TypeError(
                f"{agent.name} defines {name}(), but the entries and the policy of a "
                "FederatedAgent change only in aggregate(). Remove that method"
            )
    step = task.get_step(jnp.float64(1))
    entry = as_float64(call("start", step, check=checks.check_entry))
    empty_message = as_float64(call("start_message", step, check=checks.check_entry))
    check_entry = partial(checks.check_same_entry, entry, "start")
    check_message = partial(checks.check_same_entry, empty_message, "start_message")
    t = round_length = 0
    while t < visit_count:
        round_length += 1
        value = _call_value_methods(call, entry, step)
        message = empty_message
        for index in range(round_length):
            t += 1
            visit = _make_synthetic_visit(t, value, None, task, key)._replace(
                round_count=jnp.float64(index + 1),
                client_count=jnp.float64(index // agent.clients + 1),
            )
            message = as_float64(call("learn", message, visit, step, check=check_message))
            call("ends_round", message, visit, step, check=checks.check_boolean)
        arguments = (entry, message, visit.count, visit.round_count, step)
        entry = as_float64(call("aggregate", *arguments, check=check_entry))
    entries = broadcast_tree(entry, task.shape)
    call("quantities", entries, None, check=partial(checks.check_quantities, task))


def _call_value_methods(call: _CheckedCaller, entry: PyTree, step: Step) -> PyTree:
    """Call the methods that evaluate an entry, and return the value of its state."""
    estimate = as_float64(call("estimate", entry, check=checks.check_scalars))
    call("priority", entry, check=checks.check_scalar)
    value = as_float64(call("value", estimate, step, check=checks.check_scalars))
    threshold = call("threshold", value, check=checks.allow_none(checks.check_scalar))
    if threshold is not None and "upper" not in find_bounds(estimate):
        raise TypeError(
            f"{call.agent.name}.threshold() is compared with the upper bound, but estimate() "
            f'returned {checks.format_types(estimate)}. Name its fields "upper" and "lower", or '
            "return the tuple (upper, lower)"
        )
    check_value = checks.allow_none(partial(checks.check_same_entry, value, "value"))
    call("through_decided", jnp.float64(_SYNTHETIC_REWARD), value, check=check_value)
    return value


def _make_synthetic_visit(t: int, value: PyTree, memory: PyTree, task: Task, key: Array) -> Visit:
    """Return visit number `t`, whose next state has a finite copy of `value` and `memory`."""
    make_finite = partial(jnp.nan_to_num, posinf=1, neginf=0)
    next_value, next_memory = jax.tree.map(make_finite, (value, memory))
    return Visit(
        count=jnp.float64(t),
        reward=jnp.float64(_SYNTHETIC_REWARD),
        next_value=next_value,
        decided=jnp.bool(False),
        state=jnp.int32(0),
        action=jnp.int32(0),
        next_state=jnp.int32(0),
        memory=memory,
        next_memory=next_memory,
        next_memories=broadcast_tree(next_memory, (task.states,)),
        key=jax.random.fold_in(key, t),
        episode=jnp.int64(t - 1),
    )


def _call_planning_methods(call: _CheckedCaller, task: Task, key: Array, visit_count: int) -> None:
    """Simulate `visit_count` visits to state 0 and action 0, with backups before each."""
    step = task.get_step(jnp.float64(1))
    last_step = task.get_step(jnp.float64(task.horizon))
    entry = as_float64(call("start", task, check=checks.check_entry))
    terminal = as_float64(call("terminal", task, check=checks.check_scalars))
    check_entry = partial(checks.check_same_entry, entry, "start")
    check_value = partial(checks.check_same_entry, terminal, "terminal")
    for t in range(1, visit_count + 1):
        model = _make_synthetic_model(t - 1, terminal, task, key, is_terminal=True)
        last_q = as_float64(call("backup", entry, model, last_step, check=checks.check_scalars))
        call("priority", last_q, check=checks.check_scalar)
        value = as_float64(call("value", last_q, last_step, check=check_value))
        q = last_q
        if task.horizon > 1:
            model = _make_synthetic_model(t - 1, value, task, key, is_terminal=False)
            check_q = partial(checks.check_same_entry, last_q, "the last step's backup")
            q = as_float64(call("backup", entry, model, step, check=check_q))
        visit = _make_synthetic_visit(t, None, None, task, key)
        entry = as_float64(call("learn", entry, visit, step, check=check_entry))
        should_refresh = call(
            "refreshes", entry, visit, step, check=checks.allow_none(checks.check_boolean)
        )
    if call("restarts", check=None) and should_refresh is None:
        raise TypeError(
            f"{call.agent.name} restarts at each refresh, so it must define refreshes()"
        )
    entries, q = broadcast_tree((entry, q), task.shape)
    call("bounds", q, check=partial(checks.check_tables, task))
    call("quantities", entries, q, check=partial(checks.check_quantities, task))


def _make_synthetic_model(
    count: int, next_value: PyTree, task: Task, key: Array, *, is_terminal: bool
) -> PairModel:
    """Return the model of `count` transitions to state 0, where all states have `next_value`."""
    return PairModel(
        count=jnp.float64(count),
        inverse_count=jnp.float64(1 / max(count, 1)),
        transition_counts=jnp.zeros(task.states).at[0].set(count),
        next_values=broadcast_tree(next_value, (task.states,)),
        is_terminal=is_terminal,
        normal=jnp.float64(1),
        key=key,
        block_key=key,
    )


def _call_linear_methods(call: _CheckedCaller, task: Task, sample_count: int) -> None:
    """Back up one state and action at the last step, before each of `sample_count` samples."""
    step = task.get_step(jnp.float64(task.horizon))
    for n in range(sample_count):
        prediction = jnp.float64(_SYNTHETIC_REWARD * n / (n + 1))
        fit = LinearFit(prediction, variance=jnp.float64(1 / (n + 1)))
        q = as_float64(call("backup", fit, step, check=checks.check_scalars))
        call("priority", q, check=checks.check_scalar)
        call("value", q, step, check=checks.check_scalar)
    variance, q = broadcast_tree((fit.variance, q), task.shape)
    call("bounds", q, check=partial(checks.check_tables, task))
    call("quantities", variance, q, check=partial(checks.check_quantities, task))


def _call_episode_methods(call: _CheckedCaller, task: Task, key: Array, episode_count: int) -> None:
    """Simulate `episode_count` episodes. To trace less, `act` is called at two steps only."""
    agent_state = jax.tree.map(jnp.asarray, call("init", task, key, check=None))
    visit_counts = jnp.zeros(task.shape)
    steps = jnp.arange(task.horizon, dtype=jnp.int32)

    def select_action(agent_state: PyTree, h: Array, s: Array) -> Array:
        output = call("act", agent_state, h, s, check=partial(checks.check_action, task))
        return jnp.argmax(output) if jnp.ndim(output) else output

    for k in range(episode_count):
        states = (k * steps + k) % task.states
        first_action = select_action(agent_state, steps[0], states[0])
        last_action = select_action(agent_state, steps[-1], states[-1])
        actions = jnp.where(steps == 0, first_action, last_action).astype(jnp.int32) % task.actions
        visit_counts = visit_counts.at[steps, states, actions].add(1)
        episode = Episode(
            states=states,
            actions=actions,
            rewards=jnp.full(task.horizon, _SYNTHETIC_REWARD),
            next_states=jnp.roll(states, -1),
            counts=visit_counts[steps, states, actions],
        )
        key = jax.random.fold_in(key, k)
        check_state = partial(checks.check_same_types, agent_state, "init")
        agent_state = call("update", agent_state, episode, task, key, check=check_state)
    call("tables", agent_state, check=partial(checks.check_tables, task))
    call("quantities", agent_state, check=partial(checks.check_quantities, task))
