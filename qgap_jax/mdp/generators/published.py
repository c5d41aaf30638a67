"""The MDPs of published comparisons: rlberry's grid, chain and rooms, and Dann et al.'s tree."""

import numpy as np

from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.normalization import MAX_STATES
from qgap_jax.utils import validation

type Cell = tuple[int, int]  # (row, column)

_ACTION_OFFSETS = {"left": (0, -1), "right": (0, 1), "down": (1, 0), "up": (-1, 0)}
_TREE_BYTES_PER_STATE_ACTION = 100


def slippery_grid(
    rows: int = 10,
    columns: int = 5,
    horizon: int = 100,
    slip: float = 0.15,
    *,
    absorbing_goal: bool = False,
) -> MDP:
    """Build rlberry's grid, with the start in the top left cell and the goal in the bottom right.

    Every action in the goal has the reward 1. A move into a wall has no effect. The default size
    is that of UCB Momentum's experiment.

    Args:
        rows: the height of the grid.
        columns: its width.
        horizon: the number of steps.
        slip: the probability of moving to one of the cell's other neighbours instead.
        absorbing_goal: whether the goal is absorbing. It is in rlberry 0.1, but not in rlberry
            0.4. V* is the same.

    Returns:
        A stationary MDP with `rows * columns` states and 4 actions.
    """
    validation.validate_choice("value of absorbing_goal", absorbing_goal, [False, True])
    rows = validation.validate_integer("rows", rows)
    columns = validation.validate_integer("columns", columns)
    validation.validate_integer("rows x columns", rows * columns, maximum=MAX_STATES)
    goal = (rows - 1, columns - 1)
    rewards = np.zeros((rows, columns))
    rewards[goal] = 1
    return _build_maze(
        is_open=np.ones(rewards.shape, bool),
        rewards=rewards,
        initial_cell=(0, 0),
        absorbing_cell=goal if absorbing_goal else None,
        horizon=horizon,
        slip=slip,
        name="slippery grid",
    )


def five_rooms(horizon: int = 30, slip: float = 0.2, *, absorbing_goal: bool = True) -> MDP:
    """Build rlberry's row of five 5 x 5 rooms, joined by doors, with `slippery_grid`'s dynamics.

    Episodes start in the centre of the middle room, which has the reward 0.01. The centre of the
    first room has the reward 0.1. That of the last room is the goal, with the reward 1.

    Args:
        horizon: the number of steps.
        slip: the probability of moving to one of the cell's other neighbours instead.
        absorbing_goal: whether the goal is absorbing, as in rlberry. False gives the MDP of
            qgap_jax 0.2.0, in which the agent must leave the goal and return.

    Returns:
        A stationary MDP with 129 states and 4 actions.
    """
    validation.validate_choice("value of absorbing_goal", absorbing_goal, [False, True])
    is_open = np.ones((5, 29), bool)
    is_open[[0, 1, 3, 4], 5::6] = False  # every sixth column is a wall, with a door in row 2
    first_centre, middle_centre, goal = (2, 2), (2, 14), (2, 26)
    rewards = np.zeros(is_open.shape)
    rewards[first_centre] = 0.1
    rewards[middle_centre] = 0.01
    rewards[goal] = 1
    return _build_maze(
        is_open=is_open,
        rewards=rewards,
        initial_cell=middle_centre,
        absorbing_cell=goal if absorbing_goal else None,
        horizon=horizon,
        slip=slip,
        name="five rooms",
    )


def chain(states: int = 15, horizon: int = 30, slip: float = 0.1) -> MDP:
    """Build rlberry's chain, with the reward 0.05 at the left end and 1 at the right end.

    Episodes start at the left end. A move beyond an end has no effect.

    Args:
        states: the length of the chain, at least 2.
        horizon: the number of steps.
        slip: the probability of moving in the opposite direction instead.

    Returns:
        A stationary MDP with 2 actions.
    """
    states = validation.validate_integer("states", states, minimum=2, maximum=MAX_STATES)
    slip = validation.validate_float("slip", slip, minimum=0, maximum=1)
    state = np.arange(states)
    rewards = np.zeros((states, 2))
    rewards[0] = 0.05
    rewards[-1] = 1
    offsets = [[-1, 1], [1, -1]]  # (A, B): intended, then opposite
    successors = np.clip(state[:, None, None] + offsets, 0, states - 1)
    return MDP.from_successors(
        rewards,
        successors,
        np.broadcast_to([1 - slip, slip], successors.shape),
        horizon=horizon,
        initial=state == 0,
        name="chain",
        action_names=["left", "right"],
    )


