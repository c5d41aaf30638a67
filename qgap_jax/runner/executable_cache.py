"""The process-wide cache of each agent family's backend and executables.

Its keys include the family's fingerprint, so changed code never receives a stale executable.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import jax
import numpy as np

from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.backends.recording import RecordingExecutable
from qgap_jax.backends.selection import select_backend
from qgap_jax.backends.verification import Verifier
from qgap_jax.lane.config import LaneConfig
from qgap_jax.lane.environment import Environment
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.runner.job import AgentFamily
from qgap_jax.utils.jax_config import use_host_float64

_MAX_FAMILIES = 64
_MAX_EXECUTABLES_PER_FAMILY = 8


class KernelMismatchError(Exception):
    """A kernel has failed verification. A new plan of the same job selects a slower backend."""


class ExecutableCache:
    """A least-recently-used cache of `FamilyExecutables`, and a record of rejected backends.

    Attributes:
        lock: guards the cache, and ensures that only one thread traces at a time.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._entries: OrderedDict[Hashable, FamilyExecutables] = OrderedDict()
        # For each key, the backends that have failed verification. These are never evicted.
        self._mismatches: dict[Hashable, dict[str, str]] = {}

    def get_entry(
        self, config: LaneConfig, family: AgentFamily, environment: Environment, gpu: bool
    ) -> "FamilyExecutables":
        """Return the entry of `family`, creating it on a miss. See `get_family_executables`."""
        fingerprint = family.fingerprint
        config = config._replace(threefry=fingerprint.uses_threefry)
        instance_shapes = tuple(
            None if array is None else (array.shape[1:], array.dtype) for array in environment
        )
        key = (family.key, fingerprint, config, instance_shapes, gpu)
        with self.lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            placeholder = _make_placeholder_environment(environment)
            lane = LaneProgram.tree_unflatten(config, (family.template, placeholder))
            entry = FamilyExecutables(self, key, lane, gpu, fingerprint.has_user_code)
            # A fingerprint cannot detect changes to a Python callback.
            if not fingerprint.has_callbacks:
                self._entries[key] = entry
            if len(self._entries) > _MAX_FAMILIES:
                self._entries.popitem(last=False)
            return entry

    def get_mismatches(self, key: Hashable) -> dict[str, str]:
        """Return the mismatch of each backend, by name, that has failed verification for `key`."""
        return dict(self._mismatches.get(key, {}))

    def reject_backend(self, entry: "FamilyExecutables", mismatch: str) -> None:
        """Evict `entry`, and record `mismatch` so that its backend is not selected again."""
        with self.lock:
            self._mismatches.setdefault(entry.key, {}).setdefault(entry.backend.name, mismatch)
            if self._entries.get(entry.key) is entry:
                del self._entries[entry.key]


class FamilyExecutables:
    """An entry of the cache: one family's backend, and its executable for each batch size.

    Args:
        cache: the cache that creates the entry.
        key: the entry's key there.
        lane: the family's program.
        gpu: whether it runs on a GPU.
        has_user_code: whether any part of the program is user-defined, and so needs verification.

    Attributes:
        backend: the fastest backend that supports `lane`, and has not failed verification.
        needs_verification: whether its results must be compared with plain JAX.
        has_warned: whether a run has issued the warnings about this family.
    """

    def __init__(
        self,
        cache: ExecutableCache,
        key: Hashable,
        lane: LaneProgram,
        gpu: bool,
        has_user_code: bool,
    ) -> None:
        self.key = key
        self.has_warned = False
        self._cache = cache
        with use_host_float64():
            self.backend = select_backend(lane, gpu, cache.get_mismatches(key))
        is_covered_by_tests = not has_user_code and xla_workarounds.is_known_version()
        is_reference = isinstance(self.backend, PortableBackend)
        self.needs_verification = not (is_covered_by_tests or is_reference)
        self._compile_cached = functools.lru_cache(_MAX_EXECUTABLES_PER_FAMILY)(
            self._compile_executable
        )
        self._get_verifier = functools.cache(
            functools.partial(Verifier, lane, self.backend.abstract_state)
        )

    def get_executable(self, batch_size: int, local_instance_count: int) -> RecordingExecutable:
        """Return the executable for `batch_size` lanes on `local_instance_count` instances."""
        with self._cache.lock, use_host_float64():
            return self._compile_cached(batch_size, local_instance_count)

    def get_mismatches(self) -> dict[str, str]:
        """Return the mismatch of each backend, by name, that has failed verification."""
        return self._cache.get_mismatches(self.key)

    def raise_if_mismatched(self, mismatch: str | None) -> None:
        """Reject this family's backend if it has failed verification.

        Args:
            mismatch: a description of the failure, or None to do nothing.

        Raises:
            KernelMismatchError: unless `mismatch` is None.
        """
        if mismatch is not None:
            self._cache.reject_backend(self, mismatch)
            raise KernelMismatchError(mismatch)

    def _compile_executable(
        self, batch_size: int, local_instance_count: int
    ) -> RecordingExecutable:
        verifier = None
        if self.needs_verification:
            verifier = self._get_verifier(single_instance=local_instance_count == 1)
        return RecordingExecutable(self.backend, batch_size, local_instance_count, verifier)


_cache = ExecutableCache()


def get_family_executables(
    config: LaneConfig, family: AgentFamily, environment: Environment, gpu: bool
) -> FamilyExecutables:
    """Look up a family in the process-wide cache, selecting its backend on a miss.

    Args:
        config: the lane's configuration.
        family: the agents.
        environment: the MDP's tables. Only the shapes and dtypes of one instance matter.
        gpu: whether the lanes run on a GPU.

    Returns:
        The family's entry.
    """
    return _cache.get_entry(config, family, environment, gpu)


def retry_after_mismatch[T](plan_and_run: Callable[[], T]) -> T:
    """Return `plan_and_run()`, calling it again after each `KernelMismatchError`."""
    while True:
        with contextlib.suppress(KernelMismatchError):
            return plan_and_run()


def _make_placeholder_environment(environment: Environment) -> Environment:
    """Return one instance of zeros that uses no memory, since a cached lane outlives its run."""
    return jax.tree.map(
        lambda array: np.broadcast_to(array.dtype.type(0), (1, *array.shape[1:])), environment
    )
