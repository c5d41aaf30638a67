"""The cost of each pass of the CPU kernel."""

from unittest import mock

import qgap_jax as qg
from benchmarks.timing import (
    make_run_workload,
    measure_ns_per_step,
    print_header,
    print_row,
)
from qgap_jax.compiler.function import IRFunction
from qgap_jax.compiler.llvm import loop_fission, loop_nest
from qgap_jax.runner import executable_cache, worker

_AGENTS = qg.UCBHoeffding(), qg.RefinedAMB()
_SHAPES = (2, 3, 3), (5, 5, 5), (10, 15, 10)


def benchmark_kernel_passes():
    """The nanoseconds that each pass adds. Without the last one, no policy changes."""
    print_header("(H, S, A)", "Agent", "Rollout", "Entry", "Row", "Total")
    for shape in _SHAPES:
        mdp = qg.random_mdp(*shape)
        for agent in _AGENTS:
            workloads = [_make_truncated_workload(agent, mdp, count) for count in range(3)]
            rollout, with_entry, total = measure_ns_per_step(*workloads, repeats=7)
            print_row(shape, agent.name, rollout, with_entry - rollout, total - with_entry, total)


def _make_truncated_workload(agent, mdp, update_pass_count):
    """Return a run with only the first `update_pass_count` update passes, which never skip."""

    def split_and_truncate(lowered, layout):
        schedule = loop_fission.split_loops(lowered, layout)
        schedule = schedule._replace(should_update=None, update=schedule.update[:update_pass_count])
        if update_pass_count == 0:
            schedule = schedule._replace(bootstrap=None, visit_offsets=IRFunction({}))
        return schedule

    # The truncated kernel needs a cache of its own, and its visit counts are invalid.
    use_own_cache = mock.patch.object(executable_cache, "_cache", type(executable_cache._cache)())
    skip_checks = mock.patch.object(worker, "find_invalid_lane", lambda *_: None)
    truncate = mock.patch.object(loop_nest, "split_loops", split_and_truncate)
    with use_own_cache, skip_checks, truncate:
        workload = make_run_workload(agent, mdp, 10**6 // mdp.horizon)
    return workload._replace(function=use_own_cache(skip_checks(workload.function)))
