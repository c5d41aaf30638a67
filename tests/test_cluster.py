"""Runs on executors: a Dask cluster of two worker processes on loopback, and process pools."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import optax
import pytest
from distributed import Client, LocalCluster
from helpers import PAPER_AGENTS, ROOT, get_small_mdp, run_command, run_on_cpu

import qgap_jax as qg
from qgap_jax.runner import remote
from qgap_jax.runner.description import get_package_versions

CLIENT_ONLY_MODULE = """
import qgap_jax as qg

SCALE = None

class Scaled(qg.UCBHoeffding):
    def bonus(self, t, step):
        return SCALE * super().bonus(t, step)
"""


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.slow
def test_result_is_unchanged_by_the_loss_of_a_worker(client):
    arguments = (
        [PAPER_AGENTS[0], qg.UCBHoeffding(step_size=lambda t: 1 / (t + 1))],
        get_small_mdp(),
        10**6,
        10,
    )
    pids = client.run(os.getpid)
    killed = []

    def kill_busy_worker():
        for _ in range(3000):
            if busy := [address for address, tasks in client.processing().items() if tasks]:
                os.kill(pids[busy[0]], signal.SIGKILL)
                killed.append(busy[0])
                return
            time.sleep(0.02)

    killer = threading.Thread(target=kill_busy_worker)
    killer.start()
    remote_result = run_on_cpu(*arguments, executor=client.get_executor())
    killer.join()
    assert killed and remote_result.identical(run_on_cpu(*arguments))


@pytest.mark.slow
def test_cli_runs_a_user_defined_agent_on_the_cluster(client, tmp_path):
    from experiments.my_agent import CountBonus

    (tmp_path / "custom.py").write_text((ROOT / "experiments" / "my_agent.py").read_text())
    text = 'episodes = 900\nseeds = 5\nagents = ["custom.py:CountBonus"]\n'
    (tmp_path / "e.toml").write_text(text + "mdp = {horizon = 3, states = 4, actions = 3}")
    process = run_command("run", "e.toml", "--scheduler", client.scheduler.address, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert qg.load(tmp_path / "results/e/result.nc").equals(
        run_on_cpu(CountBonus(), get_small_mdp(), 900, 5)
    )


@pytest.mark.extended
def test_workers_run_an_agent_whose_module_they_cannot_import(client, tmp_path):
    (tmp_path / "client_only.py").write_text(CLIENT_ONLY_MODULE)
    sys.path.insert(0, str(tmp_path))
    module = importlib.import_module("client_only")
    sys.path.pop(0)
    methods = dict(vars(module.Scaled))
    for module.SCALE in (1.0, 0.25):
        remote_result = run_on_cpu(
            module.Scaled(), get_small_mdp(), 500, 5, executor=client.get_executor()
        )
        expected = run_on_cpu(qg.UCBHoeffding(c=module.SCALE), get_small_mdp(), 500, 5)
        np.testing.assert_array_equal(remote_result.visits, expected.visits)
    assert dict(vars(module.Scaled)) == methods


def test_worker_version_mismatch_raises_with_both_versions(client, monkeypatch):
    monkeypatch.setitem(get_package_versions(), "jax", "99.0")
    for _ in ("when the run starts", "with each chunk"):
        with pytest.raises(ValueError, match=rf"worker's jax is {jax.__version__}.*99\.0"):
            run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 500, 5, executor=client.get_executor())
        monkeypatch.setattr(remote, "check_worker_versions", lambda executor: None)


@pytest.mark.filterwarnings("ignore:.*slower backend")
def test_python_callback_raises_before_any_work(client):
    class Printing(qg.UCBHoeffding):
        def bonus(self, t, step):
            jax.debug.print("{}", t)
            return 1 / t

    with pytest.raises(ValueError, match="'printing' or a probe contains a Python callback"):
        run_on_cpu(Printing(), get_small_mdp(), 10**12, 5, executor=client.get_executor())


@pytest.mark.parametrize("start_method", ["fork", "forkserver", None])
def test_forking_pool_raises_before_any_work(start_method, monkeypatch):
    context = multiprocessing.get_context(start_method)
    if context.get_start_method() == "spawn":
        pytest.skip("the platform's default does not fork")
    with ProcessPoolExecutor(1, context) as pool:
        monkeypatch.setattr(pool, "submit", lambda *_: pytest.fail("work was submitted"))
        with pytest.raises(ValueError, match=r'get_context\("spawn"\)'):
            run_on_cpu(PAPER_AGENTS[0], get_small_mdp(), 100, 5, executor=pool)


@pytest.mark.slow
def test_process_pool_matches_a_local_run():
    agents = [qg.EpsilonGreedy(epsilon=optax.linear_schedule(1.0, 0.0, 100)), qg.PSRL()]
    arguments = (agents, get_small_mdp(), 200, 5)
    options = {"record": ["policy", "violations"]}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote_result = run_on_cpu(*arguments, executor=pool, **options)
    assert remote_result.identical(run_on_cpu(*arguments, **options))
