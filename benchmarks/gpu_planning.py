"""Steps per second of the model-based agents on a GPU, beside hand-written UCBVI and plain JAX."""

import itertools

import qgap_jax as qg
from benchmarks import handwritten_ucbvi
from benchmarks.gpu import GPUCase
from benchmarks.timing import print_header, print_row
from qgap_jax.utils import devices

PAPER_SHAPES = (2, 3, 3), (5, 5, 5), (10, 15, 10)
OTHER_SHAPES = (6, 9, 4), (3, 28, 6)
LINEAR_SHAPES = (5, 20, 4, 6), (5, 200, 4, 20)  # (H, S, A, d)
OTHER_AGENTS = qg.StrongEuler(), qg.MVP(), qg.RLSVI(), qg.PSRL()
LANE_COUNTS = 1000, 16_384


def benchmark_planning_on_gpu():
    """Millions of steps per second of the model-based agents, with `ties="first"`."""
    gpus = devices.list_gpus()
    if not gpus:
        print("\nNo GPU is available.")
        return
    print(f"\n{gpus[0].device_kind}")
    columns = "Placement", "Threads per lane", "run", "Kernel", "Hand-written", "Portable"
    print_header("(H, S, A)", "Agent", "Lanes", *columns)
    ucbvi_cases = itertools.product([qg.UCBVI()], PAPER_SHAPES + OTHER_SHAPES, LANE_COUNTS)
    other_cases = itertools.product(OTHER_AGENTS, PAPER_SHAPES[1:], LANE_COUNTS[:1])
    for agent, shape, lane_count in itertools.chain(ucbvi_cases, other_cases):
        print_row(shape, agent.name, f"{lane_count:,}", *measure_case(agent, shape, lane_count))
    for shape in LINEAR_SHAPES:
        print_row(shape, "lsvi-ucb", "1,000", *measure_case(qg.LSVIUCB(c=0.1), shape, 1000))


def measure_case(agent, shape, lane_count, seconds=1.0):
    """Time the same first episodes in a complete call of `run`, and in each kernel alone."""
    mdp = qg.random_mdp(*shape[:3], feature_dimension=shape[3] if len(shape) > 3 else None)
    case = PlanningCase(agent, mdp, lane_count)
    config = case.selected_config
    episodes = case.count_episodes(case.estimate_kernel_rate(), seconds)
    return (
        config.layout.placement,
        config.layout.threads_per_lane,
        case.measure_run("gpu", episodes),
        case.measure_kernel(config, episodes),
        case.measure_handwritten_kernel(episodes) if isinstance(agent, qg.UCBVI) else "",
        case.measure_portable_backend(),
    )


class PlanningCase(GPUCase):
    """A case whose hand-written kernel is that of UCBVI."""

    def _make_handwritten_state(self):
        return handwritten_ucbvi.make_initial_state(self.mdp.shape, self.mdp.shape[1], 1)

    def _count_handwritten_threads(self):
        return max(self.mdp.shape[:2])

    def _generate_handwritten_source(self, use_shared):
        return handwritten_ucbvi.generate_gpu_source(self.mdp.shape, use_shared)
