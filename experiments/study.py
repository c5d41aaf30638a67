"""Shared code of the studies. Each script runs the TOML file of the same name, and can resume."""

import contextlib
from pathlib import Path

import qgap_jax as qg
from qgap_jax.cli.experiment import Experiment
from qgap_jax.cli.job_execution import CommandOptions, run_jobs
from qgap_jax.cli.output_directory import OutputDirectory
from qgap_jax.cli.run_directory import JobOutputs, read_stored_runs, reserve_run_outputs
from qgap_jax.reporting.figure_utils import PaperFigure
from qgap_jax.reporting.report import make_figure_files, make_table_file

REPORT_FILES = ("figure.png", "figure.pdf", "finding.csv")
_PANEL_WIDTH = 3.7  # inches
_PANEL_HEIGHT = 3.3


class Study:
    """An experiment file, with one figure and one table of its results.

    Args:
        script_path: the study's script, NAME.py. It runs NAME.toml, and writes to results/NAME.

    Attributes:
        directory: the output directory, which `open_directory` sets.
        figure: the figure, which `create_axes` sets.
    """

    directory: OutputDirectory
    figure: PaperFigure

    def __init__(self, script_path):
        self.experiment_path = Path(script_path).with_suffix(".toml")
        self.output_path = Path("results", self.experiment_path.stem)
        self._directory_lock = contextlib.ExitStack()  # held until the report is written

    def open_directory(self):
        """Lock the output directory until `write_report` is called."""
        self.directory = self._directory_lock.enter_context(OutputDirectory.open(self.output_path))

    def run_experiment(self):
        """Run or resume the experiment, and return a list with one result for each MDP."""
        experiment = Experiment(self.experiment_path, read_stored_runs(self.output_path))
        return self.run_jobs(experiment.build_jobs())

    def run_jobs(self, jobs):
        """Run or resume a dict of `Job`s by name, and return a list of their results."""
        self.open_directory()
        job_outputs = [
            JobOutputs(
                job,
                self.directory,
                result_name=f"result-{name}.nc",
                checkpoint_name=f"checkpoints/{name}",
                report_patterns=REPORT_FILES,
            )
            for name, job in jobs.items()
        ]
        reserve_run_outputs(self.directory, job_outputs)
        return list(run_jobs(job_outputs, CommandOptions()))

    def create_axes(self, columns, rows=1):
        """Create the figure with `rows` x `columns` panels, and return their axes, flattened."""
        size = (_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows)
        self.figure = PaperFigure(figsize=size, layout="constrained")
        return self.figure.subplots(rows, columns, squeeze=False).ravel()

    def write_report(self, table):
        """Write the figure and the DataFrame `table` to the output directory, and print `table`."""
        files = make_figure_files(self.figure, "figure") | make_table_file(table, "finding")
        with self._directory_lock:
            self.directory.write_files(files)
        print(qg.format_table(table))
        print(f"The figure is in {self.output_path}")
