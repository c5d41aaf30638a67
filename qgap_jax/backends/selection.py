"""Selection of the fastest backend that supports a lane."""

from collections.abc import Mapping

import jax

from qgap_jax.backends.base import Backend
from qgap_jax.backends.cpu import LLVMBackend
from qgap_jax.backends.cuda.backend import CUDABackend
from qgap_jax.backends.portable import PortableBackend
from qgap_jax.backends.xla import XLABackend
from qgap_jax.compiler.errors import UnsupportedProgramError
from qgap_jax.lane import state_arrays
from qgap_jax.lane.lane import LaneProgram
from qgap_jax.utils.jax_config import use_float64


def select_backend(
    lane: LaneProgram, gpu: bool, mismatches: Mapping[str, str] | None = None
) -> Backend:
    """Return the fastest backend that supports `lane`.

    Args:
        lane: the program to run.
        gpu: whether it runs on a GPU.
        mismatches: for each backend that has failed verification, by name, the difference found.

    Returns:
        A backend, whose `fallback_reason` says why the fastest candidate was rejected, if it was.
    """
    reasons = []
    with use_float64():
        abstract_state = state_arrays.get_abstract_state(lane)
        for backend_class in _list_candidates(lane, gpu):
            name = backend_class.name
            if mismatches and name in mismatches:
                reasons.append(mismatches[name])
                continue
            try:
                backend = backend_class(lane, abstract_state)
                break
            except UnsupportedProgramError as error:
                reasons.append(str(error))
            except Exception as error:
                # A lowering rule has failed. An error in the agent recurs with the next backend.
                reasons.append(f"backend {name!r} failed on JAX {jax.__version__}: {error!r}")
        else:
            backend = PortableBackend(lane, abstract_state, gpu)
    backend.fallback_reason = reasons[0] if reasons else None
    return backend


def _list_candidates(lane: LaneProgram, gpu: bool) -> list[type[Backend]]:
    """Return the backends to try before the portable one, fastest first."""
    if gpu:
        return [] if lane.is_episode_agent else [CUDABackend]
    return [XLABackend] if lane.is_episode_agent else [LLVMBackend, XLABackend]
