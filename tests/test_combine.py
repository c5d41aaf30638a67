"""Only consistent results can be joined, by `combine` or by any of xarray's functions."""

import json
import warnings

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, SHAPE, get_small_mdp, run_on_cpu
from scipy import stats

import qgap_jax as qg

SMALL_C = qg.UCBHoeffding(c=0.01)
LARGE_C = qg.UCBHoeffding(c=1)
FIRST_SEEDS = [0, 1, 2, 3, 4]
SECOND_SEEDS = [5, 6, 7, 8, 9]


def make_agent_class(scale):
    """Return a class whose name is fixed, and whose code depends on `scale`."""

    class Scaled(qg.UCBHoeffding):
        def value(self, best, _):
            return scale * best

    return Scaled


def run_agents(agents=LARGE_C, seeds=FIRST_SEEDS, mdp=None, episodes=200, **options):
    return run_on_cpu(agents, mdp or get_small_mdp(), episodes, seeds, **options)


def fake_other_versions(result):
    """Edit a result as if another JAX, with other digests for the same code, had produced it."""
    experiment = json.loads(result.attrs["experiment"])
    experiment["agents"] = [agent | {"code": "other"} for agent in experiment["agents"]]
    versions = result.attrs["versions"].replace(" jax ", " jax 9")
    return result.drop_vars("provenance").assign_attrs(
        versions=versions, experiment=json.dumps(experiment), format_version=1
    )


MINIMAL_JOIN = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
JOINS = {
    "concat": lambda a, b: xr.concat(
        [a, b], "seed", data_vars="all", coords="different", compat="equals"
    ),
    "concat that overrides": lambda a, b: xr.concat([a, b], "seed", **MINIMAL_JOIN),
    "merge": lambda a, b: xr.merge(
        [a, b[["regret", "provenance"]].reset_coords(drop=True)],
        join="outer",
        compat="no_conflicts",
    ),
    "combine_first": lambda a, b: a.combine_first(b),
    "by coords": lambda a, b: xr.combine_by_coords([b, a], combine_attrs="drop", **MINIMAL_JOIN),
    "one agent": lambda a, b: xr.concat([a.isel(agent=0), b.isel(agent=0)], "seed", **MINIMAL_JOIN),
}
INCONSISTENT_PAIRS = {
    "hyperparameters of|c = ": lambda: (run_agents(SMALL_C), run_agents(LARGE_C, SECOND_SEEDS)),
    "code of scaled differs by run": lambda: (
        run_agents(make_agent_class(1.0)()),
        run_agents(make_agent_class(0.9)(), SECOND_SEEDS),
    ),
    "definitions of regret": lambda: (
        run_agents(),
        run_agents(seeds=SECOND_SEEDS, regret="realised"),
    ),
    "another MDP": lambda: (
        run_agents(),
        run_agents(seeds=SECOND_SEEDS, mdp=qg.random_mdp(*SHAPE, seed=1)),
    ),
    "noise": lambda: (
        run_agents(),
        run_agents(seeds=SECOND_SEEDS, mdp=get_small_mdp().with_noise()),
    ),
    "occurs twice": lambda: (run_agents(), run_agents().assign_coords(seed=SECOND_SEEDS)),
}


@pytest.mark.parametrize("message", INCONSISTENT_PAIRS)
def test_statistics_reject_inconsistent_lanes_after_any_join(message):
    pair = INCONSISTENT_PAIRS[message]()
    for join in JOINS.values():
        with pytest.raises(ValueError, match=message):
            qg.summary(join(*pair))


def test_every_statistic_and_figure_rejects_a_saved_inconsistent_result(tmp_path):
    qg.save(
        JOINS["concat"](run_agents(SMALL_C), run_agents(LARGE_C, SECOND_SEEDS)),
        tmp_path / "joined.nc",
    )
    joined = qg.load(tmp_path / "joined.nc")
    functions = "percentiles intervals compare growth tidy rank results_table scaling_table"
    functions += " plot_regret plot_panels plot_visits plot_bounds plot_regret_split"
    for name in functions.split():
        with pytest.raises(ValueError, match=r"c = 0\.01 in some runs, and 1\.0 in others"):
            getattr(qg, name)(joined)


