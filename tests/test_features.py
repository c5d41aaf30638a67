"""Features of linear MDPs: validation, the random generator, identity and storage."""

import json
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import run_on_cpu
from scipy import stats

import qgap_jax as qg
from qgap_jax.analysis import scaling_design
from qgap_jax.cli import mdp_config
from qgap_jax.mdp.digest import describe_mdp, list_mdp_differences
from qgap_jax.mdp.instance_digest import compute_instance_digests
from qgap_jax.results import selection

pytestmark = pytest.mark.filterwarnings("error:the MDP is not linear")

SHAPE = (3, 4, 3)
ONE_HOT = np.eye(12).reshape(4, 3, 12)


def make_linear_mdp(instances=2, seed=0, dimension=3):
    return qg.random_mdp(*SHAPE, instances, seed, feature_dimension=dimension)


def reverse_features(mdp):
    return mdp.with_features(mdp.features[..., ::-1])


def test_every_constructor_stores_a_read_only_copy():
    source = qg.random_mdp(*SHAPE)
    rewards, p = source.rewards, source.transitions
    features = ONE_HOT.copy()
    mdps = [
        qg.MDP(rewards, p, features=features),
        qg.MDP.from_arrays(rewards, p, axes="hsan", reward_axes="hsa", features=features),
        qg.MDP.from_successors(rewards, source.successors[0], p, features=features),
        source.with_features(features),
    ]
    features[:] = 0
    for mdp in mdps:
        np.testing.assert_array_equal(mdp.features, ONE_HOT, strict=True)
        assert mdp.feature_table.shape == (1, 4, 3, 12) and not mdp.feature_table.flags.writeable
        assert "features of dimension 12" in repr(mdp)
        assert mdp.with_features(None).features is None
    assert source.features is None and source.feature_table is None
    assert qg.random_mdp(*SHAPE, 5).with_features(ONE_HOT).features.shape == (5, 4, 3, 12)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.eye(12), r"\(S, A, d\) = \(4, 3, d\).* not \(12, 12\)"),
        (ONE_HOT.swapaxes(0, 1), r"not \(3, 4, 12\)"),
        (np.stack([ONE_HOT] * 3), "instance axis of length 2"),
        (np.zeros((4, 3, 0)), "features is empty"),
        (np.where(ONE_HOT, np.nan, 0), r"nan at \(s, a, feature\) = \(0, 0, 0\)"),
        (ONE_HOT * np.arange(12), r"norm at \(s, a\) = \(0, 2\) is 2\. Divide"),
    ],
)
def test_invalid_features_are_rejected(features, message):
    with pytest.raises(ValueError, match=message):
        qg.random_mdp(*SHAPE, 2).with_features(features)


@pytest.mark.parametrize("shares_features", [False, True])
@pytest.mark.parametrize("changed", ["rewards", "transitions"])
def test_one_nonlinear_entry_gives_one_warning(changed, shares_features):
    mdp = make_linear_mdp(None)
    rewards, p = np.stack([mdp.rewards] * 2), np.stack([mdp.transitions] * 2)
    features = mdp.features if shares_features else np.stack([mdp.features] * 2)
    qg.MDP(rewards, p, features=features)
    if changed == "rewards":
        rewards[1, 2, 3, 1] = 1
    else:
        p[1, 1, 3, 1] = [1, 0, 0, 0]
    with pytest.warns(UserWarning, match="not linear") as caught:
        qg.MDP(rewards, p, features=features)
    assert [warning.filename for warning in caught] == [__file__]
    if changed == "rewards":
        x, y = mdp.features.reshape(12, 3), rewards[1, 2].ravel()
        residual = np.abs(y - x @ np.linalg.solve(x.T @ x, x.T @ y)).max()
        assert f"up to {residual:.2g} in the normalised rewards" in str(caught[0].message)
    qg.MDP(rewards, p).with_features(features, check_linearity=False)


