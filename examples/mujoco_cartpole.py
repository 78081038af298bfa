"""One gain for a MuJoCo cart-pole of uncertain load, friction and delay, checked in plain MuJoCo."""

import mujoco
import numpy as np

import robustune as rt

DT, START = 0.02, [0, 0.2, 0, 0]
RANGES = {"load": (0.1, 0.6), "friction": (0.1, 3), "delay": (DT, 2 * DT)}
MJCF = """
<mujoco>
  <option timestep="0.02"><flag contact="disable"/></option>
  <worldbody>
    <body name="cart">
      <joint name="rail" type="slide" axis="1 0 0" damping="{friction}"/>
      <geom type="box" size="0.1 0.1 0.05" mass="1"/>
      <body name="pole">
        <joint axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.6" size="0.02" mass="{load}"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" ctrlrange="-20 20"/></actuator>
</mujoco>
"""


def cartpole(load, friction, delay):
    return rt.plants.from_mujoco(MJCF.format(load=load, friction=friction)).with_delay(delay)


def design():
    plants, cost = rt.families.corners(cartpole, **RANGES), rt.costs.Quadratic([1, 10, 0, 0], 0.01)
    first = rt.policies.Linear([[-3, -30, -4, -5]])
    return rt.tune(rt.Problem(plants=plants, policy=first, cost=cost, starts=[START], duration=6))


def in_mujoco(K, load, friction, delay):
    """The state on each sample."""
    model = mujoco.MjModel.from_xml_string(MJCF.format(load=load, friction=friction))
    data, line, states = mujoco.MjData(model), [0.0] * round(delay / DT), []
    data.qpos[:] = START[:2]
    for _ in range(301):
        states.append(np.append(data.qpos, data.qvel))
        line.append(-K[0] @ states[-1])
        data.ctrl[:] = line.pop(0)
        mujoco.mj_step(model, data)
    return np.array(states)


if __name__ == "__main__":
    print(result := design())
    print("MuJoCo ends at", in_mujoco(result.policy.K, load=0.4, friction=1, delay=DT)[-1])
