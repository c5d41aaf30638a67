"""The sample complexity of each lane: the episodes after which its policy stays epsilon-optimal."""

import numpy as np
import xarray as xr

from qgap_jax.analysis.options import (
    SAMPLE_COMPLEXITY,
    SUBOPTIMALITY,
    Epsilons,
    is_sequence,
    validate_epsilons,
)
from qgap_jax.results import selection

CENSORED_AFTER = "censored_after"  # the attribute that contains the final episode K
_RELATIVE_TOLERANCE = 1e-9  # so that a suboptimality equal to epsilon is not above it by rounding


def compute_sample_complexity(result: xr.Dataset, epsilon: Epsilons) -> xr.DataArray:
    """Compute the episodes after which each lane's suboptimality stays at or below `epsilon`.

    The curve is known only at the recorded episodes, which have two significant digits. The value
    is the first of these from which all records up to the final episode K are at most `epsilon`.
    An excursion above `epsilon` between two records, or after K, is not observed.

    A lane that is above `epsilon` at K is *censored*: its sample complexity exceeds K by an unknown
    amount. Its value is infinity, which `mean` and `median` of xarray and pandas do not skip. For
    intervals and tests, pass `variable="sample_complexity"` and `epsilon` to `summary`, `compare`,
    `intervals` or `rank`.

    Args:
        result: the result of a run with `record="suboptimality"`. For a partial result, K is the
            last recorded episode that all its started lanes have completed.
        epsilon: the permitted suboptimality in unnormalised rewards, or a sequence of such values.

    Returns:
        An array (agent, instance, seed), with the last dimension `epsilon` if `epsilon` is a
        sequence; a hyperparameter of that name then becomes `setting_epsilon`. A lane that was not
        run is NaN. The attribute `censored_after` is K.

    Raises:
        ValueError: `result` has no curve `suboptimality`, or `epsilon` is negative or not finite;
            or a lane's sample complexity may be among episodes that were sliced off the start.
    """
    epsilons = validate_epsilons(epsilon)
    result = selection.validate_result(result)
    if SUBOPTIMALITY not in result.data_vars:
        raise ValueError(
            f"The sample complexity requires the curve {SUBOPTIMALITY!r}, but result does not have "
            f"it. Run with record={SUBOPTIMALITY!r}."
        )
    curve = selection.get_curve(result, SUBOPTIMALITY)
    episodes = curve["episode"].values

    # The maximum over each record and all later ones is nonincreasing, so the number of its values
    # above epsilon is the index of the sample complexity.
    remaining_maxima = np.maximum.accumulate(curve.values[..., ::-1], axis=-1)
    was_run = ~np.isnan(curve.values).all(axis=-1)
    candidates = np.append(episodes, np.inf)
    complexities = []
    for value in epsilons:
        is_below = remaining_maxima <= value * (1 + _RELATIVE_TOLERANCE)
        indices = np.count_nonzero(~is_below, axis=-1)
        if episodes[0] > 1 and (indices == 0).any():
            raise ValueError(
                f"result starts at episode {episodes[0]:,}, where a lane already stays within "
                f"epsilon={value:g}, so its sample complexity is unknown. Pass a result that has "
                "the earlier episodes"
            )
        complexities.append(np.where(was_run, candidates[indices], np.nan))

    template = curve.isel(episode=0, drop=True)
    template = template.rename(SAMPLE_COMPLEXITY)
    template.attrs = {CENSORED_AFTER: int(episodes[-1])}
    if not is_sequence(epsilon):
        return template.copy(data=complexities[0])
    if "epsilon" in template.coords:
        template = template.rename(epsilon="setting_epsilon")
    return template.expand_dims(epsilon=epsilons, axis=-1).copy(data=np.stack(complexities, -1))
