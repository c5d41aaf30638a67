"""The paper's agents in conventional JAX: nested scans under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import Workload


def make_textbook_workload(agent, mdp, episodes, seeds, device):
    """Return a compiled workload that runs `seeds` lanes on `device`."""

    def run_seeds():
        with jax.enable_x64(True), jax.default_device(device):
            arrays = np.array(mdp.rewards), np.log(mdp.transitions)
            return np.asarray(_run_seed(agent.name, episodes, agent.c, *arrays, jnp.arange(seeds)))

    run_seeds()
    return Workload(run_seeds, episodes * mdp.horizon * seeds)


@partial(jax.jit, static_argnums=(0, 1))
@partial(jax.vmap, in_axes=(None, None, None, None, None, 0))
def _run_seed(name, episodes, c, rewards, logits, seed):
    H, S, A = rewards.shape

    def run_episode(tables, key):
        def step_environment(carry, h):
            s, key = carry
            upper, lower, candidates, _ = (table[h, s] for table in tables)
            score = upper if name == "ucb-hoeffding" else upper - lower
            a = jnp.argmax(jnp.where(candidates, score, -jnp.inf))
            key, subkey = jax.random.split(key)
            return (jax.random.categorical(subkey, logits[h, s, a]), key), (s, a)

        def update_tables(carry, visit):
            (upper, lower, candidates, visits), (next_upper, next_lower) = carry
            h, s, a = visit
            t, r = visits[h, s, a] + 1, rewards[h, s, a]
            eta, bonus = (H + 1) / (H + t), c * jnp.sqrt(H**3 / t)
            skip = name.endswith("amb") & (candidates[h, s].sum() == 1)
            value = (
                jnp.where(
                    skip, r + next_upper, jnp.minimum(H, get_candidate_max(upper, candidates, h, s))
                ),
                jnp.where(
                    skip, r + next_lower, jnp.maximum(0, get_candidate_max(lower, candidates, h, s))
                ),
            )
            u = (1 - eta) * upper[h, s, a] + eta * (r + next_upper + bonus)
            low = (1 - eta) * lower[h, s, a] + eta * (r + next_lower - bonus)
            if name == "amb":
                u, low = jnp.minimum(u, H), jnp.maximum(low, 0)
            upper = upper.at[h, s, a].set(jnp.where(skip, upper[h, s, a], u))
            if name != "ucb-hoeffding":
                lower = lower.at[h, s, a].set(jnp.where(skip, lower[h, s, a], low))
                keep = upper[h, s] >= jnp.maximum(0, get_candidate_max(lower, candidates, h, s))
                candidates = candidates.at[h, s].set(candidates[h, s] & keep)
            return ((upper, lower, candidates, visits.at[h, s, a].set(t)), value), None

        key, subkey = jax.random.split(key)
        _, path = lax.scan(
            step_environment, (jax.random.randint(subkey, (), 0, S), key), jnp.arange(H)
        )
        return lax.scan(update_tables, (tables, (0.0, 0.0)), (jnp.arange(H), *path), reverse=True)[
            0
        ][0]

    def get_candidate_max(table, candidates, h, s):
        return jnp.where(candidates[h, s], table[h, s], -jnp.inf).max()

    zeros, key = jnp.zeros((H, S, A)), jax.random.key(seed)
    tables = (zeros + H, zeros, zeros == 0, zeros)
    tables = lax.fori_loop(
        0, episodes, lambda k, carry: run_episode(carry, jax.random.fold_in(key, k)), tables
    )
    return tables[3]  # the visit counts
