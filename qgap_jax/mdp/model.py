"""The episodic tabular MDP."""

import copy
import inspect
from typing import Any, Self, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from qgap_jax.mdp import axis_order, normalization, traced
from qgap_jax.mdp.availability import to_marked_array
from qgap_jax.mdp.discounting import discount_rewards
from qgap_jax.mdp.features import normalize_features, warn_if_not_linear
from qgap_jax.mdp.labels import StateValues, normalize_labels
from qgap_jax.mdp.noise import resolve_noise_std, widen_reward_ranges
from qgap_jax.mdp.normalization import InputArrays
from qgap_jax.mdp.outcomes import OutcomeRows, Outcomes, build_outcomes
from qgap_jax.mdp.reward_range import (
    resolve_outcome_ranges,
    resolve_reward_ranges,
    warn_about_sentinel,
)
from qgap_jax.mdp.sparse import ArrayOrMatrices
from qgap_jax.utils import validation


class MDPOptions(TypedDict, total=False):
    """The keyword arguments that all constructors of `MDP` accept."""

    discount: float
    terminal_rewards: StateValues | None
    reward_range: ArrayLike | None
    noise: str | None
    noise_std: float | None
    features: ArrayLike | None
    name: str
    state_names: ArrayLike | None
    action_names: ArrayLike | None


