"""Validation of the arrays that define an MDP. Errors report the index of the invalid entry."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.utils import validation

AXIS_NAMES = ("instance", "h", "s", "a")
# Rows that sum to 1 within this are not rescaled, so that saving and loading an MDP is exact.
ROW_SUM_TOLERANCE = 1e-14

# The accepted error of a row sum covers entries rounded to four decimals, or a few to three.
_ERROR_PER_ENTRY = 5e-5
_MIN_SUM_TOLERANCE = 2.1e-3
_MAX_SUM_TOLERANCE = 0.02


def to_float_array(name: str, values: ArrayLike) -> np.ndarray:
    """Copy an input to a float64 array, so that later changes to the input cannot affect the MDP.

    Args:
        name: the parameter's name in error messages.
        values: real numbers of any shape.

    Returns:
        A C-contiguous copy.

    Raises:
        ValueError: if `values` is empty, ragged, not real, or has masked entries.
    """
    if validation.is_tracer(values):
        raise ValueError(f"{name} is traced, and only MDP(rewards, transitions) accepts that")
    if np.ma.is_masked(values):
        raise ValueError(
            f"{name} has masked entries. Fill them, and mark missing actions with available="
        )
    try:
        array = np.asarray(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        message = f"{name} must be a rectangular array of real numbers"
        if name in ("rewards", "transitions", "probabilities"):
            message += ". Write None for a missing action, and pass sparse matrices to from_arrays"
        raise ValueError(message) from error
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def to_bool_array(name: str, values: ArrayLike) -> np.ndarray:
    """Copy an input to a boolean array.

    Args:
        name: the parameter's name in error messages.
        values: booleans, or the numbers 0 and 1, of any shape.

    Raises:
        ValueError: if `values` contains anything else.
    """
    array = to_float_array(name, values)
    is_valid = np.isin(array, (0, 1))
    if not is_valid.all():
        raise ValueError(
            f"{name} must contain only true and false, or 1 and 0, not {array[~is_valid][0]:.6g}"
        )
    return array == 1


def ensure_instance_axis(
    name: str, array: np.ndarray, shape: tuple[int, ...], shape_label: str
) -> np.ndarray:
    """Check an array's shape, and add an instance axis of length 1 if it has none.

    Args:
        name: the parameter's name in the error message.
        array: an array of shape `shape` or (I, *shape).
        shape: the expected shape of one instance.
        shape_label: that shape in symbols, such as "(H, S, A)".

    Returns:
        A view of shape (I or 1, *shape).

    Raises:
        ValueError: if `array` has any other shape.
    """
    if array.shape == shape:
        return array[None]
    if array.shape[1:] == shape:
        return array
    raise ValueError(
        f"{name} must have the shape {shape_label} = {shape}, with or without a leading instance "
        f"axis, not {array.shape}"
    )


def raise_if_any(
    is_invalid: np.ndarray, values: np.ndarray, template: str, axis_names: Sequence[str]
) -> None:
    """Report the first invalid entry of an array, if there is one.

    Args:
        is_invalid: a mask whose first axis is the instance axis.
        values: the array, of the same shape.
        template: the message. `{value}` is replaced by the entry, and `{location}` by a phrase
            such as " at (h, s) = (0, 2)", which omits the instance if there is only one.
        axis_names: the names of the axes. Surplus names are ignored.

    Raises:
        ValueError: if any entry of `is_invalid` is true.
    """
    if not is_invalid.any():
        return
    index = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
    first_axis = 1 if len(is_invalid) == 1 else 0
    location = ""
    if first_axis < is_invalid.ndim:
        names = ", ".join(axis_names[first_axis : is_invalid.ndim])
        coordinates = ", ".join(map(str, index[first_axis:]))
        location = f" at ({names}) = ({coordinates})"
    raise ValueError(template.format(value=f"{values[index]:.6g}", location=location))


def compute_sum_tolerance(entry_count: int | np.ndarray) -> np.ndarray:
    """Return the accepted deviation from 1 of a sum of `entry_count` rounded probabilities."""
    tolerance = _ERROR_PER_ENTRY * np.asarray(entry_count)
    return np.clip(tolerance, _MIN_SUM_TOLERANCE, _MAX_SUM_TOLERANCE)


def normalize_distributions(name: str, rows: np.ndarray, axis_names: Sequence[str]) -> np.ndarray:
    """Check that each row is a probability distribution, and rescale rounded rows in place.

    Args:
        name: the parameter's name in error messages.
        rows: probabilities, (I, ..., N).
        axis_names: the name of each axis in error messages.

    Returns:
        `rows`.

    Raises:
        ValueError: if an entry is negative or not finite, or a row does not sum to 1 within
            `compute_sum_tolerance`.
    """
    raise_if_any(~np.isfinite(rows), rows, name + " contains {value}{location}", axis_names)
    template = name + " contains the negative probability {value}{location}"
    raise_if_any(rows < 0, rows, template, axis_names)

    sums = rows.sum(axis=-1)
    errors = np.abs(sums - 1)
    if name == "transitions":
        template = (
            "transitions sum to 0{location}. If that action does not exist in that state, give it "
            "the reward -inf"
        )
        raise_if_any(sums == 0, sums, template, axis_names)
    template = name + " must sum to 1, but the sum{location} is {value}"
    raise_if_any(errors > compute_sum_tolerance(rows.shape[-1]), sums, template, axis_names)

    is_rounded = errors > ROW_SUM_TOLERANCE
    rows[is_rounded] /= sums[is_rounded][:, None]
    return rows
