"""Nanoseconds per step on one core, through `run`, beside compiled loops."""

import functools

import jax
import numpy as np
import optax

import qgap_jax as qg
from benchmarks.numba_paper_agents import run_plain_loop, run_tuned_loop
from benchmarks.textbook import make_textbook_workload
from benchmarks.timing import (
    PAPER_AGENTS,
    compute_geometric_mean,
    make_numba_workload,
    make_run_workload,
    measure_min_seconds,
    measure_ns_per_step,
    print_header,
    print_row,
)

# The paper's (H, S, A), each with the paper's K, capped at a million.
EPISODES_BY_SHAPE = {(2, 3, 3): 100_000, (5, 5, 5): 600_000, (7, 8, 6): 10**6, (10, 15, 10): 10**6}


def benchmark_paper_agents():
    """The paper's four agents at its four scales, with 10 seeds."""
    print_header(
        "(H, S, A)", "Agent", "qgap_jax", "tuned", "plain", "textbook", "x tuned", "x plain"
    )
    speedups = []
    for shape, episodes in EPISODES_BY_SHAPE.items():
        mdp = qg.random_mdp(*shape)
        for agent in PAPER_AGENTS:
            run_ns, tuned_ns, plain_ns, textbook_ns = measure_ns_per_step(
                make_run_workload(agent, mdp, episodes),
                make_numba_workload(run_tuned_loop, agent, mdp, episodes, seeds=2),
                make_numba_workload(run_plain_loop, agent, mdp, episodes),
                make_textbook_workload(agent, mdp, 2000, 10, jax.devices("cpu")[0]),
                repeats=_choose_repeat_count(episodes),
            )
            speedups.append((tuned_ns / run_ns, plain_ns / run_ns))
            print_row(shape, agent.name, run_ns, tuned_ns, plain_ns, textbook_ns, *speedups[-1])
    empty_cells = [""] * 5
    print_row("geometric mean", *empty_cells, *compute_geometric_mean(speedups))
    print_row("minimum", *empty_cells, *np.min(speedups, axis=0))


def benchmark_other_mdps():
    """The speedup over `tuned` on random MDPs whose shapes the kernel was not tuned to."""
    print_header("(H, S, A)", *(agent.name for agent in PAPER_AGENTS))
    rows = []
    for shape in [(3, 6, 2), (4, 4, 7), (6, 12, 4), (9, 5, 3), (12, 25, 5), (8, 40, 12)]:
        mdp = qg.random_mdp(*shape, seed=1)
        episodes = 2 * 10**6 // mdp.horizon
        speedups = []
        for agent in PAPER_AGENTS:
            run_ns, tuned_ns = measure_ns_per_step(
                make_run_workload(agent, mdp, episodes),
                make_numba_workload(run_tuned_loop, agent, mdp, episodes, seeds=2),
            )
            speedups.append(tuned_ns / run_ns)
        rows.append(speedups)
        print_row(shape, *speedups)
    print_row("geometric mean", *compute_geometric_mean(rows))


def benchmark_core_count():
    """The paper's four agents in one run, on one core and on two."""
    print_header("(H, S, A)", "One core, s", "Two cores, s", "Speedup")
    for shape in [(5, 5, 5), (10, 15, 10)]:
        mdp = qg.random_mdp(*shape)
        workloads = [make_run_workload(PAPER_AGENTS, mdp, 10**6, workers=n) for n in (1, 2)]
        one_core, two_cores = measure_min_seconds([workload.function for workload in workloads])
        print_row(shape, one_core, two_cores, one_core / two_cores)


