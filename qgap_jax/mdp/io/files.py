"""Loading and saving MDP files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qgap_jax.mdp.io.csv_reader import read_csv
from qgap_jax.mdp.io.npz_arrays import OUTCOME_ROW_ROLES
from qgap_jax.mdp.io.npz_reader import read_npz
from qgap_jax.mdp.model import MDP
from qgap_jax.utils import atomic_io, validation

_CSV_ONLY_OPTIONS = ("ignore_columns", "confirmed_names")
_NPZ_ONLY_OPTIONS = (
    "array_names",
    "ignore_arrays",
    "axes",
    "reward_axes",
    "available",
    "available_axes",
    "rewards_by_successor",
    "state_names",
    "action_names",
)

# Not `ArrayLike` or a `type` statement, because experiment files are validated against it.
SequenceOrArray = Sequence[Any] | np.ndarray


def load_mdp(
    path: atomic_io.PathLike,
    horizon: int | None = None,
    *,
    initial: str | int | Mapping[Any, float] | SequenceOrArray | None = None,
    discount: float | None = None,
    terminal_rewards: Mapping[Any, float] | SequenceOrArray | None = None,
    reward_range: SequenceOrArray | None = None,
    noise: str | None = None,
    noise_std: float | None = None,
    name: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    confirmed_names: Sequence[str | int] | None = None,
    array_names: Mapping[str, str] | None = None,
    ignore_arrays: Sequence[str] | None = None,
    axes: str | None = None,
    reward_axes: str | None = None,
    available: SequenceOrArray | None = None,
    available_axes: str | None = None,
    rewards_by_successor: bool | None = None,
    state_names: SequenceOrArray | None = None,
    action_names: SequenceOrArray | None = None,
) -> MDP:
    """Read an MDP from an .npz file, or from a transition list in a .csv, .tsv or .txt file.

    An .npz file is one written by `save_mdp`, or contains the arrays `rewards` and `transitions`:
    probabilities, or a table of next states in which -1 ends the episode. A transition list has
    the columns state, action, next_state, probability and reward, and optionally instance, step
    and terminated. An argument overrides the value stored in the file.

    Args:
        path: the file.
        horizon: required if the file has no step axis or step column.
        initial: see `MDP`. A transition list's numbered states are given by their number.
        discount: see `MDP`.
        terminal_rewards: see `MDP`.
        reward_range: see `MDP`.
        noise: see `MDP`.
        noise_std: see `MDP`.
        name: by default the stored name, or else the file name without its suffix.
        ignore_columns: columns to skip. Only for a transition list.
        confirmed_names: states or actions to exempt from typo detection. Only for a transition
            list.
        array_names: the file's name for each array that has another, such as {"transitions": "Q"}.
            This and all following arguments are only for an .npz file.
        ignore_arrays: arrays to skip, although their names suggest that they are part of the MDP.
        axes: see `MDP.from_arrays`; without n for a table of next states. By default those that
            `MDP` takes, or else the only ones that fit.
        reward_axes: see `MDP.from_arrays`.
        available: see `MDP`.
        available_axes: see `MDP.from_arrays`.
        rewards_by_successor: see `MDP.from_successors`. For a file with a `successors` array.
        state_names: see `MDP`.
        action_names: see `MDP`.

    Returns:
        The MDP.

    Raises:
        ValueError: if the file is malformed or ambiguous, or an argument does not apply to it.
    """
    arguments = {
        "horizon": horizon,
        "initial": initial,
        "discount": discount,
        "terminal_rewards": terminal_rewards,
        "reward_range": reward_range,
        "noise": noise,
        "noise_std": noise_std,
        "name": name,
        "ignore_columns": ignore_columns,
        "confirmed_names": confirmed_names,
        "array_names": array_names,
        "ignore_arrays": ignore_arrays,
        "axes": axes,
        "reward_axes": reward_axes,
        "available": available,
        "available_axes": available_axes,
        "rewards_by_successor": rewards_by_successor,
        "state_names": state_names,
        "action_names": action_names,
    }
    options: dict[str, Any] = {key: value for key, value in arguments.items() if value is not None}
    path = Path(path)
    suffix = path.suffix.lower()
    validation.validate_choice("MDP file suffix", suffix, [".npz", ".csv", ".tsv", ".txt"])
    try:
        for key in _CSV_ONLY_OPTIONS if suffix == ".npz" else _NPZ_ONLY_OPTIONS:
            if key in options:
                raise ValueError(f"{key} does not apply to a {path.suffix} file")
        if suffix == ".npz":
            return read_npz(path, **options)
        return read_csv(path, **{"name": path.stem, **options})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def save_mdp(mdp: MDP, path: atomic_io.PathLike) -> None:
    """Write an MDP, with all its instances and options, to a file that `load_mdp` reads.

    Args:
        mdp: the MDP.
        path: the file, which is replaced atomically if it exists.

    Raises:
        ValueError: if `path` does not end in .npz.
    """
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"path must end in .npz, but is {path}")
    arrays: dict[str, Any] = {
        "initial": mdp.initial,
        "horizon": mdp.horizon,
        "name": mdp.name,
        "state_names": mdp.state_names,
        "action_names": mdp.action_names,
    }
    if mdp.availability is not None:
        arrays["available"] = mdp.unbatch(mdp.availability)
    arrays |= {
        "format_version": atomic_io.FORMAT_VERSION,
        "noise": mdp.noise or "",
        "reward_range": mdp.unbatch(mdp.base_reward_ranges),
        "rewards": mdp.unbatch(mdp.mean_rewards),
        "successors": mdp.unbatch(mdp.successors),
        "probabilities": mdp.unbatch(mdp.probabilities),
    }
    if mdp.noise_std is not None:
        arrays["noise_std"] = mdp.noise_std
    if mdp.features is not None:
        arrays["feature_table"] = mdp.features
    if mdp.outcomes is not None:
        for key, array in zip(OUTCOME_ROW_ROLES, mdp.outcomes.rows, strict=True):
            arrays[key] = mdp.unbatch(array)
        arrays["mean_reward_range"] = mdp.unbatch(mdp.mean_reward_ranges)
    with atomic_io.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)
