"""The scalar of each lane by which agents are summarised, compared, ranked and tuned."""

import json

import xarray as xr

from qgap_jax.analysis.options import SAMPLE_COMPLEXITY, Epsilons, is_sequence, list_epsilons
from qgap_jax.analysis.sample_complexity import CENSORED_AFTER, compute_sample_complexity
from qgap_jax.results import selection
from qgap_jax.results.dataset import LANE_DIMENSIONS


def get_scores(result: xr.Dataset, variable: str, epsilon: float | None = None) -> xr.DataArray:
    """Return one value for each lane.

    Args:
        result: a result, which may have been sliced or joined.
        variable: a curve, whose last values are returned; a scalar of each lane; or
            "sample_complexity".
        epsilon: the permitted suboptimality, for "sample_complexity".

    Returns:
        An array (agent, instance, seed), with the episode K as the scalar coordinate `episode`.

    Raises:
        ValueError: `variable` is unknown or is a table, or `epsilon` is invalid for it.
    """
    if is_sequence(epsilon):
        raise ValueError(f"epsilon must be one number, not {epsilon!r}. Make a call for each value")
    list_epsilons(variable, epsilon)
    if epsilon is not None:
        values = compute_sample_complexity(result, epsilon)
        return values.assign_coords(episode=values.attrs[CENSORED_AFTER])

    values = get_recorded_values(result, variable)
    table_dimensions = [name for name in values.dims if name not in (*LANE_DIMENSIONS, "episode")]
    if table_dimensions or "agent" not in values.coords:
        remedy = f"Pass one of: {', '.join(selection.list_curve_names(result))}"
        if "agent" in values.coords:
            remedy += (
                f'; or pass variable="total" with result.assign(total=result[{variable!r}]'
                f".sum({table_dimensions}, min_count=1))"
            )
        raise ValueError(f"variable={variable!r} does not have one value for each lane. {remedy}")
    if "episode" in values.dims:
        return values.isel(episode=-1)
    # A scalar is recorded at the end of the run, even if the curves have been sliced.
    return values.assign_coords(episode=json.loads(result.attrs["experiment"])["episodes"])


def get_scores_by_epsilon(
    result: xr.Dataset, variable: str, epsilon: Epsilons | None
) -> dict[float | None, xr.DataArray]:
    """Apply `get_scores` for each value of `epsilon`. Other variables have the single key None."""
    return {
        value: get_scores(result, variable, value) for value in list_epsilons(variable, epsilon)
    }


def get_recorded_values(result: xr.Dataset, variable: str) -> xr.DataArray:
    """Apply `selection.get_lane_values`, but reject a sample complexity assigned to `result`.

    Such a variable may have been rescaled or joined, so the bound of its censored runs is unknown.
    """
    values = selection.get_lane_values(result, variable)
    if CENSORED_AFTER in values.attrs:
        raise ValueError(
            f"variable={variable!r} is derived from compute_sample_complexity, so its runs can be "
            f"censored. Pass variable={SAMPLE_COMPLEXITY!r} and epsilon instead"
        )
    return values