def test_linearity_ignores_missing_actions_and_the_reward_scale():
    mdp = make_linear_mdp()
    available = np.ones(SHAPE, bool)
    available[1, 2, 1] = False
    rewards = 1e12 * (mdp.rewards - 2)
    qg.MDP(rewards, mdp.transitions, available=available, features=mdp.features)
    rewards[1, 1, 2, 2] = rewards.min()
    with pytest.warns(UserWarning, match="not linear"):
        qg.MDP(rewards, mdp.transitions, available=available, features=mdp.features)


@pytest.mark.parametrize(("dimension", "stationary"), [(1, False), (4, False), (4, True)])
def test_random_linear_mdp_has_rank_d_and_linear_q_values(dimension, stationary):
    mdp = qg.random_mdp(3, 10, 3, 2, feature_dimension=dimension, stationary=stationary)
    assert (np.linalg.matrix_rank(mdp.transitions.reshape(2, 3, 30, 10)) == dimension).all()
    assert (mdp.transitions[:, 0] == mdp.transitions[:, 1]).all() == stationary
    x = mdp.features.reshape(2, 1, 30, dimension)
    q = qg.solve(mdp).q.reshape(2, 3, 30, 1)
    np.testing.assert_allclose(x @ np.linalg.pinv(x) @ q, q, rtol=1e-12)


def test_random_linear_parameters_are_uniform():
    mdp = qg.random_mdp(2, 5, 2, 600, feature_dimension=3)
    inverse = np.linalg.pinv(mdp.features.reshape(600, 1, 10, 3))
    theta = inverse @ mdp.rewards.reshape(600, 2, 10, 1)
    mu = inverse @ mdp.transitions.reshape(600, 2, 10, 5)
    # A coordinate of a uniform point on the simplex in R^n has the distribution Beta(1, n - 1).
    for samples, n in [(mdp.features[..., 2], 3), (theta, 2), (mu[..., 0], 5), (mu[..., 4], 5)]:
        assert stats.kstest(samples.ravel(), stats.beta(1, n - 1).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(theta.ravel(), mu[..., 0].ravel())[0, 1]) < 0.07


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_dimension": 0}, "feature_dimension must be an integer"),
        ({"feature_dimension": 2, "successors": 2}, "successors is 2"),
    ],
)
def test_invalid_generator_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        qg.random_mdp(*SHAPE, **options)


def test_traced_mdps_have_the_features_of_concrete_ones():
    expected = [make_linear_mdp(None, seed) for seed in range(2)]

    def get_arrays(seed, features, rewards, p):
        generated = make_linear_mdp(None, seed)
        return (
            generated.features,
            qg.MDP(rewards, p, features=features).features,
            generated.with_features(features[..., ::-1]).features[..., ::-1],
            generated.with_features(ONE_HOT).rewards,
        )

    names = ("features", "rewards", "transitions")
    arrays = [np.stack([getattr(mdp, name) for mdp in expected]) for name in names]
    with jax.enable_x64(True):
        *tables, rewards = jax.jit(jax.vmap(get_arrays))(np.arange(2), *arrays)
    np.testing.assert_array_equal(tables, [arrays[0]] * 3)
    np.testing.assert_array_equal(rewards, arrays[1])


def test_digests_without_features_are_those_of_earlier_versions():
    mdp = qg.random_mdp(*SHAPE, 2)
    assert describe_mdp(mdp) == {
        "shape": [3, 4, 3],
        "noise": None,
        "reward_range": [0, 1],
        "instances": 2,
        "digest": "8de684e62131ed839b7bbfbe23aad0185c0de1a483b382873af6fccc0b83ee42",
    }
    assert compute_instance_digests(mdp) == ["(3, 4, 3) None 44f4fa74", "(3, 4, 3) None ac343fb2"]


