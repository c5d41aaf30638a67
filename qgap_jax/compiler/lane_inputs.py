"""Looks up the run-time data of a kernel's variables and buffers in `LaneInputs`."""

import numpy as np

from qgap_jax.compiler.variables import Buffer, Variable, VariableKind
from qgap_jax.lane.state_arrays import LaneInputs


def get_lane_constant(variable: Variable, lane_inputs: LaneInputs) -> np.ndarray:
    """Return the value of the lane constant `variable` in each lane, as a contiguous array (n,)."""
    if variable.kind is VariableKind.HYPERPARAMETER:
        column = np.asarray(lane_inputs.hyperparameters)[:, variable.index]
        return np.ascontiguousarray(column, variable.dtype)
    identifiers = {
        VariableKind.SEED: lane_inputs.seeds,
        VariableKind.INSTANCE: lane_inputs.instances,
        VariableKind.LOCAL_INSTANCE: lane_inputs.local_instances,
    }
    return np.ascontiguousarray(identifiers[variable.kind], variable.dtype)


def get_read_only_data(buffer: Buffer, lane_inputs: LaneInputs) -> np.ndarray:
    """Return the data of a constant `buffer`, or the environment's table for all instances."""
    if buffer.data is not None:
        return buffer.data
    return getattr(lane_inputs.environment, buffer.name)
