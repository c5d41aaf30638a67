"""Detection of misspelt names in a transition list.

Without it, a misspelt name would be read as a terminal state or an additional action. A typo
divides the rows of one name between two names. Two names are therefore reported if they differ by
one edit, and no row of one has a counterpart under the other.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from qgap_jax.mdp.io.messages import format_argument
from qgap_jax.mdp.io.transition_list import Labels, TransitionList

type _Kind = Literal["state", "action"]

# The parts that distinguish the members of a series of names, such as s1, s2 or room_a, room_b.
_SERIES_INDEX = re.compile(
    r"""
      (?<!\w)-?\d+                      # a number that starts a word, with its sign
    | \d+                               # any other number
    | (?<![^\W_])[^\W\d_](?![^\W_])     # an isolated letter
    | (?<=[a-z])[A-Z]$                  # a final capital
    """,
    re.VERBOSE,
)
_SEPARATOR_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])")
_PREFIX_AND_NUMBER = re.compile(r"(\D*?)(-?\d{1,18})")
_MIN_LENGTH_FOR_EDITS = 3
_MAX_ACCIDENTALLY_SIMILAR_NAMES = 4  # or half of all names, if that is more


class _Suspect(NamedTuple):
    """A name that is probably misspelt."""

    name: str
    kind: _Kind
    name_index: int
    original_index: int | None  # of the similar name; None for a number that is out of sequence


def check_spelling(transitions: TransitionList, confirmed_names: Collection[str | int]) -> None:
    """Check a transition list for names that are probably misspelt.

    Args:
        transitions: a list with line numbers.
        confirmed_names: states or actions that the user has declared correct.

    Raises:
        ValueError: if a suspicious name is not in `confirmed_names`. The message describes the
            first, and lists all in its remedy.
    """
    confirmed = {str(name) for name in confirmed_names}
    suspects = [
        *_find_case_variants(transitions.state_names, "state", confirmed),
        *_find_case_variants(transitions.action_names, "action", confirmed),
        *_find_similar_names(transitions, "state", confirmed),
        *_find_similar_names(transitions, "action", confirmed),
    ]
    states_with_rows = set(np.unique(transitions.states).tolist())
    for index in _find_outlying_states(transitions.state_names, states_with_rows):
        name = str(transitions.state_names[index])
        if name not in confirmed:
            suspects.append(_Suspect(name, "state", index, original_index=None))
    if suspects:
        names = list(dict.fromkeys([*map(str, confirmed_names), *(s.name for s in suspects)]))
        raise ValueError(
            f"{_describe_suspect(transitions, suspects[0])}. If the spelling is correct, pass "
            f"{format_argument('confirmed_names', names)}"
        )


def _find_case_variants(names: Labels, kind: _Kind, confirmed: set[str]) -> Iterator[_Suspect]:
    """Yield the names that differ from another only in letter case, whatever their rows."""
    first_indices: dict[str, int] = {}
    for index, name in enumerate(map(str, names)):
        first_index = first_indices.setdefault(name.casefold(), index)
        if first_index != index and confirmed.isdisjoint([name, names[first_index]]):
            yield _Suspect(name, kind, index, first_index)


def _find_similar_names(
    transitions: TransitionList, kind: _Kind, confirmed: set[str]
) -> Iterator[_Suspect]:
    """Yield the rarer of each two similar names that never occur in the same context.

    The context of a name is its row's instance and step, and the row's action or state.
    """
    if kind == "state":
        names = transitions.state_names
        indices = transitions.states
        other_indices = transitions.actions
    else:
        names = transitions.action_names
        indices = transitions.actions
        other_indices = transitions.states
    similar_pairs = _find_similar_pairs([str(name) for name in names])
    if not similar_pairs:
        return

    step_stride = len(transitions.state_names) + len(transitions.action_names)
    layers = transitions.instances * transitions.shape[1] + transitions.steps
    row_contexts = layers * step_stride + other_indices
    contexts: defaultdict[int, set[int]] = defaultdict(set)
    for index, context in zip(indices.tolist(), row_contexts.tolist(), strict=True):
        contexts[index].add(context)

    for pair in similar_pairs:
        suspect, original = sorted(pair, key=lambda index: len(contexts[index]))
        if not contexts[original] or not contexts[suspect].isdisjoint(contexts[original]):
            continue
        if any(str(names[index]) in confirmed for index in pair):
            continue
        yield _Suspect(str(names[suspect]), kind, suspect, original)


def _describe_suspect(transitions: TransitionList, suspect: _Suspect) -> str:
    subject = _describe_name(transitions, suspect.kind, suspect.name_index)
    if suspect.original_index is None:
        return f"there is no transition from {subject}, whose number is out of sequence"
    names = transitions.state_names if suspect.kind == "state" else transitions.action_names
    original = _describe_name(transitions, suspect.kind, suspect.original_index)
    if suspect.name.casefold() == str(names[suspect.original_index]).casefold():
        return f"the {subject} differs from the {original} only in letter case"
    if suspect.kind == "action" or suspect.name_index in transitions.states:
        subject = f"the {subject}"
    else:
        subject = f"there is no transition from {subject}, and it"
    return f"{subject} looks like a misspelling of the {original}"


def _describe_name(transitions: TransitionList, kind: _Kind, index: int) -> str:
    """Format a state or an action, with the first row in which it occurs."""
    assert transitions.line_numbers is not None
    if kind == "state":
        name = transitions.state_names[index]
        occurs = (transitions.states == index) | (transitions.next_states == index)
    else:
        name = transitions.action_names[index]
        occurs = transitions.actions == index
    return f"{kind} {name!r} (row {transitions.line_numbers[occurs.argmax()]})"


def _find_similar_pairs(names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of names that differ by one letter, or by a transposition.

    Such names become equal if at most one letter is deleted from each. Indexing the names by those
    variants avoids comparing all pairs.
    """
    names_by_variant: defaultdict[Hashable, list[int]] = defaultdict(list)
    names_by_series: defaultdict[tuple[str, ...], list[tuple[int, str]]] = defaultdict(list)
    for i, name in enumerate(names):
        name = unicodedata.normalize("NFKC", name)
        names_by_series[tuple(_SERIES_INDEX.findall(name))].append((i, name))
        names_by_variant[_SEPARATOR_BETWEEN_LETTERS.sub("", name)].append(i)
    for series_indices, members in names_by_series.items():
        if len(members) > 1:
            for i, name in members:
                for variant in _list_variants(name):
                    names_by_variant[series_indices, variant].append(i)
    pairs = sorted({(group[0], i) for group in names_by_variant.values() for i in group[1:]})

    # If most names are similar, as HHT, HTH and THH are, the similarity is intended.
    similar_count = len({i for pair in pairs for i in pair})
    if similar_count > max(_MAX_ACCIDENTALLY_SIMILAR_NAMES, len(names) / 2):
        return []
    return pairs


