"""Run the benchmarks, and print their tables as Markdown."""

import argparse
import platform

import jax

from benchmarks import (
    additional_agents,
    analysis,
    coverage,
    cpu,
    end_to_end,
    features,
    federated,
    gpu,
    gpu_host,
    gpu_planning,
    kernel_profile,
    lane,
    linear,
    partial_results,
    planning,
)
from qgap_jax.utils.resources import count_cores

SECTIONS = {
    "paper": cpu.benchmark_paper_agents,
    "other_mdps": cpu.benchmark_other_mdps,
    "cores": cpu.benchmark_core_count,
    "shapes": cpu.benchmark_shapes,
    "regret": cpu.benchmark_regret_definitions,
    "options": cpu.benchmark_optional_features,
    "ties": cpu.benchmark_tie_rules,
    "baselines": cpu.benchmark_baselines,
    "ucbvi": planning.benchmark_ucbvi,
    "planning": planning.benchmark_planning_agents,
    "federated": federated.benchmark_federated_agents,
    "federated_gpu": federated.benchmark_federated_agents_on_gpu,
    "linear": linear.benchmark_lsvi_ucb,
    "start": end_to_end.benchmark_startup,
    "paper_command": end_to_end.benchmark_paper_command,
    "scaling": end_to_end.benchmark_job_size,
    "initialization": end_to_end.benchmark_initialization,
    "large": end_to_end.benchmark_large_mdps,
    "user_agent": end_to_end.benchmark_user_agent,
    "profile": kernel_profile.benchmark_kernel_passes,
    "lane": lane.benchmark_lane_under_jit,
    "lane_gpu": lane.benchmark_lane_on_gpu,
    "traced_mdps": lane.benchmark_traced_mdps,
    "additional_agents": additional_agents.benchmark_additional_agents,
    "features": features.benchmark_features,
    "partial_results": partial_results.benchmark_partial_results,
    "gpu": gpu.benchmark_gpu,
    "gpu_planning": gpu_planning.benchmark_planning_on_gpu,
    "gpu_host": gpu_host.benchmark_host_overhead,
    "analysis": analysis.benchmark_analysis,
    "coverage": coverage.benchmark_coverage,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
section_names = parser.parse_args().sections or list(SECTIONS)
unknown_names = sorted(set(section_names) - set(SECTIONS))
if unknown_names:
    parser.error(f"unknown section {unknown_names[0]!r}. Choose from {', '.join(SECTIONS)}")

print(f"JAX {jax.__version__}, Python {platform.python_version()}, {count_cores()} cores")
for name in section_names:
    print(f"\n## {name}\n\n{SECTIONS[name].__doc__}")
    SECTIONS[name]()
