"""A kernel that differs from plain JAX never reaches a result."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL_BONUS_AGENTS, get_small_mdp, run_on_cpu

import qgap_jax as qg
from experiments.momentum_grid_agents import GreedyUCBVI
from qgap_jax.backends import xla_workarounds
from qgap_jax.backends.verification import Verifier
from qgap_jax.compiler.rules.registry import RULES
from qgap_jax.runner import executable_cache


@pytest.fixture(autouse=True)
def reset_cache(monkeypatch):
    """Empty the executable cache, as in a new process. Return a function that does so again."""

    def reset():
        monkeypatch.setattr(executable_cache, "_cache", executable_cache.ExecutableCache())

    reset()
    return reset


@pytest.fixture
def miscompile_floor(monkeypatch):
    return lambda: monkeypatch.setitem(RULES, "floor", RULES["ceil"])


class WrongFromTheStart(qg.UCBHoeffding):
    def bonus(self, t, step):
        return super().bonus(t, step) + jnp.floor(0.5 / t)


class WrongOnceDecided(qg.ULCBHoeffding):
    def learn(self, entry, visit, step):
        is_late = visit.decided & (visit.count > 300)
        error = jnp.where(is_late, jnp.floor(0.5 / visit.count), 0)
        return super().learn(entry, visit._replace(reward=visit.reward + error), step)


def assert_same_run(result, built_in_agent):
    expected = run_on_cpu(
        built_in_agent, get_small_mdp(), result.episode[-1].item(), 3, record="tables"
    )
    np.testing.assert_array_equal(result.regret, expected.regret)
    np.testing.assert_array_equal(result.upper, expected.upper)


@pytest.mark.parametrize(("device", "backend"), [("cpu", "cpu-xla"), ("gpu", "portable")])
@pytest.mark.extended
def test_miscompiled_kernel_is_replaced_at_first_use(device, backend, miscompile_floor, fake_gpus):
    miscompile_floor()
    with pytest.warns(match=f"'{backend}': its kernel and plain JAX .* in episodes 1 to"):
        result = run_on_cpu(
            WrongFromTheStart(), get_small_mdp(), 400, 3, record="tables", device=device
        )
    assert result.attrs["backend"] == backend
    assert_same_run(result, qg.UCBHoeffding())


@pytest.mark.extended
def test_late_mismatch_discards_the_kernels_lanes_once(
    miscompile_floor, reset_cache, tmp_path, episode_counts
):
    def run_until(episodes):
        agent = WrongOnceDecided(c=0.2)
        return run_on_cpu(agent, get_small_mdp(), episodes, 3, record="tables", checkpoint=tmp_path)

    miscompile_floor()
    assert run_until(200).attrs["backend"] == "cpu-kernel"
    with pytest.warns(match="'cpu-xla': .* in episodes 3,835 to 4,000"):
        run_until(4000)
    assert sum(episode_counts) == 3 * (200 + 4000)

    reset_cache()  # a new process reads the mismatch from the checkpoint
    with pytest.warns(match="'cpu-xla': .* in episodes 3,835 to 4,000"):
        result = run_until(5000)
    assert sum(episode_counts) == 3 * (200 + 5000)
    assert_same_run(result, SMALL_BONUS_AGENTS[1])


@pytest.mark.extended
def test_incorrect_xla_rewrite_falls_back_to_portable_backend(monkeypatch, reset_cache):
    expected = run_on_cpu(GreedyUCBVI(), get_small_mdp(), 50, 2)
    reset_cache()
    rewrite_original = xla_workarounds.rewrite_equation

    def omit_square_root(equation, inputs):
        return (
            inputs[0] if equation.primitive.name == "sqrt" else rewrite_original(equation, inputs)
        )

    monkeypatch.setattr(xla_workarounds, "rewrite_equation", omit_square_root)
    with pytest.warns(match="'portable': its kernel and plain JAX"):
        np.testing.assert_array_equal(
            run_on_cpu(GreedyUCBVI(), get_small_mdp(), 50, 2).visits, expected.visits
        )


def test_only_user_code_is_verified(monkeypatch):
    episode_ranges = []
    monkeypatch.setattr(Verifier, "find_mismatch", lambda *args: episode_ranges.append(args[-2:]))
    run_on_cpu(SMALL_BONUS_AGENTS[0], get_small_mdp(), 20_000, 1, record="violations")
    assert not episode_ranges
    run_on_cpu(qg.UCBHoeffding(step_size=lambda t: 1 / (t + 1)), get_small_mdp(), 20_000, 1)
    assert (
        episode_ranges[0] == (0, 166)
        and episode_ranges[-1] == (20_000 - 166, 20_000)
        and len(episode_ranges) > 2
    )
