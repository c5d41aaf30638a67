"""The additional agents on one core, beside UCB-Hoeffding and plain Numba loops."""

import functools

import numpy as np

import qgap_jax as qg
from benchmarks.numba_additional_agents import get_loop
from benchmarks.timing import (
    Workload,
    make_run_workload,
    measure_ns_per_step,
    print_header,
    print_row,
)

SHAPES = [(2, 3, 3), (5, 5, 5), (10, 15, 10)]
AGENTS = [
    qg.UCB2(),
    qg.UCBAdvantage(),
    qg.QEarlySettled(),
    qg.RandQL(),
    qg.StagedRandQL(),
    qg.UCBMomentum(),
    qg.MVP(),
    qg.RLSVI(),
]
DEFAULT_STEP_COUNT = 2 * 10**6  # per seed


def benchmark_additional_agents():
    """Nanoseconds per step with 10 seeds. The RandQLs have 10 members, and MVP has K = 1e6."""
    print_header(
        "Agent", "(H, S, A)", "qgap_jax", "UCB-H", "Numba", "Time / UCB-H", "Speedup over Numba"
    )
    for agent in AGENTS:
        for shape in SHAPES:
            agent_ns, hoeffding_ns, numba_ns = _measure_agent(agent, qg.random_mdp(*shape))
            ratios = agent_ns / hoeffding_ns, numba_ns / agent_ns
            print_row(agent.name, shape, agent_ns, hoeffding_ns, numba_ns, *ratios)


def _choose_episode_count(agent, mdp):
    """Agents with expensive steps get fewer of them."""
    if agent.name == "mvp":
        return 10**6
    step_counts = {"randql": 10**5, "staged-randql": 10**5, "rlsvi": 10**7 // mdp.rewards[0].size}
    return step_counts.get(agent.name, DEFAULT_STEP_COUNT) // mdp.horizon


def _measure_agent(agent, mdp):
    """Return the nanoseconds per step of the agent, of UCB-Hoeffding and of the Numba loop."""
    episodes = _choose_episode_count(agent, mdp)
    run_loop = functools.partial(
        get_loop(agent), np.array(mdp.rewards), mdp.transitions.cumsum(axis=-1), seed=0
    )
    run_loop(1)  # compiles
    return measure_ns_per_step(
        make_run_workload(agent, mdp, episodes),
        make_run_workload(qg.UCBHoeffding(), mdp, DEFAULT_STEP_COUNT // mdp.horizon),
        Workload(lambda: run_loop(episodes), episodes * mdp.horizon),
    )
