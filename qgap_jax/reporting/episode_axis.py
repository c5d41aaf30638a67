"""The x axis of a curve: the total number of episodes K, or the episodes per client K/M."""

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.results import selection
from qgap_jax.utils import validation

_PER_CLIENT_ATTRIBUTE = "plot_per_client"
_CLIENT_COORDINATES = ("clients", "setting_clients")


def select_episode_axis(result: xr.Dataset, per_client: bool) -> xr.Dataset:
    """Return `result`, or with `per_client` a shallow copy whose curves are drawn against K/M.

    The choice is an attribute of the copy, so that it applies to every selection of its agents.
    """
    validation.validate_choice("per_client", per_client, (True, False))
    if not per_client:
        return result
    return selection.validate_result(result).assign_attrs({_PER_CLIENT_ATTRIBUTE: 1})


def is_per_client(result: xr.Dataset) -> bool:
    """Return whether `select_episode_axis` has selected the episodes per client for `result`."""
    return _PER_CLIENT_ATTRIBUTE in result.attrs


def get_client_counts(array: xr.DataArray) -> np.ndarray:
    """Return each agent's hyperparameter `clients`, or 1 if it has none, as an array (agent,)."""
    counts = np.ones(array.sizes["agent"])
    for name in _CLIENT_COORDINATES:
        if name in array.coords:
            values = pd.to_numeric(array[name].values, errors="coerce")
            counts = np.where(values > 0, values, counts)
    return counts
