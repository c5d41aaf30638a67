"""The `qgap` command line.

Typer derives the options from the commands' parameters, and the help texts from their docstrings
and annotations. Each command imports its implementation when called, so `--help` loads no JAX.
"""

import atexit
import gc
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from qgap_jax.cli import USER_MODULE_PREFIX
from qgap_jax.utils import locking, signals
from qgap_jax.utils.atomic_io import CHECKPOINT_SECONDS

if TYPE_CHECKING:
    from qgap_jax.cli.job_execution import CommandOptions

# Each saves a checkpoint and exits: Ctrl-C, and the signals for a wall-time or CPU-time limit.
_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGXCPU")
_INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as in shells
_GC_THRESHOLD = 200_000  # net allocations between two garbage collections
# Errors whose message is clear without the name of the exception type.
_EXPECTED_ERRORS = (
    ValueError,
    TypeError,
    OSError,
    MemoryError,
    ImportError,
    NotImplementedError,
    locking.LockLostError,
)

app = typer.Typer(
    help="Regret experiments on episodic tabular MDPs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DeviceOption = Annotated[
    str, Option(help="cpu, gpu, or auto for the device that is expected to be faster.")
]
WorkersOption = Annotated[int | None, Option(help="Number of cores to use. [default: all]")]
CheckpointOption = Annotated[bool, Option(help="Save checkpoints, so that a rerun resumes.")]
CheckpointEveryOption = Annotated[
    float, Option(metavar="SECONDS", help="Minimum interval between checkpoints.")
]
ProgressOption = Annotated[
    bool, Option(help="Show a progress bar, or without a terminal a periodic log line.")
]


@app.command("paper")
def run_paper_command(
    scale: Annotated[
        list[int] | None, Option(help="MDP size, 1 to 4. Repeatable. [default: all]")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Output directory. [default: results/paper and results/paper-remaining]"),
    ] = None,
    form: Annotated[
        str | None, Option(help="Form of the bonus: printed or remaining. [default: both]")
    ] = None,
    instances: Annotated[
        int | None, Option(metavar="N", help="Test each claim on N random MDPs per scale.")
    ] = None,
    device: DeviceOption = "auto",
    workers: WorkersOption = None,
    checkpoint: CheckpointOption = True,
    checkpoint_every: CheckpointEveryOption = CHECKPOINT_SECONDS,
    progress: ProgressOption = True,
) -> None:
    """Run the paper's experiment, plot its figure, and test its claims."""
    from qgap_jax.cli.paper import get_output_paths, reproduce_paper

    output_paths = get_output_paths(form, instances, out)
    options = _make_command_options(device, workers, checkpoint, checkpoint_every, progress)
    reproduce_paper(scale or [], instances, output_paths, options)


@app.command("run")
def run_experiment_command(
    file: Annotated[Path, Argument(help="An experiment file, in TOML.")],
    out: Annotated[
        Path | None, Option(help="Output directory. [default: results/NAME for NAME.toml]")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only estimate the lane count, memory and time.")
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Address of a Dask scheduler.")
    ] = None,
    device: DeviceOption = "auto",
    workers: WorkersOption = None,
    checkpoint: CheckpointOption = True,
    checkpoint_every: CheckpointEveryOption = CHECKPOINT_SECONDS,
    progress: ProgressOption = True,
) -> None:
    """Run an experiment. A rerun resumes it, or computes only what was added."""
    from qgap_jax.cli.dry_run import print_cost_estimates
    from qgap_jax.cli.run import run_experiment

    options = _make_command_options(
        device, workers, checkpoint, checkpoint_every, progress, scheduler
    )
    if dry_run:
        print_cost_estimates(file, options)
    else:
        run_experiment(file, out or Path("results", file.stem), options)


@app.command("report")
def run_report_command(
    files: Annotated[
        list[Path],
        Argument(help="Result files, or checkpoint or output directories. Several are combined."),
    ],
    out: Annotated[
        Path | None, Option(help="Output directory. [default: NAME-report, next to the first path]")
    ] = None,
    by_mdp: Annotated[
        bool, Option("--by-mdp", help="Combine the files of each MDP, and compare the MDPs.")
    ] = False,
    new_instances: Annotated[
        bool, Option("--new-instances", help="Treat different MDPs as instances of one family.")
    ] = False,
    statistic: Annotated[
        str, Option(help="Statistic of the tables: median, mean, cautious-mean or iqm.")
    ] = "median",
    band: Annotated[
        str, Option(help="Band around curves: percentiles, or a statistic for its interval.")
    ] = "percentiles",
    variable: Annotated[
        str, Option(help="Curve in the table and the panels, policy_value or sample_complexity.")
    ] = "regret",
    higher_is_better: Annotated[
        bool, Option("--higher-is-better", help="Mark the highest value as the table's best.")
    ] = False,
    width: Annotated[
        str | None, Option(help="Width of the panels: column, page, iclr, neurips, or inches.")
    ] = None,
    log_axes: Annotated[
        bool | None, Option("--log-axes/--linear-axes", help="Axis scale of the curves.")
    ] = None,
    scaling: Annotated[
        list[str] | None, Option(help="Fit exponents in min_gap, horizon, states or actions.")
    ] = None,
    epsilon: Annotated[
        list[float] | None,
        Option(help="Report the sample complexity for this suboptimality. Repeatable."),
    ] = None,
    per_client: Annotated[
        bool, Option("--per-client", help="Draw curves against the episodes per client.")
    ] = False,
) -> None:
    """Write figures, and tables in CSV, Markdown and LaTeX, from saved results."""
    from qgap_jax.analysis.options import ReportOptions
    from qgap_jax.cli.report import get_default_report_path, write_report

    options = ReportOptions(
        statistic=statistic,
        band=band,
        variable=variable,
        higher_is_better=higher_is_better or None,
        width=_parse_width(width),
        log_axes=log_axes,
        scaling=scaling or None,
        epsilon=epsilon or None,
        per_client=per_client,
    )
    if out is None:
        out = get_default_report_path(files)
    write_report(files, out, options, by_mdp=by_mdp, new_instances=new_instances)


