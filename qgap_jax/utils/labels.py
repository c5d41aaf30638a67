"""Agents' labels, such as "ucb-hoeffding(c=0.5) #2".

A label consists of a base label, which is the agent's `label` or else its algorithm's name, the
hyperparameters that distinguish it from other agents with that base label, and a number if it is
still not unique.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_LABEL_PATTERN = re.compile(r"(?P<base>.*?)(?:\((?P<first_name>\w+)=.*\))?(?: #\d+)?", re.DOTALL)


def format_hyperparameter(value: object) -> str:
    """Format a hyperparameter's JSON value as a short string. A function appears as its name."""
    if isinstance(value, dict):
        return value["function"]
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def extend_labels(
    base_labels: Sequence[str], hyperparameters: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Append the hyperparameters that differ among agents with the same base label.

    Args:
        base_labels: each agent's base label.
        hyperparameters: each agent's JSON values by name. Only the names that the first agent with
            a base label has are compared. A value of None is never shown.

    Returns:
        A label for each agent. `number_duplicates` makes them unique.
    """
    groups = defaultdict[str, list[Mapping[str, Any]]](list)
    for base_label, values in zip(base_labels, hyperparameters, strict=True):
        groups[base_label].append(values)
    varying_names = {label: _list_varying_names(group) for label, group in groups.items()}

    labels = []
    for base_label, values in zip(base_labels, hyperparameters, strict=True):
        assignments = ", ".join(
            f"{name}={format_hyperparameter(values[name])}"
            for name in varying_names[base_label]
            if values.get(name) is not None
        )
        labels.append(f"{base_label}({assignments})" if assignments else base_label)
    return labels


def number_duplicates(labels: Sequence[str]) -> list[str]:
    """Return `labels` with " #1", " #2", ... appended to those that occur more than once."""
    total_counts = Counter(labels)
    running_counts = Counter[str]()
    unique_labels = []
    for label in labels:
        running_counts[label] += 1
        is_duplicate = total_counts[label] > 1
        unique_labels.append(f"{label} #{running_counts[label]}" if is_duplicate else label)
    return unique_labels


def get_base_label(label: str, hyperparameter_names: Collection[str]) -> str:
    """Remove from a label what `extend_labels` and `number_duplicates` have appended.

    Args:
        label: an agent's label.
        hyperparameter_names: the names of the agent's hyperparameters. Parentheses that start with
            any other name are part of the user's label, and are kept.

    Returns:
        The base label.
    """
    match = _LABEL_PATTERN.fullmatch(label)
    assert match
    if match["first_name"] is None or match["first_name"] in hyperparameter_names:
        return match["base"]
    return label


def _list_varying_names(group: Sequence[Mapping[str, Any]]) -> list[str]:
    first, *others = group
    return [name for name in first if any(other.get(name) != first[name] for other in others)]