def benchmark_shapes():
    """UCB-Hoeffding and Refined AMB with other shapes, lane counts and step sizes."""
    print_header("Change to (5, 5, 5) with 10 seeds", "UCB-H", "plain", "Refined AMB", "plain")
    for name, shape, seeds, hyperparameters in _list_shape_cases():
        mdp = qg.random_mdp(*shape)
        lane_count = seeds * mdp.instances
        episodes = max(1000, 3 * 10**7 // (max(lane_count, 3) * mdp.horizon))
        numba_seeds = max(1, lane_count // 10)
        cells = []
        for agent in (qg.UCBHoeffding(**hyperparameters), qg.RefinedAMB(**hyperparameters)):
            cells.extend(
                measure_ns_per_step(
                    make_run_workload(agent, mdp, episodes, seeds),
                    make_numba_workload(run_plain_loop, agent, mdp, episodes, numba_seeds),
                )
            )
        print_row(name, *cells)


def benchmark_regret_definitions():
    """The time with each other definition of regret, relative to the default."""
    print_header("(H, S, A)", "UCB-H, policy", "realised", "Refined AMB, policy", "realised")
    for shape in EPISODES_BY_SHAPE:
        mdp = qg.random_mdp(*shape)
        ratios = []
        for agent in (qg.UCBHoeffding(), qg.RefinedAMB()):
            workloads = [
                make_run_workload(agent, mdp, 10**6 // mdp.horizon, regret=definition)
                for definition in ("gaps", "policy", "realised")
            ]
            gaps_ns, policy_ns, realised_ns = measure_ns_per_step(*workloads)
            ratios += [policy_ns / gaps_ns, realised_ns / gaps_ns]
        print_row(shape, *ratios)


def benchmark_optional_features():
    """Nanoseconds per step of UCB-Hoeffding, and the relative time with noise or another curve."""
    print_header("(H, S, A)", "K", "Default", "Bernoulli", "Gaussian", "suboptimality")
    for shape, episodes in [((5, 5, 5), 600_000), ((10, 15, 10), 500_000), ((6, 100, 4), 500_000)]:
        mdp = qg.random_mdp(*shape)
        make_workload = functools.partial(make_run_workload, qg.UCBHoeffding(), episodes=episodes)
        default_ns, *other_ns = measure_ns_per_step(
            make_workload(mdp),
            make_workload(mdp.with_noise("bernoulli")),
            make_workload(mdp.with_noise("gaussian")),
            make_workload(mdp, record="suboptimality"),
        )
        print_row(shape, f"{episodes:,}", default_ns, *(ns / default_ns for ns in other_ns))


def benchmark_tie_rules():
    """The time with the default tie rule, "random", relative to "first"."""
    agents = [*PAPER_AGENTS, qg.UCBVI(), qg.StrongEuler()]
    print_header("(H, S, A)", *(agent.name for agent in agents))
    rows = []
    for shape in EPISODES_BY_SHAPE:
        mdp = qg.random_mdp(*shape)
        ratios = []
        for agent in agents:
            cost_per_step = 1 if agent in PAPER_AGENTS else mdp.states**2 * mdp.actions
            episodes = 10**6 // cost_per_step // mdp.horizon
            first_ns, random_ns = measure_ns_per_step(
                make_run_workload(agent, mdp, episodes, ties="first"),
                make_run_workload(agent, mdp, episodes, ties="random"),
                repeats=7,
            )
            ratios.append(random_ns / first_ns)
        print_row(shape, *ratios)
        rows.append(ratios)
    print_row("geometric mean", *compute_geometric_mean(rows))


def benchmark_baselines():
    """Each baseline, and for the model-based ones a plain Numba loop of the same algorithm."""
    from experiments.my_agent import CountBonus

    mdps = [qg.random_mdp(*shape) for shape in [(2, 3, 3), (5, 5, 5), (10, 15, 10)]]
    print_header("Agent", *(str(mdp.shape) for mdp in mdps))
    model_free_agents = [
        qg.UCBHoeffding(),
        CountBonus(),
        qg.EpsilonGreedy(),
        qg.UCBBernstein(),
        qg.UCBMomentum(),
    ]
    columns = []
    for mdp in mdps:
        episodes = 10**6 // mdp.horizon
        workloads = [make_run_workload(agent, mdp, episodes) for agent in model_free_agents]
        columns.append(measure_ns_per_step(*workloads))
    for agent, cells in zip(model_free_agents, np.transpose(columns), strict=True):
        print_row(agent.name, *cells)


def _choose_repeat_count(episodes):
    """Short runs are noisier, so they are repeated more often."""
    return 9 if episodes < 500_000 else 3


def _list_shape_cases():
    """Return (name, arguments of `random_mdp`, seeds, hyperparameters) for each row."""
    schedule = optax.exponential_decay(1.0, 1000, 0.5, end_value=1e-3)
    return [
        ("1 seed", (5, 5, 5), 1, {}),
        *[(f"{n:,} seeds", (5, 5, 5), n, {}) for n in (10, 1000, 10_000)],
        *[(f"{n:,} instances", (5, 5, 5, n), 1, {}) for n in (10, 1000, 10_000)],
        *[(f"A = {n}", (5, 5, n), 10, {}) for n in (2, 50)],
        *[(f"S = {n}", (5, n, 5), 10, {}) for n in (2, 50, 500)],
        *[(f"H = {n}", (n, 5, 5), 10, {}) for n in (1, 100)],
        ("an optax schedule", (5, 5, 5), 10, {"step_size": schedule}),
        ("step size t^-0.8", (5, 5, 5), 10, {"step_size": lambda n: (n + 1.0) ** -0.8}),
    ]
