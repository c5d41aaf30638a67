"""`Lane` under a user's `jit(vmap(...))`, against `run`."""

import jax
import jax.numpy as jnp

import qgap_jax as qg
from benchmarks.timing import (
    Workload,
    make_run_workload,
    measure_min_seconds,
    measure_ns_per_step,
    print_header,
    print_row,
)
from qgap_jax.runner.episode_loop import loop_episodes
from qgap_jax.utils import devices

_AGENTS = qg.UCBHoeffding(), qg.RefinedAMB()
_CPU_CASES = [  # (H, S, A), the number of lanes, and the steps of all lanes in one call
    ((5, 5, 5), 10, 10**6),
    ((5, 5, 5), 1000, 10**6),
    ((10, 15, 10), 10, 3 * 10**7),
    ((8, 30, 4), 1000, 3 * 10**7),
]
_GPU_CASES = [
    ((5, 5, 5), 10, 10**7),
    ((5, 5, 5), 1000, 10**9),
    ((5, 5, 5), 16_384, 2 * 10**10),
    ((10, 15, 10), 4096, 4 * 10**9),
]
_TRACED_CASES = [  # (H, S, A), and the numbers of MDPs, seeds and episodes
    ((5, 5, 5), 100, 10, 2000),
    ((3, 4, 3), 10_000, 1, 300),
    ((8, 30, 4), 50, 4, 10_000),
]


def benchmark_lane_under_jit():
    """Nanoseconds per step under a user's `jit(vmap(...))`, and through `run`, on all cores.

    "subclass" is `run_episodes` of a user-defined agent, which is verified against plain JAX.
    """
    columns = "run", "run_episodes", "Ratio", "subclass", "Ratio", "scan of episode"
    print_header("(H, S, A)", "Agent", "Lanes", "Steps", *columns)
    for shape, lane_count, step_count in _CPU_CASES:
        mdp = qg.random_mdp(*shape)
        episodes = step_count // (lane_count * mdp.horizon)
        for agent in _AGENTS:
            lane = qg.Lane(agent, mdp, ties="first")
            user_lane = qg.Lane(type("UserAgent", (type(agent),), {})(), mdp, ties="first")
            run_ns, kernel_ns, user_ns, scan_ns = measure_ns_per_step(
                make_run_workload(agent, mdp, episodes, lane_count, workers=None),
                make_jit_workload(lane, episodes, lane_count),
                make_jit_workload(user_lane, episodes, lane_count),
                make_jit_workload(lane, 10**5 // lane_count, lane_count, loop=loop_episodes),
                repeats=5,
            )
            cells = run_ns, kernel_ns, kernel_ns / run_ns, user_ns, user_ns / run_ns, scan_ns
            print_row(shape, agent.name, f"{lane_count:,}", f"{step_count:,}", *cells)


def benchmark_lane_on_gpu():
    """Milliseconds of one call of `run(device="gpu")`, and of `run_episodes` under `jit` there."""
    if not devices.list_gpus():
        print("\nSkipped: JAX finds no GPU.")
        return
    print(f"\n{devices.get_device(gpu=True).device_kind}")
    print_header("(H, S, A)", "Agent", "Lanes", "Steps", "run", "run_episodes", "Ratio")
    for shape, lane_count, step_count in _GPU_CASES:
        mdp = qg.random_mdp(*shape)
        episodes = step_count // (lane_count * mdp.horizon)
        for agent in _AGENTS:
            lane = qg.Lane(agent, mdp, ties="first")
            workloads = (
                make_run_workload(agent, mdp, episodes, lane_count, workers=None, device="gpu"),
                make_jit_workload(lane, episodes, lane_count, gpu=True),
            )
            run_ms, kernel_ms = 1e3 * measure_min_seconds([x.function for x in workloads], 2)
            cells = f"{lane_count:,}", f"{step_count:,}", run_ms, kernel_ms, kernel_ms / run_ms
            print_row(shape, agent.name, *cells)


def benchmark_traced_mdps():
    """Milliseconds to draw MDPs, run UCB-Hoeffding's seeds on each, and take percentiles."""
    print_header("(H, S, A)", "MDPs", "Seeds", "Episodes", "run", "jit(vmap(...))", "Ratio")
    for shape, *counts in _TRACED_CASES:
        functions = _make_sampling_functions(shape, *counts)
        run_ms, traced_ms = 1e3 * measure_min_seconds(functions, repeats=4)  # the first compiles
        print_row(shape, *(f"{count:,}" for count in counts), run_ms, traced_ms, traced_ms / run_ms)


def _make_sampling_functions(shape, mdp_count, seed_count, episodes):
    """Return a function that uses `run` on the instances of one MDP, and a traced equivalent."""
    agent = qg.UCBHoeffding()

    def call_run():
        mdp = qg.random_mdp(*shape, instances=mdp_count)
        result = qg.run(agent, mdp, episodes, seed_count, device="cpu", progress=False)
        return result.regret.isel(episode=-1).quantile([0.1, 0.5, 0.9], "seed")

    @jax.jit
    @jax.vmap
    def compute_percentiles(mdp_seed):
        lane = qg.Lane(agent, qg.random_mdp(*shape, seed=mdp_seed))

        def compute_regret(seed):
            return lane.records(lane.run_episodes(lane.init(seed), episodes))["regret"]

        regret = jax.vmap(compute_regret)(jnp.arange(seed_count))
        return jnp.percentile(regret, jnp.array([10, 50, 90]))

    def call_traced():
        with jax.enable_x64(True), jax.default_device(devices.get_cpu_device()):
            return compute_percentiles(jnp.arange(mdp_count)).block_until_ready()

    return call_run, call_traced


def make_jit_workload(lane, episodes, seeds, gpu=False, loop=qg.Lane.run_episodes):
    """Return a workload that runs `loop` for each seed, under `jit(vmap(...))`."""

    @jax.jit
    @jax.vmap
    def count_visits(seed):
        return loop(lane, lane.init(seed), episodes).visits

    def run_seeds():
        with jax.enable_x64(True), jax.default_device(devices.get_device(gpu)):
            count_visits(jnp.arange(seeds)).block_until_ready()

    run_seeds()  # compiles
    return Workload(run_seeds, episodes * lane.task.horizon * seeds)
