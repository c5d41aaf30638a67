"""Runs work items to completion, one chunk at a time, on cores, GPUs or an executor.

Each worker is a thread of this process. It takes a work item, runs one chunk or submits it to the
executor, and records the result. So work continues while the caller saves a checkpoint or a figure.
"""

import functools
import importlib
import itertools
import queue
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor

from qgap_jax.runner import cost_model, remote
from qgap_jax.runner.run_state import WorkQueue
from qgap_jax.runner.worker import Chunk, ChunkResult, run_chunk
from qgap_jax.utils import signals

_LOCAL_CHUNK_SECONDS = 0.5  # the duration of a chunk in this process
_REMOTE_CHUNK_SECONDS = 5.0  # longer, to amortise the transfer
# A state is copied at both ends of a chunk, so each multiple of this adds one base duration.
_CHUNK_STATE_BYTES = 2e7
_SHUTDOWN_TIMEOUT_SECONDS = 5.0  # how long a stopped run waits for the chunks in progress


def run_to_completion[Queue: WorkQueue](
    work_queues: Sequence[Queue],
    executor: Executor | None,
    report_progress: Callable[[int], object],
    preload_module: str | None = None,
) -> Generator[Queue, None, None]:
    """Run all pending work items. Closing the generator stops the workers.

    Args:
        work_queues: the queues, which share the workers.
        executor: runs the chunks, or None to run them in the workers' threads.
        report_progress: is called frequently on the calling thread, with the number of new
            episodes, summed over lanes.
        preload_module: a module that the caller will need. It is imported while workers compile.

    Yields:
        Each of `work_queues`, as soon as all its items are finished.
    """
    pool = _WorkerPool(work_queues, executor)
    unfinished_counts = Counter(
        {work_queue: len(work_queue.pending_indices) for work_queue in work_queues}
    )
    max_workers = min(work_queue.plan.worker_count for work_queue in work_queues)
    worker_count = min(max_workers, unfinished_counts.total())
    # A single worker needs no thread, unless this thread has something else to do. With a GPU, it
    # must report progress during the long chunks.
    runs_inline = (
        worker_count == 1
        and len(work_queues) == 1
        and executor is None
        and (preload_module is None or preload_module in sys.modules)
        and not work_queues[0].plan.gpu
    )
    inline_chunks = pool.run_chunks(worker=0)
    try:
        signals.raise_if_interrupted()
        if not runs_inline:
            pool.start_threads(worker_count)
        if preload_module is not None:
            importlib.import_module(preload_module)
        yield from [work_queue for work_queue in work_queues if not work_queue.pending_indices]

        while unfinished_counts.total():
            signals.raise_if_interrupted()
            if runs_inline and pool.events.empty():
                next(inline_chunks)
            try:
                event = pool.events.get(timeout=remote.POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, int):
                report_progress(event)
                continue
            unfinished_counts[event] -= 1
            if not unfinished_counts[event]:
                yield event
    finally:
        # The chunks in progress are worth waiting for only if a checkpoint will store them.
        pool.stop_threads(wait=any(work_queue.keep_states for work_queue in work_queues))


