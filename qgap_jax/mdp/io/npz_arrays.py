"""Selection of the arrays in an .npz file that define the MDP, whatever their names.

The *role* of an array is the name under which `load_mdp` expects it, such as "rewards".
"""

import difflib
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from qgap_jax.mdp.io.messages import format_argument
from qgap_jax.utils import validation

# The arrays that are arguments of the constructors of `MDP`.
OPTION_ROLES = (
    "initial",
    "horizon",
    "available",
    "discount",
    "terminal_rewards",
    "reward_range",
    "noise",
    "noise_std",
    "feature_table",  # other programs' `features` often describe only the states, and are skipped
    "name",
    "state_names",
    "action_names",
)
# The arrays that `save_mdp` adds if the rewards depend on the transition.
OUTCOME_ROW_ROLES = ("outcome_successors", "outcome_probabilities", "outcome_rewards")
OUTCOME_ROLES = (*OUTCOME_ROW_ROLES, "mean_reward_range")
_SPARSE_ROLES = ("successors", "probabilities")
_ROLES = ("rewards", "transitions", *_SPARSE_ROLES, *OPTION_ROLES, *OUTCOME_ROLES, "format_version")

# These patterns match names in the form that `_normalize_name` returns.
_NEXT_STATE_NAMES = r"nextstates?"
# Other names of the required arrays, which leave no doubt about their role.
_ALIASES = {
    "rewards": re.compile(r"r|rewards?(matrix|table)?"),
    "probabilities": re.compile(r"probs?|probability|probabilities"),
    "transitions": re.compile(
        rf"p|{_NEXT_STATE_NAMES}|transitions?(matrix|matrices|table|kernel|probs?|probabilities)?"
    ),
}
# Names that suggest a role. Skipping such an array could give another MDP than the file's.
_SUGGESTIVE_NAMES = {
    "initial": re.compile(r"init.*|start.*|(mu|nu|rho)0?|[dpsx]0|isd"),
    "discount": re.compile(r"discount.*|gamma|beta"),
    "available": re.compile(r".*mask|(available|allowed|feasible|legal|valid)(actions?)?"),
    "terminal_rewards": re.compile(r"(terminal|final)(rewards?|values?)|vterm"),
}
_TERMINATION_NAMES = re.compile(
    r"(is)?(terminal|terminated?|termination|done|absorbing|end|final|goal)s?(states?|mask|flags?)?"
)
_MIN_TYPO_SIMILARITY = 0.85


def load_arrays(
    path: Path,
    *,
    array_names: Mapping[str, str],
    ignore_arrays: Sequence[str],
    overridden_roles: Collection[str],
) -> dict[str, np.ndarray]:
    """Read the arrays of an .npz file that define the MDP. No other array is read.

    Args:
        path: the file.
        array_names: the user's name for some roles.
        ignore_arrays: the names of arrays to skip.
        overridden_roles: the options that the user has passed, for which no array is needed.

    Returns:
        The arrays by role.

    Raises:
        ValueError: if the file is damaged, a required array is missing, or a name is ambiguous.
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = [name for name in archive if name not in ignore_arrays]
            names_by_role = _assign_roles(names, array_names)
            _check_required_roles(names_by_role, names, array_names, ignore_arrays)
            skipped_names = [name for name in names if name not in names_by_role.values()]
            known_roles = {*names_by_role, *overridden_roles}
            _check_skipped_names(skipped_names, known_roles, array_names, ignore_arrays)
            return {role: _read_array(archive, name) for role, name in names_by_role.items()}
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"the file is not a valid .npz archive ({error})") from error


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _assign_roles(names: Sequence[str], array_names: Mapping[str, str]) -> dict[str, str]:
    """Return the name of each role that the user maps, or that exactly one array's name denotes."""
    for role, name in array_names.items():
        validation.validate_choice("key of array_names", role, _ROLES)
        validation.validate_choice("array", name, names)
    names_by_role = dict(array_names)
    unmapped_names = [name for name in names if name not in array_names.values()]
    for role in _ROLES:
        pattern = _ALIASES.get(role, _normalize_name(role))
        matches = [name for name in unmapped_names if re.fullmatch(pattern, _normalize_name(name))]
        if role in array_names or not matches:
            continue
        if len(matches) > 1:
            raise ValueError(_describe_conflict(role, matches, array_names))
        names_by_role[role] = matches[0]
    return names_by_role


