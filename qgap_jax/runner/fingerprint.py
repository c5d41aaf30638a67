"""Fingerprints: digests of what a lane currently computes.

The lane's entire program is traced, with the agent's scalar hyperparameters, the MDP's tables and
the state as abstract inputs, and the jaxpr is hashed with the values of all its constants. So a
fingerprint changes with any method, schedule, global or array that the agent or the lane uses, and
with nothing else in their source. Jaxprs differ between versions of JAX and of this package.
"""

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from qgap_jax.agents.base import Agent, PyTree
from qgap_jax.lane import probes, state_arrays
from qgap_jax.lane.config import LaneConfig, needs_threefry
from qgap_jax.lane.environment import Environment, make_abstract_environment
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.runner.source_snapshot import SourceSnapshot
from qgap_jax.utils import jaxpr_utils
from qgap_jax.utils.jax_compat import ClosedJaxpr, Literal, Var
from qgap_jax.utils.jax_config import use_host_float64

_ADDRESS_PATTERN = re.compile(r"0x[0-9a-f]+")
_DIGEST_LENGTH = 32  # hexadecimal digits


class Fingerprint(NamedTuple):
    """The digests of an agent's lane, and the properties that tracing it revealed.

    Attributes:
        agent_digest: the digest of the lane that records only regret.
        probe_digest: the digest of the lane with its probes, or None if it has none.
        uses_threefry: the value for `LaneConfig.threefry`.
        has_callbacks: whether the lane calls Python as it runs, which its digests cannot cover.
        has_user_code: whether any part of the lane is defined outside this package.
        ignores_ties: whether the agent calls argmax or argmin, and never reads its tie keys.
    """

    agent_digest: str
    probe_digest: str | None
    uses_threefry: bool
    has_callbacks: bool
    has_user_code: bool
    ignores_ties: bool


class _LaneTrace(NamedTuple):
    """The jaxpr of a lane, and the abstract values of its outputs: the state and the records."""

    closed_jaxpr: ClosedJaxpr
    outputs: PyTree


class _UnguardedLane(LaneProgram):
    """A lane without the guards against XLA's rounding, which would only slow down tracing."""

    def round_exactly(
        self, function: Callable[..., PyTree], only_divisions: bool = False
    ) -> Callable[..., PyTree]:
        return function


_built_in_cache: dict[Hashable, tuple[SourceSnapshot, Fingerprint]] = {}


def compute_fingerprint(
    agent: Agent, config: LaneConfig, *, has_unavailable_actions: bool, has_outcomes: bool
) -> Fingerprint:
    """Trace an agent's lane, which also checks the agent's interface.

    Args:
        agent: its scalar hyperparameters are inputs of the program, so their values are ignored.
        config: the lane's configuration, whose `threefry` is determined here.
        has_unavailable_actions: whether some actions of the MDP are unavailable.
        has_outcomes: whether its rewards depend on the next state. Its successor count is ignored,
            since that may grow when instances are added.

    Returns:
        The fingerprint.
    """
    environment = make_abstract_environment(config.task, has_unavailable_actions, has_outcomes)
    if not _is_built_in(agent, config):
        return _trace_fingerprint(agent, environment, config, has_user_code=True)

    # Tracing takes longer than a short run, so it is skipped if nothing can have changed.
    key = (type(agent), *vars(agent).items(), environment, config)
    if key in _built_in_cache:
        snapshot, fingerprint = _built_in_cache[key]
        if snapshot.is_current():
            return fingerprint
    snapshot = SourceSnapshot()
    fingerprint = _trace_fingerprint(agent, environment, config, snapshot.has_user_code())
    if not fingerprint.has_user_code:
        _built_in_cache[key] = (snapshot, fingerprint)
    return fingerprint


def _is_built_in(agent: Agent, config: LaneConfig) -> bool:
    """Return whether the agent and the probes are built in, and all hyperparameters are scalars."""
    scalar_types = (type(None), bool, int, float, str)
    return (
        type(agent).__module__.startswith("qgap_jax.agents.")
        and all(type(value) in scalar_types for value in vars(agent).values())
        and all(probe in probes.BUILT_IN_PROBES.values() for probe in config.record_options.probes)
    )