class _WorkerPool[Queue: WorkQueue]:
    """The worker threads, and the work items that they take in round-robin order.

    Attributes:
        events: messages to the calling thread: a number of new episodes, a queue in which an item
            has finished, or a worker's exception.
    """

    def __init__(self, work_queues: Sequence[Queue], executor: Executor | None) -> None:
        self.events: queue.SimpleQueue[int | Queue | BaseException] = queue.SimpleQueue()
        self._executor = executor
        self._threads: list[threading.Thread] = []
        self._stop_event = threading.Event()
        self._lock = threading.Lock()  # guards `_waiting` and `_active`

        longest_first = sorted(
            work_queues,
            key=lambda work_queue: cost_model.estimate_job_seconds(work_queue.plan.job),
            reverse=True,
        )
        # An item is a queue and an index. Only a limited number are active, to bound the memory.
        self._waiting = deque(
            (work_queue, item_index)
            for work_queue in longest_first
            for item_index in _order_items(work_queue)
        )
        max_active_items = min(work_queue.plan.max_active_items for work_queue in work_queues)
        active_count = min(len(self._waiting), max_active_items)
        self._active = deque(self._waiting.popleft() for _ in range(active_count))

    def start_threads(self, worker_count: int) -> None:
        """Start one thread for each worker."""
        for worker in range(worker_count):
            thread = threading.Thread(target=self._run_worker, args=[worker], name="qgap")
            self._threads.append(thread)
            thread.start()

    def stop_threads(self, wait: bool) -> None:
        """Cancel the chunks in progress and, if `wait`, join the threads with a timeout."""
        self._stop_event.set()
        if wait:
            deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))

    def run_chunks(self, worker: int) -> Iterator[None]:
        """Run chunks until no item is left for `worker`, yielding after each."""
        unfinished_item: tuple[Queue, int] | None = None
        has_finished_item = False
        while True:
            with self._lock:
                if unfinished_item is not None:
                    self._active.append(unfinished_item)
                elif has_finished_item and self._waiting:
                    self._active.append(self._waiting.popleft())
                if not self._active or self._stop_event.is_set():
                    return
                work_queue, item_index = self._active.popleft()

            result = self._dispatch_chunk(work_queue, item_index, worker)
            if result is None:
                return
            episode_count = work_queue.record_chunk_result(item_index, result)
            # A local chunk has reported its episodes already, but a checkpoint may now be due.
            self.events.put(0 if self._executor is None else episode_count)
            has_finished_item = (
                result.completed_episodes >= work_queue.items[item_index].end_episode
            )
            if has_finished_item:
                unfinished_item = None
                self.events.put(work_queue)
            else:
                unfinished_item = (work_queue, item_index)
            yield

    def _run_worker(self, worker: int) -> None:
        try:
            for _ in self.run_chunks(worker):
                pass
        except BaseException as error:
            self._stop_event.set()
            self.events.put(error)

    def _dispatch_chunk(
        self, work_queue: WorkQueue, item_index: int, worker: int
    ) -> ChunkResult | None:
        """Run an item's next chunk. Return None if the pool stops while the executor has it."""
        family_plan = work_queue.items[item_index].family_plan
        is_remote = remote.is_remote(self._executor)
        base_seconds = _REMOTE_CHUNK_SECONDS if is_remote else _LOCAL_CHUNK_SECONDS
        next_chunk = make_chunk(work_queue, item_index, base_seconds)
        if self._executor is None:
            # Without checkpoints, a state can stay on its GPU while the curves are recorded.
            record_curves = None
            if not work_queue.keep_states:
                record_curves = functools.partial(work_queue.record_curves, item_index)
            return run_chunk(
                family_plan.executable, next_chunk, worker, self._report_episodes, record_curves
            )
        if is_remote:
            task = remote.make_task(family_plan, next_chunk, worker)
        else:
            task = functools.partial(run_chunk, family_plan.executable, next_chunk, worker)
        return remote.submit_and_wait(self._executor, task, self._stop_event)

    def _report_episodes(self, episode_count: int) -> bool:
        """Report new episodes, and return whether the chunk should continue."""
        self.events.put(episode_count)
        return not self._stop_event.is_set()


def make_chunk(work_queue: WorkQueue, item_index: int, base_seconds: float) -> Chunk:
    """Make the next chunk of a work item.

    Args:
        work_queue: the queue that contains the item.
        item_index: its index in `work_queue.items`.
        base_seconds: the chunk's timeout, which is extended in proportion to the state's size.

    Returns:
        The argument for `run_chunk`.
    """
    plan = work_queue.plan
    item = work_queue.items[item_index]
    state_bytes = len(item.lane_indices) * item.family_plan.backend.lane_bytes
    return Chunk(
        lane_inputs=plan.make_lane_inputs(item.family_plan, item.lane_indices),
        state=item.state,
        start_episode=item.completed_episodes,
        end_episode=item.end_episode,
        record_episodes=plan.job.record_episodes,
        timeout_seconds=base_seconds * (1 + state_bytes / _CHUNK_STATE_BYTES),
        keep_final_state=work_queue.keep_states,
    )


def _order_items(work_queue: WorkQueue) -> list[int]:
    """Order the pending items. On cores, families alternate, to be compiled concurrently."""
    if work_queue.plan.gpu:  # consecutive workers use different GPUs, which so share each family
        return work_queue.pending_indices
    indices_by_family: dict[int, list[int]] = {}
    for item_index in work_queue.pending_indices:
        family_id = id(work_queue.items[item_index].family_plan)
        indices_by_family.setdefault(family_id, []).append(item_index)
    rounds = itertools.zip_longest(*indices_by_family.values())
    return [index for index in itertools.chain.from_iterable(rounds) if index is not None]
