"""A user-defined agent either runs exactly as defined, or raises an error."""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL_BONUS_AGENTS, get_small_mdp, run_lane, run_on_cpu

import qgap_jax as qg
from qgap_jax.agents.model_free.hoeffding import Bounds


class LowerFirstBounds(NamedTuple):
    lower: float
    upper: float


class UnnamedBounds(NamedTuple):
    first: float
    second: float


def make_eliminating_agent(pack, unpack):
    """ULCB-Hoeffding, with its bounds in the structure that `pack(upper, lower)` gives."""
    base_agent = SMALL_BONUS_AGENTS[1]

    class RepackedAgent(qg.StepAgent):
        def start(self, step):
            return pack(*base_agent.start(step))

        def learn(self, entry, visit, step):
            visit = visit._replace(next_value=Bounds(*unpack(visit.next_value)))
            return pack(*base_agent.learn(Bounds(*unpack(entry)), visit, step))

        def priority(self, entry):
            return base_agent.priority(Bounds(*unpack(entry)))

        def value(self, best, step):
            return pack(*base_agent.value(Bounds(*unpack(best)), step))

        def threshold(self, value):
            return base_agent.threshold(Bounds(*unpack(value)))

    return RepackedAgent()


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda u, v: {"upper": u, "lower": v}, lambda x: (x["upper"], x["lower"])),
        (lambda u, v: {"q": u, "Lower_q": v}, lambda x: (x["q"], x["Lower_q"])),
        (lambda u, v: LowerFirstBounds(v, u), lambda x: (x.upper, x.lower)),
    ],
    ids=["dict", "one name", "NamedTuple"],
)
@pytest.mark.extended
def test_bounds_are_found_by_name(pack, unpack):
    actual, expected = (
        run_on_cpu(agent, get_small_mdp(), 1000, 2, record="tables")
        for agent in (make_eliminating_agent(pack, unpack), SMALL_BONUS_AGENTS[1])
    )
    assert not expected.candidate.all()
    for name in ("regret", "upper", "lower", "candidate"):
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.extended
def test_ambiguous_or_swapped_bounds_are_rejected():
    ambiguous = make_eliminating_agent(lambda u, v: {"u": u, "l": v}, lambda x: (x["u"], x["l"]))
    with pytest.raises(TypeError, match='Name its fields "upper" and "lower"'):
        run_on_cpu(ambiguous, get_small_mdp(), 10, 1)
    swapped = make_eliminating_agent(lambda u, v: UnnamedBounds(v, u), lambda x: x[::-1])
    with pytest.raises(ValueError, match=r"estimate as \(lower, upper\)"):
        run_on_cpu(swapped, get_small_mdp(), 10, 1)


POWER = 2


class DerivedAttributeAgent(qg.UCBHoeffding):
    scale = 1.0

    def __post_init__(self):
        object.__setattr__(self, "scale", self.c**POWER)
        object.__setattr__(self, "weights", np.ones(2))

    def bonus(self, t, step):
        return self.scale * self.weights[1] * step.horizon * jnp.sqrt(step.horizon / t)


@pytest.mark.extended
def test_an_attribute_from_post_init_is_used_and_fingerprinted(tmp_path, monkeypatch):
    actual = run_on_cpu(
        qg.sweep(DerivedAttributeAgent, c=[0.5, 0.25]), get_small_mdp(), 300, 2, checkpoint=tmp_path
    )
    expected = run_on_cpu(qg.sweep(qg.UCBHoeffding, c=[0.25, 0.0625]), get_small_mdp(), 300, 2)
    np.testing.assert_array_equal(actual.visits, expected.visits)
    with jax.enable_x64(True):
        traced = jax.jit(
            lambda c: qg.Lane(DerivedAttributeAgent(c=c), get_small_mdp()).agent.scale
        )(0.5)
    assert traced.item() == 0.25
    monkeypatch.setattr(sys.modules[__name__], "POWER", 3)
    with pytest.raises(ValueError, match="has changed"):
        run_on_cpu(DerivedAttributeAgent(c=0.5), get_small_mdp(), 300, 2, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("base", "method", "hint"),
    [
        *(
            (base, "bonus", "Call it")
            for base in (qg.UCBBernstein, qg.UCBAdvantage, qg.UCBMomentum)
        ),
        (qg.UCBHoeffding, "priorty", r"Did you mean priority\?"),
        (qg.UCBHoeffding, "update", "Call it"),
        (qg.UCBVI, "update", "Call it"),
    ],
)
def test_error_names_unused_method(base, method, hint):
    agent = type("MyAgent", (base,), {method: lambda self, *arguments: 0.0})()
    with pytest.raises(TypeError, match=f"my-agent: the method {method} is never called.*{hint}"):
        run_on_cpu(agent, get_small_mdp(), 10, 1)


def test_unused_helper_is_rejected_only_by_check_agent():
    class AgentWithHelpers(qg.UCBHoeffding):
        mode: str = "default"

        def bonus(self, t, step):
            return super().bonus(t, step) if self.mode == "default" else self.bonus2(t)

        def bonus2(self, t):
            return 1 / t

        def describe(self):
            return self.mode

    qg.Lane(AgentWithHelpers(), get_small_mdp())
    with pytest.raises(TypeError, match=r"the method describe is never called.*_describe"):
        qg.check_agent(AgentWithHelpers())


@pytest.mark.extended
def test_exploration_is_clipped_to_unit_interval():
    def make_agent(clip):
        return type(
            "Decaying", (qg.EpsilonGreedy,), {"exploration": lambda _, k: clip(2 - k / 50)}
        )()

    actual, expected = (
        run_lane(make_agent(clip), get_small_mdp(), 300, regret="policy").tally.totals["regret"]
        for clip in (lambda x: x, lambda x: jnp.clip(x, 0, 1))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_an_annotation_may_name_a_type_that_is_not_imported():
    class AnnotatedAgent(qg.UCBHoeffding):
        scale: ImportedOnlyForTypeChecking = 2.0  # noqa: F821

    assert repr(AnnotatedAgent(scale=3.0)).startswith("AnnotatedAgent(scale=3.0, ")


def test_a_probe_rejects_an_estimate_without_an_upper_bound():
    class NoUpperBoundAgent(qg.UCBHoeffding):
        def estimate(self, entry):
            return {"q": super().estimate(entry), "unused": 0.0}

        def priority(self, entry):
            return self.estimate(entry)["q"]

        def value(self, estimate, step):
            return super().value(estimate["q"], step)

    assert run_on_cpu(
        NoUpperBoundAgent(), get_small_mdp(), 10, 1, record="visit_split"
    ).optimal_visits.any()
    with pytest.raises(TypeError, match="the probe violations needs the upper bound"):
        run_on_cpu(NoUpperBoundAgent(), get_small_mdp(), 10, 1, record="violations")


def test_an_unused_method_may_resemble_a_short_name():
    class ReportingAgent(qg.UCBHoeffding):
        def __post_init__(self):
            object.__setattr__(self, "weights", (np.ones(2), 1.0))

        def beta(self):
            return 0.5

    expected = run_on_cpu(qg.UCBHoeffding(), get_small_mdp(), 10, 1).regret
    np.testing.assert_array_equal(
        run_on_cpu(ReportingAgent(), get_small_mdp(), 10, 1).regret, expected
    )
