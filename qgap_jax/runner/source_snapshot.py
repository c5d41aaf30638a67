"""Detects, far faster than tracing can, whether the built-in agents or the lane were patched.

An unchanged snapshot lets a repeated run reuse its fingerprints. A user's function in the snapshot
marks the lane as user code, whose kernels are verified as they run.
"""

import inspect
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping

_TRACED_PACKAGES = ("qgap_jax.agents", "qgap_jax.lane")  # all the code that a fingerprint covers
_LIBRARY_PACKAGES = {"jax", "numpy", "qgap_jax", *sys.stdlib_module_names} - {"__main__"}


class SourceSnapshot:
    """References to every object in the modules and classes of the agents and the lane."""

    def __init__(self) -> None:
        self._namespaces = list(_iterate_namespaces())
        self._functions = list(filter(inspect.isfunction, self._iterate_members()))
        self._objects = self._list_objects()

    def is_current(self) -> bool:
        """Return whether no object has been replaced or added since the snapshot."""
        objects = self._list_objects()
        return len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))

    def has_user_code(self) -> bool:
        """Return whether a user's function was patched in. Such a function may read any state."""
        for function in self._functions:
            module_name = function.__globals__.get("__name__") or "qgap_jax"
            package = module_name.partition(".")[0]
            # `namedtuple` generates its methods in a namespace called "namedtuple_CLASS".
            if package not in _LIBRARY_PACKAGES and not package.startswith("namedtuple_"):
                return True
        return False

    def _iterate_members(self) -> Iterator[object]:
        return itertools.chain.from_iterable(list(names.values()) for names in self._namespaces)

    def _list_objects(self) -> list[object]:
        return [*self._iterate_members(), *(function.__code__ for function in self._functions)]


def _iterate_namespaces() -> Iterator[Mapping[str, object]]:
    """Yield live views of each module's globals, and of the members of its own classes."""
    for module_name, module in sys.modules.copy().items():
        if not module_name.startswith(_TRACED_PACKAGES):
            continue
        yield vars(module)
        for value in list(vars(module).values()):
            if isinstance(value, type) and value.__module__ == module_name:
                yield vars(value)
