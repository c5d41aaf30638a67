"""Converts a lane's inputs and state to and from the plain arrays that all backends exchange."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qgap_jax.agents.base import Agent, PyTree
from qgap_jax.lane import prng
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.utils import jax_compat

# Arrays, or their shapes and dtypes, by name. For a state, `flatten_state` defines the names.
Arrays = dict[str, np.ndarray]
Shapes = dict[str, jax.ShapeDtypeStruct]

# The fields of `LaneState` that follow from the lane's inputs and progress, and are not stored.
_DERIVED_FIELDS: dict[str, PyTree] = dict.fromkeys(["episode", "instance", "stream"])


class LaneInputs(NamedTuple):
    """The inputs that distinguish n lanes of one compiled program.

    Attributes:
        hyperparameters: each lane's `get_scalar_hyperparameters`, (n, m) float64.
        seeds: (n,) uint64.
        instances: each lane's instance index in the complete MDP, (n,) uint64.
        local_instances: each lane's instance index in `environment`, (n,) int32.
        environment: the tables that the lanes share, as C-contiguous NumPy arrays.
    """

    hyperparameters: np.ndarray
    seeds: np.ndarray
    instances: np.ndarray
    local_instances: np.ndarray | jax.Array
    environment: Environment


# The `in_axes` that map `jax.vmap` over the lanes of `LaneInputs`: all fields but `environment`.
LANE_INPUT_AXES = LaneInputs._make([0, 0, 0, 0, None])


def get_scalar_hyperparameters(agent: Agent) -> list[PyTree]:
    """Return the agent's scalar leaves, which may differ between the lanes of one program.

    Each is a float, unless it is traced. Array-valued hyperparameters are constants of the program.
    """
    scalars = [leaf for leaf in jax.tree.leaves(agent) if np.ndim(leaf) == 0]
    return [leaf if isinstance(leaf, jax_compat.Tracer) else float(leaf) for leaf in scalars]


def bind_parameters(
    lane: LaneProgram, hyperparameters: Iterable[ArrayLike], environment: Environment
) -> LaneProgram:
    """Return a lane with the same program and other inputs, which may be traced.

    Args:
        lane: the template.
        hyperparameters: m scalars, in the order of `get_scalar_hyperparameters`.
        environment: the new tables.

    Returns:
        A lane of the same class as `lane`.
    """
    scalars = iter(hyperparameters)

    def bind_leaf(leaf: ArrayLike) -> ArrayLike:
        return next(scalars) if np.ndim(leaf) == 0 else jnp.asarray(leaf)

    agent = jax.tree.map(bind_leaf, lane.agent)
    return type(lane).tree_unflatten(lane.config, (agent, environment))


def make_example_inputs(agent: Agent, environment: Environment) -> LaneInputs:
    """Return the inputs of a single lane of `agent`, with seed 0 on instance 0."""
    return LaneInputs(
        hyperparameters=np.array([get_scalar_hyperparameters(agent)]),
        seeds=np.zeros(1, np.uint64),
        instances=np.zeros(1, np.uint64),
        local_instances=np.zeros(1, np.int32),
        environment=jax.tree.map(lambda table: table[:1], environment),
    )


def get_environment_shapes(lane: LaneProgram, instance_count: int) -> Environment:
    """Return the lane's environment as `jax.ShapeDtypeStruct`s, for `instance_count` instances."""
    return jax.tree.map(
        lambda table: jax.ShapeDtypeStruct((instance_count, *table.shape[1:]), table.dtype),
        lane.environment,
    )


def get_input_shapes(lane: LaneProgram, batch_size: int, instance_count: int) -> LaneInputs:
    """Return the `jax.ShapeDtypeStruct`s of `batch_size` lanes on `instance_count` instances."""

    def make_batched_shape(dtype: type, *shape: int) -> PyTree:
        return jax.ShapeDtypeStruct((batch_size, *shape), dtype)

    hyperparameter_count = len(get_scalar_hyperparameters(lane.agent))
    return LaneInputs(
        hyperparameters=make_batched_shape(np.float64, hyperparameter_count),
        seeds=make_batched_shape(np.uint64),
        instances=make_batched_shape(np.uint64),
        local_instances=make_batched_shape(np.int32),
        environment=get_environment_shapes(lane, instance_count),
    )


