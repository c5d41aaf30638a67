"""An MDP whose arrays are traced by JAX, and have no values until the program runs.

It is built then, in a host callback, by the NumPy code of any other MDP, so it has exactly the same
validation and numbers. JAX is imported only where an array is already traced.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qgap_jax.utils import validation

if TYPE_CHECKING:
    from jax import Array

type _MDP = Any  # `MDP`, whose module imports this one

# The number of axes of one instance, for each array argument of `MDP`.
_INSTANCE_RANKS = {
    "rewards": 3,
    "transitions": 4,
    "initial": 1,
    "available": 3,
    "reward_range": 1,
    "features": 3,
}
_TRACEABLE_ARGUMENTS = ("rewards", "transitions", "initial", "reward_range", "features")


class TracedMDP:
    """What `MDP` and `random_mdp` return for traced arguments. `Lane` and `solve` accept it.

    Args:
        build_mdp: builds an `MDP` from `arrays`, passed by name, with any number of instances.
        arrays: a pytree of arrays. Each has a leading instance axis, which may have length 1.
        template: an `MDP` with the same shape and options, and the most successors possible.
    """

    def __init__(
        self, build_mdp: Callable[..., _MDP], arrays: dict[str, Any], template: _MDP
    ) -> None:
        self._build_mdp = build_mdp
        self._arrays = arrays
        self.template = template
        self.shape: tuple[int, int, int] = template.shape
        self.horizon, self.states, self.actions = self.shape
        self.instances: int = template.instances

    @property
    def rewards(self) -> "Array":
        """As for `MDP`."""
        return self.unbatch(self.compute_on_host(lambda mdp: mdp.rewards))

    @property
    def transitions(self) -> "Array":
        """As for `MDP`."""
        return self.unbatch(self.compute_on_host(lambda mdp: mdp.transitions))

    @property
    def initial(self) -> "Array":
        """As for `MDP`."""
        return self.unbatch(self.compute_on_host(lambda mdp: mdp.initial))

    @property
    def features(self) -> "Array | None":
        """As for `MDP`."""
        if self.template.feature_table is None:
            return None
        return self.unbatch(self.compute_on_host(lambda mdp: mdp.features))

    def unbatch(self, array: Any) -> Any:
        """As for `MDP`."""
        return self.template.unbatch(array)

    def with_noise(self, *arguments: Any, **options: Any) -> Self:
        """As for `MDP`."""

        def build_noisy_mdp(**arrays: np.ndarray) -> _MDP:
            return self._build_mdp(**arrays).with_noise(*arguments, **options)

        template = self.template.with_noise(*arguments, **options)
        return type(self)(build_noisy_mdp, self._arrays, template)

    def with_features(self, features: Any, *, check_linearity: bool = True) -> Self:
        """As for `MDP`. `features` may be traced."""
        import jax.numpy as jnp

        is_concrete = not is_traced(features)
        placeholder = features if is_concrete else np.zeros(jnp.asarray(features).shape)
        template = self.template.with_features(placeholder, check_linearity=False)
        table = template.feature_table
        if not is_concrete:
            table = jnp.asarray(features).reshape(-1, *table.shape[1:])

        def build_mdp(arrays: dict[str, np.ndarray], table: np.ndarray | None) -> _MDP:
            mdp = self._build_mdp(**arrays)
            return mdp.with_features(table, check_linearity=check_linearity)

        return type(self)(build_mdp, {"arrays": self._arrays, "table": table}, template)

    def compute_on_host[Result](self, function: Callable[[_MDP], Result]) -> Any:
        """Apply a function to the concrete MDP, when the program runs.

        Args:
            function: takes a `batched` MDP, which under `vmap` contains the instances of all
                elements. It returns a pytree of NumPy arrays with a leading instance axis, whose
                other axes do not depend on the MDP's values.

        Returns:
            The same pytree of traced arrays, with this MDP's instance axis.

        Raises:
            RuntimeError: if float64 is disabled.
        """
        import jax

        from qgap_jax.utils import host_callback, jax_config

        jax_config.require_float64()
        template = copy.copy(self.template)
        template.batched = True
        result_shapes = jax.eval_shape(functools.partial(function, template))

        def evaluate_function(arrays: dict[str, np.ndarray], scalar: np.ndarray) -> Any:
            axis_count = scalar.ndim + 1  # one for each `vmap`, and the instance axis
            shapes = [array.shape[:axis_count] for array in jax.tree.leaves(arrays)]
            batch_shape = np.broadcast_shapes((self.instances,), *shapes)

            def merge_axes(array: np.ndarray) -> np.ndarray:
                instance_shape = array.shape[axis_count:]
                array = np.broadcast_to(array, batch_shape + instance_shape)
                return array.reshape(math.prod(batch_shape), *instance_shape)

            mdp = self._build_mdp(**jax.tree.map(merge_axes, arrays))
            if mdp.availability is not None and template.availability is None:
                raise ValueError("traced rewards contain -inf. Mark missing actions by available=")
            results = function(mdp)
            return jax.tree.map(lambda array: array.reshape(batch_shape + array.shape[1:]), results)

        @jax.custom_jvp
        def compute_results(arrays: dict[str, Any]) -> Any:
            return host_callback.call_on_host(evaluate_function, result_shapes, arrays, False)

        compute_results.defjvp(_reject_derivative)
        return compute_results(self._arrays)

    def __repr__(self) -> str:
        return f"<traced MDP: H={self.horizon}, S={self.states}, A={self.actions}>"


def is_traced(value: object) -> bool:
    """Return whether `value` is a JAX tracer, or a list or tuple with one as an element."""
    elements = value if isinstance(value, list | tuple) else [value]
    return any(map(validation.is_tracer, elements))


def make_traced_mdp(mdp_class: Callable[..., _MDP], arguments: dict[str, Any]) -> TracedMDP:
    """Implement `MDP(**arguments)` for traced arrays. Their values are validated at run time.

    Raises:
        TypeError: if an argument is traced that must not be, or `terminal_rewards` is passed.
        ValueError: if the shapes are inconsistent, or a concrete entry is invalid.
    """
    import jax.numpy as jnp

    if arguments.get("terminal_rewards") is not None:
        raise TypeError(
            "terminal_rewards requires concrete arrays. Add their expectation to the last rewards"
        )
    initial: Any = arguments.get("initial")
    # With `state_names`, an integer could also be a name. One out of range fails validation.
    if validation.is_tracer(initial) and initial.ndim == 0 and arguments.get("state_names") is None:
        state_count = mdp_class(**arguments | {"initial": None}).states
        arguments = arguments | {"initial": (jnp.arange(state_count) == initial).astype(float)}
    arrays: dict[str, Any] = {}
    constants = {}
    placeholders = {}
    for name, value in arguments.items():
        if is_traced(value):
            array = jnp.asarray(value)
            if name not in _TRACEABLE_ARGUMENTS or array.ndim == 0:
                raise TypeError(
                    f"{name} is a traced {array.dtype}{list(array.shape)}, but only the arrays "
                    f"{', '.join(_TRACEABLE_ARGUMENTS)} may be traced"
                )
            has_instance_axis = array.ndim > _INSTANCE_RANKS[name]
            arrays[name] = array if has_instance_axis else array[None]
            # Uniform rows are valid as probabilities, and as rewards.
            placeholders[name] = np.full(array.shape, 1 / array.shape[-1])
        elif getattr(value, "ndim", 0) > _INSTANCE_RANKS.get(name, math.inf):
            arrays[name] = placeholders[name] = np.array(value)  # `vmap` repeats its instances
        else:
            constants[name] = placeholders[name] = copy.deepcopy(value)
    if "rewards" in constants and arrays.keys() & {"reward_range", "features"}:
        # Those two cannot give an MDP its instance axis.
        arrays["rewards"] = np.array(constants.pop("rewards"))[None]
    placeholders.pop("reward_range", None)  # it need not contain the other placeholders
    features = placeholders.pop("features", None)  # the placeholders need not be linear in them
    template = mdp_class(**placeholders).with_features(features, check_linearity=False)
    return TracedMDP(functools.partial(mdp_class, **constants), arrays, template)


def _reject_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Derivatives with respect to an MDP's arrays are not defined. Apply "
        "jax.lax.stop_gradient to the arrays before passing them to MDP"
    )
