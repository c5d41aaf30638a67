"""Gaussian rewards: the reward range, identity and storage, and the built-in agents."""

import json
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SHAPE, get_small_mdp, run_on_cpu
from scipy import stats
from test_cpu_backends import assert_matches_portable

import qgap_jax as qg
from qgap_jax.agents.base import Task, Visit
from qgap_jax.agents.planning import PairModel
from qgap_jax.analysis import scaling_design
from qgap_jax.backends import cpu
from qgap_jax.cli import mdp_config
from qgap_jax.mdp.digest import describe_mdp, list_mdp_differences
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.mdp.solution import solve_instances
from qgap_jax.results import selection
from qgap_jax.theory.variance import compute_step_variances

# These agents have equations of their own for Gaussian rewards.
ADAPTED_AGENTS = [qg.PSRL(), qg.StrongEuler(c=0.3), qg.UCBMomentum()]
OTHER_AGENTS = [
    qg.UCBHoeffding(),
    qg.ULCBHoeffding(c=0.5),
    qg.RefinedAMB(c=0.5),
    qg.AMB(c=0.5),
    qg.EpsilonGreedy(),
    qg.UCBBernstein(),
    qg.UCB2(),
    qg.UCBAdvantage(),
    qg.QEarlySettled(),
    qg.RandQL(),
    qg.StagedRandQL(),
    qg.UCBVI(bonus="bernstein"),
    qg.MVP(),
    qg.RLSVI(),
    qg.PSRL(pooled=True, label="pooled-psrl"),
]
AGENT_CASES = [
    *ADAPTED_AGENTS,
    *(pytest.param(agent, marks=pytest.mark.extended) for agent in OTHER_AGENTS),
]
LAST_STEP = Task(1, 1, 2, noisy=True, unbounded_rewards=True).get_step(1.0)


def get_agent_id(agent):
    return agent.label or agent.name


def make_bandit(means, **options):
    return qg.MDP([[means]], np.ones((1, 1, len(means), 1)), **options)


def make_bet(**options):
    """Return an MDP whose reward is 3 with probability 1/4, and otherwise -1."""
    arrays = [[[3, -1]]], [[[0, 0]]], [[[0.25, 0.75]]]
    return qg.MDP.from_successors(*arrays, horizon=1, rewards_by_successor=True, **options)


def learn_rewards(agent, rewards):
    """Return the agent's entry after these rewards, in an MDP with one step and one state."""
    entry = agent.start(LAST_STEP)
    for count, reward in enumerate(rewards, 1):
        visit = Visit(np.float64(count), np.float64(reward), 0.0, False, next_state=0)
        visit = visit._replace(next_memory=0.0, next_memories=np.zeros(1), key=jax.random.key(0))
        entry = agent.learn(entry, visit, LAST_STEP)
    return entry


@pytest.mark.parametrize(
    ("means", "noise_std", "base_range", "expected_range"),
    [
        ([0.2, 0.7], None, [0, 1], [0, 1]),
        ([0.2, 0.7], 0.1, [0, 1], [0, 1]),
        ([0.2, 0.7], 3, [0, 1], [0, 6]),
        ([-5, 5], 3, [-5, 5], [-5, 5]),
        ([-5, -4], 3, [-5, -4], [-5, 1]),
    ],
)
def test_range_is_widened_and_restored(means, noise_std, base_range, expected_range):
    plain = make_bandit(means)
    for mdp in (
        make_bandit(means, noise="gaussian", noise_std=noise_std),
        plain.with_noise("gaussian", 100).with_noise("gaussian", noise_std=noise_std),
    ):
        assert mdp.noise_std == (noise_std or 0.5) and mdp.has_random_rewards
        assert f"Gaussian rewards with noise_std={mdp.noise_std:g}" in repr(mdp)
        assert mdp.reward_ranges.tolist() == [expected_range]
        assert describe_mdp(mdp.with_noise(None)) == describe_mdp(plain)
        assert mdp.with_noise("bernoulli").reward_ranges.tolist() == [base_range]
    assert plain.noise_std is None and plain.reward_ranges.tolist() == [base_range]


def test_range_covers_both_the_transition_and_the_noise():
    mdp = make_bet(noise="gaussian", noise_std=1.5)
    assert mdp.reward_ranges.tolist() == [[-1, 4]]  # a width of sqrt(4^2 + 3^2)
    assert mdp.with_mean_rewards().reward_ranges.tolist() == [[0, 3]]
    assert mdp.with_mean_rewards([-2, 0]).reward_ranges.tolist() == [[-2, 1]]
    assert compute_step_variances(mdp, solve_instances(mdp)).item() == 3 + 1.5**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "gausian"}, "Did you mean 'gaussian'"),
        ({"noise_std": 1}, 'noise is None. Set noise="gaussian"'),
        ({"noise": "bernoulli", "noise_std": 1}, "noise is 'bernoulli'"),
        ({"noise": "gaussian", "noise_std": 0}, "noise_std must be positive"),
        ({"noise": "gaussian", "noise_std": -1}, "noise_std must be positive"),
        ({"noise": "gaussian", "noise_std": np.nan}, "noise_std must be a finite number"),
        ({"noise": "gaussian", "noise_std": [1, 2]}, "noise_std must be a finite number"),
        ({"noise": "gaussian", "noise_std": 1e200}, "overflows"),
    ],
)
def test_invalid_noise_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_bandit([0, 1], **options)
    with pytest.raises(ValueError, match=message):
        make_bandit([0, 1]).with_noise(**{"noise": None} | options)


