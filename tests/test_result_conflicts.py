"""Results of different tie rules are never pooled, and conflicts are found in linear time."""

import functools
import itertools
import json
import sys
import tarfile
import types

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, SHAPE, get_small_mdp, run_on_cpu
from v2_fixtures import DATA_DIRECTORY

import qgap_jax as qg
from qgap_jax.results import conflicts, differences, provenance
from qgap_jax.results.combine import combine_named, group_by_mdp
from qgap_jax.results.result_part import ResultPart

JOIN_OPTIONS = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}


@functools.cache
def get_result(instances=None, mdp_seed=0):
    return run_on_cpu(qg.UCBHoeffding(), qg.random_mdp(*SHAPE, instances, mdp_seed), 5, 4)


def relabel_ties(result, ties):
    experiment = json.loads(result.attrs["experiment"]) | {"ties": ties}
    return provenance.attach_provenance(
        result.assign_attrs(experiment=json.dumps(experiment), ties=ties)
    )


def test_results_of_different_tie_rules_are_not_pooled():
    first = relabel_ties(get_result().isel(seed=[0, 1]), "first")
    random = relabel_ties(get_result().isel(seed=[2, 3]), "random")
    with pytest.raises(ValueError, match="ties is 'first' in one, and 'random' in the other"):
        qg.combine([first, random])
    with pytest.raises(ValueError, match="ties='first' in some and ties='random' in others"):
        qg.summary(xr.concat([first, random], "seed", **JOIN_OPTIONS))
    combined = qg.combine([random.isel(seed=0), random.isel(seed=1)])
    assert combined.attrs["ties"] == "random"


def test_stored_results_have_the_rule_first(tmp_path):
    with tarfile.open(DATA_DIRECTORY / "stored.tar.xz") as archive:
        archive.extract("./plain/result.nc", tmp_path, filter="data")
    format_2 = qg.load(tmp_path / "plain/result.nc")
    format_1 = qg.load(ROOT / "tests/data/v1/result.nc")
    assert format_1.attrs["ties"] == format_2.attrs["ties"] == "first"
    assert relabel_ties(format_2, "first").provenance.equals(format_2.provenance)
    later = format_1.assign_coords(seed=format_1.seed + 100)
    qg.summary(format_1.combine_first(relabel_ties(later, "first")))
    with pytest.raises(ValueError, match="different tie rules"):
        qg.summary(format_1.combine_first(relabel_ties(later, "random")))


def test_a_run_records_its_tie_rule():
    result = run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 5, 4)
    assert result.attrs["ties"] == json.loads(result.attrs["experiment"]).get("ties", "first")


def count_calls(function):
    """Count the calls that the code in qgap_jax/results makes or receives."""
    call_count = 0

    def record_call(frame, event, _):
        nonlocal call_count
        if event in ("call", "c_call") and "qgap_jax/results" in frame.f_code.co_filename:
            call_count += 1

    sys.setprofile(record_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("function", [combine_named, group_by_mdp])
def test_one_result_for_each_instance_takes_a_linear_number_of_calls(function):
    def count_for(result_count):
        results_by_name = {str(i): get_result(12).isel(instance=[i]) for i in range(result_count)}
        return count_calls(functools.partial(function, results_by_name))

    counts = [count_for(result_count) for result_count in (4, 8, 12)]
    assert 0 < counts[2] - counts[1] <= 1.02 * (counts[1] - counts[0])


def test_grouping_different_mdps_takes_a_linear_number_of_calls():
    def count_for(part_count):
        result = types.SimpleNamespace(attrs={"mdp_name": "MDP"})
        parts = [
            types.SimpleNamespace(
                result=result,
                layout="layout",
                instance_numbers=np.array([0]),
                instance_digests=np.array([float(i)]),
                instance_number_set=frozenset([0]),
                experiment={"mdp": {"instances": 1, "digest": str(i)}},
            )
            for i in range(part_count)
        ]
        return count_calls(functools.partial(conflicts.partition_by_mdp, parts, True))

    assert count_for(200) <= 2 * count_for(100)


def test_the_index_agrees_with_a_comparison_of_all_pairs():
    renamed = get_result(3).assign_attrs(mdp_name="renamed")
    same_name = get_result(3, mdp_seed=1).assign_attrs(mdp_name=get_result(3).attrs["mdp_name"])
    pool = [
        ResultPart(result.isel(instance=instances), "result")
        for result in (get_result(3), get_result(12), renamed, same_name)
        for instances in ([0], [2], [0, 1])
    ]
    differs = {
        (a, b): bool(differences.describe_mdp_difference(a, b, True))
        for a, b in itertools.product(pool, pool)
    }
    rng = np.random.default_rng(0)
    for _ in range(200):
        parts = [pool[i] for i in rng.integers(len(pool), size=rng.integers(2, 7))]
        expected = []
        for part in parts:
            matches = [
                group for group in expected if not any(differs[other, part] for other in group)
            ]
            if matches:
                matches[0].append(part)
            else:
                expected.append([part])
        assert conflicts.partition_by_mdp(parts, True) == expected
        if len(expected) == 1:
            conflicts.check_conflicts(parts, True)
        else:
            with pytest.raises(ValueError, match="different MDPs"):
                conflicts.check_conflicts(parts, True)
