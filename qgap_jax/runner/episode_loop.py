"""Runs many episodes of a lane inside a user's JAX program, in a kernel where possible."""

import functools
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array, lax

from qgap_jax.agents import hyperparameters
from qgap_jax.agents.base import EpisodeAgent, PyTree
from qgap_jax.backends.cpu import LLVMBackend
from qgap_jax.lane import state_arrays
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.runner import executable_cache, traced_verification
from qgap_jax.runner.executable_cache import FamilyExecutables
from qgap_jax.runner.fingerprint import compute_fingerprint
from qgap_jax.runner.job import AgentFamily
from qgap_jax.runner.kernel_callback import EpisodeLoop, call_kernel
from qgap_jax.runner.kernel_dispatch import KernelDispatcher
from qgap_jax.utils import devices, jax_compat, jaxpr_utils

# Keeps the jitted function of each agent family, so that eager calls do not recompile.
_jitted_loops: weakref.WeakKeyDictionary[FamilyExecutables, EpisodeLoop] = (
    weakref.WeakKeyDictionary()
)


def run_episodes(lane: LaneProgram, state: LaneState, episode_count: int | Array) -> LaneState:
    """Implement `Lane.run_episodes`. `episode_count` is an int, or a traced integer scalar."""
    is_debugging = jax_compat.is_jit_disabled() or jax_compat.is_nan_debugging_enabled()
    executables = None if is_debugging else _find_executables(lane)
    if executables is None:
        return loop_episodes(lane, state, episode_count)
    if _has_kernel(executables):
        state = _validate_state(state, executables.backend.abstract_state)
    else:
        _warn_about_plain_loop(lane, executables.backend.fallback_reason)
    if executables not in _jitted_loops:
        _jitted_loops[executables] = jax.jit(_make_loop(lane, executables))
    jitted_loop = _jitted_loops[executables]

    @jax.custom_jvp
    def run_loop(lane: LaneProgram, state: LaneState, count: Array) -> LaneState:
        scalars = jnp.asarray(state_arrays.get_scalar_hyperparameters(lane.agent), jnp.float64)
        return jitted_loop(scalars, lane.environment, state, count)

    @run_loop.defjvp
    def differentiate_plain_loop(primals: PyTree, tangents: PyTree) -> PyTree:
        # Reverse mode requires a static number of iterations.
        count = episode_count if isinstance(episode_count, int) else primals[2]
        loop = functools.partial(loop_episodes, episode_count=count)
        return jax.jvp(loop, primals[:2], tangents[:2])

    return run_loop(lane, state, jnp.maximum(jnp.asarray(episode_count, jnp.int64), 0))


def loop_episodes(lane: LaneProgram, state: LaneState, episode_count: int | Array) -> LaneState:
    """Run the episodes in plain JAX. This defines the result."""
    return lax.fori_loop(0, episode_count, lambda _, state: lane.episode(state)[0], state)


def _make_loop(lane: LaneProgram, executables: FamilyExecutables) -> EpisodeLoop:
    """Return the loop of the family of `lane`, whose entry for the CPU is `executables`."""
    template = executables.backend.lane

    @jax.jit  # so that verification traces it only once
    @jaxpr_utils.copy_constants
    def run_plain_loop(
        scalars: Array, environment: Environment, state: LaneState, episode_count: Array
    ) -> LaneState:
        bound_lane = state_arrays.bind_parameters(template, scalars, environment)
        return loop_episodes(bound_lane, state, episode_count)

    if not _has_kernel(executables):
        return run_plain_loop
    gpu_backend = None
    if devices.list_gpus():
        gpu_backend = _call_outside_trace(_get_executables, lane, gpu=True).backend
    dispatcher = KernelDispatcher(executables.backend, gpu_backend)
    if executables.needs_verification:
        return functools.partial(traced_verification.run_and_verify, dispatcher, run_plain_loop)
    return functools.partial(call_kernel, dispatcher)


def _has_kernel(executables: FamilyExecutables) -> bool:
    """Return whether the selected backend runs without JAX, and so can run in a callback."""
    return isinstance(executables.backend, LLVMBackend)


def _find_executables(lane: LaneProgram) -> FamilyExecutables | None:
    """Return the lane's cache entry for the CPU, or None if its program depends on a tracer."""
    try:
        return _call_outside_trace(_get_executables, lane, gpu=False)
    except (jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError):
        reason = "it uses a traced value other than a scalar hyperparameter"
        _warn_about_plain_loop(lane, reason, stacklevel=5)
        return None


def _warn_about_plain_loop(lane: LaneProgram, reason: str | None, stacklevel: int = 4) -> None:
    if not isinstance(lane.agent, EpisodeAgent):  # which never has a kernel
        warnings.warn(
            f"run_episodes runs agent {lane.agent.name!r} in plain JAX, which is slower: {reason}",
            stacklevel=stacklevel,
        )


def _call_outside_trace[T](function: Callable[..., T], *arguments: object, **options: object) -> T:
    """Call `function` in a new thread, which has no transformations and JAX's default options."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def _get_executables(lane: LaneProgram, gpu: bool) -> FamilyExecutables:
    environment = state_arrays.get_environment_shapes(lane, 1)
    template = hyperparameters.get_family_template(lane.agent)
    fingerprint = compute_fingerprint(
        template,
        lane.config,
        has_unavailable_actions=environment.available is not None,
        has_outcomes=environment.outcome_state is not None,
    )
    key = hyperparameters.get_family_key(template)
    family = AgentFamily(key, template, fingerprint, agent_indices=[0])
    return executable_cache.get_family_executables(lane.config, family, environment, gpu)


def _validate_state(state: LaneState, abstract_state: LaneState) -> LaneState:
    """Return `state` with the dtypes that the kernel requires. Raise if a shape is wrong."""
    structure: object = jax.tree.structure(state)
    expected_structure = jax.tree.structure(abstract_state)
    if structure != expected_structure:
        raise TypeError(
            f"state must come from this lane's init or episode. It has the structure {structure}, "
            f"not {expected_structure}."
        )

    def convert_array(path: PyTree, array: Array, expected: jax.ShapeDtypeStruct) -> Array:
        if jnp.shape(array) != expected.shape or jnp.result_type(array, expected) != expected.dtype:
            raise TypeError(
                f"state{jax.tree_util.keystr(path)} must be "
                f"{expected.dtype}{list(expected.shape)}, not "
                f"{jnp.result_type(array)}{list(jnp.shape(array))}. To batch lanes, use jax.vmap."
            )
        return jnp.asarray(array, expected.dtype)

    return jax.tree.map_with_path(convert_array, state, abstract_state)