def test_generators_take_noise_std():
    options = {"noise": "gaussian", "noise_std": 2}
    for mdp in (
        qg.random_mdp(*SHAPE, **options),
        qg.random_mdp(*SHAPE, successors=2, **options),
        qg.random_mdp(*SHAPE, feature_dimension=2, **options),
        qg.mdp_with_gaps(*SHAPE, min_gap=0.1, **options),
    ):
        assert (mdp.noise, mdp.noise_std, mdp.reward_scales.item()) == ("gaussian", 2, 4)


def test_traced_noise_std_is_rejected():
    with pytest.raises(TypeError, match="noise_std is traced"):
        jax.jit(lambda noise_std: get_small_mdp().with_noise("gaussian", noise_std).rewards)(1.0)


def test_digests_distinguish_noise_std():
    mdp, other = (get_small_mdp().with_noise("gaussian", noise_std) for noise_std in (0.1, 0.2))
    stored = json.loads(json.dumps(describe_mdp(mdp)))
    assert list_mdp_differences(mdp, stored) == []
    assert list_mdp_differences(other, stored) == ["the MDP's noise_std was 0.1, and is now 0.2"]
    assert compute_instance_digests(mdp) != compute_instance_digests(other)
    frames = [scaling_design.describe_points("", mdp, 10, "random") for mdp in (mdp, other)]
    points = pd.concat(frames, ignore_index=True).assign(states=[4, 8])
    with pytest.raises(scaling_design.ScalingError, match="confounded with noise"):
        scaling_design.find_groups(points, "states")


@pytest.mark.parametrize("plain", [make_bandit([2, 3]), make_bet()], ids=["means", "outcomes"])
def test_files_keep_the_noise_and_the_range(plain, tmp_path):
    mdp = plain.with_noise("gaussian", 7)
    path = tmp_path / "mdp.npz"
    qg.save_mdp(mdp, path)
    qg.save(run_on_cpu(qg.UCBHoeffding(), mdp, 10, 1), tmp_path / "result.nc")
    for loaded in (qg.load_mdp(path), qg.mdp_of(qg.load(tmp_path / "result.nc"))):
        assert loaded.noise_std == 7
        assert compute_instance_digests(loaded) == compute_instance_digests(mdp)
        assert compute_instance_digests(loaded.with_noise(None)) == compute_instance_digests(plain)
    assert qg.load_mdp(path, noise_std=1).noise_std == 1
    assert describe_mdp(qg.load_mdp(path, noise="bernoulli")) == describe_mdp(plain.with_noise())


def test_results_with_different_noise_std_are_not_confused(tmp_path):
    agent = qg.UCBHoeffding()
    mdp, other = (make_bandit([0, 1], noise="gaussian", noise_std=std) for std in (0.1, 0.2))
    first = run_on_cpu(agent, mdp, 10, [0], checkpoint=tmp_path)
    second = run_on_cpu(agent, other, 10, [1])
    with pytest.raises(ValueError, match=r"noise_std was 0\.1, and is now 0\.2"):
        run_on_cpu(agent, other, 20, [0], checkpoint=tmp_path)
    for new_instances in (False, True):
        with pytest.raises(ValueError, match=r"noise_std is 0\.1 in one, and 0\.2 in the other"):
            qg.combine([first, second], new_instances=new_instances)
    with pytest.raises(ValueError, match="their MDPs differ in shape, noise"):
        selection.validate_result(xr.concat([first, second], "seed", data_vars="all"))
    titles = list(selection.key_by_mdp_title([first, second]))
    assert titles == ["MDP, noise_std=0.1", "MDP, noise_std=0.2"]


def test_pooled_instances_keep_their_ranges():
    mdps = [mdp.with_noise("gaussian", 7) for mdp in (make_bandit([2]), make_bet())]
    with warnings.catch_warnings(action="ignore"):  # only one MDP has outcomes
        results = [run_on_cpu(qg.UCBHoeffding(), mdp, 10, 1) for mdp in mdps]
        pooled = qg.mdp_of(qg.combine(results, new_instances=True))
    assert pooled.reward_ranges.tolist() == [mdp.reward_ranges[0].tolist() for mdp in mdps]
    assert pooled.with_mean_rewards().with_noise(None).reward_ranges.tolist() == [[0, 2], [0, 1]]


