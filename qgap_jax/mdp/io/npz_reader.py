"""Import of .npz files, as written by `save_mdp` or by other programs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qgap_jax.mdp.io.messages import format_argument
from qgap_jax.mdp.io.next_state_table import build_deterministic_mdp
from qgap_jax.mdp.io.npz_arrays import OPTION_ROLES, OUTCOME_ROLES, OUTCOME_ROW_ROLES, load_arrays
from qgap_jax.mdp.io.npz_layout import resolve_layout
from qgap_jax.mdp.model import MDP
from qgap_jax.utils import atomic_io

_AXIS_OPTIONS = ("axes", "reward_axes", "available_axes")
_OUTCOME_TOLERANCE = 1e-9  # relative, between a file's outcomes and its other arrays


def read_npz(
    path: Path,
    *,
    array_names: Mapping[str, str] | None = None,
    ignore_arrays: str | Sequence[str] = (),
    **user_options: Any,
) -> MDP:
    """Read an MDP from an .npz file.

    Args:
        path: the file.
        array_names: see `load_mdp`.
        ignore_arrays: see `load_mdp`.
        **user_options: the other arguments of `load_mdp` that are not None.

    Returns:
        The MDP.

    Raises:
        ValueError: if the file is malformed or ambiguous, or does not define a valid MDP.
    """
    arrays = load_arrays(
        path,
        array_names=array_names or {},
        ignore_arrays=[ignore_arrays] if isinstance(ignore_arrays, str) else ignore_arrays,
        overridden_roles=user_options,
    )
    atomic_io.check_format_version(int(arrays.pop("format_version", 1)), "the file")
    for role in ("reward_range", "mean_reward_range"):
        if role in arrays and _can_rewards_leave_range(arrays[role], user_options):
            del arrays[role]
    stored_options = {
        role: arrays[role].item() if arrays[role].ndim == 0 else arrays[role]
        for role in OPTION_ROLES
        if role in arrays
    }
    if str(stored_options.get("noise")) == "":  # None is stored as ""
        del stored_options["noise"]
    if user_options.get("noise", "gaussian") != "gaussian":
        stored_options.pop("noise_std", None)
    if "feature_table" in stored_options:
        stored_options["features"] = stored_options.pop("feature_table")
    options: dict[str, Any] = {"name": path.stem, **stored_options, **user_options}
    if "successors" not in arrays:
        if "rewards_by_successor" in options:
            raise ValueError("rewards_by_successor applies only to a file with a successors array")
        return _build_mdp_from_transitions(arrays["rewards"], arrays["transitions"], **options)

    for key in _AXIS_OPTIONS:
        if key in user_options:
            raise ValueError(f"{key} does not apply to a file with a successors array")
    if arrays["rewards"].ndim == arrays["successors"].ndim == 3:  # both can only be (S, A, B)
        options.setdefault("rewards_by_successor", True)
    tables = (arrays["rewards"], arrays["successors"], arrays["probabilities"])
    if "outcome_rewards" not in arrays:
        return MDP.from_successors(*tables, **options)
    mean_range = user_options.get("reward_range", arrays.get("mean_reward_range"))
    mean_options: dict[str, Any] = options | {"reward_range": mean_range}
    return _attach_outcomes(MDP.from_successors(*tables, **mean_options), arrays, options)


def _can_rewards_leave_range(stored_range: np.ndarray, user_options: Mapping[str, Any]) -> bool:
    """Return whether the user's options may move a reward out of `stored_range`, (..., 2)."""
    if "terminal_rewards" in user_options:
        return True
    # Discounting moves each reward towards 0.
    contains_zero = (stored_range.min(axis=-1) <= 0) & (stored_range.max(axis=-1) >= 0)
    return user_options.get("discount", 1) != 1 and not contains_zero.all()


def _build_mdp_from_transitions(
    rewards: np.ndarray,
    transitions: np.ndarray,
    axes: str | None = None,
    reward_axes: str | None = None,
    **options: Any,
) -> MDP:
    """Build the MDP of a file whose `transitions` are probabilities or next states."""
    layout = resolve_layout(
        rewards, transitions, axes=axes, reward_axes=reward_axes, horizon=options.get("horizon")
    )
    if "n" in layout.axes:
        return MDP.from_arrays(rewards, transitions, **layout._asdict(), **options)
    return build_deterministic_mdp(rewards, transitions, **layout._asdict(), **options)


def _attach_outcomes(mdp: MDP, arrays: Mapping[str, np.ndarray], options: dict[str, Any]) -> MDP:
    """Attach a file's outcomes to the MDP of its other arrays, with which they must agree."""
    successors, probabilities, rewards = (arrays[name] for name in OUTCOME_ROW_ROLES)
    options = options | {"features": None}  # `mdp` has them, and has tested their linearity
    outcome_mdp = MDP.from_successors(
        rewards, successors, probabilities, rewards_by_successor=True, **options
    )
    reward_tolerance = _OUTCOME_TOLERANCE * np.abs(outcome_mdp.base_reward_ranges).max()
    if not (
        np.array_equal(outcome_mdp.successors, mdp.successors)
        and np.allclose(
            outcome_mdp.probabilities, mdp.probabilities, rtol=_OUTCOME_TOLERANCE, atol=0
        )
        and np.allclose(outcome_mdp.mean_rewards, mdp.mean_rewards, rtol=0, atol=reward_tolerance)
    ):
        raise ValueError(
            f"the arrays {', '.join(OUTCOME_ROW_ROLES)} disagree with successors, probabilities "
            f"or rewards. To use only the latter, pass "
            f"{format_argument('ignore_arrays', OUTCOME_ROLES)}"
        )
    if outcome_mdp.outcomes is None:
        return mdp
    return mdp.with_outcomes(outcome_mdp.outcomes.rows, options.get("reward_range"))
