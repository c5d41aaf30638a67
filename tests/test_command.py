"""The commands `paper`, `run`, `report` and `inspect`, from end to end."""

import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from helpers import EXPERIMENT_TOML, ROOT, get_small_mdp, run_command, run_on_cpu

import qgap_jax as qg
from qgap_jax.analysis.paper_claims import evaluate_claims
from qgap_jax.cli.experiment import Experiment
from qgap_jax.utils import validation


def test_help_imports_no_jax():
    arguments = [sys.executable, "-X", "importtime", "-m", "qgap_jax", "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "paper" in process.stdout and "typer" in imported
    assert not {"jax", "numpy"} & imported


def test_run_and_paper_defer_slow_imports():
    code = "import sys, qgap_jax.cli.paper, qgap_jax.cli.run, qgap_jax.cli.dry_run\n"
    code += "print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "jax" in imported and not {"xarray", "pandas", "matplotlib"} & imported


@pytest.mark.extended
def test_paper_writes_results_and_verdicts_for_both_forms(qgap, tmp_path):
    output = qgap("paper", "--scale", 1)
    for directory, form in [("paper", "printed"), ("paper-remaining", "remaining")]:
        names = {path.name for path in (tmp_path / "results" / directory).iterdir()}
        assert {"scale-1.nc", "figure.png", "figure.pdf", "summary.csv"} <= names
        result = qg.load(f"results/{directory}/scale-1.nc")
        assert result.regret.shape == (4, 1, 10, 370) and (result.form == form).all()
        table = pd.read_csv(f"results/{directory}/summary.csv")
        assert (table[table.claim == "is lower"].verdict == "holds").all()
    verdict_rows = [re.split("  +", line) for line in output.splitlines()[-13:]]
    assert len(output.splitlines()) < 20 and output.endswith("results/paper-remaining\n")
    assert verdict_rows[0] == ["claim", "printed form", "remaining form"]
    assert verdict_rows[5] == ["Refined AMB is near ULCB-Hoeffding", "does not hold", "holds"]
    for scale in (1, 2):
        with pytest.raises(ValueError, match="remaining form"):
            qgap("paper", "--scale", scale, "--out", "results/paper", "--form", "remaining")


@pytest.mark.extended
def test_paper_with_instances_reports_the_fraction_per_claim(qgap):
    output = qgap("paper", "--scale", 1, "--instances", 4, "--form", "printed")
    result = qg.load("results/paper-instances/scale-1.nc")
    holds = [evaluate_claims(result.isel(instance=i)).verdict == "holds" for i in range(4)]
    table = pd.read_csv("results/paper-instances/summary.csv")
    np.testing.assert_array_equal(table.share_holds.fillna(0), np.mean(holds, axis=0))
    assert table.share_holds.between(0.1, 0.9).any() and "100% (0%)" in output


@pytest.mark.extended
def test_study_gives_the_same_result_as_the_run_command(qgap):
    from experiments.study import Study

    qgap("run", "e.toml", "--out", "command")
    (result,) = Study("e.py").run_experiment()
    assert result.regret.equals(qg.load("command/result.nc").regret)


@pytest.mark.extended
def test_run_extends_a_result_and_report_plots_it(qgap, tmp_path):
    qgap("run", "e.toml")
    qgap("run", "e.toml", text=EXPERIMENT_TOML.replace("500", "700") + "iota = [1, 2]\n")
    expected = run_on_cpu(
        qg.sweep(qg.UCBHoeffding, c=[0.5, 1], iota=[1, 2]), get_small_mdp(), 700, 5
    )
    assert qg.load("results/e/result.nc").identical(expected)
    (tmp_path / "results/e/result.nc").rename("moved.nc")
    qgap("report", "moved.nc", "--log-axes")
    names = {path.name for path in (tmp_path / "moved-report/details").iterdir()}
    assert {"summary.tex", "comparisons.md", "regret-over-sqrt.pdf"} <= names
    assert {"setting-c.png", "heatmap-ucb-hoeffding.png"} <= names


@pytest.mark.parametrize("option", ["--checkpoint", "--no-checkpoint"])
@pytest.mark.extended
def test_run_rejects_the_directory_of_another_experiment(qgap, tmp_path, option):
    qgap("run", "e.toml", option)
    before = (tmp_path / "results/e/result.nc").read_bytes()
    changes = [("ucb-hoeffding", "amb"), ("states = 4", "states = 5")]
    for old, new in changes:
        with pytest.raises(ValueError, match="another directory"):
            qgap("run", "e.toml", option, text=EXPERIMENT_TOML.replace(old, new))
    assert (tmp_path / "results/e/result.nc").read_bytes() == before


@pytest.mark.slow
def test_changing_a_hyperparameter_computes_only_the_new_agent(qgap, episode_counts):
    for text in (EXPERIMENT_TOML, EXPERIMENT_TOML.replace("0.5", "0.7"), EXPERIMENT_TOML):
        qgap("run", "e.toml", text=text)
    assert sum(episode_counts) == 3 * 5 * 500 and qg.load("results/e/result.nc").c[0] == 0.5


@pytest.mark.slow
def test_run_supports_several_mdps_a_custom_agent_and_a_schedule(qgap, tmp_path):
    (tmp_path / "custom.py").write_text((ROOT / "experiments" / "my_agent.py").read_text())
    text = EXPERIMENT_TOML.replace("horizon = 3", "horizon = [2, 3]")
    text = text.replace("ucb-hoeffding", "custom.py:CountBonus")
    text += '[[agents]]\nname = "EpsilonGreedy"\n'
    text += 'epsilon = {schedule = "linear_schedule", init_value = 1, end_value = 0, '
    text += "transition_steps = 99}"
    qgap("run", "e.toml", text=text)
    assert qg.load("results/e/result-H2-S4-A3.nc").epsilon.values[-1] == "linear_schedule(1, 0, 99)"
    assert pd.read_csv("results/e/summary.csv").mdp.tolist() == ["H2-S4-A3"] * 3 + ["H3-S4-A3"] * 3


@pytest.mark.extended
def test_adding_an_mdp_renames_and_reuses_the_stored_result(qgap, tmp_path, episode_counts):
    qgap("run", "e.toml", text=EXPERIMENT_TOML.replace("actions = 3", "actions = 3\nseed = 1"))
    qgap("run", "e.toml", text=EXPERIMENT_TOML.replace("actions = 3", "actions = 3\nseed = [0, 1]"))
    names = sorted(path.name for path in (tmp_path / "results/e").glob("*.nc"))
    assert names == ["result-H3-S4-A3-seed=0.nc", "result-H3-S4-A3-seed=1.nc"]
    assert sum(episode_counts) == 2 * 10 * 500
    shutil.copy(tmp_path / "results/e" / names[0], "other.nc")
    with pytest.raises(ValueError, match="another directory"):
        qgap("report", "other.nc", "--out", "results/e")


def test_dry_run_writes_nothing(qgap, tmp_path):
    output = qgap("run", "e.toml", "--dry-run", text=EXPERIMENT_TOML.replace("500", "1e12"))
    assert "10 = 2 agents x 1 instances x 5 seeds" in output and "MB" in output
    assert "time:" in output and not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('kind = "gaps"\nhorizon = 2\nstates = 2\nactions = 2\nmin_gap = 0.0125', "0.0125"),
        ('kind = "RiverSwim"\nnoise = "bernoulli"', "Bernoulli"),
        ('kind = "deep-sea"\nsize = [3, 4]', "H=4"),
        ('kind = "grid_world"', "S=16"),
        ('kind = "over-exploration"', "H=2"),
        ('kind = "gymnasium"\nenv = "FrozenLake-v1"\nhorizon = 9\nmap_name = "8x8"', "S=65"),
        (
            f'path = "{ROOT.as_posix()}/experiments/machine.csv"\nhorizon = 7\ninitial = "new"',
            "H=7",
        ),
    ],
)
def test_inspect_accepts_every_mdp_kind(qgap, table, expected):
    output = qgap("inspect", "e.toml", text=f"[mdp]\n{table}")
    assert expected in output and "fine_grained" in output and "Z_mul" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes", "episode", "Did you mean 'episodes'"),
        ("episodes = 500", "", "episodes is missing"),
        ("states", "sates", "Did you mean 'states'"),
        ("states = 4", "", "states is missing"),
        ('"random"', '"randm"', "Did you mean 'random'"),
        ("ucb-hoeffding", "ucb-hoefding", "Did you mean 'ucb-hoeffding'"),
        ("c = ", "C = ", "agent 1.*Did you mean 'c'"),
        ("0.5", '"big"', "c must be"),
        ("seeds = 5", "seeds = 5,", "line 2"),
        ("[[agents]]", "[[agent]]", "Did you mean 'agents'"),
        ("c = [0.5, 1.0]", "seeds = 3", "seeds.*above"),
        ("c = [0.5, 1.0]", 'step_size = {schedule = "linear"}', "Did you mean 'linear_schedule'"),
    ],
)
def test_invalid_experiment_file_error_names_the_key(tmp_path, old, new, message):
    (tmp_path / "e.toml").write_text(EXPERIMENT_TOML.replace(old, new))
    with pytest.raises(ValueError, match=f"e.toml.*{message}"):
        Experiment(tmp_path / "e.toml").build_jobs()


