"""MJX plants against MuJoCo's own engine."""

import itertools
import runpy
from pathlib import Path

import mujoco
import numpy as np
import pytest
from closed_forms import assert_derivatives
from numpy.testing import assert_allclose

import robustune as rt

SLIDER = """
<mujoco><option timestep="0.02"/><worldbody><body>
  <joint name="j" type="slide" axis="1 0 0" range="-0.1 0.1" frictionloss="0.3"/><geom size="0.1" mass="1"/>
</body></worldbody>
<actuator><general joint="j" dyntype="filter" dynprm="0.05"/></actuator>
<sensor><jointpos joint="j"/></sensor></mujoco>
"""
PUCK = """
<mujoco><option timestep="0.01" tolerance="0"/><worldbody><geom type="plane" size="1 1 1"/>
<body pos="0 0 0.1">
  <joint type="slide" axis="0 0 1"/><joint name="j" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/>
</body></worldbody><actuator><motor joint="j"/></actuator></mujoco>
"""


def test_the_example_holds_in_plain_mujoco():
    example = runpy.run_path(
        str(Path(__file__).parents[2] / "examples/mujoco_cartpole.py"), run_name="__main__"
    )
    result = example["result"]
    assert result.converged and result.stable
    states = example["in_mujoco"](result.policy.K, 0.6, 3, 0.04)
    cost = (states[:-1] ** 2 @ [1, 10, 0, 0] + 0.01 * (states[:-1] @ result.policy.K[0]) ** 2).sum()
    assert_allclose(cost, result.plant_costs[-1], rtol=1e-8)
    assert abs(states[-1]).max() < 0.01


def test_derivatives_through_the_solver_for_limits_and_friction(tmp_path):
    (path := tmp_path / "slider.xml").write_text(SLIDER)

    def cost(gain, push):
        data, total = mujoco.MjData(model := mujoco.MjModel.from_xml_string(SLIDER)), 0
        for _ in range(40):
            total += (data.qpos[0] - 0.2) ** 2
            data.ctrl[0] = push - gain * (data.qpos[0] - 0.2)
            mujoco.mj_step(model, data)
        assert data.qpos[0] > 0.09  # against the limit
        return total

    problem = rt.Problem(
        plants=rt.plants.from_mujoco(path, sensors=True),
        policy=rt.policies.Linear(5, u0=1).free("u0"),
        cost=rt.costs.Tracking(1),
        scenarios=rt.Scenario(reference=0.2),
        duration=0.8,
    )
    slopes = [
        (cost(*np.add([5, 1], d)) - cost(*np.subtract([5, 1], d))) / 2e-5 for d in 1e-5 * np.eye(2)
    ]
    found = problem.evaluate()
    assert_allclose([found.value, *found.gradient], [cost(5, 1), *slopes], rtol=1e-5)


def test_derivatives_through_a_contact_when_it_slides_and_when_it_rests():
    """At rest the solver takes no step, so its own derivative knows nothing of the push."""
    specs = [mujoco.MjSpec.from_string(PUCK) for _ in range(2)]
    for spec, (mass, friction) in zip(specs, [(1, 0.5), (2, 0.8)], strict=True):
        spec.geoms[1].mass, spec.geoms[0].friction[0], spec.geoms[1].friction[0] = mass, 0, friction
    models = [spec.compile() for spec in specs]
    mujoco.mj_step(models[0], rest := mujoco.MjData(models[0]), nstep=1000)
    starts = [[rest.qpos[0], 0, 0, 0], [0.05, 0, 0, 1]]

    def cost(theta):
        total = 0
        for model, start in itertools.product(models, starts):
            data = mujoco.MjData(model)
            data.qpos[:], data.qvel[:] = start[:2], start[2:]
            for _ in range(40):
                total += (data.qpos[1] - 0.3) ** 2
                data.ctrl[0] = theta[-1] - theta[:-1] @ np.append(data.qpos, data.qvel)
                mujoco.mj_step(model, data)
        return total

    problem = rt.Problem(
        plants=[rt.plants.from_mujoco(spec) for spec in specs],
        policy=rt.policies.Linear([[0, 20, 0, 2]]).free("u0"),
        cost=lambda s: (s.x[1] - 0.3) ** 2,
        starts=starts,
        duration=0.4,
    )
    assert_derivatives(problem, cost, order=1)


@pytest.mark.parametrize(
    "text",
    [
        SLIDER.replace('"0.02"', '"0.01" integrator="RK4"').replace(
            'dyntype="filter"', 'gear="20"'
        ),
        """<mujoco><option timestep="0.01"/><worldbody><body><joint name="j" type="ball"/>
        <geom size="0.1" pos="0.3 0 0"/></body></worldbody>
        <actuator><motor joint="j"/></actuator></mujoco>""",
    ],
    ids=["RK4 with friction and a limit", "a quaternion of zeros"],
)
def test_a_run_from_zero_is_that_of_mujoco(text):
    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(text))
    data.qpos[:], data.ctrl[:], plant = 0, 1, rt.plants.from_mujoco(model, dt=0.04)
    mujoco.mj_step(model, data, nstep=20)
    push = rt.policies.Linear(np.zeros(plant.nx), u0=1)
    run = rt.simulate(plant, push, start=np.zeros(plant.nx), duration=0.2)
    assert_allclose(run.x[-1], np.append(data.qpos, data.qvel), atol=1e-9)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SLIDER, {"dt": 0.03}, "whole number"),
        ("<mujoco/>", {}, "no <actuator>"),
        (SLIDER.replace("<option", '<option integrator="RK4"'), {}, "implicitfast"),
        (3, {}, "must be an MjModel"),
    ],
)
def test_bad_models_are_named(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rt.plants.from_mujoco(model, **options)
