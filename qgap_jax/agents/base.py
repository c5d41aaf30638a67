"""The interfaces `StepAgent` and `EpisodeAgent`, and the arguments of all agents' methods.

Agents are written for a single lane, without batch axes. H is the horizon, S the number of states
and A the number of actions.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qgap_jax.agents.pytree_dataclass import PytreeDataclass, get_own_annotations
from qgap_jax.agents.ties import select_greedy_action
from qgap_jax.utils import validation

PyTree = Any  # an array, or a tuple, NamedTuple or dict of arrays
Scalar = Array | float  # shape ()
Schedule = Callable[[Array], ArrayLike]  # maps an int64 count to a scalar, as in optax

# The default of the `Visit` fields that the lane always supplies, but that other callers may omit.
_OMITTED: Any = None


@dataclasses.dataclass(frozen=True)
class Task:
    """The properties of the MDP that an agent may use. Its mean rewards are in [0, 1].

    Attributes:
        horizon: H.
        states: S.
        actions: A.
        noisy: whether rewards are random.
        unbounded_rewards: whether they have Gaussian noise, whose standard deviation is at most
            1/2. Otherwise every reward is in [0, 1].
        feature_dimension: d, or None if the MDP has no features.
        features: for an `EpisodeAgent`, the MDP's features, (S, A, d). None if it has none.
        available: for an `EpisodeAgent`, the mask of the available actions, (H, S, A). None if
            all are available.
        tie_keys: for an `EpisodeAgent`, the lane's order of each state's actions, (H, S, A).
            Among tied actions, the one with the smallest key is selected. None with `ties="first"`.
    """

    horizon: int
    states: int
    actions: int
    noisy: bool = False
    unbounded_rewards: bool = dataclasses.field(default=False, kw_only=True)
    feature_dimension: int | None = dataclasses.field(default=None, kw_only=True)
    features: Array | None = dataclasses.field(default=None, compare=False, kw_only=True)
    available: Array | None = dataclasses.field(default=None, compare=False, kw_only=True)
    tie_keys: Array | None = dataclasses.field(default=None, compare=False, kw_only=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(H, S, A)."""
        return self.horizon, self.states, self.actions

    def get_step(self, h: Scalar) -> "Step":
        """Return the task at step `h`, which is a float from 1 to H."""
        return Step(
            *self.shape,
            noisy=self.noisy,
            unbounded_rewards=self.unbounded_rewards,
            feature_dimension=self.feature_dimension,
            h=h,
        )

    def select_actions(self, scores: Array, h: Array | int | None = None) -> Array:
        """Return each state's best available action, with ties broken by the run's rule.

        Args:
            scores: (H, S, A), or (S, A) if `h` is given.
            h: the step of `scores`, counted from 0.

        Returns:
            The actions as int32, (H, S) or (S,).

        Raises:
            ValueError: `scores` has another shape.
        """
        expected_shape = self.shape if h is None else self.shape[1:]
        if jnp.shape(scores) != expected_shape:
            raise ValueError(
                f"scores must have the shape {expected_shape} with h={h}, not {jnp.shape(scores)}"
            )
        tables = self.available, self.tie_keys
        if h is not None:
            tables = jax.tree.map(lambda table: table[h], tables)
        return select_greedy_action(as_float64(scores), *tables).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Step(Task):
    """The task at one step.

    Attributes:
        h: the step, as a float from 1 to H.
    """

    h: Scalar = 1.0

    @property
    def remaining(self) -> Scalar:
        """H - h + 1, the maximum return from this step to the end of the episode."""
        return self.horizon - self.h + 1


