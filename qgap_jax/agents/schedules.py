"""Hyperparameters that are either a constant or a schedule, such as `step_size` and `epsilon`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qgap_jax.agents.base import Schedule
from qgap_jax.utils import validation
from qgap_jax.utils.jax_config import use_host_float64

# A schedule is validated, and recorded in results, by its values at these counts.
_SAMPLED_COUNTS = (0, 1, 2, 3, 5, *(m * 10**k for k in range(1, 10) for m in (1, 3)))
_ROUNDING_TOLERANCE = 1e-12


def evaluate_schedule(schedule: float | Schedule, count: Array) -> Array:
    """Return the float64 value of `schedule` at `count`. A number is a constant schedule."""
    value = schedule(jnp.asarray(count).astype(jnp.int64)) if callable(schedule) else schedule
    return jnp.asarray(value, jnp.float64)


def sample_schedule(schedule: Schedule) -> np.ndarray:
    """Return the values of `schedule` at a fixed set of counts from 0 to 3e9."""
    with use_host_float64():
        evaluate_batch = jax.vmap(lambda count: evaluate_schedule(schedule, count))
        return np.asarray(evaluate_batch(np.array(_SAMPLED_COUNTS)))


def is_in_unit_interval(value: np.ndarray) -> bool:
    """Return whether the scalar `value` lies in [0, 1], up to rounding error."""
    return bool(-_ROUNDING_TOLERANCE <= value <= 1 + _ROUNDING_TOLERANCE)


def validate_rate(name: str, rate: float | Schedule) -> None:
    """Check that a number, or each sampled value of a schedule, lies in [0, 1].

    Args:
        name: the hyperparameter's name, for the error message.
        rate: its value.

    Raises:
        TypeError: the schedule cannot be traced.
        ValueError: a value is not a scalar in [0, 1].
    """
    if not callable(rate):
        validation.validate_float(name, rate, minimum=0, maximum=1)
        return
    try:
        values = sample_schedule(rate)
    except TypeError as error:
        raise TypeError(
            f"{name} must be a function of one count, written with jax.numpy (jnp.where instead "
            f"of if, jnp.sqrt instead of math.sqrt): {str(error).splitlines()[0]}"
        ) from error
    for count, value in zip(_SAMPLED_COUNTS, values, strict=True):
        if value.shape != () or not is_in_unit_interval(value):
            raise ValueError(f"{name} must lie in [0, 1], but {name}({count}) is {value}")