def _trace_fingerprint(
    agent: Agent, environment: Environment, config: LaneConfig, has_user_code: bool
) -> Fingerprint:
    with use_host_float64():
        config = config._replace(threefry=needs_threefry(agent, config.task))
        regret_config = config._replace(record_options=probes.parse_record_options(()))
        traces = [_trace_lane(agent, environment, regret_config)]
        if config.record_options.probes or config.record_options.switches:
            probe_options = config.record_options._replace(visits=False, policy=False)
            probe_config = config._replace(record_options=probe_options)
            traces.append(_trace_lane(agent, environment, probe_config))
        digests = [_hash_trace(trace) for trace in traces]
    has_callbacks = any(
        "callback" in name
        for trace in traces
        for name in jaxpr_utils.collect_primitive_names(trace.closed_jaxpr.jaxpr)
    )
    return Fingerprint(
        agent_digest=digests[0],
        probe_digest=digests[1] if len(digests) > 1 else None,
        uses_threefry=config.threefry,
        has_callbacks=has_callbacks,
        has_user_code=has_user_code,
        ignores_ties=_ignores_tie_keys(traces[0]),
    )


def _ignores_tie_keys(trace: _LaneTrace) -> bool:
    jaxpr = trace.closed_jaxpr.jaxpr
    state, _ = jax.tree.unflatten(jax.tree.structure(trace.outputs), jaxpr.outvars)
    if state.tie_keys is None:
        return False
    if {"argmax", "argmin"}.isdisjoint(jaxpr_utils.collect_primitive_names(jaxpr)):
        return False
    return not any(atom is state.tie_keys for equation in jaxpr.eqns for atom in equation.invars)


def _trace_lane(agent: Agent, environment: Environment, config: LaneConfig) -> _LaneTrace:
    """Trace a lane's initialisation, one episode, and its records."""
    template = _UnguardedLane.tree_unflatten(config, (agent, environment))

    def run_lane(
        hyperparameters: list[jax.Array],
        environment: Environment,
        lane_key: jax.Array,
        instance: jax.Array,
    ) -> tuple[LaneState, PyTree]:
        lane = state_arrays.bind_parameters(template, hyperparameters, environment)
        state = lane.initialize_state(lane_key, instance)
        state, _ = lane.episode(state)
        return state, lane.records(state)

    hyperparameters = [np.float64(0) for _ in state_arrays.get_scalar_hyperparameters(agent)]
    closed_jaxpr, outputs = jax.make_jaxpr(run_lane, return_shape=True)(
        hyperparameters, environment, np.uint64(0), np.int32(0)
    )
    return _LaneTrace(closed_jaxpr, outputs)


def _hash_trace(trace: _LaneTrace) -> str:
    """Hash the jaxpr and the outputs' paths, which name the state's arrays and the records."""
    leaves = jax.tree.leaves_with_path(trace.outputs, is_leaf=lambda leaf: leaf is None)
    paths = [(jax.tree_util.keystr(path), leaf is None) for path, leaf in leaves]
    return _hash_bytes(f"{_serialise_value(trace.closed_jaxpr)} {paths}".encode())


def _serialise_value(value: object) -> str:
    """Convert a jaxpr, or a parameter of an equation, to a string that is equal in any process."""
    if hasattr(value, "eqns"):
        return _hash_bytes(_serialise_jaxpr(value).encode())
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_serialise_value, value))})"
    if isinstance(value, np.ndarray | jax.Array):
        return _serialise_constant(value)
    if callable(value) and not isinstance(value, type):
        return "function"  # a callback, or a differentiation rule that has already been applied
    if isinstance(value, frozenset):
        return str(sorted(map(_serialise_value, value)))
    return _ADDRESS_PATTERN.sub("", repr(value))


def _serialise_jaxpr(open_or_closed_jaxpr: Any) -> str:
    """List a jaxpr's constants and equations, with its variables numbered by first use."""
    jaxpr = getattr(open_or_closed_jaxpr, "jaxpr", open_or_closed_jaxpr)
    variable_ids: dict[Var, int] = {}

    def serialise_atoms(atoms: Sequence[Var | Literal]) -> list[tuple[str | int, str]]:
        items: list[tuple[str | int, str]] = []
        for atom in atoms:
            if isinstance(atom, Literal):
                items.append((_serialise_constant(atom.val), str(atom.aval)))
            else:
                items.append((variable_ids.setdefault(atom, len(variable_ids)), str(atom.aval)))
        return items

    lines: list[object] = [serialise_atoms(jaxpr.constvars), serialise_atoms(jaxpr.invars)]
    lines += map(_serialise_constant, getattr(open_or_closed_jaxpr, "consts", ()))
    for equation in jaxpr.eqns:
        parameters = {
            key: _serialise_value(value)
            for key, value in sorted(equation.params.items())
            if key != "name"
        }
        if equation.primitive.name == "call_hi_primitive":
            parameters["definition"] = _serialise_value(jaxpr_utils.expand_primitive(equation))
        lines.append([equation.primitive.name, parameters, serialise_atoms(equation.invars)])
        lines.append(serialise_atoms(equation.outvars))
    lines.append(serialise_atoms(jaxpr.outvars))
    return str(lines)


def _serialise_constant(value: ArrayLike) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{_hash_bytes(array.tobytes())}"


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]
