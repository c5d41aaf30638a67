"""An agent's identity and its label."""

import pytest

from qgap_jax.results import provenance
from qgap_jax.results.agent_identity import get_agent_identity
from qgap_jax.utils.labels import extend_labels, get_base_label, number_duplicates

AGENT = {"label": "amb", "name": "amb", "settings": {"c": 1.0, "form": "printed"}, "code": "a"}


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        ({"label": "renamed"}, True),
        ({"code": "b"}, True),
        ({"settings": {"form": "printed", "c": 1.0, "iota": None}}, True),
        ({"settings": {"c": 2.0, "form": "printed"}}, False),
        ({"name": "refined-amb"}, False),
    ],
)
def test_identity_is_the_algorithm_and_the_hyperparameters_with_values(change, is_same):
    assert (get_agent_identity(AGENT | change) == get_agent_identity(AGENT)) == is_same


def test_the_stored_digest_is_that_of_the_released_formats():
    assert provenance.hash_agent_identity(AGENT) == provenance.hash_json(["amb", AGENT["settings"]])


def test_labels_show_only_the_hyperparameters_that_differ():
    base_labels = ["amb", "amb", "amb", "psrl"]
    hyperparameters = [{"c": c, "iota": 1.0} for c in (0.5, 1.0, 1.0, 2.0)]
    labels = number_duplicates(extend_labels(base_labels, hyperparameters))
    assert labels == ["amb(c=0.5)", "amb(c=1) #1", "amb(c=1) #2", "psrl"]
    assert [get_base_label(label, ["c", "iota"]) for label in labels] == base_labels
    assert get_base_label("amb(version=2)", ["c", "iota"]) == "amb(version=2)"