class Visit(NamedTuple):
    """One visit to (h, s, a), from which a `StepAgent` or a `PlanningAgent` learns.

    Values and memories are those at the start of the episode, and are 0 after step H. The lane
    supplies every field, and the compiler eliminates those that the agent does not read.

    Attributes:
        count: t, the number of visits to (h, s, a) including this one, as a float.
        reward: the normalised reward, in [0, 1] unless it has Gaussian noise.
        next_value: the value of the next state s'.
        decided: whether s had a single candidate action at the start of the episode.
        state: s, counted from 0.
        action: a, counted from 0.
        next_state: s', counted from 0.
        memory: the memory of s.
        next_memory: the memory of s'.
        next_memories: the memories of all states of the next step, with a leading axis (S,).
        key: a JAX PRNG key.
        episode: the index of the episode, counted from 0, as an int64.
        round_count: for a `FederatedAgent`, the visits of all clients to (h, s, a) in this round,
            including this one, as a float.
        client_count: for a `FederatedAgent`, those of this episode's client alone.
    """

    count: Array  # type: ignore[assignment]  # shadows `tuple.count`
    reward: Array
    next_value: PyTree
    decided: Array
    state: Array = _OMITTED
    action: Array = _OMITTED
    next_state: Array = _OMITTED
    memory: PyTree = None
    next_memory: PyTree = None
    next_memories: PyTree = None
    key: Array = _OMITTED
    episode: Array = _OMITTED
    round_count: Array = _OMITTED
    client_count: Array = _OMITTED


class Episode(NamedTuple):
    """The trajectory of one episode.

    Attributes:
        states: the state at each step, (H,).
        actions: the action at each step, (H,).
        rewards: the normalised rewards, as in `Visit`, (H,).
        next_states: the state after each step, (H,).
        counts: the number of visits to each (h, s, a) including this one, as floats, (H,).
        regret: the episode's regret, a scalar. It is None in the episode that an agent receives.
    """

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    counts: Array
    regret: Array | None = None


class Agent(PytreeDataclass):
    """The base class of all agents. Subclass one of the interfaces, with no decorator.

    Annotated attributes are the agent's hyperparameters. Numeric ones are traced as floats, so
    that a sweep over them shares one compiled program. Declare one that determines a shape with
    `dataclasses.field(metadata={"static": True})`. Validate them in `__post_init__`.

    Args:
        label: the agent's name in results. Defaults to `name`.
    """

    label: str | None = None

    def __new__(cls, *_: Any, **hyperparameters: Any) -> Self:
        # Unlike the generated `__init__`, this suggests the nearest name for a misspelt keyword.
        for name in hyperparameters:
            valid_names = [*list_hyperparameter_names(cls), "label"]
            validation.validate_choice(f"{cls.__name__} hyperparameter", name, valid_names)
        return super().__new__(cls)

    def __repr__(self) -> str:
        names = [*list_hyperparameter_names(type(self)), "label"]
        values = {name: getattr(self, name) for name in names}
        arguments = [f"{name}={value!r}" for name, value in values.items() if value is not None]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def resolve(self, task: Task, episodes: int) -> Self:
        """Set the hyperparameters that depend on the size of the run. Called once, before tracing.

        Args:
            task: the MDP's properties.
            episodes: K, the number of episodes of the run.

        Returns:
            The agent to run. By default, this one.
        """
        return self

    def exploration(self, episode: Array) -> Scalar | None:
        """Return the probability of a uniformly random action at each step of an episode.

        Args:
            episode: the index of the episode, counted from 0.

        Returns:
            The probability, which the lane clips to [0, 1]. By default None, for no random actions.
        """
        return None


