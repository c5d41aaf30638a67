"""`Lane`: the lane program, with access to its compiled kernel."""

import jax
import jax.numpy as jnp
from jax import Array

from qgap_jax.lane.lane import LaneProgram
from qgap_jax.lane.state import LaneState
from qgap_jax.runner import episode_loop
from qgap_jax.utils import jax_compat, validation


@jax.tree_util.register_pytree_node_class
class Lane(LaneProgram):
    """An agent on an MDP, as pure functions for your own `jit`, `vmap` and `scan`.

    A lane computes exactly the same episodes as `run`. It is a pytree whose leaves are the agent's
    numeric hyperparameters and the MDP's tables. It requires float64, so call its methods inside
    `with jax.enable_x64(True)`.

    Args:
        agent: a `StepAgent`, `FederatedAgent`, `PlanningAgent`, `LinearAgent` or `EpisodeAgent`.
        mdp: the MDP, with any number of instances. `init` selects one. It may be traced.
        regret: the definition of regret: "gaps", "policy" or "realised".
        record: what `records` returns in addition to regret, as for `run`.
        episodes: the total number of episodes K. Required only if a hyperparameter depends on it,
            such as `failure_probability`.
        ties: the rule that breaks ties between actions: "random" or "first".

    Raises:
        TypeError: if the agent requires `episodes` and it is None.
    """

    def run_episodes(self, state: LaneState, episode_count: int | Array) -> LaneState:
        """Return the state after `episode_count` calls of `episode`.

        It calls the compiled kernel of `run`, also under `jit`, `vmap`, `scan` and `shard_map`. All
        lanes of a `vmap` form one call, which uses all cores or, for many lanes in a program on a
        GPU, all GPUs. An `EpisodeAgent`, and any derivative, is computed in plain JAX.

        Args:
            state: the result of `init`, `episode` or `run_episodes`.
            episode_count: the number of episodes to add. May be traced, except under `jax.grad`.

        Returns:
            The next state. If the kernel is given an instance or an action of the policy that is
            out of range, the lane does not advance, and `tally.faults` becomes nonzero.

        Raises:
            RuntimeError: if float64 is disabled.
            TypeError: if `state` does not have the structure, shapes and dtypes of this lane's.
        """
        lane = self.prepare_parameters(state, episode_count)
        state = jax_compat.cast_varying_like(state, lane.environment)
        if not isinstance(episode_count, jax_compat.Tracer):
            episode_count = validation.validate_integer("episode_count", episode_count, minimum=0)
        elif episode_count.ndim or not jnp.issubdtype(episode_count.dtype, jnp.integer):
            raise TypeError(f"episode_count must be an integer scalar, not {episode_count.aval}.")
        if type(self) is not Lane:  # the kernel would ignore the methods of a subclass
            return episode_loop.loop_episodes(lane, state, episode_count)
        return episode_loop.run_episodes(lane, state, episode_count)