def dann_tree(branches: int = 1, gap: float = 0.5, small_gap: float = 0.01) -> MDP:
    """Build the tree of Dann et al. (2021), in which a small gap need not be learnt.

    That gap can be reached only through an action with a large gap. Transitions are deterministic,
    and only the last step has a reward, which is Bernoulli. Action 0 in the initial state leads to
    a choice between the means 0.5 and 0.5 - `gap`. Each other action leads to a separate state,
    with a choice between the means `small_gap` and 0.

    Args:
        branches: the number of those other actions.
        gap: the gap of the choice on the optimal branch, at most 0.5.
        small_gap: the gap of the choice on each other branch, at most 0.5.

    Returns:
        An MDP with 3 steps, `max(branches + 1, 4)` states and `branches + 1` actions.
    """
    branches = validation.validate_integer("branches", branches)
    gap = validation.validate_float("gap", gap, minimum=0, maximum=0.5)
    small_gap = validation.validate_float("small_gap", small_gap, minimum=0, maximum=0.5)
    leaf_rewards = [0.5, 0.5 - gap, small_gap, 0]
    action_count = branches + 1
    state_count = max(action_count, len(leaf_rewards))
    shape = (3, state_count, action_count)
    validation.check_memory(
        _TREE_BYTES_PER_STATE_ACTION * np.prod(shape, dtype=float), "this MDP", "use fewer branches"
    )

    available = np.zeros(shape, bool)
    available[..., 0] = True
    available[0, 0] = True
    available[1, :action_count, :2] = True
    successors = np.zeros(shape, int)
    successors[0, 0] = np.arange(action_count)
    successors[1, 0, :2] = (0, 1)
    successors[1, 1:, :2] = (2, 3)
    rewards = np.zeros(shape)
    rewards[2, : len(leaf_rewards), 0] = leaf_rewards
    return MDP.from_successors(
        rewards,
        successors[..., None],
        np.ones((*shape, 1)),
        initial=np.arange(state_count) == 0,
        available=available,
        noise="bernoulli",
        name="Dann et al.'s tree",
    )


def _build_maze(
    *,
    is_open: np.ndarray,
    rewards: np.ndarray,
    initial_cell: Cell,
    absorbing_cell: Cell | None,
    horizon: int,
    slip: float,
    name: str,
) -> MDP:
    """Build a grid from two (rows, columns) arrays. Its states are the open cells, row by row."""
    slip = validation.validate_float("slip", slip, minimum=0, maximum=1)
    action_count = len(_ACTION_OFFSETS)
    row, column = np.nonzero(is_open)
    state = np.arange(len(row))

    def match_cell(cell: Cell) -> np.ndarray:
        return (row == cell[0]) & (column == cell[1])

    state_of_cell = np.full(np.add(is_open.shape, 2), -1)  # -1 for a wall, also around the grid
    state_of_cell[row + 1, column + 1] = state
    neighbours = np.stack(
        [state_of_cell[row + 1 + i, column + 1 + j] for i, j in _ACTION_OFFSETS.values()], axis=1
    )
    can_move = neighbours >= 0  # (S, A)
    if absorbing_cell is not None:
        can_move[match_cell(absorbing_cell)] = False

    # The axes are the state, the intended direction and the actual direction. A move does not slip
    # if it goes into a wall, or if the cell has no other neighbour.
    can_slip = can_move[:, :, None] & can_move[:, None, :] & ~np.eye(action_count, dtype=bool)
    slip_direction_count = can_slip.sum(axis=-1, keepdims=True)
    slip_probabilities = can_slip * slip / np.maximum(slip_direction_count, 1)
    intended_probabilities = np.eye(action_count) * (1 - slip * (slip_direction_count > 0))
    probabilities = slip_probabilities + intended_probabilities
    next_states = np.where(can_move, neighbours, state[:, None])
    return MDP.from_successors(
        np.tile(rewards[is_open][:, None], action_count),
        np.broadcast_to(next_states[:, None], probabilities.shape),
        probabilities,
        horizon=horizon,
        initial=match_cell(initial_cell),
        name=name,
        action_names=list(_ACTION_OFFSETS),
    )
