"""The interface of federated agents, `FederatedAgent`."""

import dataclasses

from jax import Array

from qgap_jax.agents.base import PyTree, Step, StepAgent, Visit
from qgap_jax.utils import validation

MAX_CLIENTS = 2048  # the maximum size of an array that the compiler unrolls

# The methods of `StepAgent` that would change the policy during a round, or store a second memory.
UNSUPPORTED_METHODS = (
    "exploration",
    "learns",
    "reconsiders",
    "threshold",
    "through_decided",
    "start_memory",
    "remember",
)


class FederatedAgent(StepAgent):
    """A model-free server, and M clients that follow its policy on copies of one MDP.

    Episode k belongs to client k mod M. The server's entries, values and policy are constant during
    a *round*, in which `learn` adds the clients' visits to one *message* for each state. A round
    can end only after every M-th episode, so the run equals that of M parallel clients. The server
    then calls `aggregate` for each visited state, and recomputes that state's value and action.

    A message has the same forms as an entry. `start`, `start_message`, `learn`, `ends_round` and
    `aggregate` are required. Of the other methods of `StepAgent`, it may define `estimate`,
    `priority`, `value` and `quantities`.

    Args:
        clients: M, at most 2,048.
    """

    clients: int = dataclasses.field(default=10, metadata={"static": True})

    def __post_init__(self) -> None:
        clients = validation.validate_integer("clients", self.clients, maximum=MAX_CLIENTS)
        object.__setattr__(self, "clients", clients)

    def start_message(self, step: Step) -> PyTree:
        """Return the message of a state at `step` that has not been visited in this round."""
        raise NotImplementedError(f"{type(self).__name__} must define start_message(self, step)")

    def learn(self, message: PyTree, visit: Visit, step: Step) -> PyTree:
        """Add one client's visit to a message.

        Args:
            message: the message of the visited state, which all clients share.
            visit: the observed transition. Its `count` includes the visits of all clients, also in
                this round, and its `next_value` is the server's.
            step: the task at step h.

        Returns:
            The updated message, with the structure and shapes of `message`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define learn(self, message, visit, step)"
        )

    def ends_round(self, message: PyTree, visit: Visit, step: Step) -> Array:
        """Return whether `visit` ends the round, as soon as all clients have equal episode counts.

        `message` is the one that `learn` has just returned.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define ends_round(self, message, visit, step)"
        )

    def aggregate(
        self, entry: PyTree, message: PyTree, count: Array, round_count: Array, step: Step
    ) -> PyTree:
        """Update the entry of the action that the clients took in a state, at the end of a round.

        Args:
            entry: the server's entry of that (h, s, a).
            message: the state's message.
            count: the number of visits to (h, s, a), including this round's, as a float.
            round_count: the number of those in this round, at least 1, as a float.
            step: the task at step h.

        Returns:
            The updated entry, with the structure and shapes of `entry`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define "
            "aggregate(self, entry, message, count, round_count, step)"
        )