def get_abstract_state(lane: LaneProgram) -> LaneState:
    """Return the state of one lane as `jax.ShapeDtypeStruct`s."""

    def initialize_state(environment: Environment) -> LaneState:
        hyperparameters = jnp.asarray(get_scalar_hyperparameters(lane.agent))
        bound_lane = bind_parameters(lane, hyperparameters, environment)
        return bound_lane.initialize_state(jnp.uint64(0), jnp.int32(0))

    return jax.eval_shape(initialize_state, get_environment_shapes(lane, 1))


def get_array_shapes(abstract_state: LaneState, *batch_shape: int) -> Shapes:
    """Return the shapes of `flatten_state(abstract_state)`, with `batch_shape` prepended."""
    arrays = jax.eval_shape(flatten_state, abstract_state)
    return {
        name: jax.ShapeDtypeStruct((*batch_shape, *array.shape), array.dtype)
        for name, array in arrays.items()
    }


def count_bytes(shapes: Shapes) -> int:
    """Return the total size of arrays with these shapes and dtypes."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in shapes.values())


def flatten_state(state: LaneState) -> dict[str, PyTree]:
    """Return the arrays of a state, by names such as "visits" and "agent/entries/upper".

    `episode`, `instance` and `stream` are omitted. A `jax.random` key is replaced by its data.
    """
    leaves = flatten_with_names(state._replace(**_DERIVED_FIELDS))
    return {
        name: jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf
        for name, leaf in leaves.items()
    }


def unflatten_state(
    abstract_state: LaneState,
    arrays: Mapping[str, PyTree],
    episode: ArrayLike | None,
    inputs: LaneInputs,
) -> LaneState:
    """Rebuild the state of one lane from the output of `flatten_state`.

    Args:
        abstract_state: the result of `get_abstract_state`.
        arrays: the lane's arrays, without a batch axis.
        episode: the number of completed episodes, or None if the caller does not need it.
        inputs: the lane's inputs, without a batch axis.

    Returns:
        The state.
    """
    template = abstract_state._replace(**_DERIVED_FIELDS)
    leaves = []
    for name, abstract_leaf in flatten_with_names(template).items():
        leaf = arrays[name]
        if _is_prng_key(abstract_leaf):
            leaf = jax.random.wrap_key_data(leaf, dtype=abstract_leaf.dtype)
        leaves.append(leaf)
    lane_key = prng.make_lane_key(inputs.seeds, inputs.instances)
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    return state._replace(episode=episode, instance=inputs.local_instances, stream=lane_key)


def flatten_with_names(tree: PyTree, prefix: str = "") -> dict[str, PyTree]:
    """Return the leaves of `tree` in order, keyed by `prefix` and their paths, joined with "/"."""
    leaves: dict[str, PyTree] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        path_name = jax.tree_util.keystr(path, simple=True, separator="/")
        name = f"{prefix}/{path_name}".strip("/")
        if name in leaves:  # different paths can have the same name, if a dict key contains "/"
            name = f"{name}/{len(leaves)}"
        leaves[name] = leaf
    return leaves


def pad_batch(tree: PyTree, batch_size: int) -> PyTree:
    """Pad arrays (n, ...) to (batch_size, ...), by repeating their last lane.

    If `tree` is a `LaneInputs`, its `environment` has no lane axis, and is unchanged.
    """

    def pad_array(array: np.ndarray | jax.Array) -> PyTree:
        if len(array) == batch_size:
            return array
        return array[np.minimum(np.arange(batch_size), len(array) - 1)]

    if isinstance(tree, LaneInputs):
        return tree._replace(
            hyperparameters=pad_array(tree.hyperparameters),
            seeds=pad_array(tree.seeds),
            instances=pad_array(tree.instances),
            local_instances=pad_array(tree.local_instances),
        )
    return jax.tree.map(pad_array, tree)


def _is_prng_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