@pytest.mark.parametrize("join", JOINS)
def test_consistent_lanes_can_be_joined_with_xarray(join):
    joined = JOINS[join](run_agents(), run_agents(seeds=SECOND_SEEDS))
    complete = run_agents(seeds=10)
    assert qg.summary(joined).equals(qg.summary(complete))


def test_other_joins_that_would_give_wrong_statistics_are_rejected():
    shorter = run_agents()
    longer = run_agents(seeds=SECOND_SEEDS, episodes=300)
    options = MINIMAL_JOIN | {"join": "outer"}
    cases = {
        "lack episodes": xr.concat([shorter, longer], "seed", **options),
        "agent ucb-hoeffding occurs twice": xr.concat(
            [shorter, run_agents(SMALL_C)], "agent", **options
        ),
        "instance 0 occurs twice": xr.concat([shorter, shorter], "instance", **options),
        "extra dimension 'day'": xr.concat([shorter, shorter], "day", data_vars="all"),
        "cannot be checked": xr.concat(
            [shorter[["regret"]], run_agents(SMALL_C, SECOND_SEEDS)[["regret"]]], "seed", **options
        ),
    }
    for message, joined in cases.items():
        with pytest.raises(ValueError, match=message):
            qg.summary(joined)
    with pytest.raises(ValueError, match="ended at different episodes"):
        qg.plot_visits(xr.concat([shorter, longer], "seed", **MINIMAL_JOIN, join="inner"))


def test_results_of_format_1_are_checked_without_provenance():
    stored = qg.load(ROOT / "tests/data/v1/result.nc")
    later = stored.assign_coords(seed=stored.seed + 100)
    for other, message in [
        (later.assign_coords(c=later.c * 2), "has c = "),
        (later.assign(mdp_rewards=later.mdp_rewards / 2), "different MDPs"),
    ]:
        with pytest.raises(ValueError, match=message):
            qg.summary(JOINS["concat"](stored, other))
    halves = [stored.isel(seed=[0]), stored.isel(seed=slice(1, None))]
    assert qg.combine(halves).regret.equals(stored.regret)
    np.testing.assert_array_equal(qg.mdp_of(qg.combine(halves)).rewards, qg.mdp_of(stored).rewards)


def test_any_split_combines_to_the_complete_run(tmp_path):
    agents = [SMALL_C, LARGE_C, qg.EpsilonGreedy()]
    mdp = get_small_mdp(3)
    complete = run_agents(agents, 10, mdp)
    parts = [
        run_agents(agent, seeds, mdp) for agent in agents for seeds in (SECOND_SEEDS, FIRST_SEEDS)
    ]
    parts[0:1] = [parts[0].isel(instance=[2]), run_agents(SMALL_C, SECOND_SEEDS, get_small_mdp(2))]
    qg.save(parts[2], tmp_path / "part.nc")
    with warnings.catch_warnings(action="error"):
        combined = qg.combine([*parts, tmp_path / "part.nc", complete.isel(seed=3, agent=1)])
    xr.testing.assert_identical(combined, complete)
    assert qg.combine([combined, parts[3]]).identical(complete)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regret": "realised"}, "regret is 'gaps' in one, and 'realised'"),
        ({"mdp": qg.random_mdp(*SHAPE, seed=1)}, "instance 0 differs in its rewards, transitions"),
        ({"mdp": get_small_mdp().with_noise()}, "noise is None in one"),
        ({"mdp": qg.random_mdp(2, 3, 3)}, r"shape is \[3, 4, 3\] in one, and \[2, 3, 3\]"),
    ],
)
def test_combine_names_the_difference(options, message):
    with pytest.raises(ValueError, match=f"result 1 and result 2.*{message}"):
        qg.combine([run_agents(), run_agents(seeds=SECOND_SEEDS, **options)])


@pytest.mark.slow
def test_different_code_under_one_label_is_rejected_unless_a_static_value_differs():
    for c in (1, 2):
        with pytest.raises(ValueError, match="the code of scaled differs"):
            qg.combine(
                [
                    run_agents(make_agent_class(1.0)()),
                    run_agents(make_agent_class(0.9)(c=c), SECOND_SEEDS),
                ]
            )
    both = qg.combine(
        [run_agents(make_agent_class(1.0)()), run_agents(make_agent_class(0.9)(label="edited"))]
    )
    assert both.agent.values.tolist() == ["scaled", "edited"]
    forms = qg.combine(
        [run_agents(make_agent_class(1.0)()), run_agents(make_agent_class(1.0)(form="remaining"))]
    )
    assert forms.agent.values.tolist() == ["scaled(form=printed)", "scaled(form=remaining)"]


