"""The model-based agents on a CPU, against a hand-written C loop and plain Numba loops."""

import functools

import numpy as np

import qgap_jax as qg
from benchmarks import handwritten_ucbvi, numba_baselines
from benchmarks.timing import (
    Workload,
    make_run_workload,
    measure_ns_per_step,
    print_header,
    print_row,
)

_SEED_COUNT = 10
_PAPER_SHAPES = [(2, 3, 3), (5, 5, 5), (10, 15, 10)]
_OTHER_SHAPES = [(20, 6, 2), (4, 9, 7), (6, 40, 3), (5, 150, 4)]


def benchmark_ucbvi():
    """Nanoseconds per step of UCBVI with 10 seeds, and of a C loop that makes the same visits."""
    print_header("(H, S, A)", "qgap_jax", "C", "x C")
    for shape in _PAPER_SHAPES + _OTHER_SHAPES:
        mdp = qg.random_mdp(*shape)
        episodes = _choose_episode_count(mdp, term_count=2 * 10**8)
        run_loop = handwritten_ucbvi.compile_cpu_loop(qg.Lane(qg.UCBVI(), mdp).environment, shape)
        workload = make_run_workload(qg.UCBVI(), mdp, episodes, _SEED_COUNT)
        run_baseline = functools.partial(run_loop, episodes, _SEED_COUNT)
        np.testing.assert_array_equal(workload.function().visits[0, 0], run_baseline())
        run_ns, c_ns = measure_ns_per_step(workload, Workload(run_baseline, workload.step_count))
        print_row(shape, run_ns, c_ns, c_ns / run_ns)


def benchmark_planning_agents():
    """Nanoseconds per step with 10 seeds, and of a plain Numba loop of the same algorithm."""
    agents = {
        "ucbvi": (qg.UCBVI(), numba_baselines.UCBVI_HOEFFDING),
        "ucbvi(bonus=bernstein)": (qg.UCBVI(bonus="bernstein"), numba_baselines.UCBVI_BERNSTEIN),
        # With c = 1 it tries few actions at first, and the Numba loop skips the others.
        "strong-euler(c=0.01)": (qg.StrongEuler(c=0.01), numba_baselines.STRONG_EULER),
        "psrl": (qg.PSRL(), numba_baselines.PSRL),
    }
    print_header("Agent", *map(str, _PAPER_SHAPES))
    for name, (agent, agent_id) in agents.items():
        times = [_measure_agent(agent, agent_id, qg.random_mdp(*shape)) for shape in _PAPER_SHAPES]
        print_row(name, *(f"{run_ns:,.0f} (Numba {numba_ns:,.0f})" for run_ns, numba_ns in times))


def _choose_episode_count(mdp, term_count):
    """Return the episodes in which one lane sums about `term_count` terms."""
    overhead_count = 100 * mdp.horizon  # the cost of the rollout and the update, in terms
    return term_count // (mdp.transitions.size + overhead_count)


def _measure_agent(agent, agent_id, mdp):
    """Return the nanoseconds per step of `run` and of the Numba loop."""
    if agent.name == "psrl":
        episodes = _choose_episode_count(mdp, term_count=2 * 10**6)
    else:  # enough to visit most state-action pairs, since the Numba loop skips the others
        episodes = max(_choose_episode_count(mdp, term_count=3 * 10**7), 10_000)
    run_loop = functools.partial(
        numba_baselines.run_model_based_loop,
        agent_id,
        np.array(mdp.rewards),
        mdp.transitions.cumsum(axis=-1),
        seed=0,
        euler_c=getattr(agent, "c", 1.0),
    )
    run_loop(1)  # compiles
    return measure_ns_per_step(
        make_run_workload(agent, mdp, episodes, _SEED_COUNT),
        Workload(lambda: run_loop(episodes), episodes * mdp.horizon),
    )
