"""Alias tables and the SplitMix64 streams."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_on_cpu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import qgap_jax as qg
from qgap_jax.lane import alias_sampling, prng
from qgap_jax.utils.jax_config import use_float64

WEIGHTS = st.sampled_from([0, 0, 1e-15, 1e-9, 1e-3, 1, 1, 2]) | st.floats(0, 1)
WEIGHT_ROWS = st.integers(1, 12).flatmap(
    lambda size: st.lists(
        st.lists(WEIGHTS, min_size=size, max_size=size).filter(lambda row: sum(row) > 1e-20),
        min_size=1,
        max_size=6,
    )
)


def build_alias_tables(probabilities, outcome_count):
    row_count, column_count = probabilities.shape
    outcomes = np.broadcast_to(np.arange(column_count), probabilities.shape)
    column_counts = np.full(row_count, column_count)
    return alias_sampling.build_tables(outcomes, probabilities, column_counts, outcome_count)


@given(WEIGHT_ROWS, st.sampled_from([12, 2**20]))
def test_alias_table_encodes_its_distribution(weights, outcome_count):
    expected = np.array(weights, float) / np.sum(weights, axis=1, keepdims=True)
    outcome_bits = alias_sampling.count_outcome_bits(outcome_count)
    capacity = 2 ** (64 - 2 * outcome_bits)
    actual = np.zeros(expected.shape)
    for i, row in enumerate(build_alias_tables(expected, outcome_count).tolist()):
        for entry in row:
            threshold = (entry >> 2 * outcome_bits) / capacity
            primary = (entry >> outcome_bits) % 2**outcome_bits
            alias = entry % 2**outcome_bits
            actual[i, primary] += threshold / len(row)
            actual[i, alias] += (1 - threshold) / len(row)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2 / capacity)
    np.testing.assert_array_equal(actual > 0, expected > 0)


@pytest.mark.parametrize("bits", [0, 1, 2**63, 2**64 - 1])
def test_extreme_bits_never_sample_an_impossible_outcome(bits):
    probabilities = np.array([[0, 0.3, 0, 0.7, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]])
    with use_float64():
        bits = jnp.uint64(bits)
        entries = jnp.asarray(build_alias_tables(probabilities, 5))
        outcomes = np.asarray(alias_sampling.select_outcome(entries, bits, 5))
        assert prng.sample_integer(bits, 5) < 5
        assert prng.sample_bernoulli(bits, 1.0)
        assert not prng.sample_bernoulli(bits, 0.0)
    assert (np.take_along_axis(probabilities, outcomes.astype(int), axis=1) > 0).all()


def test_splitmix64_matches_published_sequence():
    with use_float64():
        outputs = prng.splitmix64(jnp.uint64(1234567), np.arange(3)).tolist()
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize(("states", "successor_count"), [(7, None), (300, None), (70_000, 3)])
@pytest.mark.extended
def test_visits_follow_exact_occupancy(states, successor_count):
    source = qg.random_mdp(3, states, 1, successors=successor_count)
    successors = source.successors[0]
    probabilities = source.probabilities[0]
    initial = np.zeros(states)
    initial[-5:] = [0.1, 0, 0.2, 0.3, 0.4]
    mdp = qg.MDP.from_successors(source.mean_rewards[0], successors, probabilities, initial=initial)
    visits = run_on_cpu(qg.UCBHoeffding(), mdp, 200_000, 1).visits.values.reshape(3, states)
    occupancy = initial
    for h in range(3):
        is_possible = occupancy > 0
        assert not visits[h, ~is_possible].any()
        expected = 200_000 * occupancy[is_possible]
        assert stats.chisquare(visits[h, is_possible], expected).pvalue > 1e-4
        weights = occupancy[:, None, None] * probabilities[h]
        occupancy = np.bincount(successors[h].ravel(), weights.ravel(), minlength=states)


def test_bits_are_uncorrelated_across_seeds_instances_streams_and_steps():
    steps, episodes = np.ogrid[:3, :20_000]
    with use_float64():
        seeds, instances = jnp.indices((3, 3), jnp.uint64).reshape(2, -1)
        lane_keys = prng.make_lane_key(seeds, instances)[:, None, None]
        samples = [
            prng.generate_bits(lane_keys, stream_id, steps, episodes) for stream_id in prng.StreamId
        ]
        samples = np.asarray(samples, float).reshape(-1, 20_000)
    correlations = np.corrcoef(samples)[np.triu_indices(len(samples), 1)]
    assert stats.kstest(correlations * 20_000**0.5, "norm").pvalue > 1e-4


def test_split_and_fold_in_give_independent_keys():
    with use_float64():
        key = prng.make_jax_key(jnp.uint64(0))
        keys = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        samples = np.array([jax.random.normal(key, (5000,)) for key in keys])
    assert len(np.unique(samples)) == samples.size
    assert stats.kstest(samples.ravel(), "norm").pvalue > 1e-4