class MDP:
    """An episodic tabular MDP, or several instances of one shape. It is validated and read-only.

    Each array may have a leading instance axis. For other layouts, and for stationary or sparse
    MDPs, see `from_arrays` and `from_successors`. JAX may trace `rewards`, `transitions`,
    `initial`, `reward_range` and `features`; only `Lane` and `solve` accept such an MDP.

    Args:
        rewards: the mean rewards, (H, S, A). A reward of -inf or None marks a missing action.
        transitions: the probabilities of the next state, (H, S, A, S). A row that is None marks a
            missing action.
        initial: the initial state's index or name, or its probabilities: (S,), or a dict by name.
            Uniform by default.
        available: which actions exist in which states, (S, A) or (H, S, A). All by default. The
            rewards and transitions of missing actions are ignored.
        discount: the reward of step h, from 0, is multiplied by discount^h.
        terminal_rewards: the reward for ending an episode in each state: (S,), or a dict by name.
            It is multiplied by discount^H, and added to the reward of the last transition.
        reward_range: the interval that is mapped to [0, 1] for the agents. The default is [0, 1]
            if that contains an instance's rewards, and otherwise their minimum and maximum.
        noise: with "bernoulli", each reward is one of the two limits of `reward_range`, with the
            same mean. With "gaussian", normal noise is added to each reward, which is not clipped.
        noise_std: the standard deviation of Gaussian noise, in the units of `rewards`; 0.5 by
            default. The upper limit of `reward_range` is raised if agents would otherwise see a
            standard deviation above 1/2, the maximum for a reward in [0, 1].
        features: the feature vector of each state and action, (S, A, d); see `with_features`.
        name: identifies the MDP in results and figures.
        state_names: labels for the state axis of results, (S,).
        action_names: labels for the action axis of results, (A,).

    Raises:
        ValueError: if the shapes are inconsistent, or an entry is invalid.
    """

    horizon: int
    states: int
    actions: int
    instances: int
    noise: str | None
    noise_std: float | None  # unnormalised; None unless the noise is Gaussian
    name: str
    state_names: np.ndarray  # (S,)
    action_names: np.ndarray  # (A,)
    batched: bool  # whether an input had an instance axis; if so, the properties have one too
    dense: bool  # whether every state is a possible successor of every (h, s, a)

    # The canonical form. A row lists its possible successors first, in increasing order. A missing
    # action is a copy of its state's first available action. The package docstring defines I, L, B.
    mean_rewards: np.ndarray  # (I, L, S, A)
    successors: np.ndarray  # (I, L, S, A, B), int32
    probabilities: np.ndarray  # (I, L, S, A, B)
    successor_counts: np.ndarray  # (I,): each instance's maximum number of successors
    initial_probabilities: np.ndarray  # (I, S): the probabilities of the initial state
    availability: np.ndarray | None  # (I, L, S, A), bool; None if no action is missing
    outcomes: Outcomes | None  # None if the reward does not depend on the transition
    feature_table: np.ndarray | None  # (I, S, A, d); None if the MDP has no features
    reward_ranges: np.ndarray  # (I, 2)
    base_reward_ranges: np.ndarray  # (I, 2): `reward_ranges` before Gaussian noise widens them
    mean_reward_ranges: np.ndarray  # (I, 2): the `base_reward_ranges` of `with_mean_rewards()`

    def __init__(
        self,
        rewards: ArrayLike,
        transitions: ArrayLike,
        initial: StateValues | None = None,
        *,
        available: ArrayLike | None = None,
        **options: Unpack[MDPOptions],
    ) -> None:
        inputs = InputArrays(to_marked_array("rewards", rewards), None, transitions, available)
        self._initialize(inputs, initial=initial, horizon=None, **options)

    def __new__(cls, *arrays: Any, **options: Any) -> Self:
        """Return a `TracedMDP` instead of an instance, if any argument is traced."""
        if not any(map(traced.is_traced, [*arrays, *options.values()])):
            return super().__new__(cls)
        arguments = inspect.signature(cls.__init__).bind(None, *arrays, **options).arguments
        arguments |= arguments.pop("options", {})
        del arguments["self"]
        return cast(Self, traced.make_traced_mdp(cls, arguments))

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # `help` shows this signature

    @classmethod
    def from_arrays(
        cls,
        rewards: ArrayOrMatrices,
        transitions: ArrayOrMatrices,
        *,
        axes: str,
        reward_axes: str,
        horizon: int | None = None,
        initial: StateValues | None = None,
        available: ArrayLike | None = None,
        available_axes: str | None = None,
        **options: Unpack[MDPOptions],
    ) -> Self:
        """Build an MDP from arrays in any layout.

        The axes must be named, because a shape is ambiguous if S = A. The letters are i (instance),
        h (step), s (state), a (action) and n (next state).

        Args:
            rewards: a dense array, or lists of SciPy sparse matrices, which are not made dense.
            transitions: the probabilities of the next state, in either of those forms.
            axes: the axes of `transitions`, such as "san" for rlberry and "asn" for pymdptoolbox.
            reward_axes: the axes of `rewards`, which may lack any axis. With an n axis, an agent
                receives the reward of the sampled transition.
            horizon: required if no array has an h axis. The MDP is then stationary.
            initial: see `MDP`.
            available: which actions exist in which states. All by default.
            available_axes: the axes of `available`. By default "sa", "hsa" or "ihsa".
            **options: see `MDP`.

        Returns:
            The MDP.

        Raises:
            ValueError: if the letters do not match the shapes, or an entry is invalid.
        """
        inputs = axis_order.reorder_arrays(
            rewards,
            transitions,
            available,
            axes=axes,
            reward_axes=reward_axes,
            available_axes=available_axes,
            horizon=horizon,
        )
        return cls.from_input_arrays(inputs, initial=initial, horizon=horizon, **options)

    @classmethod
    def from_successors(
        cls,
        rewards: ArrayLike,
        successors: ArrayLike,
        probabilities: ArrayLike,
        *,
        horizon: int | None = None,
        initial: StateValues | None = None,
        available: ArrayLike | None = None,
        rewards_by_successor: bool = False,
        **options: Unpack[MDPOptions],
    ) -> Self:
        """Build a sparse MDP from the B successors of each state and action.

        Args:
            rewards: (H, S, A), or (H, S, A, B) with `rewards_by_successor`.
            successors: the next states, (H, S, A, B). A state may occur several times in a row.
            probabilities: the probability of each successor, (H, S, A, B). Pad short rows with 0.
            horizon: required for a stationary MDP, whose arrays have no step axis or one of
                length 1.
            initial: see `MDP`.
            available: see `MDP`.
            rewards_by_successor: whether each successor has its own reward, which an agent
                receives when that transition is sampled.
            **options: see `MDP`.

        Returns:
            The MDP.

        Raises:
            ValueError: if the shapes are inconsistent, or an entry is invalid.
        """
        inputs = normalization.read_successor_arrays(
            rewards,
            successors,
            probabilities,
            available,
            has_horizon=horizon is not None,
            rewards_by_successor=rewards_by_successor,
        )
        return cls.from_input_arrays(inputs, initial=initial, horizon=horizon, **options)

    @classmethod
    def from_input_arrays(
        cls,
        inputs: InputArrays,
        *,
        initial: StateValues | None = None,
        horizon: int | None = None,
        **options: Unpack[MDPOptions],
    ) -> Self:
        """Build an MDP from arrays in the canonical order. This is every importer's last step."""
        mdp = cls.__new__(cls)
        mdp._initialize(inputs, initial=initial, horizon=horizon, **options)
        return mdp

    def _initialize(
        self,
        inputs: InputArrays,
        *,
        initial: StateValues | None,
        horizon: int | None,
        discount: float = 1.0,
        terminal_rewards: StateValues | None = None,
        reward_range: ArrayLike | None = None,
        noise: str | None = None,
        noise_std: float | None = None,
        features: ArrayLike | None = None,
        name: str = "MDP",
        state_names: ArrayLike | None = None,
        action_names: ArrayLike | None = None,
    ) -> None:
        """Validate the arguments and set every attribute. All constructors call this."""
        arrays = normalization.normalize_arrays(
            inputs, initial=initial, horizon=horizon, state_names=state_names
        )
        input_rewards = arrays.mean_rewards if arrays.outcomes is None else arrays.outcomes.rewards
        arrays = discount_rewards(arrays, discount, terminal_rewards)
        self.instances, _, self.states, self.actions = arrays.mean_rewards.shape
        self.horizon = arrays.horizon
        self.batched = arrays.batched
        self.dense = arrays.dense
        self.mean_rewards = arrays.mean_rewards
        self.successors = arrays.successors
        self.probabilities = arrays.probabilities
        self.successor_counts = arrays.successor_counts
        self.initial_probabilities = arrays.initial_probabilities
        self.availability = arrays.availability
        self.outcomes = arrays.outcomes

        ranges = resolve_reward_ranges(self.mean_rewards, reward_range)
        self.mean_reward_ranges = np.broadcast_to(ranges, (self.instances, 2))
        if self.outcomes is not None:
            ranges = resolve_outcome_ranges(self.outcomes.rewards, reward_range)
        self.noise = noise
        self.noise_std = resolve_noise_std(noise, noise_std)
        self._set_reward_ranges(ranges)
        if reward_range is None:
            warn_about_sentinel(input_rewards, self.base_reward_ranges)
        self.name = str(name)
        self.state_names = arrays.state_names
        self.action_names = normalize_labels("action_names", action_names, self.actions)
        self._set_features(features, check_linearity=True)

    def _set_reward_ranges(self, base_ranges: np.ndarray) -> None:
        """Set the ranges from `base_ranges`, (I or 1, 2), the noise and the outcomes."""
        self.base_reward_ranges = np.broadcast_to(base_ranges, (self.instances, 2))
        self.reward_ranges = widen_reward_ranges(
            self.base_reward_ranges, self.noise_std, self.outcomes
        )

    def _set_features(self, features: ArrayLike | None, check_linearity: bool) -> None:
        self.feature_table = None
        if features is None:
            return
        table = normalize_features(features, (self.instances, self.states, self.actions))
        self.feature_table = table
        if check_linearity:
            low, high = self.base_reward_ranges.T.reshape(2, -1, 1, 1, 1)
            rewards = (self.mean_rewards - low) / (high - low)
            warn_if_not_linear(table, rewards, self.availability, self.compute_expectation)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(H, S, A)."""
        return self.horizon, self.states, self.actions

    @property
    def rewards(self) -> np.ndarray:
        """The unnormalised mean rewards, (H, S, A)."""
        return self.unbatch(self.broadcast_steps(self.mean_rewards))

    @property
    def transitions(self) -> np.ndarray:
        """The dense transition probabilities, (H, S, A, S). A sparse MDP builds them on access."""
        if self.dense:
            return self.unbatch(self.broadcast_steps(self.probabilities))
        validation.check_memory(
            self.probabilities.itemsize * self.mean_rewards.size * self.states,
            "the dense array of transitions",
            "use .successors and .probabilities",
        )
        transitions = np.zeros((*self.mean_rewards.shape, self.states))
        possible = np.nonzero(self.probabilities)
        transitions[(*possible[:-1], self.successors[possible])] = self.probabilities[possible]
        return self.unbatch(self.broadcast_steps(transitions))

    @property
    def initial(self) -> np.ndarray:
        """The probabilities of the initial state, (S,)."""
        return self.unbatch(self.initial_probabilities)

    @property
    def available(self) -> np.ndarray:
        """Whether each action exists in each state, (H, S, A)."""
        mask = True if self.availability is None else self.availability
        return self.unbatch(np.broadcast_to(mask, (self.instances, *self.shape)))

    @property
    def features(self) -> np.ndarray | None:
        """The feature vector of each state and action, (S, A, d), or None if there are none."""
        return None if self.feature_table is None else self.unbatch(self.feature_table)

    @property
    def reward_scales(self) -> np.ndarray:
        """The width of each reward range, (I,), which converts a normalised gap or regret back."""
        return self.reward_ranges[:, 1] - self.reward_ranges[:, 0]

    @property
    def has_random_rewards(self) -> bool:
        """Whether the reward of an (h, s, a) may vary, by noise or with the transition."""
        return self.noise is not None or self.outcomes is not None

    def with_noise(self, noise: str | None = "bernoulli", noise_std: float | None = None) -> Self:
        """Return a copy with this reward noise, or without noise if `noise` is None. See `MDP`."""
        mdp = copy.copy(self)
        mdp.noise = noise
        mdp.noise_std = resolve_noise_std(noise, noise_std)
        mdp._set_reward_ranges(self.base_reward_ranges)
        return mdp

    def with_features(self, features: ArrayLike | None, *, check_linearity: bool = True) -> Self:
        """Return a copy with these features, which agents such as `LSVIUCB` use.

        Args:
            features: a vector with a norm of at most 1 for each state and action, (S, A, d) or
                (I, S, A, d). None removes the features.
            check_linearity: whether to warn if the rewards or transitions are not linear in them.

        Raises:
            ValueError: if the shape is wrong, an entry is not finite, or a norm exceeds 1.
        """
        mdp = copy.copy(self)
        mdp._set_features(features, check_linearity)
        return mdp

    def with_mean_rewards(self, reward_range: ArrayLike | None = None) -> Self:
        """Replace the reward of each transition by the mean reward of its (h, s, a).

        Args:
            reward_range: by default the one passed to the constructor, or else that of the means.

        Returns:
            An MDP with the same values and noise, and no `outcomes`; `self` if nothing changes.
        """
        if self.outcomes is None and reward_range is None:
            return self
        mdp = copy.copy(self)
        mdp.outcomes = None
        if reward_range is not None:
            ranges = resolve_reward_ranges(self.mean_rewards, reward_range)
            mdp.mean_reward_ranges = np.broadcast_to(ranges, (self.instances, 2))
        mdp._set_reward_ranges(mdp.mean_reward_ranges)
        return mdp

    def with_outcomes(self, rows: OutcomeRows, reward_range: ArrayLike | None) -> Self:
        """Attach the stored reward of each transition.

        Args:
            rows: successors, probabilities and rewards, each (I or 1, L, S, A, C), which are
                sorted and agree with this MDP's transitions, mean rewards and missing actions.
            reward_range: the range of the transitions' rewards, or None for the default.

        Returns:
            An MDP with `outcomes`; `self` if every row has only one possible reward.
        """
        mean_rows = (self.successors, self.probabilities, self.mean_rewards[..., None])
        outcomes = build_outcomes(rows, mean_rows)
        if outcomes is None:
            return self
        mdp = copy.copy(self)
        mdp.outcomes = outcomes
        mdp._set_reward_ranges(resolve_outcome_ranges(outcomes.rewards, reward_range))
        return mdp

    def broadcast_steps(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array`, (I or 1, L, ...), with the shape (I, H, ...)."""
        return np.broadcast_to(array, (self.instances, self.horizon, *array.shape[2:]))

    def unbatch(self, array: np.ndarray) -> np.ndarray:
        """Remove the instance axis of `array`, (I, ...), unless this MDP is `batched`."""
        return array if self.batched else array[0]

    def compute_expectation(
        self, h: int, values: np.ndarray, instances: slice = slice(None)
    ) -> np.ndarray:
        """Compute the expected value of the next state for each state and action of one step.

        Args:
            h: the step, from 0.
            values: the value of each next state, (I, S).
            instances: selects the instances that the first axis of `values` covers.

        Returns:
            The sum over s' of P_h(s' | s, a) values(s'), (I, S, A).
        """
        p = self.broadcast_steps(self.probabilities)[instances, h]
        if self.dense:
            return (p * values[:, None, None, :]).sum(axis=-1)
        successors = self.broadcast_steps(self.successors)[instances, h]
        successor_counts = self.successor_counts[instances]
        expectations = np.empty(p.shape[:-1])
        # The padding that other instances add is excluded, as it would change a sum's rounding.
        for count in np.unique(successor_counts):
            selected = np.flatnonzero(successor_counts == count)
            next_values = values[selected[:, None, None, None], successors[selected, ..., :count]]
            expectations[selected] = (p[selected, ..., :count] * next_values).sum(axis=-1)
        return expectations

    def __repr__(self) -> str:
        parts = [f"H={self.horizon}, S={self.states}, A={self.actions}"]
        if self.batched:
            parts.append("1 instance" if self.instances == 1 else f"{self.instances} instances")
        if self.mean_rewards.shape[1] < self.horizon:
            parts.append("the same at every step")
        if not self.dense:
            parts.append(f"up to {self.successors.shape[-1]} successors")
        if self.availability is not None:
            parts.append("some actions missing")
        if self.outcomes is not None:
            parts.append("a reward for each transition")
        if self.feature_table is not None:
            parts.append(f"features of dimension {self.feature_table.shape[-1]}")
        reward_label = "Bernoulli rewards" if self.noise else "rewards"
        if self.noise_std is not None:
            reward_label = f"Gaussian rewards with noise_std={self.noise_std:g} and means"
        low = self.base_reward_ranges.min()
        high = self.base_reward_ranges.max()
        parts.append(f"{reward_label} in [{low:g}, {high:g}]")
        return f"<{self.name}: {', '.join(parts)}>"
