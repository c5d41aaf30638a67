"""The lines of a figure, each described by its label and the hyperparameters that it sweeps."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import xarray as xr

from qgap_jax.analysis.agent_variants import get_algorithms
from qgap_jax.results import selection
from qgap_jax.utils import validation
from qgap_jax.utils.labels import format_hyperparameter, get_base_label

Value = float | str  # of a hyperparameter


class Series(NamedTuple):
    """One line of a figure.

    Attributes:
        label: the label of the line, which is unique in the figure.
        algorithm: the algorithm's name.
        base_label: the label without hyperparameters. The series of one sweep share it.
        hyperparameters: the values that distinguish the series of a sweep, by name.
    """

    label: str
    algorithm: str
    base_label: str
    hyperparameters: Mapping[str, Value]


def list_series(array: xr.DataArray | xr.Dataset, colour_by: str | None = None) -> list[Series]:
    """Describe each agent of `array` as a series.

    Args:
        array: an array or a result, with the dimension `agent`.
        colour_by: a hyperparameter to include for every agent that has it.

    Returns:
        The series. Their hyperparameters are those in their labels, and `colour_by`.
    """
    columns = {}
    for name in selection.list_hyperparameters(array):
        column = array[name].values.astype(object)
        column[~selection.has_hyperparameter(array, name)] = None
        columns[name.removeprefix("setting_")] = column
    labels = array["agent"].values.astype(str).tolist()
    series = []
    for index, (label, algorithm) in enumerate(zip(labels, get_algorithms(array), strict=True)):
        unnumbered_label = re.sub(r" #\d+$", "", label)
        base_label = get_base_label(unnumbered_label, columns)
        names = re.findall(r"(\w+)=", unnumbered_label.removeprefix(base_label))
        hyperparameters = {
            name: values[index]
            for name, values in columns.items()
            if (name in names or name == colour_by) and values[index] is not None
        }
        # The number distinguishes agents with equal hyperparameters, so it stays.
        base_label += label.removeprefix(unnumbered_label)
        series.append(Series(label, str(algorithm), base_label, hyperparameters))
    return series


def merge_series(series_lists: Iterable[Iterable[Series]]) -> list[Series]:
    """Concatenate the series of several panels, with one series for each label."""
    return list({item.label: item for series in series_lists for item in series}.values())


def format_label(base_label: str, hyperparameters: Mapping[str, Value]) -> str:
    """Format a label such as "ucb-hoeffding(c=0.5)", as `run` does."""
    if not hyperparameters:
        return base_label
    name, number = re.split(r"(?= #\d+$)|$", base_label, maxsplit=1)
    return f"{name}({format_assignments(hyperparameters)}){number}"


def format_assignments(hyperparameters: Mapping[str, Value]) -> str:
    """Format hyperparameters as "c=0.5, form=printed"."""
    return ", ".join(
        f"{name}={format_hyperparameter(value)}" for name, value in hyperparameters.items()
    )


def list_values(series: Iterable[Series], name: str) -> list[Value]:
    """List the distinct values of the hyperparameter `name`. Only numbers are sorted."""
    values = dict.fromkeys(
        item.hyperparameters[name] for item in series if name in item.hyperparameters
    )
    return sorted(values) if are_numbers(values) else list(values)


def list_varying_names(series: Sequence[Series]) -> list[str]:
    """List the hyperparameters in which `series` differ."""
    names = dict.fromkeys(name for item in series for name in item.hyperparameters)
    return [name for name in names if len({item.hyperparameters.get(name) for item in series}) > 1]


def are_numbers(values: Iterable[Value]) -> bool:
    """Return whether all `values` are numbers."""
    return all(map(validation.is_number, values))
