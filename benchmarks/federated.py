"""The cost of federated Q-learning, relative to UCB-Hoeffding."""

import qgap_jax as qg
from benchmarks.timing import make_run_workload, measure_ns_per_step, print_header, print_row
from qgap_jax.utils import devices

_AGENTS = {
    "FedQ-H": qg.FedQHoeffding(clients=10),
    "FedQ-B": qg.FedQBernstein(clients=10),
    "FedQ-H, 100 clients": qg.FedQHoeffding(clients=100),
}
# (H, S, A) and K. On the larger MDPs, nearly every M episodes are a round, which is the worst case.
_CPU_CASES = [
    ((2, 2, 2), 2_000_000),
    ((5, 3, 2), 1_000_000),
    ((5, 5, 5), 20_000),
    ((5, 5, 5), 1_000_000),
    ((10, 15, 10), 300_000),
    ((8, 40, 12), 300_000),
    ((4, 300, 3), 300_000),
]
_GPU_CASES = [
    ((5, 5, 5), 1000, 300_000),
    ((5, 5, 5), 16_384, 100_000),
    ((10, 15, 10), 4096, 30_000),
]


def benchmark_federated_agents():
    """Nanoseconds per step of UCB-Hoeffding, and the time of federated agents relative to it."""
    print_header("(H, S, A)", "K", "UCB-H", *_AGENTS)
    for shape, episodes in _CPU_CASES:
        baseline_ns, *ratios = _measure_case(shape, episodes, seeds=10, repeats=7)
        print_row(shape, f"{episodes:,}", baseline_ns, *ratios)


def benchmark_federated_agents_on_gpu():
    """Millions of steps per second of UCB-Hoeffding on a GPU, and the others' relative time."""
    if not devices.list_gpus():
        print("\nNo GPU is available.")
        return
    print(f"\n{devices.get_device(gpu=True).device_kind}")
    print_header("(H, S, A)", "Lanes", "K", "UCB-H", *_AGENTS)
    for shape, seeds, episodes in _GPU_CASES:
        baseline_ns, *ratios = _measure_case(shape, episodes, seeds, device="gpu", workers=None)
        print_row(shape, f"{seeds:,}", f"{episodes:,}", 1e3 / baseline_ns, *ratios)


def _measure_case(shape, episodes, seeds, repeats=3, **options):
    """Return UCB-Hoeffding's nanoseconds per step, followed by each agent's ratio to that."""
    mdp = qg.random_mdp(*shape)
    workloads = [
        make_run_workload(agent, mdp, episodes, seeds, record="regret", **options)
        for agent in [qg.UCBHoeffding(), *_AGENTS.values()]
    ]
    baseline_ns, *agent_ns = measure_ns_per_step(*workloads, repeats=repeats)
    return baseline_ns, *(ns / baseline_ns for ns in agent_ns)
