"""The types of hyperparameters whose annotations cannot be evaluated."""

import runpy
import sys

import pytest

from qgap_jax.cli import type_validation

SOURCE = """
import dataclasses
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence
    from jax.typing import ArrayLike

@dataclasses.dataclass
class Base:
    scale: ArrayLike = 1.0
    weights: Sequence[float] = (0.5, 0.5)
    nested: tuple[ArrayLike, ...] = (1.0,)
    attribute: json.missing_submodule.Number = 2.0
    count: int = 3

@dataclasses.dataclass
class Derived(Base):
    mode: str | None = None
"""


@pytest.mark.parametrize("prefix", ["", "from __future__ import annotations"])
def test_unresolvable_annotation_falls_back_to_the_type_of_the_default(prefix, tmp_path):
    if not prefix and sys.version_info < (3, 14):
        pytest.skip("annotations are evaluated eagerly before Python 3.14")
    path = tmp_path / "agents.py"
    path.write_text(prefix + SOURCE)
    namespace = runpy.run_path(str(path))
    assert type_validation.get_hyperparameter_types(namespace["Derived"], namespace) == {
        "scale": float,
        "weights": tuple[float, ...],
        "nested": tuple[float, ...],
        "attribute": float,
        "count": int,
        "mode": str | None,
    }
