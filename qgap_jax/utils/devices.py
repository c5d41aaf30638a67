"""Discovery of the local JAX devices.

This module imports JAX, so the command line imports it only when a command needs a device.
"""

import jax

_DEFAULT_GPU_MEMORY_BYTES = 8 * 10**9


def list_gpus() -> list[jax.Device]:
    """Return the local GPUs that are visible to JAX."""
    return [device for device in jax.local_devices() if device.platform == "gpu"]


def get_gpu_memory() -> int:
    """Return the number of bytes that JAX may allocate on the smallest local GPU.

    If no local GPU reports a limit, as when the GPUs belong to remote workers, 8 GB is assumed.
    """
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in list_gpus()]
    return min((limit for limit in limits if limit), default=_DEFAULT_GPU_MEMORY_BYTES)


def get_cpu_device() -> jax.Device:
    """Return the CPU device, or the default device if JAX's CPU platform is disabled."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # for example with JAX_PLATFORMS=cuda
        return jax.local_devices()[0]


def get_device(gpu: bool, worker: int = 0) -> jax.Device:
    """Return the device on which a worker computes.

    Args:
        gpu: whether to return a GPU instead of the CPU.
        worker: the worker's index. GPUs are assigned to workers round-robin.

    Raises:
        ValueError: if `gpu` is true and no GPU is visible to JAX.
    """
    if not gpu:
        return get_cpu_device()
    gpus = list_gpus()
    if not gpus:
        raise ValueError(
            'device="gpu", but JAX finds no GPU. Pass device="cpu" or "auto". If this machine '
            "has a GPU, install the cuda12 or cuda13 extra of qgap_jax"
        )
    return gpus[worker % len(gpus)]
