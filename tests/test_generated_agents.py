"""A sample of the generated agents, on which all backends must agree bit for bit."""

import pytest
from generated_agents import compare_backends


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))]
)
@pytest.mark.extended
def test_backends_agree_bit_for_bit(seed, capfd):
    compare_backends(seed)
    assert "runtime error" not in capfd.readouterr().err
