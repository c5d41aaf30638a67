"""The valid values of the options of statistics and reports.

The CLI validates them before a run, so this module has no slow imports.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from qgap_jax.utils import validation

type Epsilons = float | Sequence[float]

SAMPLE_COMPLEXITY = "sample_complexity"  # a `variable` that is computed from `SUBOPTIMALITY`
SUBOPTIMALITY = "suboptimality"
POLICY_VALUE = "policy_value"

# The name of each statistic in a caption.
STATISTICS = {
    "median": "median",
    "mean": "mean",
    "cautious-mean": "mean",
    "iqm": "interquartile mean",
}
MEAN_STATISTICS = ("mean", "cautious-mean")
TESTED_STATISTICS = ("median", "mean")  # supported by `summary`, `compare` and `fit_scaling`
BANDS = ("percentiles", *STATISTICS)
# In inches. "column" and "page" are for two-column papers, as at ICML and AISTATS.
FIGURE_WIDTHS = {"column": 3.25, "page": 6.75, "iclr": 5.5, "neurips": 5.5}
# The axis label of each quantity that regret can be fitted against.
SCALING_QUANTITIES = {
    "horizon": "Horizon H",
    "states": "States S",
    "actions": "Actions A",
    "episodes": "Episodes K",
    "min_gap": "Least gap",
}


def validate_confidence(confidence: float) -> None:
    """Raise `ValueError` unless `confidence` is at least 0.5 and less than 1."""
    validation.validate_float("confidence", confidence, 0.5, 1 - 1e-12)


def is_sequence(value: object) -> bool:
    """Return whether `value` is iterable, and is neither a string nor a zero-dimensional array."""
    has_items = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return has_items and not isinstance(value, str)


def validate_epsilons(epsilon: Any) -> list[float]:
    """Convert a number, or a sequence of numbers, to a list of distinct nonnegative floats."""
    values = epsilon if is_sequence(epsilon) else [epsilon]
    epsilons = [validation.validate_float("epsilon", value) for value in values]
    if not epsilons:
        raise ValueError("epsilon is empty. Pass at least one value")
    return list(dict.fromkeys(epsilons))


def list_epsilons(variable: str, epsilon: Epsilons | None) -> Sequence[float | None]:
    """List the values of `epsilon` for a sample complexity, or return [None] for other variables.

    Raises:
        ValueError: `epsilon` is invalid, is missing, or does not apply to `variable`.
    """
    if variable != SAMPLE_COMPLEXITY:
        if epsilon is not None:
            raise ValueError(
                f"epsilon={epsilon!r} requires variable={SAMPLE_COMPLEXITY!r}, but "
                f"variable={variable!r}"
            )
        return [None]
    if epsilon is None:
        raise ValueError(
            f"variable={variable!r} requires epsilon, the permitted suboptimality, such as "
            "epsilon=0.1"
        )
    return validate_epsilons(epsilon)


def validate_censored_statistic(statistic: str) -> None:
    """Raise `ValueError` unless `statistic` is valid for a sample complexity."""
    if statistic != "median":
        raise ValueError(
            f"statistic={statistic!r} is not valid for variable={SAMPLE_COMPLEXITY!r}: a censored "
            "run, which has not reached epsilon, has no value to average. Use statistic='median'."
        )


def is_higher_better(variable: str, higher_is_better: bool | None) -> bool:
    """Validate `higher_is_better`, and replace None by the default for `variable`."""
    if higher_is_better is None:
        return variable == POLICY_VALUE
    validation.validate_choice("higher_is_better", higher_is_better, (True, False))
    if higher_is_better and variable == SAMPLE_COMPLEXITY:
        raise ValueError(
            f"higher_is_better=True is not valid for variable={variable!r}, because censored runs "
            "cannot be ordered. Remove higher_is_better."
        )
    return higher_is_better


def check_cumulative(variable: str, operation: str) -> None:
    """Raise `ValueError` if `variable` is a built-in variable that does not accumulate over K."""
    if variable == SAMPLE_COMPLEXITY:
        raise ValueError(
            f"{operation} is not valid for variable={variable!r}, whose runs can be censored. Use "
            "summary or plot_sample_complexity."
        )
    if variable == SUBOPTIMALITY:
        raise ValueError(
            f"{operation} requires a cumulative curve, such as 'regret', but variable={variable!r} "
            "is not cumulative."
        )


def resolve_figure_width(width: str | float) -> float:
    """Convert a figure width to inches.

    Args:
        width: a key of `FIGURE_WIDTHS`, or a width in inches.

    Returns:
        The width in inches.

    Raises:
        ValueError: `width` is an unknown name, or is not between 1.5 and 50.
    """
    if isinstance(width, str):
        validation.validate_choice("width", width, FIGURE_WIDTHS)
        return FIGURE_WIDTHS[width]
    return validation.validate_float("width (in inches)", width, 1.5, 50)


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    """The `[report]` table of an experiment file, or the options of `qgap report`.

    Attributes:
        statistic: the statistic of the tables and scaling fits; a key of `STATISTICS`.
        band: the band around each curve; one of `BANDS`.
        variable: the variable of the results table, the panel figure and the scaling fits.
        higher_is_better: whether the results table marks the highest value as the best; see `rank`.
        width: the width of the panel figure. By default "column" for one MDP, and else "page".
        log_axes: whether the curves have logarithmic axes. With None, each figure has its default.
        scaling: the quantities to fit regret against. By default, those that vary among MDPs of
            one kind.
        epsilon: the permitted suboptimalities, for a table and a figure of the sample complexity.
        per_client: whether the curves are drawn against the episodes per client.
    """

    statistic: str = "median"
    band: str = "percentiles"
    variable: str = "regret"
    higher_is_better: bool | None = None
    width: str | float | None = None
    log_axes: bool | None = None
    scaling: Sequence[str] | None = None
    epsilon: Sequence[float] | None = None
    per_client: bool = False

    def __post_init__(self) -> None:
        validation.validate_choice("statistic", self.statistic, STATISTICS)
        validation.validate_choice("band", self.band, BANDS)
        for name, value in (("statistic", self.statistic), ("band", self.band)):
            if value == "cautious-mean" and self.variable != "regret":
                raise ValueError(
                    f"{name}='cautious-mean' requires variable='regret', but "
                    f"variable={self.variable!r}. Use {name}='mean'."
                )
        if self.width is not None:
            resolve_figure_width(self.width)
        for quantity in self.scaling or ():
            validation.validate_choice("quantity", quantity, SCALING_QUANTITIES)
        if self.scaling and not self.supports_scaling:
            raise ValueError(
                f"scaling requires a cumulative curve, but variable={self.variable!r}. Remove "
                "scaling, or use variable='regret'."
            )
        if self.epsilon is not None:
            validate_epsilons(self.epsilon)
        if self.variable == SAMPLE_COMPLEXITY:
            list_epsilons(self.variable, self.epsilon)
            validate_censored_statistic(self.statistic)
        is_higher_better(self.variable, self.higher_is_better)

    @property
    def supports_scaling(self) -> bool:
        """Whether exponents can be fitted to `variable`."""
        return self.variable not in (SAMPLE_COMPLEXITY, SUBOPTIMALITY, POLICY_VALUE)

    @property
    def ranking_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `rank` and `results_table`."""
        return {
            "statistic": self.statistic,
            "variable": self.variable,
            "higher_is_better": self.higher_is_better,
            "epsilon": self.epsilon if self.variable == SAMPLE_COMPLEXITY else None,
        }

    @property
    def required_variables(self) -> list[str]:
        """The recorded variables that the report needs."""
        names = [] if self.variable == SAMPLE_COMPLEXITY else [self.variable]
        if self.epsilon is not None:
            names.append(SUBOPTIMALITY)
        return names

    @property
    def tested_statistic(self) -> str:
        """The member of `TESTED_STATISTICS` for the summary, comparisons and exponents."""
        return "mean" if self.statistic in MEAN_STATISTICS else "median"
