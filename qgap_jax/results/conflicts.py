"""Finds results that cannot be combined, in time linear in their number.

Each result is reduced to constraints: pairs of a key and a value. Two results conflict if they have
different values for one key. An index records the first result that had each key, so the cost of
adding a result does not depend on how many came before it. `differences` then explains a conflict.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from qgap_jax.results import differences, provenance
from qgap_jax.results.result_part import ResultPart

type _Constraint = tuple[Hashable, Hashable]  # a key and its value
type _InstanceNumbers = frozenset[int]


def check_conflicts(parts: Iterable[ResultPart], same_instances: bool) -> None:
    """Check that results belong to one experiment.

    Args:
        parts: the results to combine.
        same_instances: whether instances with the same number must be the same MDP.

    Raises:
        ValueError: if two results conflict. The message names them, and how they differ.
    """
    run_index = _ConstraintIndex()
    group = _MDPGroup(same_instances)
    for part in parts:
        constraints = list(_iterate_run_constraints(part))
        for other in (group.find_conflict(part), run_index.find_conflict(constraints)):
            if other is not None:
                differences.check_pair(other, part, same_instances)
        run_index.add_constraints(constraints, part)
        group.add_part(part)


def partition_by_mdp(parts: Iterable[ResultPart], same_instances: bool) -> list[list[ResultPart]]:
    """Put each result into the first group whose results all have its MDP.

    Args:
        parts: the results to group.
        same_instances: whether instances with the same number must be the same MDP.

    Returns:
        The groups, in the order of their first results.
    """
    groups: list[_MDPGroup] = []
    # The indices of the groups, by layout, by (layout, number) and by (layout, number, digest).
    group_indices = defaultdict[Hashable, set[int]](set)
    for part in parts:
        layout = part.layout
        instances = _list_instances(part)
        candidates = group_indices[layout]
        if same_instances:
            number, digest = instances[0]
            candidates = candidates - group_indices[layout, number]
            candidates |= group_indices[layout, number, digest]
        matches = (i for i in sorted(candidates) if groups[i].find_conflict(part) is None)
        index = next(matches, len(groups))
        if index == len(groups):
            groups.append(_MDPGroup(same_instances))
        groups[index].add_part(part)
        group_indices[layout].add(index)
        for number, digest in instances:
            group_indices[layout, number].add(index)
            group_indices[layout, number, digest].add(index)
    return [group.parts for group in groups]


class _ConstraintIndex:
    """The value of each key, and the first result that had it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Hashable, ResultPart]] = {}

    def find_conflict(self, constraints: Iterable[_Constraint]) -> ResultPart | None:
        for key, value in constraints:
            if key in self._entries:
                indexed_value, part = self._entries[key]
                if indexed_value != value:
                    return part
        return None

    def add_constraints(self, constraints: Iterable[_Constraint], part: ResultPart) -> None:
        for key, value in constraints:
            self._entries.setdefault(key, (value, part))


class _SourceIndex:
    """Constraints that apply only between results without a common instance."""

    def __init__(self) -> None:
        # By key, then by value, then by the result's instance numbers.
        self._parts: dict[Hashable, dict[Hashable, dict[_InstanceNumbers, ResultPart]]]
        self._parts = defaultdict(dict)
        self._value_counts = Counter[tuple[Hashable, _InstanceNumbers]]()

    def find_conflict(self, part: ResultPart) -> ResultPart | None:
        for key, value in _iterate_source_constraints(part):
            for indexed_value, indexed_parts in self._parts[key].items():
                if indexed_value == value:
                    continue
                for numbers, other in indexed_parts.items():
                    if numbers.isdisjoint(part.instance_number_set):
                        return other
        return None

    def add_part(self, part: ResultPart) -> None:
        numbers = part.instance_number_set
        for key, value in _iterate_source_constraints(part):
            is_indexed = numbers in self._parts[key].get(value, {})
            # Any value differs from one of two values, so a third adds no conflict.
            if not is_indexed and self._value_counts[key, numbers] < 2:
                self._parts[key].setdefault(value, {})[numbers] = part
                self._value_counts[key, numbers] += 1


class _MDPGroup:
    """Results among which `differences.describe_mdp_difference` finds no difference."""

    def __init__(self, same_instances: bool) -> None:
        self.parts: list[ResultPart] = []
        self._same_instances = same_instances
        self._constraint_index = _ConstraintIndex()
        self._source_index = _SourceIndex()

    def find_conflict(self, part: ResultPart) -> ResultPart | None:
        other = self._constraint_index.find_conflict(self._iterate_constraints(part))
        if other is None and self._same_instances:
            return self._source_index.find_conflict(part)
        return other

    def add_part(self, part: ResultPart) -> None:
        self.parts.append(part)
        self._constraint_index.add_constraints(self._iterate_constraints(part), part)
        self._source_index.add_part(part)

    def _iterate_constraints(self, part: ResultPart) -> Iterator[_Constraint]:
        yield "layout", part.layout
        if self._same_instances:
            yield from _list_instances(part)


def _list_instances(part: ResultPart) -> list[tuple[int, float]]:
    """List the number and the digest of each instance."""
    return list(zip(part.instance_numbers.tolist(), part.instance_digests.tolist(), strict=True))


def _iterate_source_constraints(part: ResultPart) -> Iterator[_Constraint]:
    """Yield the MDP's name, and the digest of the complete run that `part` may be a slice of."""
    yield "name", part.result.attrs["mdp_name"]
    mdp = part.experiment["mdp"]
    if mdp["digest"] is not None:
        yield mdp["instances"], mdp["digest"]


def _iterate_run_constraints(part: ResultPart) -> Iterator[_Constraint]:
    """Yield the definition of regret, the tie rule, and the code of each agent and its probes."""
    yield "regret", part.experiment["regret"]
    yield "ties", part.ties
    for key, code in part.programs.items():
        yield key, code.digest
    probe_names = tuple(part.experiment["probes"])
    versions = tuple(provenance.get_result_versions(part.result))
    for key, probe_code in part.probe_codes.items():
        yield (key, probe_names, versions), probe_code