def test_experiment_files_set_and_sweep_the_noise(tmp_path):
    def build_mdps(**table):
        tables = mdp_config.expand_mdp_table(table)
        return [mdp_config.build_mdp(table, tmp_path) for table in tables]

    mdps = build_mdps(kind="chain", noise="gaussian", noise_std=[0.25, 2])
    assert [mdp.noise_std for mdp in mdps] == [0.25, 2]
    qg.save_mdp(mdps[1], tmp_path / "mdp.npz")
    mdps = build_mdps(path="mdp.npz", noise=["gaussian", "bernoulli", False])
    assert [(mdp.noise_std, mdp.reward_scales.item()) for mdp in mdps] == [(2, 4), *[(None, 1)] * 2]
    assert build_mdps(path="mdp.npz", noise_std=1)[0].noise_std == 1
    with pytest.raises(ValueError, match='Set noise = "gaussian"'):
        build_mdps(kind="chain", noise_std=1)


def test_agents_see_unclipped_normal_rewards():
    # With a step size of 1, Q is the last reward.
    mdp = make_bandit([1], noise="gaussian", noise_std=2)
    result = run_on_cpu(qg.EpsilonGreedy(step_size=1), mdp, 2, 4000, record="tables")
    rewards = result["upper"].values.ravel()
    assert stats.kstest(rewards, stats.norm(1 / 4, 1 / 2).cdf).pvalue > 1e-3


def test_psrl_samples_the_conjugate_normal_posterior():
    rewards = [-1.5, 0.25, 2.5]
    # The posterior by quadrature, from the prior and the likelihood.
    grid = np.linspace(-4, 5, 9001)
    density = stats.norm(0.5, 0.5).pdf(grid) * stats.norm(np.c_[rewards], 0.5).pdf(grid).prod(0)
    cdf = np.cumsum(density) / density.sum()
    with jax.enable_x64(True):
        entry = learn_rewards(qg.PSRL(), rewards)

        def sample_reward(key):
            model = PairModel(3.0, 1 / 3, np.full(1, 3.0), np.zeros(1), True, np.nan, key, key)
            return qg.PSRL().backup(entry, model, LAST_STEP)

        samples = jax.jit(jax.vmap(sample_reward))(jax.random.split(jax.random.key(0), 20_000))
    assert stats.kstest(np.asarray(samples), lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3


def test_bonuses_cover_a_reward_far_below_zero():
    with jax.enable_x64(True):
        assert learn_rewards(qg.UCBMomentum(c=9), [-2]).upper == 1
        assert learn_rewards(qg.UCBMomentum(c=1), [-2]).upper == 0
        assert learn_rewards(qg.UCBMomentum(c=9), [0.5]).upper == 1.5
        entry = learn_rewards(qg.StrongEuler(iota=9), [-2, -2])
        assert float(entry.reward_bonus) == pytest.approx(1.5 + 24)


@pytest.mark.extended
@pytest.mark.parametrize(
    "agent", [*ADAPTED_AGENTS, qg.PSRL(pooled=True), qg.RefinedAMB(c=0.2)], ids=str
)
def test_cpu_kernel_matches_portable_backend(agent):
    lane = qg.Lane(agent, get_small_mdp(2).with_noise("gaussian", 0.8))
    assert_matches_portable(cpu.LLVMBackend, lane, 3, 100)


@pytest.mark.parametrize("agent", AGENT_CASES, ids=get_agent_id)
def test_agents_learn(agent):
    # The better action of step 1 has the lower reward.
    arrays = [[0, 0.4], [2, 1]], [[[0, 1], [1, 0]], [[0, 1], [0, 1]]]
    options = {"axes": "san", "reward_axes": "sa", "horizon": 2, "initial": 0}
    mdp = qg.MDP.from_arrays(*arrays, noise="gaussian", noise_std=1.2, **options)
    regret = run_on_cpu(agent, mdp, 10_000, 20).regret
    late_regret = (regret.sel(episode=10_000) - regret.sel(episode=9000)) / 1000
    uniform_regret = 2 - (1.5 + 0.6) / 2
    assert late_regret.median() < 0.15 * uniform_regret


@pytest.mark.extended
def test_bounds_hold_with_the_theorems_constants():
    # AMB is omitted: its truncated updates violate the bounds with Bernoulli rewards too.
    agents = [
        agent_class(c=2, failure_probability=0.01, form="remaining")
        for agent_class in (qg.UCBHoeffding, qg.ULCBHoeffding, qg.RefinedAMB, qg.MVP)
    ]
    agents.append(qg.StrongEuler(failure_probability=0.01))
    mdp = qg.random_mdp(2, 2, 2, 4, noise="gaussian", noise_std=20)
    result = run_on_cpu(agents, mdp, 3000, 25, record="violations")
    assert result["violations"].max() == 0
