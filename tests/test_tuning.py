"""Tuning, in the library and from experiment files, and result reuse when agents change."""

import dataclasses
import re
import warnings
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
from helpers import EXPERIMENT_TOML, ROOT, get_small_mdp, run_on_cpu

import qgap_jax as qg
from qgap_jax.cli.experiment import Experiment
from qgap_jax.reporting import report
from qgap_jax.tuning_record import check_tuning_overlap

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its grid")
TUNING_TOML = EXPERIMENT_TOML.replace(
    "c = [0.5, 1.0]", 'c = [0.5, 1.0]\n[[agents]]\nname = "amb"\n[tune]\nseeds = 5'
)
RUN_COMMAND = ("run", "e.toml", "--out", "out")


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr(report, "_render_figure_files", lambda *_: {})
    monkeypatch.setattr(report, "make_figure_files", lambda *_, **__: {})


def tune_on_small_mdp(agents, seeds=5, **options):
    return qg.tune(agents, get_small_mdp(), 500, seeds, progress=False, **options)


def test_tune_selects_the_best_of_each_algorithm_on_separate_seeds():
    c_values = [0.003, 0.03, 0.3, 3]
    grid = [qg.sweep(qg.UCBHoeffding, c=c_values), qg.sweep(qg.AMB, c=c_values), qg.RefinedAMB()]
    best = tune_on_small_mdp(grid)
    assert best.result.seed.values.tolist() == list(range(10**6, 10**6 + 5))
    for agents, selected in zip(grid[:2], best, strict=False):
        result = run_on_cpu(agents, get_small_mdp(), 500, best.result.seed)
        means = result.regret[:, 0, :, -1].mean("seed")
        assert selected == agents[means.values.argmin()]
    assert best.table.candidates.tolist() == [4, 4, 1] and best.table.setting[0] == f"c={best[0].c}"
    evaluation = run_on_cpu(best, get_small_mdp(), 500, 5)
    assert evaluation.agent.values.tolist() == best.table.agent.tolist()


@pytest.mark.parametrize(("instances", "seed_count"), [(None, 100), (3, 34), (18, 10)])
def test_default_seeds_give_each_candidate_a_hundred_runs(instances, seed_count):
    best = qg.tune(
        qg.sweep(qg.UCBHoeffding, c=[1, 2]), get_small_mdp(instances), 10, progress=False
    )
    assert best.result.sizes["seed"] == seed_count


def test_selected_agent_is_rejected_on_its_tuning_lanes():
    grid = qg.sweep(qg.UCBHoeffding, c=[1, 2])
    selected, only_candidate = tune_on_small_mdp([grid, qg.AMB()], seeds=range(5))
    # The first instance of both MDPs is the one that was tuned on.
    for mdp in (qg.random_mdp(*get_small_mdp().shape), get_small_mdp(3)):
        with pytest.raises(ValueError, match=r"seeds 3, 4, .*seeds=range\(5, 8\)"):
            check_tuning_overlap([selected], mdp, [3, 4, 5])
    check_tuning_overlap([selected], get_small_mdp(), range(5, 8))
    check_tuning_overlap([selected], qg.random_mdp(*get_small_mdp().shape, seed=1), range(5))
    check_tuning_overlap(
        [*grid, only_candidate, dataclasses.replace(selected)], get_small_mdp(), range(5)
    )


def test_retuned_agent_records_the_seeds_of_both_tunings():
    best = tune_on_small_mdp(qg.sweep(qg.UCBHoeffding, c=[0.1, 20]), seeds=range(5))
    retuned = tune_on_small_mdp([best, qg.UCBHoeffding(c=30)], seeds=range(3, 8))
    assert retuned == best
    for seed in (0, 7):
        with pytest.raises(ValueError, match=f"with the seeds {seed},"):
            check_tuning_overlap(retuned, get_small_mdp(), [seed])


def test_labels_are_tuned_separately():
    forms = ("printed", "remaining")
    grid = [qg.sweep(qg.UCBHoeffding, c=[1, 3], form=form, label=form) for form in forms]
    assert [(agent.label, agent.c) for agent in tune_on_small_mdp(grid)] == [
        ("printed", 1),
        ("remaining", 1),
    ]


@pytest.mark.extended
def test_grid_edge_warns_unless_the_grid_cannot_be_extended():
    with pytest.warns(UserWarning, match="ucb-hoeffding.*c = 1 is the least value tried"):
        tune_on_small_mdp(qg.sweep(qg.UCBHoeffding, c=[1, 2, 4]))

    class BoundedC(qg.UCBHoeffding):
        def __post_init__(self):
            if self.c < 1:
                raise ValueError("c must be at least 1")

    class UnusedHyperparameter(qg.UCBHoeffding):
        unused: float = 1.0

    with warnings.catch_warnings(action="error"):
        best = tune_on_small_mdp(
            [qg.sweep(BoundedC, c=[1, 2, 4]), qg.sweep(UnusedHyperparameter, unused=[1, 2, 3])]
        )
    assert best[0].c == 1 and best[1].unused == 2


