"""A snapshot of a curve that workers are still extending, which is copied only when it is read.

A recorded value never changes, so the snapshot is the live array, masked by the lanes' progress at
the time of the snapshot. This uses xarray's interface for file backends.
"""

from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing


def make_lazy_curve(curve: xr.DataArray, completed_episodes: np.ndarray) -> xr.Variable:
    """Take a snapshot, in constant time.

    Args:
        curve: the live array, with dimensions (agent, instance, seed, episode).
        completed_episodes: shape (agents, instances, seeds). It must not change afterwards.

    Returns:
        A variable that equals `curve` up to each lane's count, and is NaN after it.
    """
    array: Any = indexing.LazilyIndexedArray(_MaskedCurve(curve, completed_episodes))
    return xr.Variable(curve.dims, indexing.MemoryCachedArray(indexing.CopyOnWriteArray(array)))


class _MaskedCurve(xr.backends.BackendArray):
    def __init__(self, curve: xr.DataArray, completed_episodes: np.ndarray) -> None:
        self.shape = curve.shape
        self.dtype = curve.dtype
        self._values = curve.values
        self._episodes = curve["episode"].values
        self._completed_episodes = completed_episodes

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._copy_values
        )

    def _copy_values(self, key: tuple[int | slice, ...]) -> np.ndarray:
        is_recorded = np.greater_equal.outer(
            self._completed_episodes[key[:-1]], self._episodes[key[-1]]
        )
        return np.where(is_recorded, self._values[key], np.nan)
