"""Glob patterns for every file that a report may have.

Commands reserve these names before a run, when the report does not exist yet.
"""

from pathlib import PurePosixPath

_DETAILS_DIRECTORY = "details"


def _list_table_files(*stems: str) -> tuple[str, ...]:
    return tuple(f"{stem}.{suffix}" for stem in stems for suffix in ("csv", "md", "tex"))


def _list_figure_files(*stems: str) -> tuple[str, ...]:
    return tuple(f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf"))


# The report of one MDP, as version 0.1.0 wrote it.
LEGACY_REPORT_PATTERNS = (
    *_list_table_files("summary", "comparisons"),
    *_list_figure_files("regret", "regret-over-log", "regret-over-sqrt", "setting-*", "heatmap-*"),
)
# The report of one MDP.
MDP_REPORT_PATTERNS = (
    *LEGACY_REPORT_PATTERNS,
    *_list_figure_files("curve-*", "sample-complexity"),
    *_list_table_files("sample-complexity"),
    "lanes.csv",
)
# The comparison of all MDPs.
OVERVIEW_PATTERNS = (
    *_list_table_files("results-table", "exponents"),
    *_list_figure_files("panels", "scaling-*"),
    "summary.csv",
    "scaling.csv",
)
# The hyperparameters that tuning selected.
TUNING_PATTERNS = _list_table_files("tuned")


def get_report_path(name: str, subdirectory: str) -> str:
    """Locate a file of one MDP's report in the output directory.

    Args:
        name: the file's name, or one of `MDP_REPORT_PATTERNS`.
        subdirectory: the MDP's own subdirectory, or "" if it is the only MDP. Then only its CSV
            files are next to the overview, and the other files are in "details".

    Returns:
        A relative POSIX path.
    """
    if not subdirectory and not name.endswith(".csv"):
        subdirectory = _DETAILS_DIRECTORY
    return PurePosixPath(subdirectory, name).as_posix()
