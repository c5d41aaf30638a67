"""Runs chunks on an executor. Other processes are sent traced programs, never a user's classes."""

import concurrent.futures
import functools
import importlib.metadata
import pickle
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

from qgap_jax.backends.recording import RecordingExecutable
from qgap_jax.runner.description import get_package_versions
from qgap_jax.runner.plan import FamilyPlan
from qgap_jax.runner.worker import Chunk, ChunkResult, run_chunk
from qgap_jax.utils import signals
from qgap_jax.utils.jax_config import use_host_float64

# The timeout of each blocking wait. Without one, some platforms would not deliver Ctrl-C.
POLL_SECONDS = 0.2
_DEFAULT_WORKER_COUNT = 64  # for an executor that does not expose its size
_MAX_UNPICKLED_EXECUTABLES = 64

# In the client: each executable's pickle.
_pickled_executables = weakref.WeakKeyDictionary[RecordingExecutable, bytes]()
# In a worker process: the most recently used executables, by token.
_unpickled_executables: OrderedDict[str, RecordingExecutable] = OrderedDict()
_unpickle_lock = threading.Lock()


def is_remote(executor: Executor | None) -> bool:
    """Return whether `executor` runs its tasks in other processes."""
    return executor is not None and not isinstance(executor, ThreadPoolExecutor)


def count_workers(executor: Executor) -> int:
    """Return the number of chunks to keep in progress on `executor`."""
    # `Executor` declares no size. The standard library's pools have this private attribute.
    return getattr(executor, "_max_workers", _DEFAULT_WORKER_COUNT)


def validate_executor(executor: object) -> None:
    """Check the `executor` argument of `run`.

    Raises:
        TypeError: if it has no `submit` method.
        ValueError: if it is a process pool that forks.
    """
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    if isinstance(executor, ProcessPoolExecutor):
        start_method = executor._mp_context.get_start_method()  # type: ignore[union-attr]
        # A fork server imports the main module, which may start JAX's threads before it forks.
        if start_method != "spawn":
            raise ValueError(
                f"executor uses the start method {start_method!r}, and JAX deadlocks in forked "
                "processes. Create the pool with "
                'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")), '
                'and in a script, under `if __name__ == "__main__":`'
            )


def check_worker_versions(executor: Executor) -> None:
    """Raise `ValueError` unless a worker of `executor` has this process's package versions."""
    for package, client_version in get_package_versions().items():
        # A function of the standard library runs on a worker with any version of this package.
        get_version = functools.partial(importlib.metadata.version, package)
        try:
            worker_version = submit_and_wait(executor, get_version, threading.Event())
        except ImportError:
            worker_version = "not installed"
        _check_version(package, worker_version, client_version)


def submit_and_wait[T](
    executor: Executor, task: Callable[[], T], stop_event: threading.Event
) -> T | None:
    """Run `task` on `executor` and return its result, or None as soon as `stop_event` is set."""
    future = executor.submit(task)
    try:
        while not concurrent.futures.wait([future], timeout=POLL_SECONDS).done:
            signals.raise_if_interrupted()
            if stop_event.is_set():
                return None
        return future.result()
    finally:
        future.cancel()


def pickle_executable(family_plan: FamilyPlan) -> bytes:
    """Return the cached pickle of the executable of `family_plan`.

    Raises:
        ValueError: if the agent or a probe contains a Python callback.
    """
    executable = family_plan.executable
    if executable not in _pickled_executables:
        try:
            with use_host_float64():
                executable.export()
        except NotImplementedError as error:
            raise ValueError(
                f"Agent {family_plan.family.template.name!r} or a probe contains a Python "
                "callback, such as jax.pure_callback or jax.debug.print, which cannot be sent to "
                "other processes. Remove the callback, or pass executor=None."
            ) from error
        _pickled_executables[executable] = pickle.dumps(executable)
    return _pickled_executables[executable]


def make_task(family_plan: FamilyPlan, chunk: Chunk, worker: int) -> Callable[[], ChunkResult]:
    """Return a picklable call of `run_chunk(family_plan.executable, chunk, worker)`."""
    # Dask would search a task's arguments for nested tasks, but does not look inside a partial.
    return functools.partial(
        _run_remote_chunk,
        client_versions=get_package_versions(),
        token=family_plan.executable.token,
        pickled_executable=pickle_executable(family_plan),
        chunk=chunk,
        worker=worker,
    )


def _run_remote_chunk(
    client_versions: dict[str, str],
    token: str,
    pickled_executable: bytes,
    chunk: Chunk,
    worker: int,
) -> ChunkResult:
    """In a worker process: run a chunk, reusing the executable if it has been received before."""
    for package, worker_version in get_package_versions().items():
        _check_version(package, worker_version, client_versions[package])
    with _unpickle_lock:
        if token not in _unpickled_executables:
            _unpickled_executables[token] = pickle.loads(pickled_executable)
        _unpickled_executables.move_to_end(token)
        executable = _unpickled_executables[token]
        if len(_unpickled_executables) > _MAX_UNPICKLED_EXECUTABLES:
            _unpickled_executables.popitem(last=False)
    return run_chunk(executable, chunk, worker)


def _check_version(package: str, worker_version: str | None, client_version: str) -> None:
    if worker_version != client_version:
        raise ValueError(
            f"A worker's {package} is {worker_version}, but the client has {client_version}. "
            f"Install {package}=={client_version} on all workers of the executor."
        )
