"""JAX functions that are traced once, and compiled ahead of time for each device."""

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from qgap_jax.agents.base import PyTree
from qgap_jax.utils import jax_compat
from qgap_jax.utils.jax_config import use_float64

CompilerOptions = Mapping[str, bool | int | str]

_CUSTOM_CALL_PATTERN = re.compile(r"custom_call @(\w+)")
_UNKNOWN_OPTION_PATTERN = re.compile(r"No such compile option: '(\w+)'")


class AOTFunction:
    """A function that is traced by the constructor, and compiled on first use on each device.

    Later changes to the Python code have no effect on it. It is pickled as StableHLO, so the
    process that unpickles it does not need that code.

    Args:
        function: a function of pytrees of arrays.
        *example_arguments: its arguments, with arrays or `jax.ShapeDtypeStruct` as leaves.
        donate: whether the function may overwrite the buffers of its first argument.
        options: XLA compiler options. Those that this version of XLA lacks are ignored.

    Attributes:
        jaxpr: the trace. It is not pickled.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        *example_arguments: PyTree,
        donate: bool = False,
        options: CompilerOptions | None = None,
    ) -> None:
        # The lambda is a new function object, which bypasses JAX's cache of traces.
        trace = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)
        with use_float64():
            self.jaxpr, output_shapes = trace(*example_arguments)
        self._input_shapes = [
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for leaf in jax.tree.leaves(example_arguments)
        ]
        self._output_template = jax.tree.map(lambda _: 0, output_shapes)
        donated_count = len(jax.tree.leaves(example_arguments[0])) if donate else 0
        self._donated_indices = tuple(range(donated_count))
        self._options = dict(options or {})
        self._flat_function: Callable[..., PyTree] = jax_compat.jaxpr_as_fun(self.jaxpr)
        self._serialized: bytes | None = None
        self._compiled: dict[jax.Device, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, device: jax.Device, *arguments: PyTree) -> PyTree:
        """Call the function on `device`, with `arguments` shaped like the example arguments."""
        with use_float64():
            outputs = self.compile(device)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self._output_template), outputs)

    def compile(self, device: jax.Device) -> jax.stages.Compiled:
        """Return the cached machine code for `device`, which takes flattened arguments."""
        with self._lock:
            if device not in self._compiled:
                self._compiled[device] = self._compile_uncached(device)
            return self._compiled[device]

    def _compile_uncached(self, device: jax.Device) -> jax.stages.Compiled:
        """Compile for `device`, retrying without each option that XLA reports as unknown."""
        with use_float64(), jax.default_device(device):
            jitted = jax.jit(self._flat_function, donate_argnums=self._donated_indices)
            lowered = jitted.lower(*self._input_shapes)
            options = dict(self._options)
            while True:
                try:
                    return lowered.compile(options)
                except jax.errors.JaxRuntimeError as error:
                    match = _UNKNOWN_OPTION_PATTERN.search(str(error))
                    if not match or match[1] not in options:
                        raise
                    del options[match[1]]

    def export(self, platform: str) -> None:
        """Serialise the function, so that it can be pickled.

        Args:
            platform: "cpu" or "cuda", for which the unpickled function will be compiled.

        Raises:
            NotImplementedError: if the function contains a Python callback.
        """
        with use_float64():
            jitted = jax.jit(self._flat_function)
            traced = jitted.trace(*self._input_shapes)
            stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
            # Workers have the same JAX version, so its custom calls need no stability guarantee.
            targets = set(_CUSTOM_CALL_PATTERN.findall(stablehlo))
            checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
            export = jax.export.export(jitted, platforms=[platform], disabled_checks=checks)
            self._serialized = bytes(export(*self._input_shapes).serialize())

    def __getstate__(self) -> dict[str, Any]:
        if self._serialized is None:
            raise TypeError("Cannot pickle this AOTFunction: call export(platform) first.")
        return {
            "input_shapes": [(leaf.shape, np.dtype(leaf.dtype)) for leaf in self._input_shapes],
            "output_template": self._output_template,
            "donated_indices": self._donated_indices,
            "options": self._options,
            "serialized": self._serialized,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        def call_serialized(*inputs: jax.Array) -> PyTree:
            return jax.export.deserialize(bytearray(state["serialized"])).call(*inputs)

        self._input_shapes = [
            jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in state["input_shapes"]
        ]
        self._output_template = state["output_template"]
        self._donated_indices = state["donated_indices"]
        self._options = state["options"]
        self._flat_function = call_serialized
        self._serialized = state["serialized"]
        self._compiled = {}
        self._lock = threading.Lock()