def test_digests_distinguish_features():
    mdp = make_linear_mdp()
    stored = json.loads(json.dumps(describe_mdp(mdp)))
    assert list_mdp_differences(make_linear_mdp(3), stored) == []
    assert compute_instance_digests(make_linear_mdp(3))[:2] == compute_instance_digests(mdp)
    for other, message in [
        (reverse_features(mdp), "features or initial state have changed"),
        (mdp.with_features(None), "feature_dimension was 3, and is now None"),
    ]:
        (difference,) = list_mdp_differences(other, stored)
        assert message in difference
        assert set(compute_instance_digests(other)).isdisjoint(compute_instance_digests(mdp))


def test_mdp_files_keep_the_features(tmp_path):
    for mdp in (make_linear_mdp(), make_linear_mdp(None)):
        qg.save_mdp(mdp, tmp_path / "mdp.npz")
        loaded = qg.load_mdp(tmp_path / "mdp.npz")
        np.testing.assert_array_equal(loaded.features, mdp.features, strict=True)
    np.savez(tmp_path / "other.npz", R=mdp.rewards, P=mdp.transitions, phi=mdp.features)
    loaded = qg.load_mdp(tmp_path / "other.npz", array_names={"feature_table": "phi"})
    np.testing.assert_array_equal(loaded.features, mdp.features)


def test_results_and_checkpoints_keep_the_features(tmp_path):
    mdp = make_linear_mdp()
    result = run_on_cpu(qg.UCBHoeffding(), mdp, 20, 2, checkpoint=tmp_path / "run")
    qg.save(result, tmp_path / "result.nc")
    for path in ("result.nc", "run"):
        assert describe_mdp(qg.mdp_of(qg.load(tmp_path / path))) == describe_mdp(mdp)
    np.testing.assert_array_equal(qg.mdp_of(result.sel(instance=1)).features, mdp.features[1:])
    with pytest.raises(ValueError, match="features or initial state have changed"):
        run_on_cpu(qg.UCBHoeffding(), reverse_features(mdp), 40, 2, checkpoint=tmp_path / "run")


def test_results_with_different_features_are_not_confused():
    mdp = make_linear_mdp()
    first, reversed_result, plain = (
        run_on_cpu(qg.UCBHoeffding(), variant, 20, [seed])
        for seed, variant in enumerate([mdp, reverse_features(mdp), mdp.with_features(None)])
    )
    with pytest.raises(ValueError, match="instance 0 differs in its features"):
        qg.combine([first, reversed_result])
    with pytest.raises(ValueError, match="feature_dimension is 3 in one, and None in the other"):
        qg.combine([first, plain], new_instances=True)
    with pytest.raises(ValueError, match="instance 0 is another MDP"):
        selection.validate_result(xr.concat([first, reversed_result], "seed", data_vars="all"))
    with warnings.catch_warnings(action="ignore"):  # the seeds differ
        pooled = qg.combine([first, reversed_result], new_instances=True)
    expected = np.concatenate([mdp.features, mdp.features[..., ::-1]])
    np.testing.assert_array_equal(qg.mdp_of(pooled).features, expected)
    assert next(iter(selection.key_by_mdp_title([first, plain]))).endswith(", d=3")


def test_scaling_fit_holds_the_dimension_fixed():
    sizes = [(4, 2), (8, 2), (4, 3)]
    mdps = [qg.random_mdp(2, states, 2, feature_dimension=d) for states, d in sizes]
    frames = [scaling_design.describe_points("", mdp, 10, "random") for mdp in mdps]
    groups, fixed_names = scaling_design.find_groups(pd.concat(frames, ignore_index=True), "states")
    assert groups.index.tolist() == [0, 1] and fixed_names == ["feature_dimension"]


def test_experiment_files_sweep_the_dimension(tmp_path):
    table = {"horizon": 3, "states": 4, "actions": 3, "feature_dimension": [2, 3]}
    tables = mdp_config.expand_mdp_table(table)
    mdp = mdp_config.build_mdp(tables[1], tmp_path)
    assert describe_mdp(mdp) == describe_mdp(make_linear_mdp(None))
    assert mdp_config.format_mdp_name(mdp, tables[1], tables) == "H3-S4-A3-feature_dimension=3"
