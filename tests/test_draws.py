"""`qg.draws` against SciPy's distributions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from qgap_jax import draws
from qgap_jax.lane.prng import make_jax_key

SAMPLE_COUNT = 200_003  # odd, and not a multiple of the Gamma sampler's group size


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def make_key(seed=1):
    return make_jax_key(jnp.uint64(seed))


@functools.cache
def compile_sampler(function):
    return jax.jit(functools.partial(function, shape=SAMPLE_COUNT))


def assert_uniform(quantiles):
    quantiles = np.asarray(quantiles).ravel()
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-4
    for tail in (quantiles < 1e-3, quantiles > 1 - 1e-3):
        assert stats.binomtest(int(tail.sum()), quantiles.size, 1e-3).pvalue > 1e-4


@pytest.mark.parametrize("key_factory", [make_key, jax.random.key])
def test_normal_matches_distribution_and_box_muller_pairs_are_independent(key_factory):
    first, second = np.asarray(draws.normal(key_factory(1), (2, SAMPLE_COUNT)))
    assert_uniform(stats.norm.cdf([first, second]))
    assert_uniform(stats.norm.cdf((first + second) / 2**0.5))
    assert_uniform(stats.cauchy.cdf(first / second))


def test_the_series_have_the_precision_of_float64():
    angle_fraction = np.linspace(0, 1, 1001)
    sine, cosine = draws._compute_sine_cosine(jnp.asarray(angle_fraction))
    np.testing.assert_allclose(
        cosine + 1j * sine, np.exp(2j * np.pi * (angle_fraction - 0.5)), atol=3e-15
    )
    x = np.concatenate([np.geomspace(2.0**-53, 9, 9999), 1 - np.geomspace(2.0**-53, 0.5, 999)])
    np.testing.assert_allclose(draws._compute_log(jnp.asarray(x)), np.log(x), rtol=1e-15)
    y = np.linspace(-0.5, 0.5, 1000)
    remainder = sum((-1) ** (k + 1) * y**k / k for k in range(70, 3, -1))
    np.testing.assert_allclose(draws._compute_log_remainder(jnp.asarray(y)), remainder, rtol=2e-9)


@pytest.mark.parametrize("a", [0.05, 0.5, 1.0, 1.2, 3.7, 200.0, 1e12])
def test_gamma_matches_distribution(a):
    distribution = stats.gamma(a) if a < 1e9 else stats.norm(a, a**0.5)
    assert_uniform(distribution.cdf(compile_sampler(draws.gamma)(make_key(), a)))


@pytest.mark.parametrize("a", [1e-9, 1e-3, 2.0])
def test_log_gamma_matches_distribution_where_gamma_underflows(a):
    samples = np.asarray(compile_sampler(draws.log_gamma)(make_key(), a))
    tail_cdf = np.exp(a * samples - special.gammaln(a + 1))
    assert_uniform(np.where(samples < -50, tail_cdf, stats.gamma.cdf(np.exp(samples), a)))


@pytest.mark.parametrize(
    ("a", "b"), [(1, 1), (0.2, 1.2), (0.5, 0.5), (6, 0.5), (6, 1e7), (0.05, 99)]
)
def test_beta_matches_distribution(a, b):
    assert_uniform(
        stats.beta.cdf(compile_sampler(draws.beta)(make_key(), float(a), float(b)), a, b)
    )


def test_tiny_beta_parameters_give_zeros_and_ones_in_proportion():
    samples = np.asarray(compile_sampler(draws.beta)(make_key(), 1e-12, 3e-12))
    assert set(samples) == {0, 1}
    assert stats.binomtest(int(samples.sum()), SAMPLE_COUNT, 0.25).pvalue > 1e-4


def test_gamma_with_mixed_parameters_gives_independent_samples():
    a = np.array([1.0, 1.0, 0.3, 1.0, 9.0])
    samples = np.asarray(
        jax.jit(jax.vmap(lambda k: draws.gamma(k, a)))(jax.random.split(make_key(), SAMPLE_COUNT))
    )
    for quantiles in stats.gamma.cdf(samples, a).T:
        assert_uniform(quantiles)
    assert abs(np.corrcoef(samples.T) - np.eye(5)).max() < 4.5 / SAMPLE_COUNT**0.5


def test_shapes_and_edge_cases():
    shapes = jax.eval_shape(
        lambda k: [
            draws.normal(k), draws.gamma(k, 2), draws.beta(k, np.ones((2, 1)), np.ones(3)),
            draws.log_gamma(k, np.ones(3), (4, 3)), draws.beta(k, 1, 1, 0),
        ],
        make_key(),
    )  # fmt: skip
    assert [x.shape for x in shapes] == [(), (), (2, 3), (4, 3), (0,)]
    assert {x.dtype.name for x in shapes} == {"float64"}
    edge_samples = jax.jit(draws.gamma)(make_key(), np.array([0, -0.5, -3, np.nan, np.inf]))
    np.testing.assert_array_equal(edge_samples, [0, np.nan, np.nan, np.nan, np.inf])
    np.testing.assert_array_equal(
        jax.jit(draws.beta)(make_key(), np.arange(2), 1 - np.arange(2)), [0, 1]
    )
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="enable_x64"):
        draws.normal(jax.random.key(0))
