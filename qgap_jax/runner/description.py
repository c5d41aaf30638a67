"""The description of a run: JSON values that determine its result.

Results and checkpoints store it under the key `experiment`.
"""

import functools
import importlib.metadata
from typing import Any, NamedTuple, TypedDict

from qgap_jax.results.agent_identity import AgentDescription


class Description(TypedDict):
    """A run. The keys are stored in files.

    Attributes:
        episodes: the requested number of episodes.
        seeds: the seeds, in the order of the lanes.
        regret: the definition of regret.
        ties: the tie rule.
        probes: the names of the recorded probes.
        switches: whether policy switches are recorded.
        mdp: the output of `describe_mdp`.
        agents: the agents, in the order of the lanes.
        jax: the version of JAX.
        qgap_jax: the version of this package, or None in format 1.
    """

    episodes: int
    seeds: list[int]
    regret: str
    ties: str
    probes: list[str]
    switches: bool
    mdp: dict[str, Any]
    agents: list[AgentDescription]
    jax: str
    qgap_jax: str | None


class StoredRunHeader(NamedTuple):
    """A stored run without its arrays.

    Attributes:
        description: all that determines its result.
        completed_episodes: for each agent, the maximum over its lanes.
    """

    description: Description
    completed_episodes: list[int]


@functools.cache
def get_package_versions() -> dict[str, str]:
    """Return the installed versions of the packages that a fingerprint depends on, by name."""
    import jax  # slow, and not needed to read a checkpoint

    return {"jax": jax.__version__, "qgap_jax": importlib.metadata.version("qgap_jax")}


def has_comparable_code(description: Description) -> bool:
    """Return whether the fingerprints in `description` were computed by the installed versions."""
    return all(
        description.get(package) == version for package, version in get_package_versions().items()
    )


@functools.lru_cache(maxsize=16)
def get_record_episodes(episodes: int) -> tuple[int, ...]:
    """Return the integers below `episodes` with two significant digits, followed by `episodes`."""
    exponents = range(len(str(episodes)))
    grid = {mantissa * 10**exponent for exponent in exponents for mantissa in range(1, 100)}
    return (*sorted(episode for episode in grid if episode < episodes), episodes)


def get_lane_shape(description: Description) -> tuple[int, int, int]:
    """Return the numbers of agents, instances and seeds in `description`."""
    return len(description["agents"]), description["mdp"]["instances"], len(description["seeds"])
