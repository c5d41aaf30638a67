"""Construction of an MDP from a list of transitions, as read from a CSV file or from Gymnasium."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from qgap_jax.mdp.availability import MISSING_MARKER
from qgap_jax.mdp.io.terminal_state import append_terminal_state
from qgap_jax.mdp.labels import StateValues, to_initial_probabilities
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.normalization import InputArrays
from qgap_jax.mdp.outcomes import pack_entries
from qgap_jax.mdp.sparse import build_padded_rows, check_padding
from qgap_jax.mdp.validation import compute_sum_tolerance

# The names of the instances, steps, states or actions: all integers, or all strings.
type Labels = Sequence[int] | Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransitionList:
    """N transitions, whose instances, steps, states and actions are indices into their labels."""

    instances: np.ndarray  # (N,); all 0 for a single MDP
    steps: np.ndarray  # (N,); all 0 for a stationary MDP
    states: np.ndarray  # (N,)
    actions: np.ndarray  # (N,)
    next_states: np.ndarray  # (N,); ignored where `terminated` is true
    probabilities: np.ndarray  # (N,)
    rewards: np.ndarray  # (N,); `MISSING_MARKER` for a missing action
    terminated: np.ndarray  # (N,), bool
    state_names: Labels
    action_names: Labels
    instance_names: Labels | None = None  # None for a single MDP
    step_names: Labels | None = None  # None for a stationary MDP
    line_numbers: np.ndarray | None = None  # (N,), if the list was read from a file

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(I, L, S, A) of the MDP, which has one additional state if any transition terminates."""
        instance_count = 1 if self.instance_names is None else len(self.instance_names)
        layer_count = 1 if self.step_names is None else len(self.step_names)
        state_count = len(self.state_names) + int(self.terminated.any())
        return instance_count, layer_count, state_count, len(self.action_names)

    def compute_row_indices(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the flat index of each transition's (instance, h, s, a) in `shape`, (N,)."""
        return np.ravel_multi_index((self.instances, self.steps, self.states, self.actions), shape)

    def select(self, mask: np.ndarray) -> Self:
        """Return the transitions for which `mask`, (N,), is true, with the same labels."""
        arrays: dict[str, Any] = {
            key: value[mask] for key, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **arrays)

    def format_error_prefix(self, index: int) -> str:
        """Return the prefix of an error message about the transition `index`."""
        return "" if self.line_numbers is None else f"row {self.line_numbers[index]}: "

    def describe_row(self, index: int) -> str:
        """Name the state, action, step and instance of the transition `index`."""
        state = self.state_names[self.states[index]]
        description = f"state {state!r} with action {self.action_names[self.actions[index]]!r}"
        if self.step_names is not None:
            description += f" at step {self.step_names[self.steps[index]]}"
        if self.instance_names is not None:
            description += f" in instance {self.instance_names[self.instances[index]]!r}"
        return description


def build_mdp(
    transitions: TransitionList,
    *,
    horizon: int | None = None,
    initial: StateValues | None = None,
    **options: Any,
) -> MDP:
    """Build an MDP from a list of transitions.

    The probabilities of duplicate transitions are added, and each transition keeps its reward. An
    action with no transitions in a state, or with the reward -inf, is not available there. A state
    with no transitions is terminal: it is absorbing, with the reward 0. Terminating transitions
    lead to one additional terminal state.

    Args:
        transitions: the rows of a file, or the entries of a Gymnasium table.
        horizon: required if the list has no steps.
        initial: by default, uniform over the states that have transitions at the first step.
        **options: see `MDP`.

    Returns:
        The MDP.

    Raises:
        ValueError: if an argument does not match the list, the instances list different actions,
            the probabilities of an (h, s, a) do not sum to 1, or a transition leads to a state
            that is undefined at the next step.
    """
    _validate_horizon(horizon, transitions.step_names)
    shape = transitions.shape
    check_padding(math.prod(shape), 1, len(transitions.states))
    is_listed = _mark_rows(transitions, shape)
    _validate_instances(transitions, is_listed)
    has_transitions = np.asarray(is_listed[0].any(axis=-1))  # (L, S)

    state_names = np.array(transitions.state_names)
    if initial is None:
        initial = has_transitions[0, : len(state_names)] / has_transitions[0].sum()
    options |= {
        "initial": to_initial_probabilities(initial, state_names),
        "state_names": state_names,
        "action_names": transitions.action_names,
    }
    if transitions.terminated.any():
        options = append_terminal_state(options, state_names)
        next_states = np.where(transitions.terminated, len(state_names), transitions.next_states)
        transitions = dataclasses.replace(transitions, next_states=next_states)
    transitions = _remove_missing_actions(transitions, shape)
    inputs = _tabulate_transitions(transitions, shape, is_terminal=~has_transitions)
    _validate_reached_states(transitions, options["initial"], has_transitions)
    return MDP.from_input_arrays(inputs, horizon=horizon, **options)


def has_excess_probability(transitions: TransitionList) -> bool:
    """Return whether the probabilities of any (instance, h, s, a) sum to more than 1."""
    _, groups = np.unique(transitions.compute_row_indices(transitions.shape), return_inverse=True)
    sums = np.bincount(groups, transitions.probabilities)
    return bool((sums > 1 + compute_sum_tolerance(np.bincount(groups))).any())


def _mark_rows(transitions: TransitionList, shape: tuple[int, ...]) -> np.ndarray:
    """Return whether each (instance, h, s, a) has a transition, (I, L, S, A)."""
    is_listed = np.zeros(shape, bool)
    is_listed.flat[transitions.compute_row_indices(shape)] = True
    return is_listed


def _remove_missing_actions(transitions: TransitionList, shape: tuple[int, ...]) -> TransitionList:
    """Remove the transitions with the reward -inf, and if one is possible, its whole action."""
    is_marked = transitions.rewards == MISSING_MARKER
    if not is_marked.any():
        return transitions
    is_missing = _mark_rows(transitions.select(is_marked & (transitions.probabilities > 0)), shape)
    is_kept = ~is_marked & ~is_missing.flat[transitions.compute_row_indices(shape)]
    has_action = np.asarray(_mark_rows(transitions.select(is_kept), shape).any(axis=-1))
    is_invalid = ~has_action[transitions.instances, transitions.steps, transitions.states]
    if is_invalid.any():
        i = int(is_invalid.argmax())
        raise ValueError(
            f"{transitions.format_error_prefix(i)}every action of state "
            f"{transitions.state_names[transitions.states[i]]!r} has the reward -inf. If the state "
            "is terminal, delete its rows"
        )
    return transitions.select(is_kept)


def _tabulate_transitions(
    transitions: TransitionList, shape: tuple[int, ...], is_terminal: np.ndarray
) -> InputArrays:
    """Build tables of `shape`, (I, L, S, A), with a self-loop where `is_terminal`, (L, S)."""
    # Group the transitions by their (instance, h, s, a), which is a row of the MDP's tables.
    row_indices = transitions.compute_row_indices(shape)
    rows, groups, group_sizes = np.unique(row_indices, return_inverse=True, return_counts=True)
    sums = np.bincount(groups, transitions.probabilities)
    _validate_sums(transitions, sums[groups], group_sizes[groups])
    p = transitions.probabilities / sums[groups]
    successors, probabilities = build_padded_rows(row_indices, transitions.next_states, p, shape)
    weighted_rewards = transitions.probabilities * transitions.rewards
    mean_rewards = np.zeros(shape)
    mean_rewards.flat[rows] = np.bincount(groups, weighted_rewards) / sums

    # A terminal state has a self-loop as its action 0; the additional state, as every action.
    is_self_loop = np.zeros(shape, bool)
    is_self_loop[..., 0] = is_terminal
    is_self_loop[:, :, len(transitions.state_names) :] = True
    loop_states = np.nonzero(is_self_loop)[2]
    successors[is_self_loop, 0] = loop_states
    probabilities[is_self_loop, 0] = 1
    available = is_self_loop | _mark_rows(transitions, shape)

    outcome_rows = None
    if _has_varying_rewards(transitions, groups):
        is_possible = transitions.probabilities > 0
        entries = (
            np.append(transitions.next_states[is_possible], loop_states),
            np.append(p[is_possible], np.ones(len(loop_states))),
            np.append(transitions.rewards[is_possible], np.zeros(len(loop_states))),
        )
        entry_rows = np.append(row_indices[is_possible], np.flatnonzero(is_self_loop))
        outcome_rows = pack_entries(entry_rows, entries, shape)
    instance_index = 0 if transitions.instance_names is None else slice(None)
    return InputArrays(
        mean_rewards=mean_rewards[instance_index],
        successors=successors[instance_index],
        probabilities=probabilities[instance_index],
        available=available[instance_index],
        outcome_rows=outcome_rows,
    )


def _validate_instances(transitions: TransitionList, is_listed: np.ndarray) -> None:
    """Check that all instances list the same (h, s, a), since an omission has two readings."""
    rows = (transitions.steps, transitions.states, transitions.actions)
    is_invalid = ~np.asarray(is_listed.all(axis=0))[rows]
    if not is_invalid.any():
        return
    assert transitions.instance_names is not None
    i = int(is_invalid.argmax())
    h, s, a = (indices[i] for indices in rows)
    instance = transitions.instance_names[int(is_listed[:, h, s, a].argmin())]
    raise ValueError(
        f"{transitions.format_error_prefix(i)}{transitions.describe_row(i)} has no rows in "
        f"instance {instance!r}. Add them, or one row with the reward -inf if the action is "
        "missing there"
    )


def _validate_horizon(horizon: int | None, step_names: Labels | None) -> None:
    if step_names is None:
        if horizon is None:
            raise ValueError("there is no step column: pass horizon=H, the number of steps")
    elif horizon not in (None, len(step_names)):
        raise ValueError(
            f"horizon is {horizon}, but the file has {len(step_names)} steps: pass "
            f"horizon={len(step_names)}"
        )


def _validate_sums(transitions: TransitionList, sums: np.ndarray, counts: np.ndarray) -> None:
    """Check each transition's row, given its sum of probabilities and its length, both (N,)."""
    is_invalid = np.abs(sums - 1) > compute_sum_tolerance(counts)
    if not is_invalid.any():
        return
    i = int(is_invalid.argmax())
    raise ValueError(
        f"{transitions.format_error_prefix(i)}the probabilities of {transitions.describe_row(i)} "
        f"sum to {sums[i]:.6g}, not 1"
    )


def _validate_reached_states(
    transitions: TransitionList, initial_probabilities: np.ndarray, has_transitions: np.ndarray
) -> None:
    """Check that no state is reached at a step for which it is undefined.

    A state that has transitions only at other steps is not terminal, so its behaviour is unknown.
    """
    next_states = transitions.next_states
    is_undefined = ~has_transitions & has_transitions.any(axis=0)  # (L, S)
    is_undefined_initial = is_undefined[0] & (np.atleast_2d(initial_probabilities) > 0).any(axis=0)
    if is_undefined_initial.any():
        state = transitions.state_names[is_undefined_initial.argmax()]
        raise ValueError(f"the initial state {state!r} has no rows at the first step")
    is_undefined = np.pad(is_undefined, [(0, 1), (0, 0)])  # the last step may lead to any state
    is_invalid = (transitions.probabilities > 0) & is_undefined[transitions.steps + 1, next_states]
    if is_invalid.any():
        i = int(is_invalid.argmax())
        raise ValueError(
            f"{transitions.format_error_prefix(i)}the next state "
            f"{transitions.state_names[next_states[i]]!r} has rows at other steps, but none at "
            "the next step"
        )


def _has_varying_rewards(transitions: TransitionList, groups: np.ndarray) -> bool:
    """Return whether two possible transitions with the same group index differ in reward."""
    is_possible = transitions.probabilities > 0
    group_rewards = np.zeros(groups.max() + 1)  # an arbitrary possible reward of each group
    group_rewards[groups[is_possible]] = transitions.rewards[is_possible]
    return not (transitions.rewards == group_rewards[groups]).all(where=is_possible)
