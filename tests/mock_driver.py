"""A script that runs a job through the real `cuda.core`, on a mock of NVIDIA's driver.

The mock checks the arguments that reach it, and passes each launch to an emulated GPU.
"""

import ctypes
import gc
import os
import threading
from ctypes import c_int32, c_uint32, c_uint64

import jax
import numpy as np
from emulated_device import H100, EmulatedDevice, build_library

import qgap_jax as qg
from qgap_jax.backends.cuda import backend, driver
from qgap_jax.utils import devices

LIBRARY_SOURCE = """
extern "C" {
void* (*find_function)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int* status) {
  *function = find_function(name);
  if (status) *status = 0;
  return 0;
}}
"""
CONTEXT, EVENT, KERNEL = 11, 12, 13
STREAM = 2  # CU_STREAM_PER_THREAD
BLOCKING_SYNC = 1  # CU_EVENT_BLOCKING_SYNC
# By CUdevice_attribute value: compute capability 9.0, and then the fields of `DeviceLimits`.
ATTRIBUTES = {75: 9, 76: 0} | dict(zip([16, 106, 81, 97, 111], H100, strict=True))
emulated_device = EmulatedDevice(H100)
compiled_sources = []
allocations = {}  # by address
callbacks = []  # retained, since C code holds their addresses
thread_state = threading.local()
max_shared_bytes = [48 * 1024]


def call_driver(name, a, b, c, d, *_):
    """Emulate the driver function `name`, whose first four arguments are `a` to `d`."""
    contexts = vars(thread_state).setdefault("contexts", [0])
    integers = {"cuDriverGetVersion": 13000, "cuDeviceGetCount": 1, "cuDeviceGet": 0}
    integers["cuDeviceGetAttribute"] = ATTRIBUTES.get(b % 2**32, 1)
    handles = {"cuDevicePrimaryCtxRetain": CONTEXT, "cuCtxGetCurrent": contexts[-1]}
    handles |= {"cuLibraryLoadData": 1, "cuLibraryGetKernel": KERNEL}
    if name.startswith(("cuMem", "cuLaunch", "cuEvent")):
        assert contexts[-1] == CONTEXT
    # These would wait for the kernels of other threads.
    assert name not in ("cuMemFree", "cuCtxSynchronize")
    if name in integers:
        c_int32.from_address(a).value = integers[name]
    elif name in handles:
        c_uint64.from_address(a).value = handles[name]
    elif name == "cuCtxSetCurrent":
        contexts[-1] = a
    elif name == "cuCtxPushCurrent":
        contexts.append(a)
    elif name == "cuCtxPopCurrent":
        contexts.pop()
    elif name == "cuKernelSetAttribute":
        assert (a % 2**32, c) == (8, KERNEL)
        max_shared_bytes[0] = b % 2**32
    elif name == "cuMemAllocAsync":
        assert c == STREAM
        array = np.empty(b, np.uint8)
        allocations[array.ctypes.data] = array
        c_uint64.from_address(a).value = array.ctypes.data
    elif name == "cuMemFreeAsync":
        assert b == STREAM
        del allocations[a]
    elif name == "cuEventCreate":
        assert b % 2**32 == BLOCKING_SYNC
        c_uint64.from_address(a).value = EVENT
        thread_state.event_stream = None
    elif name == "cuEventRecord":
        thread_state.event_stream = b
    elif name == "cuEventSynchronize":
        assert (a, thread_state.event_stream) == (EVENT, STREAM)
    elif name in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"):
        assert d == STREAM and len(allocations[a if "HtoD" in name else b]) == c
        ctypes.memmove(a, b, c)
    elif name == "cuLaunchKernelEx":
        blocks, _, _, threads, _, _, shared, _, stream = (c_uint32 * 9).from_address(a)
        assert (b, stream) == (KERNEL, STREAM) and 48 * 1024 < shared <= max_shared_bytes[0]
        words = [c_uint64.from_address(x).value for x in (c_uint64 * 10).from_address(c)]
        kernel = emulated_device.compile_kernel(compiled_sources[-1])
        emulated_device.launch_kernel(kernel, blocks, threads, shared, words)
    return 0


@ctypes.CFUNCTYPE(c_uint64, ctypes.c_char_p)
def find_function(name):
    signature = ctypes.CFUNCTYPE(c_int32, *[c_uint64] * 6)
    callbacks.append(signature(lambda *arguments: call_driver(name.decode(), *arguments)))
    return ctypes.cast(callbacks[-1], ctypes.c_void_p).value


def record_and_compile(architecture, source_code, compile_cubin=driver.compile_cubin):
    compiled_sources.append(source_code)
    return compile_cubin(architecture, source_code)


library = build_library(LIBRARY_SOURCE, "-Wl,-soname,libcuda.so.1")
c_uint64.in_dll(library, "find_function").value = ctypes.cast(find_function, ctypes.c_void_p).value
backend._SELF_CHECK_STEPS = 300
driver.compile_cubin = record_and_compile
devices.list_gpus = lambda: jax.devices("cpu")

arguments = qg.UCBHoeffding(), qg.random_mdp(5, 350, 3, successors=2, instances=2), 200, 2
gpu, cpu = (qg.run(*arguments, device=device, progress=False) for device in ("gpu", "cpu"))
gc.collect()
print(
    gpu.attrs["backend"], gpu.regret.equals(cpu.regret), len(allocations), "not freed", flush=True
)
os._exit(0)  # the mock cannot answer the library once Python is shutting down
