"""The cores and memory available to this process, within the limits of Slurm or a container.

Both enforce their limits with Linux control groups (cgroups). These are nested, and a limit on any
ancestor also applies: Slurm limits the job, which is two or three levels above its tasks.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_BYTES_PER_SLURM_UNIT = 2**20


class _MemoryFiles(NamedTuple):
    """The file names of one version of the cgroup memory controller."""

    limit: str
    usage: str
    stat_prefix: str  # of the keys in memory.stat that include descendant cgroups


# Each tuple lists the files of cgroup v2, and then those of cgroup v1.
_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", stat_prefix=""),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", stat_prefix="total_"),
)
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def count_cores() -> int:
    """Return the number of cores that the CPU affinity, Slurm and the cgroups allow."""
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    limits = [core_count, _read_slurm_limit("CPUS_ON_NODE")]
    for cgroup in _iterate_cgroups("cpu"):
        for file_names in _CPU_QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                text = " ".join((cgroup / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:  # in cgroup v1, -1 means unlimited
                    limits.append(quota / period)
    return math.ceil(min(limits))


def get_available_memory() -> int:
    """Return the number of bytes that the system, Slurm, ulimit and the cgroups still allow."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    slurm_limit = _BYTES_PER_SLURM_UNIT * min(
        _read_slurm_limit("MEM_PER_NODE"),
        _read_slurm_limit("MEM_PER_CPU") * _read_slurm_limit("CPUS_ON_NODE"),
    )
    limits = [psutil.virtual_memory().available, slurm_limit - usage.rss]
    if psutil.LINUX:
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)  # ulimit -v
        if address_space_limit > 0:
            limits.append(address_space_limit - usage.vms)
    for cgroup in _iterate_cgroups("memory"):
        for files in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
                limit_bytes = int((cgroup / files.limit).read_text())
                used_bytes = int((cgroup / files.usage).read_text())
                cache_bytes = _read_page_cache_bytes(cgroup, files.stat_prefix)
                limits.append(limit_bytes - used_bytes + cache_bytes)
    return max(0, int(min(limits)))


def run_in_threads(function: Callable[[int], None], items: range, thread_count: int) -> None:
    """Call a function once for each item, concurrently.

    Args:
        function: should spend its time in code that releases the GIL, such as NumPy.
        items: the argument of each call.
        thread_count: the size of the thread pool. With one thread or one item, the calls are made
            in the calling thread.
    """
    if min(thread_count, len(items)) == 1:
        for item in items:
            function(item)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(function, items))  # consuming the results propagates exceptions


def _read_page_cache_bytes(cgroup: Path, stat_prefix: str) -> int:
    """Return the size of the page cache, which counts as used but is reclaimed on demand."""
    path = cgroup / "memory.stat"
    if not path.exists():
        return 0
    keys = (f"{stat_prefix}active_file", f"{stat_prefix}inactive_file")
    rows = [line.split() for line in path.read_text().splitlines()]
    return sum(int(row[1]) for row in rows if row[0] in keys)


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of all its ancestors."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2 has one hierarchy for all controllers
            root = _CGROUP_ROOT
        elif controller in controllers.split(","):
            root = _CGROUP_ROOT / controller
        else:
            continue
        relative_path = Path(name.lstrip("/"))
        for path in (relative_path, *relative_path.parents):
            yield root / path


def _read_slurm_limit(name: str) -> float:
    """Return the value of the variable SLURM_`name`, or infinity if it is unset or 0.

    Some clusters enforce these limits by polling, without a cgroup.
    """
    value = os.environ.get(f"SLURM_{name}", "")
    if value.isdigit() and int(value) > 0:
        return int(value)
    return math.inf
