"""Both kernels of a federated agent give the portable backend's state, bit for bit."""

import numpy as np
import pytest
import test_cpu_backends
import test_cuda_kernel
from emulated_device import needs_compiler
from helpers import run_on_cpu
from test_cuda_kernel import check_no_undefined_behaviour, get_irregular_mdp  # noqa: F401
from test_devices import needs_gpu
from test_federated import RoundRobinAverager

import qgap_jax as qg
from qgap_jax.backends.cpu import LLVMBackend
from qgap_jax.compiler.llvm import prefetching

RECORD = ["switches", "estimation_error"]


@pytest.mark.parametrize(
    ("agent", "shape", "lane_count", "options"),
    [
        (qg.FedQHoeffding(clients=3, c=0.2), None, 7, {"record": RECORD}),
        (qg.FedQBernstein(clients=2, c=0.2), (1, 2, 2), 1, {"regret": "policy", "ties": "first"}),
        pytest.param(RoundRobinAverager(clients=5), (3, 9, 20), 45, {}, marks=pytest.mark.extended),
    ],
    ids=["irregular", "one visit", "custom"],
)
@pytest.mark.extended
def test_cpu_kernel_matches_portable_backend(agent, shape, lane_count, options, monkeypatch):
    monkeypatch.setattr(prefetching, "_MIN_LANE_BYTES", 0)  # as for a large MDP
    lane = qg.Lane(agent, qg.random_mdp(*shape) if shape else get_irregular_mdp(), **options)
    state = test_cpu_backends.assert_matches_portable(LLVMBackend, lane, lane_count, 1501)
    assert 0 < state["tally/round/completed_rounds"].max() < 1500 // agent.clients


@needs_compiler
@pytest.mark.parametrize(
    ("agent", "shape", "lane_count", "placement"),
    [
        (qg.FedQHoeffding(clients=3, c=0.2), (2, 3, 2), 19, "shared"),
        pytest.param(
            RoundRobinAverager(clients=2), (35, 3, 2), 2, "split", marks=pytest.mark.extended
        ),
        pytest.param(
            qg.FedQBernstein(clients=1), (3, 2, 2), 12, "global", marks=pytest.mark.extended
        ),
    ],
    ids=["shared", "long horizon", "global"],
)
@pytest.mark.extended
def test_cuda_kernel_matches_portable_backend(agent, shape, lane_count, placement):
    state = test_cuda_kernel.assert_matches_portable(
        [agent], qg.random_mdp(*shape), [placement], lane_count, 500, record=RECORD
    )
    assert 0 < state["tally/round/completed_rounds"].max() < 500 // agent.clients


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("agent", "shape"),
    [
        (qg.FedQHoeffding(c=0.1), (5, 5, 5)),
        (qg.FedQBernstein(clients=3, c=0.1), (35, 3, 2)),
        (RoundRobinAverager(clients=4), (10, 15, 10)),
    ],
    ids=["hoeffding", "bernstein", "custom"],
)
def test_real_gpu_matches_cpu_with_gaussian_rewards(agent, shape):
    arguments = agent, qg.random_mdp(*shape, noise="gaussian"), 10_000, 300
    record = ["visits", "rounds", "switches", "suboptimality"]
    gpu, cpu = (run_on_cpu(*arguments, record=record, device=x) for x in ("gpu", "cpu"))
    assert gpu.backend == "cuda"
    for name in ("visits", "regret", "rounds", "local_switches", "suboptimality"):
        np.testing.assert_array_equal(gpu[name], cpu[name])