@pytest.mark.extended
def test_across_versions_code_is_verified_by_shared_lanes():
    with pytest.warns(UserWarning, match="code of ucb-hoeffding could not be compared"):
        qg.combine([run_agents(), fake_other_versions(run_agents(seeds=SECOND_SEEDS))])
    with warnings.catch_warnings(action="error"):
        combined = qg.combine(
            [run_agents(), fake_other_versions(run_agents(seeds=[4, 5, 6, 7, 8]))]
        )
    assert combined.sizes["seed"] == 9 and " jax 9" in combined.attrs["versions"]
    with pytest.raises(ValueError, match=r"scaled \(instance 0, seed \d\) has different regret"):
        qg.combine(
            [
                run_agents(make_agent_class(1.0)()),
                fake_other_versions(run_agents(make_agent_class(0.9)())),
            ]
        )


def test_unequal_seed_counts_warn_and_statistics_use_the_available_runs():
    complete = run_agents([SMALL_C, LARGE_C, qg.AMB()], 10)
    parts = [
        complete.isel(agent=[0], seed=FIRST_SEEDS),
        complete.isel(agent=[1]),
        complete.isel(agent=[2], seed=SECOND_SEEDS),
    ]
    with pytest.warns(UserWarning, match="has 5 of 10 runs"):
        combined = qg.combine(parts)
    table = qg.summary(combined)
    final_regret = complete.regret[:, 0, :, -1].values
    assert table.seeds.tolist() == [5, 10, 5]
    for i, part in enumerate(parts):
        np.testing.assert_allclose(
            table.iloc[i, 1:].astype(float), qg.summary(part).iloc[0, 1:].astype(float)
        )
    tests = qg.compare(combined, statistic="mean")
    expected = [
        stats.ttest_rel(final_regret[0, :5], final_regret[1, :5]),
        stats.ttest_ind(final_regret[0, :5], final_regret[2, 5:], equal_var=False),
        stats.ttest_rel(final_regret[1, 5:], final_regret[2, 5:]),
    ]
    assert tests.pairs.tolist() == [5, 0, 5] and len(qg.tidy(combined)) == 20
    np.testing.assert_allclose(tests.p_value, [test.pvalue for test in expected])
    assert "5 to 10 seeds" in qg.plot_regret(combined).get_legend().get_title().get_text()
    assert "5 to 10 seeds" in qg.results_table(combined)
    by_step = qg.plot_regret_split(combined).lines[0].get_ydata()
    assert by_step.sum() == pytest.approx(final_regret[0, :5].mean())


def test_runs_of_different_lengths_keep_their_shared_episodes():
    with pytest.warns(UserWarning) as warned:
        combined = qg.combine(
            [run_agents(), run_agents(seeds=SECOND_SEEDS, episodes=333, record=["policy"])]
        )
    assert "first 200 episodes" in str(warned[0].message) and "visits" in str(warned[1].message)
    assert combined.regret.equals(run_agents(seeds=10).regret)
    assert {"visits", "policy_value"}.isdisjoint(combined)


def test_a_result_masked_by_where_keeps_its_mdp_and_combines():
    complete = run_agents([SMALL_C, LARGE_C])
    masked = complete.where(complete.c == 1)
    np.testing.assert_array_equal(qg.mdp_of(masked).rewards[0], get_small_mdp().rewards)
    assert qg.combine([masked]).regret.equals(complete.regret[1:])


def test_an_agent_of_format_1_keeps_its_identity_after_gaining_a_hyperparameter():
    current = run_agents(qg.UCBVI(), [0, 1])
    experiment = json.loads(current.attrs["experiment"])
    del experiment["agents"][0]["settings"]["pooled"]
    stored = fake_other_versions(
        current.drop_vars("pooled").assign_attrs(experiment=json.dumps(experiment))
    )
    assert qg.combine([stored, current]).agent.values.tolist() == ["ucbvi"]


