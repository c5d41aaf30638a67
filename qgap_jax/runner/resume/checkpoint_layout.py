"""The keys of a checkpoint's header, and the names of its arrays. Neither depends on a backend.

The header has these keys:

    format_version   the format of the arrays
    experiment       the job's description
    reached          for each agent, the maximum of the completed episodes over its lanes
    backends         by fingerprint, the backend that computed the lanes
    mismatches       by fingerprint, the backends that have failed verification, and how
    left_out         the runs of lanes that a later job omitted, each with the first three keys
    result           the result's `attributes`, and the `hyperparameters` that `experiment` lacks

Lane block b has the arrays `b/lanes`, `b/done`, `b/curve/NAME` and `b/state/NAME`. Those of the
omitted run k have the prefix `left_out/k/`. The MDP's arrays are `mdp/NAME`. They and the key
`result` are used only by `load`, and are absent from checkpoints written before version 0.5.0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from qgap_jax.results.dataset import ResultMetadata
from qgap_jax.runner.description import StoredRunHeader
from qgap_jax.runner.resume.checkpoint_archive import Header, NamedArray
from qgap_jax.runner.resume.stored_run import LaneBlock, StoredRun

if TYPE_CHECKING:
    from qgap_jax.lane.state_arrays import Arrays


def list_run_headers(header: Header) -> list[StoredRunHeader]:
    """List the main run of a migrated checkpoint header, and then the omitted runs."""
    runs = [header, *header["left_out"]]
    return [StoredRunHeader(run["experiment"], run["reached"]) for run in runs]


def unflatten_runs(header: Header, arrays: Arrays) -> Iterator[StoredRun]:
    """Build the runs of a checkpoint.

    Args:
        header: its migrated header.
        arrays: its arrays by name.

    Yields:
        The runs, in the order of `list_run_headers`.
    """
    yield _unflatten_run(header, arrays)
    for index, run in enumerate(header["left_out"]):
        yield _unflatten_run(run, _select_by_prefix(arrays, f"left_out/{index}/"))


def flatten_runs(
    blocks_by_family: Iterable[Sequence[LaneBlock]], omitted_runs: Sequence[StoredRun]
) -> Iterator[NamedArray]:
    """Name the arrays of a checkpoint.

    Args:
        blocks_by_family: for each family of the main run, blocks that are stored as one.
        omitted_runs: the stored lanes that the main run does not continue.

    Yields:
        Each array's name, and its parts along the lane axis.
    """
    for family_index, blocks in enumerate(blocks_by_family):
        if blocks:
            yield from _flatten_blocks(f"{family_index}/", blocks)
    for run_index, run in enumerate(omitted_runs):
        for block_index, block in enumerate(run.blocks):
            yield from _flatten_blocks(f"left_out/{run_index}/{block_index}/", [block])


def flatten_metadata(metadata: ResultMetadata) -> tuple[Header, list[NamedArray]]:
    """Return the value of the header's key `result`, and the arrays of the MDP."""
    agents = metadata.experiment["agents"]
    hyperparameters = [
        {name: value for name, value in values.items() if value != agent["settings"].get(name)}
        for values, agent in zip(metadata.hyperparameters, agents, strict=True)
    ]
    arrays = [(f"mdp/{name}", [array]) for name, array in metadata.mdp_arrays.items()]
    return {"attributes": metadata.attributes, "hyperparameters": hyperparameters}, arrays


def unflatten_metadata(header: Header, arrays: Arrays) -> ResultMetadata:
    """Invert `flatten_metadata`, given a checkpoint's migrated header and its arrays by name."""
    description = header["experiment"]
    hyperparameters = [agent["settings"] for agent in description["agents"]]
    if "result" not in header:
        versions = f"qgap_jax {description['qgap_jax'] or '0.1.0'}, jax {description['jax']}"
        attributes = {"mdp_name": "MDP", "versions": versions}
        return ResultMetadata(description, hyperparameters, {}, attributes)
    hyperparameters = [
        values | overrides
        for values, overrides in zip(
            hyperparameters, header["result"]["hyperparameters"], strict=True
        )
    ]
    mdp_arrays = _select_by_prefix(arrays, "mdp/")
    return ResultMetadata(description, hyperparameters, mdp_arrays, header["result"]["attributes"])


def _flatten_blocks(prefix: str, blocks: Sequence[LaneBlock]) -> Iterator[NamedArray]:
    yield f"{prefix}lanes", [block.lanes for block in blocks]
    yield f"{prefix}done", [block.completed_episodes for block in blocks]
    for name in blocks[0].curves:
        yield f"{prefix}curve/{name}", [block.curves[name] for block in blocks]
    for name in blocks[0].state:
        yield f"{prefix}state/{name}", [block.state[name] for block in blocks]


def _unflatten_run(run: Header, arrays: Arrays) -> StoredRun:
    blocks = []
    for name in arrays:
        block_name, _, suffix = name.partition("/")
        if suffix != "lanes":
            continue
        block_arrays = _select_by_prefix(arrays, f"{block_name}/")
        block = LaneBlock(
            lanes=block_arrays["lanes"],
            completed_episodes=block_arrays["done"],
            curves=_select_by_prefix(block_arrays, "curve/"),
            state=_select_by_prefix(block_arrays, "state/"),
        )
        blocks.append(block)
    return StoredRun(run["experiment"], run["format_version"], blocks)


def _select_by_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