def test_extended_grid_runs_only_the_new_candidates(tmp_path, episode_counts):
    tune_on_small_mdp(qg.sweep(qg.UCBHoeffding, c=[1, 2]), checkpoint=tmp_path)
    assert (
        tune_on_small_mdp(qg.sweep(qg.UCBHoeffding, c=[0.5, 1, 2]), checkpoint=tmp_path)[0].c == 0.5
    )
    assert sum(episode_counts) == 3 * 5 * 500


@pytest.mark.extended
def test_run_command_tunes_and_then_evaluates(qgap, episode_counts):
    with pytest.warns(UserWarning, match="c = 0.5 is the least"):
        qgap(*RUN_COMMAND, text=TUNING_TOML)
    assert sum(episode_counts) == (3 + 2) * 5 * 500
    qgap(*RUN_COMMAND, text=TUNING_TOML)
    assert sum(episode_counts) == (3 + 2) * 5 * 500
    expected = run_on_cpu([qg.UCBHoeffding(c=0.5), qg.AMB()], get_small_mdp(), 500, 5)
    xr.testing.assert_identical(qg.load("out/result.nc"), expected)
    assert pd.read_csv("out/tuned.csv").setting[0] == "c=0.5"
    assert qg.load("out/tuning/result.nc").seed.min() == 10**6
    assert "Tuning on" in qgap("run", "e.toml", "--dry-run", text=TUNING_TOML)


@pytest.mark.extended
def test_tutorial_experiment_file_is_valid(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"^```[^\n]+\n(.*?)^```", page, re.S | re.M)
    (tmp_path / "fast_fade.py").write_text(blocks[0])
    (tmp_path / "study.toml").write_text(blocks[-1])
    experiment = Experiment(tmp_path / "study.toml")
    tuning_jobs = experiment.build_tuning_jobs(experiment.build_jobs())
    assert [job.shape for job in tuning_jobs.values()] == [(33, 1, 100)] * 2


def test_tune_table_samples_separate_instances(tmp_path):
    (tmp_path / "e.toml").write_text(TUNING_TOML + "\ninstances = 3\nepisodes = 100")
    experiment = Experiment(tmp_path / "e.toml")
    (tuning_job,) = experiment.build_tuning_jobs(experiment.build_jobs()).values()
    assert tuning_job.shape == (3, 3, 5) and tuning_job.episodes == 100
    assert not (tuning_job.mdp.rewards == get_small_mdp().rewards).any()


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("[tune]\nseeds = [4, 5]", r"seeds \[4\] would be used for both"),
        ("[tune]\nseed = 4", "Did you mean 'seeds'"),
        ('[tune]\nstatistic = "iqn"', "Did you mean 'iqm'"),
        ('[report]\nwidth = "colum"', "Did you mean 'column'"),
        ('[report]\nvariable = "decided"', "add it to record"),
        ('[report]\nscaling = "states"', "differ in states"),
        ('[report]\nscaling = "min_gap"', "differ in min_gap"),
        ("label = 'math:$\\nonsense$'", "Cannot parse the formula"),
    ],
)
def test_invalid_tune_or_report_options_raise_before_running(qgap, episode_counts, suffix, message):
    with pytest.raises(ValueError, match=message):
        qgap(*RUN_COMMAND, text=EXPERIMENT_TOML + suffix)
    assert not episode_counts


@pytest.mark.parametrize("option", ["--checkpoint", "--no-checkpoint"])
@pytest.mark.extended
def test_changed_or_removed_agents_are_archived_and_reused(qgap, episode_counts, option):
    all_agents_result = run_on_cpu(
        qg.sweep(qg.UCBHoeffding, c=[0.5, 0.7, 1]), get_small_mdp(), 500, 5
    )
    for c_values, new_count in [([0.5, 1.0], 2), ([0.7, 1.0], 1), ([1.0], 0), ([1.0, 0.5], 0)]:
        episode_counts.clear()
        qgap(*RUN_COMMAND, option, text=EXPERIMENT_TOML.replace("[0.5, 1.0]", str(c_values)))
        assert sum(episode_counts) == new_count * 5 * 500
        expected = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=c_values), get_small_mdp(), 500, 5)
        xr.testing.assert_identical(qg.load("out/result.nc"), expected)
        assert len(pd.read_csv("out/summary.csv")) == len(c_values)
    qgap("report", "out/result.nc", "--out", "out")
    assert qg.combine(Path("out").rglob("*.nc")).sortby("c").regret.equals(all_agents_result.regret)