def test_slices_of_different_families_are_rejected_though_they_share_no_instance():
    a, b = (run_agents(mdp=qg.mdp_with_gaps(*SHAPE, min_gap=x, instances=2)) for x in (0.1, 0.2))
    with pytest.raises(ValueError, match="different MDPs"):
        qg.combine([a.isel(instance=0), b.isel(instance=1)])


def test_different_random_mdps_can_become_instances():
    mdps = [qg.random_mdp(*SHAPE), qg.random_mdp(*SHAPE, seed=1, successors=2)]
    parts = [run_agents(mdp=mdp) for mdp in mdps]
    family = qg.combine([*parts, parts[0]], new_instances=True)
    np.testing.assert_array_equal(family.regret[0], [part.regret[0, 0] for part in parts])
    np.testing.assert_allclose(qg.mdp_of(family).transitions, [mdp.transitions for mdp in mdps])


def make_mdp_variants():
    """An MDP with neither missing actions nor outcomes, and a variant with each."""
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(4), (4, 3))
    rewards = rng.random((4, 3, 4))
    options = {"axes": "san", "reward_axes": "san", "horizon": 3}
    with_outcomes = qg.MDP.from_arrays(rewards, transitions, **options)
    available = np.arange(12).reshape(4, 3) != 1
    with_missing_actions = qg.MDP.from_arrays(rewards, transitions, available=available, **options)
    variants = {"outcomes": with_outcomes, "missing": with_missing_actions.with_mean_rewards()}
    return with_outcomes.with_mean_rewards(), variants


@pytest.mark.filterwarnings("ignore:.*only some of the MDPs have")
@pytest.mark.parametrize("variant_name", ["outcomes", "missing"])
@pytest.mark.extended
def test_outcomes_and_missing_actions_do_not_count_as_different_code(variant_name):
    base_mdp, variants = make_mdp_variants()
    mdps = [base_mdp, variants[variant_name]]
    parts = [run_agents(mdp=mdp, record=["decided"]) for mdp in mdps]
    with pytest.raises(ValueError, match="use new_instances=True"):
        qg.combine(parts)
    with pytest.warns(UserWarning, match="not be compared, as only some of the MDPs have"):
        family = qg.combine(parts, new_instances=True)
    np.testing.assert_array_equal(family.regret[0], [part.regret[0, 0] for part in parts])
    assert qg.combine([family, *parts], new_instances=True).regret.equals(family.regret)

    numbered = [part.assign_coords(instance=[i]) for i, part in enumerate(parts)]
    joined = xr.concat([x[["regret", "provenance"]] for x in numbered], "instance", **MINIMAL_JOIN)
    assert qg.summary(joined).equals(qg.summary(family))

    longer_parts = [run_agents(mdp=mdp, episodes=300) for mdp in mdps]
    longer_family = qg.combine(longer_parts, new_instances=True)
    assert qg.fit_scaling([family, longer_family], "episodes")["units"][0] == 2
    for index, part in enumerate(parts):
        study = [family.isel(instance=[index]), longer_family.isel(instance=[index])]
        expected = qg.fit_scaling([part, longer_parts[index]], "episodes")
        assert qg.fit_scaling(study, "episodes").equals(expected)


@pytest.mark.extended
def test_edited_code_is_rejected_on_an_mdp_with_outcomes():
    mdp = make_mdp_variants()[1]["outcomes"]
    with pytest.raises(ValueError, match="the code of scaled differs"):
        qg.combine(
            [
                run_agents(make_agent_class(1.0)(), mdp=mdp),
                run_agents(make_agent_class(0.9)(), SECOND_SEEDS, mdp),
            ]
        )


def test_results_of_different_tie_rules_get_distinct_titles():
    random = run_agents()
    first = run_agents(ties="first")
    titles = qg.rank([random, first])["mdp"].tolist()
    assert titles == ["Random MDP, ties=random", "Random MDP, ties=first"]
    titles = qg.rank([random, first.assign_attrs(mdp_name="Maze")])["mdp"].tolist()
    assert titles == ["Random MDP, ties=random", "Maze, ties=first"]
    assert qg.rank({"a": random, "b": first})["mdp"].tolist() == ["a", "b"]
    assert qg.rank([first])["mdp"].tolist() == ["Random MDP"]
