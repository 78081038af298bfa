"""Families, validation on other plants, the table, and bad input."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import robustune as rt
from robustune import requirements as req
from robustune.policies import PID, Linear, Sequence


def scalar(a, b=1):
    return rt.Plant.linear(a, b, dt=1)


class Params(NamedTuple):
    a: float
    b: float


def test_families_fill_their_box():
    plant = rt.Plant(
        lambda t, x, u, p: p.a * x + p.b * u, dt=1, nx=1, nu=1, params=Params(1, 2)
    ).with_delay(2)
    corners = rt.families.corners(plant, a=(0, 1), b=(3, 3))
    assert [(p.name, tuple(p.params), p.nx) for p in corners] == [
        ("a=0, b=3", (0, 3), 3),
        ("a=1, b=3", (1, 3), 3),
    ]
    drawn = [
        np.array(
            [
                p.params
                for p in rt.families.samples(plant, 16, seed=i, log="b", a=(0, 16), b=(1, 2**16))
            ]
        )
        for i in (0, 0, 1)
    ]
    assert (
        sorted(drawn[0][:, 0].astype(int))
        == sorted(np.log2(drawn[0][:, 1]).astype(int))
        == [*range(16)]
    )
    assert (drawn[0] == drawn[1]).all() and (drawn[0] != drawn[2]).all()


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_validation_on_plants_not_used_in_tuning(backend):
    problem = rt.Problem(
        plants=[scalar(1).named("design"), scalar(1.1)],
        policy=Linear(0.8),
        cost=rt.costs.Quadratic(1, 1),
        starts=[[1]],
        weights=[2, 3],
        requirements=[
            req.PoleDecay(1),
            req.PeakInput(0.1, plants=1),
            req.PeakInput(1, plants="design"),
        ],
        backend=backend,
    )
    others = [scalar(0.9).named("design"), scalar(1.5), scalar(2)]
    report = rt.validate(problem, Linear(0.7), plants=others)
    assert_allclose(report.values, [-np.log([0.2, 0.8, 1.3]), [0.7, np.nan, np.nan]])
    assert_allclose(report.costs, [1.49 / 0.96, 1.49 / 0.36, np.inf])
    assert report.stable.tolist() == [True, True, False] and not report.met
    assert [check.plant for check in report.failures] == [2, 1]
    assert_allclose(rt.validate(problem).costs, [2 * 1.64 / 0.96, 3 * 1.64 / 0.91])


def test_an_unstable_loop_passes_nothing():
    problem = rt.Problem(
        plants=scalar(1.001),
        policy=Linear(0),
        starts=[[1]],
        duration=5,
        requirements=req.PeakInput(1),
    )
    report = rt.validate(problem)
    assert report.values == 0 and not report.passed.any() and not report.met


def test_the_table_shows_the_worst_plants_and_names_stay_text():
    plants = [scalar(a) for a in np.linspace(0.5, 1.2, 40)]
    plants[17] = scalar(1.7).named("<b>[red]x\x1b[2J")
    report = rt.validate(
        rt.Problem(plants=plants, policy=Linear(0.8), requirements=req.PoleDecay(0.5, name="<i>"))
    )
    text, page = repr(report), report._repr_html_()
    assert "<b>[red]x" in text and "\x1b" not in text and "FAIL 39 of 40" in text
    assert "&lt;b&gt;" in page and "<b>" not in page and "<i>" not in page


STEP = {"scenarios": rt.Scenario(reference=1), "duration": 10}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict, "nothing to tune for"),
        (lambda: {"requirements": [req.Overshoot]}, r"requirements\[0\] is"),
        (lambda: {"requirements": req.Overshoot(-1)}, "Overshoot's limit is -1"),
        (lambda: {"requirements": req.PhaseMargin(200)}, "below 180°"),
        (lambda: {"requirements": req.DiskMargin(6)}, "below 2"),
        (lambda: {"requirements": req.PeakInput([1, 2])}, "a requirement for each"),
        (lambda: {"requirements": req.Envelope(np.ones(3), 0, 1)}, "signal is"),
        (lambda: {"requirements": req.Sensitivity(1, weight=([1], [0]))}, "may be zero"),
        (lambda: {"requirements": req.Sensitivity(1, weight=lambda s: [s, s])}, "one number at"),
        (lambda: {"requirements": req.Overshoot(5)}, "needs a scenario with a step"),
        (
            lambda: {"requirements": req.RecoveryTime(5), **STEP},
            "needs a scenario with a disturbance",
        ),
        (lambda: {"requirements": req.SteadyStateError()}, "needs a scenario that ends with"),
        (lambda: {"requirements": req.SettlingTime(10), **STEP}, "duration is only 10"),
        (lambda: {"requirements": req.SettlingTime(3, band=2), **STEP}, "try 0.02"),
        (lambda: {"requirements": req.Overshoot(5, outputs=1), **STEP}, "outputs has 1"),
        (
            lambda: {
                "requirements": req.Overshoot(5),
                **STEP,
                "scenarios": rt.Scenario(reference=np.sin),
            },
            "turns back",
        ),
        (
            lambda: {"requirements": req.PhaseMargin(5, plants="heavy")},
            "'heavy', which is no plant",
        ),
        (lambda: {"requirements": req.PhaseMargin(5, plants=[])}, "nothing would be checked"),
        (
            lambda: {"requirements": req.PhaseMargin(5), "policy": Sequence([[1]]), "duration": 1},
            "depends on time",
        ),
        (lambda: {"requirements": req.Sensitivity(1, band=(4, 9))}, "Nyquist"),
        (lambda: {"requirements": req.Envelope("y", high=[1, 2, 3]), **STEP}, "high has shape"),
        (lambda: {"requirements": req.Envelope("y", low=2, high=1), **STEP}, "low above high"),
        (
            lambda: {
                "requirements": req.PeakInput(1),
                **STEP,
                "plants": rt.Plant.linear(-1, 1, dt=0).with_delay(1),
            },
            "Sample the plants",
        ),
        (lambda: {"constraints": rt.constraints.Terminal(lambda s: s.x, equals=0)}, "needs an end"),
        (
            lambda: {"constraints": rt.constraints.Terminal(lambda s: s.u, equals=0), **STEP},
            r"constraints\[0\]",
        ),
        (lambda: {"constraints": rt.constraints.Path(lambda s: s.x)}, "needs either `equals`"),
        (lambda: {"constraints": req.PeakInput(1)}, "must be a constraints.Path"),
        (lambda: {"requirements": req.PeakInput(1), "combine": "max"}, "'sum' or 'worst'"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rt.tune(rt.Problem(**{"plants": scalar(0.5), "policy": PID(0.1, 0.1, 0, tf=1)} | given()))


def test_a_plant_that_diverges_after_another_still_has_infinite_cost():
    cubic = rt.Plant(lambda t, x, u, p: x + x**3 + u, dt=1, nx=1, nu=1)
    problem = rt.Problem(
        plants=[cubic, scalar(3), scalar(0).with_delay(1)],
        policy=Linear(0),
        cost=rt.costs.Quadratic(1),
        starts=[[1]],
        duration=2000,
    )
    assert rt.validate(problem).costs.tolist() == [np.inf, np.inf, 1]


@pytest.mark.parametrize("dt", [0, 0.02])
def test_a_short_duration_hides_no_late_overshoot(dt):
    plant = rt.Plant.linear([[0, 1], [0, -0.2]], [0, 1], [1, 0], dt=0)
    asked = [req.Overshoot(5), req.SettlingTime(1.9, band=0.9), req.Envelope("y", high=0.5)]
    problem = rt.Problem(
        plants=plant.sampled(dt) if dt else plant,
        policy=Linear(0.1),
        requirements=asked,
        **STEP | {"duration": 2},
    )
    report = rt.validate(problem)
    assert_allclose(report.values[0], 100 * np.exp(-np.pi / 3), rtol=0.02)
    assert report.passed[:, 0].tolist() == [False, True, True]


def test_a_slow_approach_under_a_rate_limit_is_followed_to_its_end():
    plant, policy = scalar(1).with_saturation((-0.01, 0.01)), PID(0.5, 0.1, 0, tf=0)
    step = rt.Scenario(reference=10)
    report = rt.validate(
        rt.Problem(plants=plant, policy=policy, requirements=req.Overshoot(0), scenarios=step)
    )
    assert_allclose(
        report.values, 10 * (rt.simulate(plant, policy, scenario=step, duration=9000).y.max() - 10)
    )


def test_an_input_that_rests_on_its_limit_leaves_no_margins():
    plant, policy, step = (
        scalar(0.9, 0.1).with_delay(5),
        PID(80, 4, 0, tf=0, limits=(0, 1)),
        rt.Scenario(reference=1.05),
    )
    result = rt.tune(
        rt.Problem(plants=plant, policy=policy, scenarios=step, requirements=req.PhaseMargin(45)),
        restarts=0,
    )
    assert not result.met and "rests on its limit" in result.status
    with pytest.raises(ValueError, match="rests on its limit"):
        rt.margins(plant, policy, scenario=step)


def test_a_plant_keeps_its_own_penalty_when_another_is_unstable():
    penalty = rt.constraints.Path(lambda s: s.x, equals=0, penalty=3, plants=2)
    plants = [scalar(2), scalar(0.5), scalar(0.5)]
    problem = rt.Problem(
        plants=plants,
        policy=Linear(0),
        cost=rt.costs.Quadratic(1),
        starts=[[1]],
        constraints=penalty,
    )
    assert_allclose(rt.validate(problem).costs, [np.inf, 4 / 3, 16 / 3])