def _list_variants(name: str) -> set[str]:
    """Return the letters of a name outside its series indices, with at most one deleted."""
    letters = re.sub(r"[\s_-]", "", _SERIES_INDEX.sub("", name).casefold())
    variants = {letters}
    if len(letters) >= _MIN_LENGTH_FOR_EDITS:
        variants.update(letters[:k] + letters[k + 1 :] for k in range(len(letters)))
    return variants


def _find_outlying_states(state_names: Labels, states_with_rows: set[int]) -> Iterator[int]:
    """Yield the terminal states whose numbers do not continue those of the states with rows."""
    numbers_by_prefix: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for index, name in enumerate(state_names):
        if match := _PREFIX_AND_NUMBER.fullmatch(str(name)):
            prefix, digits = match.groups()
            numbers_by_prefix[prefix][index] = int(digits)
    for numbers in numbers_by_prefix.values():
        numbers_with_rows = [numbers[index] for index in numbers if index in states_with_rows]
        if len(numbers_with_rows) < 2:
            continue
        low = min(numbers_with_rows)
        high = max(numbers_with_rows)
        if high - low >= len(numbers):  # the states are not numbered consecutively
            continue
        terminal_count = len(numbers) - len(numbers_with_rows)
        for index, number in numbers.items():
            if not low - terminal_count <= number <= high + terminal_count:
                yield index
