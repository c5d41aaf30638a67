"""The result of a run, a plain `xarray.Dataset`, and its file.

xarray is imported on first use, so that a run can start compiling before that slow import.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qgap_jax.mdp.instance_digest import OUTCOME_VARIABLES
from qgap_jax.mdp.model import MDP
from qgap_jax.results import migrations, provenance
from qgap_jax.utils import atomic_io

if TYPE_CHECKING:
    import xarray as xr

# Each variable's dimension names and values, by its name.
type _Variables = dict[str, tuple[str | tuple[str, ...], np.ndarray]]

LANE_DIMENSIONS = ("agent", "instance", "seed")
STATE_ACTION_DIMENSIONS = ("step", "state", "action")
# The MDP does not depend on these, but a join or a selection may broadcast it along them.
NON_MDP_DIMENSIONS = frozenset({"agent", "seed", "episode"})
COMPLETED_EPISODES = "completed_episodes"  # the variable that marks a partial result

_REWARD_DIMENSIONS = ("instance", "layer", "state", "action")
_TRANSITION_DIMENSIONS = (*_REWARD_DIMENSIONS, "branch")
_OUTCOME_DIMENSIONS = (*_REWARD_DIMENSIONS, "outcome")
_FEATURE_DIMENSIONS = ("instance", "state", "action", "feature")
_MEAN_RANGE_VARIABLES = ("mdp_mean_low", "mdp_mean_high")
_MDP_DIMENSIONS: dict[str, tuple[str, ...]] = {  # by variable
    "gap": ("instance", *STATE_ACTION_DIMENSIONS),
    "mdp_rewards": _REWARD_DIMENSIONS,
    "mdp_probabilities": _TRANSITION_DIMENSIONS,
    "mdp_successors": _TRANSITION_DIMENSIONS,
    "mdp_initial": ("instance", "state"),
    "mdp_available": _REWARD_DIMENSIONS,
    "mdp_features": _FEATURE_DIMENSIONS,
    **dict.fromkeys(
        ("mdp_low", "mdp_high", "mdp_base_high", *_MEAN_RANGE_VARIABLES), ("instance",)
    ),
    **dict.fromkeys(OUTCOME_VARIABLES, _OUTCOME_DIMENSIONS),
}

_MEBIBYTE = 2**20
# The suffixes of other formats. Any other name, such as "c=0.1" or "result.h5", is accepted.
_FOREIGN_SUFFIX_PATTERN = re.compile(
    r"\.(csv|tsv|txt|md|tex|html|jsonl?|toml|ya?ml|xlsx?|parquet|feather|arrow|np[yz]|pkl|pickle|pt"
    r"|mat|zarr|png|pdf|svg|zip|gz|bz2|xz)",
    re.IGNORECASE,
)

# Names that neither a probe's output nor a hyperparameter's coordinate may have.
RESERVED_NAMES = frozenset(
    {
        *LANE_DIMENSIONS,
        *STATE_ACTION_DIMENSIONS,
        *_TRANSITION_DIMENSIONS,
        *_OUTCOME_DIMENSIONS,
        *_FEATURE_DIMENSIONS,
        "episode",
        "algorithm",
        "regret",
        "visits",
        COMPLETED_EPISODES,
        *_MDP_DIMENSIONS,
        provenance.VARIABLE,
        provenance.DIMENSION,
    }
)


class ResultMetadata(NamedTuple):
    """All that a result contains besides the records of its lanes.

    Attributes:
        experiment: the job's description.
        hyperparameters: each agent's JSON values by name, which become coordinates.
        mdp_arrays: the output of `get_mdp_arrays`. It is empty if the MDP is unknown.
        attributes: `mdp_name`, `versions` and, if known, `device`, `gpu_model` and `backend`.
    """

    experiment: Mapping[str, Any]
    hyperparameters: Sequence[Mapping[str, Any]]
    mdp_arrays: Mapping[str, np.ndarray]
    attributes: Mapping[str, str]


def assemble_result(
    metadata: ResultMetadata,
    record_episodes: Sequence[int],
    curves: Mapping[str, np.ndarray],
    tables: Mapping[str, np.ndarray],
) -> xr.Dataset:
    """Build the result of a run, which shares the memory of the arrays.

    Args:
        metadata: the run's agents, seeds and MDP.
        record_episodes: the episodes at which the curves were recorded.
        curves: arrays of shape (lanes, len(record_episodes)), by name.
        tables: arrays of shape (lanes, H, S, A), or a prefix of it, by name.

    Returns:
        The result. If the MDP is unknown, it has no `gap`, `mdp_*` or `provenance`.
    """
    import xarray as xr

    experiment = metadata.experiment
    horizon, state_count, action_count = experiment["mdp"]["shape"]
    coords: dict[str, Any] = {
        "agent": [agent["label"] for agent in experiment["agents"]],
        "algorithm": ("agent", [agent["name"] for agent in experiment["agents"]]),
        "seed": np.array(experiment["seeds"], np.int64),
        "episode": np.array(record_episodes, np.int64),
        "instance": np.arange(experiment["mdp"]["instances"]),
        "step": np.arange(horizon),
        "state": metadata.mdp_arrays.get("state", np.arange(state_count)),
        "action": metadata.mdp_arrays.get("action", np.arange(action_count)),
    }
    lane_shape = [len(coords[dimension]) for dimension in LANE_DIMENSIONS]
    variables: _Variables = {}
    for name, curve in curves.items():
        variables[name] = ((*LANE_DIMENSIONS, "episode"), curve.reshape(*lane_shape, -1))
    for name, table in tables.items():
        dimensions = (*LANE_DIMENSIONS, *STATE_ACTION_DIMENSIONS[: table.ndim - 1])
        variables[name] = (dimensions, table.reshape(*lane_shape, *table.shape[1:]))
    for name, array in metadata.mdp_arrays.items():
        if name not in coords:
            variables[name] = (_MDP_DIMENSIONS[name], array)
    coords |= make_hyperparameter_coords(metadata.hyperparameters, variables)
    if metadata.mdp_arrays:
        variables[provenance.VARIABLE] = provenance.make_provenance_variable(
            experiment, metadata.attributes["versions"], {**metadata.mdp_arrays, **coords}
        )
        coords[provenance.DIMENSION] = list(provenance.COMPONENTS)
    attributes = {
        "format_version": atomic_io.FORMAT_VERSION,
        "regret_definition": experiment["regret"],
        "ties": experiment["ties"],
        "horizon": horizon,
        **metadata.attributes,
        "experiment": json.dumps(experiment),
    }
    return xr.Dataset(variables, coords, attributes)


def get_mdp_arrays(mdp: MDP, gap: np.ndarray) -> dict[str, np.ndarray]:
    """Collect the arrays that a result has of its MDP, from which `mdp_of` rebuilds it.

    Args:
        mdp: the MDP.
        gap: its suboptimality gaps, with shape (instances, H, S, A).

    Returns:
        The coordinates `state` and `action`, and the variables `gap` and `mdp_*`.
    """
    arrays = {
        "state": mdp.state_names,
        "action": mdp.action_names,
        "gap": gap,
        "mdp_rewards": mdp.mean_rewards,
        "mdp_probabilities": mdp.probabilities,
        "mdp_initial": mdp.initial_probabilities,
        "mdp_low": mdp.reward_ranges[:, 0],
        "mdp_high": mdp.reward_ranges[:, 1],
    }
    if not mdp.dense:
        arrays["mdp_successors"] = mdp.successors
    if mdp.availability is not None:
        arrays["mdp_available"] = mdp.availability
    if mdp.noise_std is not None:
        arrays["mdp_base_high"] = mdp.base_reward_ranges[:, 1]
    if mdp.feature_table is not None:
        arrays["mdp_features"] = mdp.feature_table
    if mdp.outcomes is not None:
        arrays.update(zip(OUTCOME_VARIABLES, mdp.outcomes.rows, strict=True))
        arrays.update(zip(_MEAN_RANGE_VARIABLES, mdp.mean_reward_ranges.T, strict=True))
    return arrays


def make_state_action_coords(mdp: MDP) -> dict[str, Any]:
    """Return the coordinates `instance`, `step`, `state` and `action` of an MDP's tables."""
    return {
        "instance": np.arange(mdp.instances),
        "step": np.arange(mdp.horizon),
        "state": mdp.state_names,
        "action": mdp.action_names,
    }