@app.command("inspect")
def run_inspect_command(
    file: Annotated[Path, Argument(help="An MDP file, experiment file or result file.")],
    episodes: Annotated[
        int | None, Option(help="K in the bounds. [default: the file's, or a million]")
    ] = None,
    horizon: Annotated[int | None, Option(help="H, for an MDP file without a step axis.")] = None,
    initial: Annotated[str | None, Option(help="The initial state's name or index.")] = None,
    discount: Annotated[float | None, Option(help="The discount factor.")] = None,
    terminal_rewards: Annotated[
        list[str] | None, Option(help="STATE=REWARD for ending in that state. Repeatable.")
    ] = None,
    reward_range: Annotated[
        tuple[float, float] | None, Option(help="The rewards that agents see as 0 and 1.")
    ] = None,
    ignore_columns: Annotated[
        list[str] | None, Option(help="A CSV column to skip. Repeatable.")
    ] = None,
    confirmed_names: Annotated[
        list[str] | None, Option(help="A name in the CSV file that is not a typo. Repeatable.")
    ] = None,
    array_names: Annotated[
        list[str] | None, Option(help="An npz array's name, such as transitions=Q. Repeatable.")
    ] = None,
    ignore_arrays: Annotated[
        list[str] | None, Option(help="An npz array to skip. Repeatable.")
    ] = None,
    axes: Annotated[
        str | None, Option(help="Axis order of an npz file's transitions, such as san.")
    ] = None,
    reward_axes: Annotated[
        str | None, Option(help="Axis order of an npz file's rewards, such as sa.")
    ] = None,
    available_axes: Annotated[
        str | None, Option(help="Axis order of an npz file's action mask, such as sa.")
    ] = None,
    rewards_by_successor: Annotated[
        bool | None,
        Option("--rewards-by-successor", help="An npz file has a reward for each successor."),
    ] = None,
) -> None:
    """Print an MDP's gaps and regret bounds."""
    from qgap_jax.cli.inspect import inspect_file

    inspect_file(
        file,
        episodes,
        horizon=horizon,
        initial=initial,
        discount=discount,
        terminal_rewards=terminal_rewards,
        reward_range=reward_range,
        ignore_columns=ignore_columns,
        confirmed_names=confirmed_names,
        array_names=array_names,
        ignore_arrays=ignore_arrays,
        axes=axes,
        reward_axes=reward_axes,
        available_axes=available_axes,
        rewards_by_successor=rewards_by_successor,
    )


def main() -> None:
    """Run the command line, and print any error as one message.

    With QGAP_TRACEBACK=1 in the environment, errors propagate with their traceback.
    """
    # Importing and tracing allocate many long-lived objects. With the default threshold, the
    # garbage collector spends a fifth of a short job on scanning them.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    warnings.formatwarning = _format_warning
    # Looked up by name, because not every platform has all of them.
    stop_signals = [member for member in signal.Signals if member.name in _STOP_SIGNAL_NAMES]
    try:
        with signals.handle_signals(stop_signals):
            app(prog_name="qgap")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    except Exception as error:
        if os.environ.get("QGAP_TRACEBACK"):
            raise
        sys.exit(f"qgap: error: {_format_error(error)}")


def _make_command_options(
    device: str,
    workers: int | None,
    checkpoint: bool,
    checkpoint_every: float,
    progress: bool,
    scheduler: str | None = None,
) -> "CommandOptions":
    """Bundle the options that `qgap paper` and `qgap run` share."""
    from qgap_jax.cli.job_execution import CommandOptions
    from qgap_jax.runner.execution import ExecutionOptions

    execution = ExecutionOptions(
        device=device, workers=workers, checkpoint_every=checkpoint_every, progress=progress
    )
    return CommandOptions(execution, checkpoint=checkpoint, scheduler=scheduler)


def _parse_width(width: str | None) -> str | float | None:
    """Convert a decimal `width` to inches. A named width is returned unchanged."""
    if width and width.replace(".", "", 1).isdigit():
        return float(width)
    return width


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"qgap: warning: {message}\n"


def _format_error(error: Exception) -> str:
    """Describe `error`, with the location in a user's agent file if it was raised there."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = str(error)
    if not isinstance(error, _EXPECTED_ERRORS):
        message = f"{type(error).__name__}: {message}"
    location = _find_user_code_location(error)
    return f"{message} ({location})" if location else message


def _find_user_code_location(error: BaseException) -> str | None:
    """Return the innermost line of a user's agent file in `error` or its causes, if any."""
    cause: BaseException | None = error
    while cause:
        for frame, line_number in reversed(list(traceback.walk_tb(cause.__traceback__))):
            if frame.f_globals.get("__name__", "").startswith(USER_MODULE_PREFIX):
                return f"{frame.f_code.co_filename}, line {line_number}"
        cause = cause.__cause__
    return None