class StepAgent(Agent):
    """A model-free agent that stores one entry per (h, s, a), and updates only those it visits.

    An entry is a float or a short vector, or a NamedTuple or dict of those. The methods receive
    one entry at a time; the lane reads and writes the tables. `start` and `learn` are required.

    A state's *candidates* are its available actions that `threshold` has not eliminated. A state
    with a single candidate is *decided*.
    """

    def start(self, step: Step) -> PyTree:
        """Return the initial entry of every state and action at `step`."""
        raise NotImplementedError(f"{type(self).__name__} must define start(self, step)")

    def learn(self, entry: PyTree, visit: Visit, step: Step) -> PyTree:
        """Update an entry from one visit.

        Args:
            entry: the entry of the visited (h, s, a).
            visit: the observed transition.
            step: the task at step h.

        Returns:
            The updated entry, with the structure and shapes of `entry`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define learn(self, entry, visit, step)"
        )

    def estimate(self, entry: PyTree) -> PyTree:
        """Return the estimate of Q* in `entry`. By default, the entry itself.

        It is a scalar, or an upper and a lower bound, identified by field name or in that order.
        """
        return entry

    def priority(self, entry: PyTree) -> Scalar:
        """Return the scalar score of `entry` for action selection. By default, its estimate.

        The candidate with the highest priority is selected, with ties broken by the run's rule.
        """
        return self.estimate(entry)

    def value(self, best: PyTree, step: Step) -> PyTree:
        """Compute a state's value.

        Args:
            best: the maximum of each part of the estimate over the state's candidates.
            step: the task at the state's step.

        Returns:
            What the previous step receives as `visit.next_value`. By default, `best`.
        """
        return best

    def start_memory(self, step: Step) -> PyTree | None:
        """Return the initial memory of every state at `step`, or None for no per-state memory."""
        return None

    def remember(self, memory: PyTree, value: PyTree, visit: Visit, step: Step) -> PyTree:
        """Update a state's memory from one visit.

        Args:
            memory: the memory of the visited state.
            value: the state's value after this visit.
            visit: the observed transition.
            step: the task at the state's step.

        Returns:
            The updated memory, with the structure and shapes of `memory`.
        """
        return memory

    def learns(self, visit: Visit, step: Step) -> Array | None:
        """Return whether to learn from `visit`, or None to always learn.

        If false, only the visit count changes.
        """
        return None

    def reconsiders(self, entry: PyTree, visit: Visit, step: Step) -> Array | None:
        """Return whether to reselect the state's action after `visit`, or None to always do so.

        `entry` is the one that `learn` has just returned.
        """
        return None

    def threshold(self, value: PyTree) -> Array | None:
        """Return the elimination threshold for a state's `value`, or None to eliminate nothing.

        A candidate whose upper estimate is below the threshold is eliminated permanently.
        """
        return None

    def through_decided(self, reward: Array, next_value: PyTree) -> PyTree | None:
        """Compute the bootstrap value that a decided state passes to the previous step.

        Args:
            reward: the reward received in the decided state.
            next_value: the bootstrap value of the next step.

        Returns:
            A value with the structure of `next_value`, or None to use the state's own value.
        """
        return None

    def quantities(self, entries: PyTree, memories: PyTree) -> Mapping[str, Array]:
        """Compute what `record="quantities"` records.

        Args:
            entries: all entries, with the leading axes (H, S, A).
            memories: all memories, with the leading axes (H, S).

        Returns:
            Arrays by name. A scalar is recorded as a curve, and an array (H, S, A) or (H, S) as a
            final table.
        """
        return {}


class EpisodeAgent(Agent):
    """A general agent, whose state is any pytree and is updated after each episode.

    `init`, `act` and `update` are required.
    """

    def init(self, task: Task, key: Array) -> PyTree:
        """Return the agent's initial state for `task`. `key` is a JAX PRNG key."""
        raise NotImplementedError(f"{type(self).__name__} must define init(self, task, key)")

    def act(self, state: PyTree, h: Array, s: Array) -> Array:
        """Select an action.

        Args:
            state: the agent's state.
            h: the step, counted from 0.
            s: the MDP's state, counted from 0.

        Returns:
            An integer action, or float scores (A,). From scores, the lane selects the best
            available action, with ties broken by the run's rule.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(self, state, h, s)")

    def update(self, state: PyTree, episode: Episode, task: Task, key: Array) -> PyTree:
        """Update the agent's state from one episode.

        Args:
            state: the agent's state during the episode.
            episode: the observed trajectory.
            task: the MDP's properties.
            key: a JAX PRNG key.

        Returns:
            The updated state, with the structure, shapes and dtypes of `state`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, state, episode, task, key)"
        )

    def tables(self, state: PyTree) -> Mapping[str, Array]:
        """Return the arrays (H, S, A) of `state` that probes read, such as "upper" and "lower"."""
        return {}

    def quantities(self, state: PyTree) -> Mapping[str, Array]:
        """Return the arrays that `record="quantities"` records from `state`, by name.

        A scalar is recorded as a curve, and an array (H, S, A) or (H, S) as a final table.
        """
        return {}


def as_float64(tree: PyTree) -> PyTree:
    """Convert every leaf of `tree` to a float64 array."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float64), tree)


def list_hyperparameter_names(cls: type[Agent]) -> list[str]:
    """Return the hyperparameters that `cls` declares, followed by the inherited ones."""
    field_names = {field.name for field in dataclasses.fields(cls)} - {"label"}
    declared_names = (name for base in cls.__mro__ for name in get_own_annotations(base))
    return [name for name in dict.fromkeys(declared_names) if name in field_names]
