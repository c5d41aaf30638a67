"""Running jobs, locally or on a Dask cluster, and saving their results in output directories."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qgap_jax.cli.result_cache import ResultCache
from qgap_jax.cli.run_directory import JobOutputs
from qgap_jax.results import dataset
from qgap_jax.runner.execution import ExecutionOptions
from qgap_jax.runner.resume.overwrite_check import check_descriptions, check_replay
from qgap_jax.utils import validation

if TYPE_CHECKING:
    import xarray as xr

_CONNECTION_TIMEOUT_SECONDS = 10
_MIN_CLUSTER_WORKERS = 64


@dataclasses.dataclass(frozen=True)
class CommandOptions:
    """The options of a command that do not affect its results.

    Attributes:
        execution: the options that the commands share with `qgap_jax.run`.
        checkpoint: whether to write checkpoints and resume from them.
        scheduler: the address of a Dask scheduler, or None to run on this machine.
    """

    execution: ExecutionOptions = dataclasses.field(default_factory=ExecutionOptions)
    checkpoint: bool = True
    scheduler: str | None = None

    def get_checkpoint_path(self, outputs: JobOutputs) -> Path | None:
        """Return the checkpoint directory of `outputs`, or None if checkpoints are disabled."""
        return outputs.checkpoint_path if self.checkpoint else None


def run_jobs(
    job_outputs: Sequence[JobOutputs], options: CommandOptions, preload_module: str = "xarray"
) -> Iterator["xr.Dataset"]:
    """Run jobs concurrently, and save each result as soon as it is complete.

    All jobs are checked against their stored results and checkpoints before any starts. Agents
    with a stored result are not recomputed.

    Args:
        job_outputs: the jobs, with their outputs already reserved.
        options: how to run them.
        preload_module: a module that the caller needs for the results. It is imported while the
            workers compile.

    Yields:
        The results, in the order of `job_outputs`.

    Raises:
        ValueError: a job does not extend its stored result or checkpoint.
    """
    for outputs in job_outputs:
        check_descriptions(outputs.job, outputs.result_path, options.get_checkpoint_path(outputs))
    caches = [
        ResultCache(outputs.directory, outputs.result_name, outputs.job) for outputs in job_outputs
    ]
    with _connect_to_cluster(options) as execution:
        execution = dataclasses.replace(execution, preload_module=preload_module)
        checkpoint_paths = [options.get_checkpoint_path(outputs) for outputs in job_outputs]
        for outputs, checkpoint_path in zip(job_outputs, checkpoint_paths, strict=True):
            check_replay(outputs.job, outputs.result_path, checkpoint_path, execution)
        try:
            yield from _run_uncached_jobs(job_outputs, caches, checkpoint_paths, execution)
        except KeyboardInterrupt:
            message = "Stopped. Run again to resume." if options.checkpoint else "Stopped."
            print(message, file=sys.stderr)
            raise


def _run_uncached_jobs(
    job_outputs: Sequence[JobOutputs],
    caches: Sequence[ResultCache],
    checkpoint_paths: Sequence[Path | None],
    execution: ExecutionOptions,
) -> Iterator["xr.Dataset"]:
    """Run what the caches lack, and yield the saved results in the order of `job_outputs`."""
    remaining_jobs = {
        index: cache.remaining_job
        for index, cache in enumerate(caches)
        if cache.remaining_job is not None
    }
    remaining_indices = list(remaining_jobs)
    completions = execution.run_jobs(
        list(remaining_jobs.values()), [checkpoint_paths[index] for index in remaining_indices]
    )
    # If the caller raises between two results, the workers must stop before a lock is released.
    for outputs in job_outputs:
        outputs.directory.exit_stack.callback(completions.close)

    saved_results = {}
    with contextlib.closing(completions):
        for index in range(len(job_outputs)):
            if index not in remaining_jobs:
                saved_results[index] = _save_result(job_outputs[index], caches[index], None)
            while index not in saved_results:  # jobs complete in any order
                index_in_remaining, new_result = next(completions)
                completed_index = remaining_indices[index_in_remaining]
                saved_results[completed_index] = _save_result(
                    job_outputs[completed_index], caches[completed_index], new_result
                )
            yield saved_results.pop(index)


def _save_result(
    outputs: JobOutputs, cache: ResultCache, new_result: "xr.Dataset | None"
) -> "xr.Dataset":
    """Merge `new_result` with the cached agents, replace the result file, and return the result."""
    result = cache.merge_result(new_result)
    cache.archive_removed_agents(result)
    # Remove the old report first, so that a killed command never leaves it next to a new result.
    outputs.directory.remove_stale_files(outputs.report_patterns)
    with outputs.directory.write_atomically(outputs.result_name) as temporary_path:
        dataset.write_result(result, temporary_path)
    return result


@contextlib.contextmanager
def _connect_to_cluster(options: CommandOptions) -> Iterator[ExecutionOptions]:
    """Yield `options.execution`, with a Dask executor if `options.scheduler` is set."""
    execution = options.execution
    if options.scheduler is None:
        yield execution
        return
    distributed = validation.import_optional("distributed", extra="dask")
    with distributed.Client(
        options.scheduler, timeout=_CONNECTION_TIMEOUT_SECONDS, set_as_default=False
    ) as client:
        if not client.nthreads():
            print("Waiting for a worker to join the cluster.", flush=True)
            client.wait_for_workers(1)
        threads_by_worker = client.nthreads()
        if execution.device == "gpu":
            default_workers = len(threads_by_worker)
        else:
            # More chunks than threads, so that Dask workers that join later also receive some.
            default_workers = max(_MIN_CLUSTER_WORKERS, 2 * sum(threads_by_worker.values()))
        yield dataclasses.replace(
            execution,
            executor=client.get_executor(pure=False),
            workers=execution.workers or default_workers,
        )
