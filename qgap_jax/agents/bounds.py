"""Confidence bounds, and how to find them in an agent's estimate."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax import Array

from qgap_jax.agents.base import PyTree


class Bounds(NamedTuple):
    """An upper and a lower confidence bound on a value. Both are scalars."""

    upper: Array
    lower: Array


def find_bounds(estimate: PyTree) -> dict[str, Array]:
    """Return the parts of an estimate under the keys "upper" and "lower".

    A field whose name contains "upper" or "lower" is that bound, and the other field of a pair is
    the other bound. A sequence or NamedTuple without such names is (upper, lower), and a single
    value is the upper bound. A dict without such names has no bounds, as its keys have no order.

    Args:
        estimate: the output of `StepAgent.estimate`, for one entry or for whole tables.

    Returns:
        A dict with those of the two keys that could be determined.
    """
    leaves = jax.tree.leaves_with_path(estimate)
    if len(leaves) == 1:
        return {"upper": leaves[0][1]}
    names = [jax.tree_util.keystr(path).lower() for path, _ in leaves]
    indices = {}
    for bound in ("upper", "lower"):
        matches = [i for i, name in enumerate(names) if bound in name]
        if len(matches) == 1:
            indices[bound] = matches[0]
    if len(indices) == 1 and len(leaves) == 2:
        if "upper" in indices:
            indices["lower"] = 1 - indices["upper"]
        else:
            indices["upper"] = 1 - indices["lower"]
    elif not indices and not isinstance(estimate, Mapping):
        indices = {"upper": 0, "lower": 1}
    return {bound: leaves[index][1] for bound, index in indices.items()}