def write_custom_agents(tmp_path, *versions):
    """Write one agent file for each (bonus scale, label), and return an experiment with them."""
    text = EXPERIMENT_TOML
    for scale, label in versions:
        (tmp_path / f"v{scale}.py").write_text(
            "import qgap_jax as qg\nclass Custom(qg.UCBHoeffding):\n"
            f"    def bonus(self, t, step):\n        return {scale} / t\n"
        )
        text += f'[[agents]]\nname = "v{scale}.py:Custom"\nlabel = "{label}"\n'
    return text


@pytest.mark.parametrize("option", ["--checkpoint", "--no-checkpoint"])
@pytest.mark.slow
def test_edited_agent_needs_a_new_label_and_every_version_is_archived(
    qgap, episode_counts, tmp_path, option
):
    qgap(*RUN_COMMAND, option, text=write_custom_agents(tmp_path, (1, "custom")))
    original_regret = qg.load("out/result.nc").regret.sel(agent="custom").values
    with pytest.raises(ValueError, match="Give the edited agent a new label"):
        qgap(*RUN_COMMAND, option, text=write_custom_agents(tmp_path, (9, "custom")))
    edits = [
        ([(9, "new")], 1),
        ([(1, "new"), (9, "custom")], 0),
        ([(9, "custom"), (9, "duplicate")], 1),
    ]
    for versions, new_count in edits:
        episode_counts.clear()
        qgap(*RUN_COMMAND, option, text=write_custom_agents(tmp_path, *versions))
        assert sum(episode_counts) <= new_count * 5 * 500  # a duplicate may be in the checkpoint
        result = qg.load("out/result.nc")
        for scale, label in versions:
            assert (result.regret.sel(agent=label).values == original_regret).all() == (scale == 1)
        stored_regrets = [qg.load(file).regret.values for file in Path("out").rglob("*.nc")]
        assert any(
            (agent == original_regret).all() for regret in stored_regrets for agent in regret
        )


def test_changed_mdp_shape_is_not_reported_as_changed_code(qgap):
    qgap(*RUN_COMMAND)
    with pytest.raises(ValueError, match=r"and is now \[2, 4, 3\]\. To run it separately"):
        qgap(*RUN_COMMAND, text=EXPERIMENT_TOML.replace("horizon = 3", "horizon = 2"))


def test_removed_mdp_error_names_its_result_file(qgap):
    qgap(*RUN_COMMAND, text=EXPERIMENT_TOML.replace("horizon = 3", "horizon = [2, 3]"))
    with pytest.raises(ValueError, match=r"H2-S4-A3\.nc has an MDP that the experiment does not"):
        qgap(*RUN_COMMAND)


def test_changed_title_or_report_options_compute_nothing(qgap, episode_counts):
    qgap(*RUN_COMMAND, "--no-checkpoint")
    episode_counts.clear()
    text = EXPERIMENT_TOML.replace("horizon", 'title = "Small"\nhorizon')
    text += '[report]\nstatistic = "iqm"'
    qgap(*RUN_COMMAND, "--no-checkpoint", text=text)
    table = Path("out/results-table.md").read_text()
    assert not episode_counts and "Small" in table and "Interquartile" in table


@pytest.mark.extended
def test_run_command_with_an_extended_grid_runs_only_new_agents(qgap, episode_counts):
    qgap(*RUN_COMMAND, text=TUNING_TOML)
    episode_counts.clear()
    qgap(*RUN_COMMAND, text=TUNING_TOML.replace("[0.5, 1.0]", "[0.1, 0.5, 1.0]"))
    assert sum(episode_counts) == 2 * 5 * 500 and qg.load("out/result.nc").c.values.tolist() == [
        0.1,
        2,
    ]


def test_run_rejects_the_seeds_on_which_an_agent_was_tuned():
    grid = qg.sweep(qg.UCBHoeffding, c=[0.1, 1])
    best = qg.tune(grid, get_small_mdp(), 50, seeds=range(10), progress=False)
    with pytest.raises(ValueError, match=r"seeds=range\(10, 20\)"):
        run_on_cpu(best, get_small_mdp(), 50, 10)
    assert run_on_cpu(best, get_small_mdp(), 50, range(10, 20)).sizes["seed"] == 10


def test_tune_table_defaults_to_100_runs_per_candidate(tmp_path):
    (tmp_path / "e.toml").write_text(EXPERIMENT_TOML + "[tune]\n")
    experiment = Experiment(tmp_path / "e.toml")
    (job,) = experiment.build_tuning_jobs(experiment.build_jobs()).values()
    assert len(job.seeds) == 100
