"""Environments from the literature on exploration."""

import numpy as np

from qgap_jax.mdp.generators.sampling import sample_uniform
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.normalization import MAX_STATES
from qgap_jax.utils import validation

_OVER_EXPLORATION_BYTES_PER_STATE_SQUARED = 400


def river_swim(states: int = 6, horizon: int = 20) -> MDP:
    """Build RiverSwim: a chain in which moves to the right often fail.

    Episodes start in the leftmost state. The action "left" always succeeds, and has the reward
    0.005 in that state. The action "right" has the reward 1 in the rightmost state.

    Args:
        states: the length of the chain, at least 2.
        horizon: the number of steps.

    Returns:
        A stationary MDP with 2 actions.
    """
    states = validation.validate_integer("states", states, minimum=2, maximum=MAX_STATES)
    state = np.arange(states)
    left, right = 0, 1
    # The successors of both actions are the left neighbour, the state, and the right neighbour.
    neighbours = np.clip(state[:, None] + [-1, 0, 1], 0, states - 1)
    probabilities = np.tile([[1, 0, 0], [0.05, 0.6, 0.35]], (states, 1, 1))
    probabilities[0, right] = [0, 0.4, 0.6]
    probabilities[-1, right] = [0.4, 0.6, 0]
    rewards = np.zeros((states, 2))
    rewards[0, left] = 0.005
    rewards[-1, right] = 1
    return MDP.from_successors(
        rewards,
        np.stack([neighbours, neighbours], axis=1),
        probabilities,
        horizon=horizon,
        initial=state == 0,
        name="RiverSwim",
        action_names=["left", "right"],
    )


def deep_sea(size: int = 10, seed: int = 0) -> MDP:
    """Build bsuite's DeepSea, in which only moving right at every step has a positive return.

    The step is the row of a square grid, and the state is the column. Moving right costs
    0.01 / `size`, and in the last column also has the reward 1, so the optimal return is 0.99.

    Args:
        size: the number of steps and of states.
        seed: determines which action moves right in each cell.

    Returns:
        A deterministic MDP with 2 actions.
    """
    size = validation.validate_integer("size", size)
    right_action = sample_uniform(seed, None, (size, size)) < 0.5
    moves_right = right_action[..., None] == [False, True]  # (H, S, A)
    column = np.arange(size)[:, None]
    successors = np.clip(column + np.where(moves_right, 1, -1), 0, size - 1)[..., None]
    rewards = moves_right * ((column == size - 1) - 0.01 / size)
    return MDP.from_successors(
        rewards, successors, np.ones(successors.shape), initial=column[:, 0] == 0, name="DeepSea"
    )


def grid_world(rows: int = 4, columns: int = 4, horizon: int = 20, slip: float = 0.2) -> MDP:
    """Build a grid with the start in the top left corner, and the goal in the bottom right.

    The goal is absorbing, and has the reward 1 at each step. A move into a wall has no effect.

    Args:
        rows: the height of the grid.
        columns: its width.
        horizon: the number of steps.
        slip: the probability of moving in one of the two perpendicular directions instead.

    Returns:
        A stationary MDP with `rows * columns` states and 4 actions.
    """
    rows = validation.validate_integer("rows", rows)
    columns = validation.validate_integer("columns", columns)
    validation.validate_integer("rows x columns", rows * columns, maximum=MAX_STATES)
    slip = validation.validate_float("slip", slip, minimum=0, maximum=1)
    state = np.arange(rows * columns)
    goal = state[-1]

    row_offsets = np.array([-1, 0, 1, 0])  # up, right, down, left
    column_offsets = np.array([0, 1, 0, -1])
    directions = np.add.outer(np.arange(4), [0, 1, -1]) % 4  # (A, B): intended, then perpendicular
    row, column = np.divmod(state[:, None, None], columns)
    next_row = np.clip(row + row_offsets[directions], 0, rows - 1)
    next_column = np.clip(column + column_offsets[directions], 0, columns - 1)
    successors = next_row * columns + next_column
    successors[goal] = goal
    return MDP.from_successors(
        np.tile((state == goal)[:, None], 4),
        successors,
        np.broadcast_to([1 - slip, slip / 2, slip / 2], successors.shape),
        horizon=horizon,
        initial=state == 0,
        name="grid world",
        action_names=["up", "right", "down", "left"],
    )


def over_exploration(states: int = 10, gap: float = 0.05) -> MDP:
    """Build Simchowitz and Jamieson's example of over-exploration.

    It has only one small gap, yet the regret of an optimistic agent is about `states` / `gap`.
    From the initial state 0, action 0 leads to a uniformly random "minus" state, and action 1 to a
    "plus" state. There, action 0 has the reward 0, and action 1 a Bernoulli reward with mean 1/2
    in a minus state and 1/2 + `gap` in a plus state.

    Args:
        states: the number of minus states, and of plus states.
        gap: the gap of action 0 in the initial state, at most 0.5.

    Returns:
        An MDP with 2 steps, `2 * states` states and 2 actions.
    """
    states = validation.validate_integer("states", states)
    gap = validation.validate_float("gap", gap, minimum=1e-12, maximum=0.5)
    validation.check_memory(
        _OVER_EXPLORATION_BYTES_PER_STATE_SQUARED * states**2, "this MDP", "use fewer states"
    )
    state = np.arange(2 * states)
    is_plus_state = state >= states
    rewards = np.zeros((2, 2 * states, 2))
    rewards[1, :, 1] = 0.5 + gap * is_plus_state
    successors = np.broadcast_to(state.reshape(2, states), (*rewards.shape, states))
    return MDP.from_successors(
        rewards,
        successors,
        np.full(successors.shape, 1 / states),
        initial=state == 0,
        noise="bernoulli",
        name="over-exploration",
    )
