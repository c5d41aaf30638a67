"""An emulated GPU, which compiles a kernel's source with g++ and runs it on the host."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from qgap_jax.backends.cuda.launch_config import DeviceLimits

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is missing")

H100 = DeviceLimits(132, 32, 228 * 1024, 227 * 1024, reserved_bytes_per_block=1024)
T4 = DeviceLimits(40, 16, 64 * 1024, 64 * 1024, reserved_bytes_per_block=0)
TINY = T4._replace(multiprocessor_count=1)  # so that a few lanes fill several warps of a block

_LAUNCHER_SOURCE = """
enum { SHARED_WORDS = 32 * 1024 };
static const u64 POISON = 0xfff7dead0000beefull;
u64 shared[SHARED_WORDS];

extern "C" int launch(u64 blocks, u64 threads, u64 shared_bytes, const u64* words) {
  static const u64* w;
  w = words, blockDim.x = threads, host::error = host::NONE;
  host::body = [] {
    run_lanes((Record*)w[0], (u64*)w[1], (i64*)w[2], (f64*)w[3], (u64*)w[4],
          w[5], w[6], w[7], w[8], w[9]);
  };
  for (u64& word : shared) word = POISON;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (u64 i = 0; i < shared_bytes / 8; i++) shared[i] = POISON;
    for (unsigned warp = 0; warp < threads / 32; warp++) host::run_warp(warp);
  }
  for (u64 i = shared_bytes / 8; i < SHARED_WORDS; i++)
    if (shared[i] != POISON) return host::SHARED_OVERRUN;
  return host::error;
}
"""
_GUARD_BYTES = 64  # after each allocation, which no launch may change
_launch_lock = threading.Lock()


@functools.cache
def build_library(source_code, *options):
    """Compile a shared library. By default it prints "runtime error" on undefined behaviour."""
    options = options or (
        "-fsanitize=undefined,float-cast-overflow",
        "-fno-sanitize=null,alignment,pointer-overflow,vptr",
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", *options]
        command += ["-U_FORTIFY_SOURCE", "-include", Path(__file__).with_name("host_cuda.h")]
        command += ["-o", path, "-xc++", "-"]
        process = subprocess.run(command, input=source_code, text=True, capture_output=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return ctypes.CDLL(str(path))


class HostAllocation:
    """An emulated `DeviceAllocation`, followed by guard bytes."""

    def __init__(self, size):
        self.size = size
        self.bytes = np.full(size + _GUARD_BYTES, 0xFF, np.uint8)  # NaNs, if read as floats
        self.address = self.bytes.ctypes.data


class EmulatedDevice:
    """Implements the methods of `CUDADevice`, and rejects the calls that a GPU would reject."""

    def __init__(self, limits=TINY):
        self.limits = limits
        self.launches = []

    def compile_kernel(self, source_code):
        return build_library(source_code + _LAUNCHER_SOURCE)

    def allocate_memory(self, size):
        return HostAllocation(size)

    def copy_to_device(self, allocation, array):
        assert array.flags.c_contiguous and array.nbytes == allocation.size
        ctypes.memmove(allocation.address, array.ctypes.data, array.nbytes)

    def copy_to_host(self, allocation, array):
        assert array.nbytes == allocation.size and (allocation.bytes[-_GUARD_BYTES:] == 0xFF).all()
        ctypes.memmove(array.ctypes.data, allocation.address, array.nbytes)

    def launch_kernel(self, kernel, blocks, threads, shared_bytes, arguments):
        assert (
            threads in (32, 64, 96, 128) and shared_bytes <= self.limits.max_shared_bytes_per_block
        )
        self.launches.append((blocks, threads, shared_bytes))
        words = np.array(arguments, np.uint64)
        with _launch_lock:
            launch_arguments = blocks, threads, shared_bytes, words.ctypes.data
            error = kernel.launch(*map(ctypes.c_uint64, launch_arguments))
        assert not error, f"error {error} of host_cuda.h"