def make_hyperparameter_coords(
    hyperparameters: Sequence[Mapping[str, Any]], variable_names: Container[str]
) -> _Variables:
    """Make a coordinate along `agent` for each hyperparameter that any agent has.

    Args:
        hyperparameters: each agent's JSON values by name.
        variable_names: the names of the result's variables.

    Returns:
        The coordinates. One whose name is reserved, or is a variable's, gets the prefix "setting_".
    """
    coords: _Variables = {}
    for name in dict.fromkeys(name for agent_values in hyperparameters for name in agent_values):
        values = [agent_values.get(name) for agent_values in hyperparameters]
        if any(value is not None for value in values):
            is_taken = name in RESERVED_NAMES or name in variable_names
            coords[f"setting_{name}" if is_taken else name] = ("agent", _make_column(values))
    return coords


def _make_column(values: list[Any]) -> np.ndarray:
    """Convert JSON values to floats if all are numbers, or else to strings. None is NaN or ""."""
    if all(value is None or isinstance(value, float) for value in values):
        return np.array(values, np.float64)
    strings = []
    functions_by_name = defaultdict[str, list[dict[str, Any]]](list)
    for value in values:
        if value is None:
            strings.append("")
        elif isinstance(value, dict):  # a function; different ones may have the same name
            name = value["function"]
            if value not in functions_by_name[name]:
                functions_by_name[name].append(value)
            number = functions_by_name[name].index(value) + 1
            strings.append(name if number == 1 else f"{name} #{number}")
        else:
            strings.append(str(value))
    return np.array(strings)


