"""The axes of an .npz file's rewards and transitions, if the user does not name them.

A *layout* is a pair of `axes` and `reward_axes`. One is selected only if it is that of `MDP`, or if
no other fits the arrays.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qgap_jax.mdp.axis_order import CANONICAL_AXES, TABLE_AXES
from qgap_jax.mdp.io.messages import format_argument
from qgap_jax.mdp.io.next_state_table import TERMINATION, is_integral
from qgap_jax.mdp.normalization import MISSING_HORIZON_MESSAGE
from qgap_jax.mdp.validation import compute_sum_tolerance

_LEADING_AXES = ("", "h", "i", "ih")
_LETTERS = "The letters are i (instance), h (step), s (state), a (action) and n (next state)"


class Layout(NamedTuple):
    """The arguments of `MDP.from_arrays`. If `axes` lacks n, the transitions are next states."""

    axes: str
    reward_axes: str

    def has_axis(self, letter: str) -> bool:
        """Return whether either array has the axis `letter`."""
        return letter in self.axes + self.reward_axes


def resolve_layout(
    rewards: np.ndarray,
    transitions: np.ndarray,
    *,
    axes: str | None,
    reward_axes: str | None,
    horizon: int | None,
) -> Layout:
    """Complete the user's `axes` and `reward_axes`.

    Args:
        rewards: the file's rewards.
        transitions: the file's probabilities or next states.
        axes: the user's argument, or None.
        reward_axes: the user's argument, or None.
        horizon: the user's or the file's horizon, or None.

    Returns:
        The layout, in lower case.

    Raises:
        ValueError: if no layout or several fit the arrays. The message lists those that do.
    """
    axes = axes and axes.lower()
    reward_axes = reward_axes and reward_axes.lower()
    if axes and transitions.ndim == 2 and is_integral(transitions):
        axes = axes.replace("n", "")  # the next state is the table's value
    if reward_axes and not axes and _has_canonical_shape(transitions):
        axes = CANONICAL_AXES[-transitions.ndim :]
    if axes and reward_axes:
        return Layout(axes, reward_axes)

    default = _get_default_layout(rewards, transitions)
    if default and axes in (None, default.axes):
        return Layout(default.axes, reward_axes or default.reward_axes)

    layouts = []
    for transition_axes in [axes] if axes else _list_transition_axes(transitions):
        for candidate in [reward_axes] if reward_axes else _list_reward_axes(transition_axes):
            layout = Layout(transition_axes, candidate)
            if _fits_shapes(layout, rewards, transitions, horizon):
                layouts.append(layout)
    shapes = f"rewards {rewards.shape} and transitions {transitions.shape}"
    if not layouts:
        raise ValueError(
            f"{shapes} fit no usual layout: check that the sizes agree, and that the "
            f"probabilities sum to 1 or the next states are from {TERMINATION} to S - 1. To have "
            f"an invalid entry reported, name the axes with axes= and reward_axes=. {_LETTERS}"
        )
    if horizon is None and not any(layout.has_axis("h") for layout in layouts):
        raise ValueError(MISSING_HORIZON_MESSAGE)
    # An axis whose length differs from the horizon need not be an instance axis.
    assumes_instances = layouts[0].has_axis("i") and "i" not in f"{axes or ''}{reward_axes or ''}"
    # Next states that are numbered from 1 may be valid indices only if the table is transposed.
    is_transposed_table = not layouts[0].has_axis("n") and layouts[0].axes.endswith("as")
    if len(layouts) > 1 or assumes_instances or (is_transposed_table and not axes):
        choices = "; or ".join(_format_layout(layout, horizon) for layout in layouts)
        raise ValueError(f"{shapes} are ambiguous, so name their axes: {choices}. {_LETTERS}")
    return layouts[0]


def _format_layout(layout: Layout, horizon: int | None) -> str:
    """Return the arguments that select `layout`, including the horizon if that is unknown."""
    arguments = [format_argument(key, value) for key, value in layout._asdict().items()]
    if horizon is None and not layout.has_axis("h"):
        arguments.append("horizon=H")
    return ", ".join(arguments)


def _has_canonical_shape(transitions: np.ndarray) -> bool:
    """Return whether the shape is (H, S, A, S), with or without a leading instance axis."""
    return transitions.ndim in (4, 5) and transitions.shape[-3] == transitions.shape[-1]


def _get_default_layout(rewards: np.ndarray, transitions: np.ndarray) -> Layout | None:
    """Return the canonical layout if the shapes have it, or that of a table (S, A)."""
    if transitions.ndim == 2 and rewards.shape == transitions.shape:
        is_table = is_integral(transitions) and transitions.max(initial=0) < len(transitions)
        return Layout("sa", "sa") if is_table else None
    if rewards.ndim not in (3, 4) or not _has_canonical_shape(transitions):
        return None
    # With equal shapes, the rewards may be indexed by next state or by instance.
    if rewards.shape == transitions.shape or rewards.shape[-2:] != transitions.shape[-3:-1]:
        return None
    return Layout(CANONICAL_AXES[-transitions.ndim :], TABLE_AXES[-rewards.ndim :])


def _list_transition_axes(transitions: np.ndarray) -> Iterator[str]:
    """Yield the orders in which `transitions` contains distributions, or valid next states."""
    if transitions.size == 0 or transitions.dtype.kind not in "biuf":
        return
    for leading_axes in _LEADING_AXES:
        if len(leading_axes) + 3 == transitions.ndim:
            for order in itertools.permutations("san"):
                axes = leading_axes + "".join(order)
                if _has_distributions(transitions, axes):
                    yield axes
        if len(leading_axes) + 2 == transitions.ndim and is_integral(transitions):
            for axes in (leading_axes + "sa", leading_axes + "as"):
                state_count = transitions.shape[axes.index("s")]
                if transitions.min() >= TERMINATION and transitions.max() < state_count:
                    yield axes


def _has_distributions(transitions: np.ndarray, axes: str) -> bool:
    """Return whether the sums along n are 1, or 0 as they may be for a missing action."""
    state_count = transitions.shape[axes.index("n")]
    if transitions.shape[axes.index("s")] != state_count:
        return False
    sums = transitions.sum(axis=axes.index("n"))
    return bool(((sums == 0) | (np.abs(sums - 1) <= compute_sum_tolerance(state_count))).all())


def _list_reward_axes(transition_axes: str) -> list[str]:
    """List the usual orders of the rewards that accompany transitions with these axes."""
    if "n" not in transition_axes:
        return [transition_axes]
    step_axes = transition_axes.replace("i", "").replace("h", "")
    leading_options = _LEADING_AXES if "i" in transition_axes else ("", "h")
    orders = itertools.product(leading_options, ["sa", "as", step_axes])
    return [*map("".join, orders), "s", "n"]


def _fits_shapes(
    layout: Layout, rewards: np.ndarray, transitions: np.ndarray, horizon: int | None
) -> bool:
    """Return whether each letter has one length, and that of h is the horizon."""
    sizes = {} if horizon is None else {"h": horizon}
    for axes, array in ((layout.axes, transitions), (layout.reward_axes, rewards)):
        if len(axes) != array.ndim:
            return False
        for axis, size in zip(axes, array.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                return False
    return True