def _describe_conflict(role: str, names: Sequence[str], array_names: Mapping[str, str]) -> str:
    """Write the error message for several `names` that denote one `role`."""
    next_state_names = [
        name for name in names if re.fullmatch(_NEXT_STATE_NAMES, _normalize_name(name))
    ]
    if len(names) == 2 and len(next_state_names) == 1:
        (probability_name,) = set(names) - set(next_state_names)
        mapping = {"successors": next_state_names[0], "probabilities": probability_name}
        return (
            f"{' and '.join(mapping.values())} may be successors and their probabilities: pass "
            f"{_format_mapping(array_names, mapping)}. If one alone gives the transitions, list "
            "the other in ignore_arrays"
        )
    choices = " or ".join(_format_mapping(array_names, {role: name}) for name in names)
    return f"{len(names)} arrays may be the {role}: pass {choices}"


def _check_required_roles(
    names_by_role: Mapping[str, str],
    names: Sequence[str],
    array_names: Mapping[str, str],
    ignore_arrays: Sequence[str],
) -> None:
    sparse_names = [names_by_role[role] for role in _SPARSE_ROLES if role in names_by_role]
    if sparse_names and "transitions" in names_by_role:
        name = names_by_role["transitions"]
        alternative = format_argument("ignore_arrays", [*ignore_arrays, name])
        if len(sparse_names) == 1:
            (other_role,) = set(_SPARSE_ROLES) - names_by_role.keys()
            alternative = _format_mapping(array_names, {other_role: name})
        raise ValueError(
            f"the transitions may be given by {name} alone: pass "
            f"{format_argument('ignore_arrays', [*ignore_arrays, *sparse_names])}. Or they may be "
            f"successors and their probabilities: pass {alternative}"
        )
    required_roles = ["rewards", "transitions"]
    if "successors" in names_by_role:
        if "probabilities" not in names_by_role:
            table_argument = _format_mapping(array_names, {"transitions": sparse_names[0]})
            raise ValueError(
                "the file has successors, but no array named probabilities. Add or rename one, "
                f"or for a table of next states pass {table_argument}"
            )
        required_roles = ["rewards"]
        if not names_by_role.keys().isdisjoint(OUTCOME_ROLES):
            required_roles += OUTCOME_ROLES
    missing_roles = [role for role in required_roles if role not in names_by_role]
    if missing_roles:
        placeholders = {role: f"{role.upper()}_NAME" for role in missing_roles}
        raise ValueError(
            f"the file has no array named {' or '.join(missing_roles)}. Pass "
            f"{_format_mapping(array_names, placeholders)} with the right names out of: "
            f"{', '.join(names)}"
        )


def _check_skipped_names(
    names: Sequence[str],
    known_roles: Collection[str],
    array_names: Mapping[str, str],
    ignore_arrays: Sequence[str],
) -> None:
    """Reject an array whose name suggests a role that is not in `known_roles`, or termination."""
    flag_names = [name for name in names if _TERMINATION_NAMES.fullmatch(_normalize_name(name))]
    suggested_roles = {
        name: role
        for name in names
        if name not in flag_names and (role := _suggest_role(name)) and role not in known_roles
    }
    if flag_names:
        raise ValueError(
            f"the array {flag_names[0]!r} may mark the end of an episode, which is not read from "
            "an .npz file. If the transitions and rewards already make terminal states absorbing, "
            "with the reward 0, pass "
            f"{format_argument('ignore_arrays', [*ignore_arrays, *flag_names])}"
        )
    if suggested_roles:
        mapping = {role: name for name, role in suggested_roles.items()}
        raise ValueError(
            f"these arrays may be part of the MDP: {', '.join(suggested_roles)}. To use them, pass "
            f"{_format_mapping(array_names, mapping)}. To skip them, pass "
            f"{format_argument('ignore_arrays', [*ignore_arrays, *suggested_roles])}"
        )


def _suggest_role(name: str) -> str | None:
    """Return the optional role of which `name` is a usual synonym or a misspelling."""
    for role, pattern in _SUGGESTIVE_NAMES.items():
        if pattern.fullmatch(_normalize_name(name)):
            return role
    matches = difflib.get_close_matches(name.lower(), OPTION_ROLES, cutoff=_MIN_TYPO_SIMILARITY)
    return matches[0] if matches else None


def _format_mapping(array_names: Mapping[str, str], additions: Mapping[str, str]) -> str:
    return format_argument("array_names", {**array_names, **additions})


def _read_array(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        raise ValueError(
            f"the array {name!r} cannot be read ({error}). Pickles are never loaded: save it as an "
            "array of numbers or strings, with the reward -inf for a missing action"
        ) from error
