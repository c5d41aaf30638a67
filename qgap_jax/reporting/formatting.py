r"""Formatting of labels and numbers for figures and tables.

A user's label is printed literally, whatever characters it contains. The exception is a label with
the prefix "math:", whose parts between dollar signs are formulas, as in "math:$\epsilon$-greedy".

The CLI imports this module at startup, so Matplotlib is imported only where it is used.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping

from qgap_jax.utils import validation

MATH_PREFIX = "math:"
DISPLAY_NAMES = {
    "ucb-hoeffding": "UCB-Hoeffding",
    "ulcb-hoeffding": "ULCB-Hoeffding",
    "refined-amb": "Refined AMB",
    "amb": "AMB",
    "epsilon-greedy": "Epsilon-greedy",
    "ucb-bernstein": "UCB-Bernstein",
    "ucb-momentum": "UCB Momentum",
    "ucb2": "UCB2",
    "ucb-advantage": "UCB-Advantage",
    "q-early-settled": "Q-EarlySettled-Advantage",
    "randql": "RandQL",
    "staged-randql": "Staged-RandQL",
    "ucbvi": "UCBVI",
    "strong-euler": "StrongEuler",
    "mvp": "MVP",
    "psrl": "PSRL",
    "rlsvi": "RLSVI",
    "fedq-hoeffding": "FedQ-Hoeffding",
    "fedq-bernstein": "FedQ-Bernstein",
    "lsvi-ucb": "LSVI-UCB",
}
_HEADINGS = {"rounds": "Communication rounds"}  # by variable
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "[": "{[}",  # after \\, LaTeX would parse [ and * as arguments
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}
_TICK_SUFFIXES = ((1e9, "B"), (1e6, "M"), (1e3, "k"))


def get_display_name(label: object) -> str:
    """Convert an agent's label to the name used in papers.

    Args:
        label: an agent's label, such as "ucb-hoeffding(c=1)".

    Returns:
        A name such as "UCB-Hoeffding (c=1)", or `str(label)` if the algorithm is not built in.
    """
    match = re.fullmatch(r"([a-z0-9-]+)(\(.*\))?((?: #\d+)?)", str(label))
    if not match or match[1] not in DISPLAY_NAMES:
        return str(label)
    algorithm, hyperparameters, duplicate_suffix = match.groups()
    name = DISPLAY_NAMES[algorithm]
    if hyperparameters:
        name += f" {hyperparameters}"
    return name + duplicate_suffix


def resolve_display_names(
    labels: Iterable[str], overrides: Mapping[str, str] | None
) -> dict[str, str]:
    """Choose the name to display for each agent.

    Args:
        labels: the labels of all agents.
        overrides: user-supplied names by label, which take precedence over `get_display_name`.

    Returns:
        The names by label, in the order of `labels`.

    Raises:
        ValueError: a key of `overrides` is not in `labels`.
    """
    display_names = {label: get_display_name(label) for label in labels}
    for label, name in (overrides or {}).items():
        validation.validate_choice("agent", label, display_names)
        display_names[label] = name
    return display_names


def escape_label(label: object, escape: Callable[[str], str]) -> str:
    """Escape a label, except for the formulas of a label with `MATH_PREFIX`.

    Args:
        label: a value to display as a string.
        escape: the function that escapes literal text for the output format.

    Returns:
        The escaped label, without `MATH_PREFIX`.
    """
    text = str(label)
    if not text.startswith(MATH_PREFIX):
        return escape(text)
    # The parts alternate between literal text and formulas.
    parts = re.split(r"(\$[^$]+\$)", text.removeprefix(MATH_PREFIX).lstrip())
    parts[::2] = [escape(part) for part in parts[::2]]
    return "".join(parts)


def join_labels(labels: Iterable[str | None], separator: str) -> str:
    """Join the nonempty `labels` into one label, which has `MATH_PREFIX` if any of them has."""
    texts = [label for label in labels if label]
    text = separator.join(text.removeprefix(MATH_PREFIX) for text in texts)
    return MATH_PREFIX + text if any(text.startswith(MATH_PREFIX) for text in texts) else text


def escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX prints it literally, including `--`."""
    escaped_text = "".join(_LATEX_ESCAPES.get(character, character) for character in text)
    return re.sub(r"-(?=-)", "-{}", escaped_text)


def escape_for_matplotlib(label: object) -> str:
    """Escape a label for the text engine that Matplotlib's `rcParams` select.

    Every string with user-supplied text or a special character must be escaped exactly once.

    Args:
        label: a value to display as a string.

    Returns:
        The string to pass to Matplotlib.
    """
    import matplotlib

    if matplotlib.rcParams["text.usetex"]:
        return escape_label(label, escape_latex)
    if not matplotlib.rcParams["text.parse_math"]:
        return escape_label(label, str)
    return escape_label(label, lambda text: text.replace("$", r"\$"))


def validate_formulas(label: str) -> None:
    """Raise `ValueError` if `label` has `MATH_PREFIX` and Matplotlib cannot parse its formulas."""
    if not label.startswith(MATH_PREFIX):
        return
    import matplotlib
    from matplotlib.mathtext import MathTextParser

    if matplotlib.rcParams["text.usetex"]:  # LaTeX accepts more than mathtext
        return
    try:
        MathTextParser("path").parse(escape_for_matplotlib(label))
    except ValueError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(
            f"Cannot parse the formula in label='{label}': {cause}. Correct the formula, or "
            f"remove the prefix {MATH_PREFIX!r} to print the label literally."
        ) from None


def capitalise_first(text: str) -> str:
    """Capitalise the first character of `text`, and leave the others unchanged."""
    return text[:1].upper() + text[1:]


def format_heading(variable: str) -> str:
    """Format a variable's name as a heading: "Local switches" for "local_switches"."""
    return _HEADINGS.get(variable, capitalise_first(variable.replace("_", " ")))


def format_bound_name(name: str) -> str:
    """Format a bound's name for a legend: "fine-grained bound" for "fine_grained"."""
    name = name.replace("refined_amb", "Refined AMB").replace("_", " ")
    return re.sub(r"\b(fine|worst|model) ", r"\1-", name) + " bound"


def format_number(value: object) -> str:
    """Format a float with three significant digits or all its integer digits; else use `str`."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def format_censored(value: float, final_episode: int) -> str:
    """Format a sample complexity, which is "> K" if it is infinite."""
    return f"> {final_episode:,}" if value == math.inf else format_number(value)


def format_tick(value: float, position: float = 0) -> str:
    """Format `value` as a tick label, such as 250k or 1.5M. Matplotlib also passes `position`."""
    for scale, suffix in _TICK_SUFFIXES:
        if abs(value) >= scale:
            return f"{value / scale:g}{suffix}"
    return f"{value:g}"
