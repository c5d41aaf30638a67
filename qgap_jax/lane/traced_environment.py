"""Builds the tables of a traced MDP on the host, with shapes that are known while tracing."""

import numpy as np

from qgap_jax.lane.environment import Environment, build_environment
from qgap_jax.mdp.model import MDP
from qgap_jax.mdp.solution import solve_instances
from qgap_jax.mdp.traced import TracedMDP
from qgap_jax.utils import resources


def build_traced_environment(
    traced_mdp: TracedMDP, regret: str, records_suboptimality: bool
) -> Environment:
    """Return the traced tables of `Lane`. Their values are those of `build_environment`."""
    template = traced_mdp.template

    def pad_columns(table: np.ndarray) -> np.ndarray:
        padding = template.successors.shape[-1] - table.shape[-1]
        return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, padding)]) if padding else table

    def build_padded_environment(mdp: MDP) -> Environment:
        thread_count = resources.count_cores()
        solution = solve_instances(mdp, thread_count)
        environment = build_environment(
            mdp,
            solution,
            regret,
            has_probes=True,
            thread_count=thread_count,
            records_suboptimality=records_suboptimality,
        )
        # An MDP stores no transitions of probability 0, so its rows may be shorter than expected.
        environment = environment._replace(alias_table=pad_columns(environment.alias_table))
        if environment.probability is None:
            return environment
        if template.dense:
            layer_count = mdp.probabilities.shape[1]
            probability = mdp.transitions[:, :layer_count]
            return environment._replace(probability=probability, successor=None)
        return environment._replace(
            probability=pad_columns(mdp.probabilities), successor=pad_columns(mdp.successors)
        )

    return traced_mdp.compute_on_host(build_padded_environment)