@functools.cache
def format_package_versions() -> str:
    """Return the attribute `versions`: the installed versions of the packages that a run uses."""
    packages = ("qgap_jax", "jax", "jaxlib", "numpy", "xarray")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def mdp_of(result: xr.Dataset) -> MDP:
    """Rebuild the MDP that a result was run on.

    Args:
        result: a result, which may have been sliced or joined.

    Returns:
        The MDP, with the instances that `result` still has.

    Raises:
        ValueError: if `result` does not contain its MDP.
    """
    if "mdp_rewards" not in result:
        raise ValueError(
            "result has no variable mdp_rewards. Keep the mdp_* variables; or if it is from a "
            "checkpoint of qgap_jax 0.3.0 or earlier, which has no MDP, resume that run first"
        )
    if "instance" not in result.dims:
        result = result.expand_dims("instance")
    description = json.loads(result.attrs["experiment"])["mdp"]
    result = migrations.fill_reward_ranges(result)
    result = result[[name for name in result.data_vars if str(name).startswith("mdp_")]]
    if broadcast_dimensions := NON_MDP_DIMENSIONS & set(result.dims):
        result = result.max(broadcast_dimensions, keep_attrs=True)  # skips the NaNs of a join

    def get_array(name: str, dimensions: Sequence[str]) -> np.ndarray:
        return result[name].transpose(*dimensions).values

    probabilities = get_array("mdp_probabilities", _TRANSITION_DIMENSIONS)
    if "mdp_successors" in result:
        successors = get_array("mdp_successors", _TRANSITION_DIMENSIONS).astype(np.int32)
    else:
        successors = np.broadcast_to(np.arange(probabilities.shape[-1]), probabilities.shape)
    available = None
    if "mdp_available" in result:
        available = get_array("mdp_available", _REWARD_DIMENSIONS).astype(bool)
    high = result.get("mdp_base_high", result["mdp_high"])
    reward_ranges = np.stack([result["mdp_low"].values, high.values], axis=-1)
    mean_ranges = reward_ranges
    has_outcomes = OUTCOME_VARIABLES[0] in result
    if has_outcomes:  # after a join, these variables are NaN for an instance without outcomes
        mean_ranges = np.stack([result[name].values for name in _MEAN_RANGE_VARIABLES], axis=-1)
        mean_ranges = np.where(np.isnan(mean_ranges), reward_ranges, mean_ranges)
    mdp = MDP.from_successors(
        get_array("mdp_rewards", _REWARD_DIMENSIONS),
        successors,
        probabilities,
        horizon=description["shape"][0],
        initial=get_array("mdp_initial", ("instance", "state")),
        available=available,
        reward_range=mean_ranges,
        noise=description["noise"],
        noise_std=description.get("noise_std"),
        name=result.attrs["mdp_name"],
        state_names=result["state"].values.tolist(),
        action_names=result["action"].values.tolist(),
    )
    if "mdp_features" in result:
        features = get_array("mdp_features", _FEATURE_DIMENSIONS)
        mdp = mdp.with_features(features, check_linearity=False)
    if not has_outcomes:
        return mdp
    successors, probabilities, rewards = (
        np.nan_to_num(get_array(name, _OUTCOME_DIMENSIONS)) for name in OUTCOME_VARIABLES
    )
    return mdp.with_outcomes((successors, probabilities, rewards), reward_ranges)