@pytest.mark.extended
def test_error_prints_one_line_and_exits_with_status_1(tmp_path):
    source = (ROOT / "experiments" / "my_agent.py").read_text()
    (tmp_path / "custom.py").write_text(source.replace("visit.reward", "visit.rewrd"))
    (tmp_path / "e.toml").write_text(
        EXPERIMENT_TOML.replace("ucb-hoeffding", "custom.py:CountBonus")
    )
    for file, expected in [
        ("none.toml", "none.toml: No such file"),
        ("e.toml", "custom.py, line 2"),
    ]:
        process = run_command("run", file, cwd=tmp_path)
        assert (
            process.returncode == 1
            and expected in process.stderr
            and process.stderr.count("\n") == 1
        )


def test_missing_optional_dependency_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"\[gymnasium\]"):
        validation.import_optional("gymnasium", extra="gymnasium")


@pytest.mark.slow
def test_rerun_after_sigkill_equals_an_uninterrupted_run(tmp_path):
    (tmp_path / "e.toml").write_text(EXPERIMENT_TOML.replace("500", "6_000_000"))
    arguments = [sys.executable, "-m", "qgap_jax", "run", "e.toml", "--checkpoint-every", "0"]
    with subprocess.Popen([*arguments, "--workers", "1"], cwd=tmp_path) as process:
        while not list(tmp_path.rglob("checkpoint-*.npz")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL and not list(tmp_path.rglob("result.nc"))
    assert run_command("run", "e.toml", cwd=tmp_path).returncode == 0
    expected = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=[0.5, 1]), get_small_mdp(), 6_000_000, 5)
    np.testing.assert_array_equal(qg.load(tmp_path / "results/e/result.nc").regret, expected.regret)


def test_error_between_two_results_stops_the_running_jobs(qgap, monkeypatch):
    def raise_os_error(*_, **__):
        raise OSError("disk full")

    monkeypatch.setattr("qgap_jax.reporting.report.make_report", raise_os_error)
    long_job = "[[mdp]]\nhorizon = 2\nstates = 4\nactions = 3\nepisodes = 1e15\n"
    text = EXPERIMENT_TOML.replace("[mdp]", "[[mdp]]") + long_job
    with pytest.raises(OSError, match="disk full") as error_info:
        qgap("run", "e.toml", "--workers", 2, text=text)
    assert error_info.traceback  # it references the frames, so garbage collection closes nothing
    assert not [thread for thread in threading.enumerate() if thread.name == "qgap"]
