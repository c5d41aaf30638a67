"""The implementation of `qgap inspect`."""

import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from qgap_jax.cli import remedies
from qgap_jax.mdp.io.files import load_mdp
from qgap_jax.mdp.model import MDP
from qgap_jax.reporting.formatting import format_number
from qgap_jax.reporting.tables import format_table
from qgap_jax.results import dataset
from qgap_jax.theory.bounds import ORDER_BOUND_NAMES, compute_bounds_from_profile
from qgap_jax.theory.gap_profile import gap_profile
from qgap_jax.theory.lower_bound import LowerBound, compute_constants
from qgap_jax.utils import validation

_DEFAULT_EPISODES = 10**6


def inspect_file(path: Path, episodes: int | None, **load_options: Any) -> None:
    """Print the gaps and regret bounds of each MDP in a file.

    Args:
        path: an experiment file (.toml), a result file (.nc) or an MDP file.
        episodes: K in the bounds. If None, the file's episode count, or else a million.
        **load_options: the command's options for `load_mdp`, or None for those that are not given.

    Raises:
        ValueError: there are `load_options`, but `path` is not an MDP file.
    """
    for mdp, file_episodes in _load_mdps(path, load_options):
        default_episodes = file_episodes or _DEFAULT_EPISODES
        _print_mdp_summary(mdp, default_episodes if episodes is None else episodes)


def _load_mdps(path: Path, load_options: dict[str, Any]) -> list[tuple[MDP, int | None]]:
    """Return the MDPs in a file, each with its episode count if the file has one."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".nc"):
        return [(_load_mdp_file(path, load_options), None)]
    if given_keys := [key for key, value in load_options.items() if value is not None]:
        option = "--" + given_keys[0].replace("_", "-")
        raise ValueError(f"{option} applies only to an MDP file, not to {path}. Remove the option")
    if suffix == ".nc":
        result = dataset.load(path)
        return [(dataset.mdp_of(result), int(result["episode"].max()))]

    from qgap_jax.cli.experiment import Experiment  # only experiment files need JAX

    experiment = Experiment(path)
    return [
        (experiment.build_mdp(table), experiment.get_episodes(table))
        for table in experiment.mdp_tables
    ]


def _load_mdp_file(path: Path, options: dict[str, Any]) -> MDP:
    """Call `load_mdp`, and rewrite the arguments that its messages suggest as options."""
    arguments: dict[str, Any] = options | {
        "array_names": _parse_pairs("--array-names", options["array_names"], str),
        "terminal_rewards": _parse_pairs("--terminal-rewards", options["terminal_rewards"], float),
    }
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            mdp = load_mdp(path, **arguments)
    except ValueError as error:
        raise ValueError(remedies.convert_to_options(str(error), options)) from error
    for warning in caught_warnings:
        warnings.warn(remedies.convert_to_options(str(warning.message), options), stacklevel=1)
    return mdp


def _parse_pairs[T](
    option: str, pairs: list[str] | None, convert: Callable[[str], T]
) -> dict[str, T] | None:
    """Convert the values of a repeatable option, each NAME=VALUE, to a dict."""
    if pairs is None:
        return None
    try:
        return {name: convert(value) for name, value in (pair.rsplit("=", 1) for pair in pairs)}
    except ValueError:
        raise ValueError(f"each {option} must have the form NAME=VALUE, not {pairs}") from None


def _print_mdp_summary(mdp: MDP, episodes: int) -> None:
    episodes = validation.validate_integer("episodes", episodes)
    profile = gap_profile(mdp)
    bounds = compute_bounds_from_profile(mdp, profile, np.array([episodes]), instance_lower=False)
    lower_bound = compute_constants(mdp, profile, is_enabled=None)
    print(mdp)
    if mdp.instances > 1:
        print("Each value is the median over the instances.")
    print()
    print(format_table(_make_gap_table(mdp, profile), "text"))
    print(f"Regret bounds at K = {episodes:,}. Constants are set to 1, so none is a guarantee.")
    print(format_table(_make_bound_table(bounds), "text"))
    print(_describe_lower_bound(lower_bound, episodes))
    if mdp.features is not None:
        print("instance_lower does not hold for an agent that uses the features.")
    print()


def _make_gap_table(mdp: MDP, profile: xr.Dataset) -> pd.DataFrame:
    """Tabulate the main quantities of a gap profile, as medians over the instances."""
    quantities = {
        "reachable states (h, s)": profile["reachable"].sum(["step", "state"]),
        "minimum gap": profile["min_gap"],
        "sum of inverse gaps": profile["inverse_gap_sum"],
        "suboptimal triples": profile["suboptimal_pairs"],
        "optimal triples, Z_opt": profile["optimal_pairs"],
        "tied optimal triples, Z_mul": profile["multiple_optimal_pairs"],
        "minimum return gap": profile["min_return_gap"],
        "sum of inverse return gaps": profile["inverse_return_gap_sum"],
        "conditional variance, lower bound": profile["conditional_variance_lower"],
        "conditional variance, upper bound": profile["conditional_variance"],
    }
    if mdp.availability is not None:
        is_unavailable = profile["gap"].isnull()
        quantities["unavailable triples"] = is_unavailable.sum(dataset.STATE_ACTION_DIMENSIONS)
    medians = [np.median(values) for values in quantities.values()]
    return pd.DataFrame({"gaps": list(quantities), "value": medians})


def _make_bound_table(bounds: xr.Dataset) -> pd.DataFrame:
    """Tabulate each bound and its terms, as medians over the instances."""
    names = ORDER_BOUND_NAMES
    table = pd.DataFrame({"bound": names, "total": [np.median(bounds[name]) for name in names]})
    for term in ("suboptimal", "optimal", "burn_in"):
        table[term] = [np.median(bounds.get(f"{name}_{term}", np.nan)) for name in names]
    return table


def _describe_lower_bound(bound: LowerBound, episodes: int) -> str:
    """Describe the median of `instance_lower` and its methods, or why it is not available."""
    if reasons := [reason for reason in bound.reason if reason]:
        return f"instance_lower is not available: {reasons[0]}."
    method_counts = Counter(bound.method)
    methods = " and ".join(
        f"the {method}" + (f" ({count:,} of the instances)" if len(method_counts) > 1 else "")
        for method, count in method_counts.items()
    )
    constant = np.median(bound.constant)
    return (
        f"instance_lower = C ln K = {format_number(constant * np.log(episodes))}, with "
        f"C = {format_number(constant)} from {methods}.\n"
        "It is asymptotic, and holds for uniformly good agents, so a run can be below it."
    )
