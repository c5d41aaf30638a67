"""Fast regret experiments on episodic tabular MDPs, in JAX.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that `qgap --help`
does not import JAX.
"""

import importlib

import lazy_loader

_get_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _get_public_name(name)