def save(result: xr.Dataset, path: atomic_io.PathLike) -> None:
    """Write a result as a netCDF file, which xarray can open without this package.

    Args:
        result: the result.
        path: the file. It is replaced atomically, so a crash leaves an existing one intact.

    Raises:
        TypeError: if `result` is not a Dataset.
        ValueError: if `path` has the suffix of another format, such as ".csv".
    """
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(
            f"result must be a Dataset, not {type(result).__name__}. Call save(result, path)"
        )
    if _FOREIGN_SUFFIX_PATTERN.fullmatch(Path(path).suffix):
        raise ValueError(
            f"path={str(path)!r} has the suffix of another format, but save writes netCDF. Use "
            "the suffix .nc; or for a table, call tidy(result).to_csv(path, index=False)"
        )
    with atomic_io.write_atomically(path) as temporary_path:
        write_result(result, temporary_path)


def write_result(result: xr.Dataset, path: Path) -> None:
    """Write `result` to the new file `path`. Unlike `save`, this is not atomic."""
    import h5netcdf
    import xarray as xr

    result = result.compute().drop_encoding().assign_attrs(format_version=atomic_io.FORMAT_VERSION)
    # HDF5 crashes on a full disk, so first check that at least as many plain bytes fit.
    mebibyte_count = 2 + result.nbytes // _MEBIBYTE
    with path.open("wb") as file:
        file.writelines([bytes(_MEBIBYTE)] * mebibyte_count)
    # Given a path, HDF5 would lock the file, which may fail on Lustre and NFS.
    with path.open("w+b") as file_object, h5netcdf.File(file_object, "w") as netcdf:
        result.dump_to_store(xr.backends.H5NetCDFStore(netcdf))


def load(path: atomic_io.PathLike) -> xr.Dataset:
    """Read a result file into memory. The public `load` also reads directories.

    Args:
        path: a file written by `save` or by the command line.

    Returns:
        The result, which keeps no file open.

    Raises:
        ValueError: if the file is damaged, is not a result, or has a newer format.
    """
    with open_result(path) as result:
        return result.compute()


@contextlib.contextmanager
def open_result(path: atomic_io.PathLike) -> Iterator[xr.Dataset]:
    """Open a saved result lazily.

    Args:
        path: the file.

    Yields:
        The result, whose arrays are read on first use.

    Raises:
        ValueError: if the file is damaged, is not a result, or has a newer format.
    """
    import xarray as xr

    if Path(path).is_dir():
        raise ValueError(f"{path} is a directory, not a result file. Read it with qg.load first")
    with Path(path).open("rb") as file:  # a file object, so that HDF5 takes no lock
        try:
            result = xr.open_dataset(file, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not a result file: {error}") from error
        with result:
            if "format_version" not in result.attrs:
                raise ValueError(
                    f"{path} is a netCDF file, but not a result of qgap_jax: it has no attribute "
                    "format_version"
                )
            atomic_io.check_format_version(result.attrs["format_version"], path)
            result.attrs["ties"] = migrations.get_tie_rule(result.attrs)
            result.encoding["source"] = str(path)
            yield result
