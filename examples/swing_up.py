"""Swing a pendulum up by DDP, and plot its path and gains as in the paper's figure 2A and B.

python examples/swing_up.py    # writes swing_up.png
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import robustune as rt

DT, STEPS, TOP = 0.01, 500, [np.pi, 0]


def pendulum(t, x, u, mass):
    """The next (angle from hanging [rad], rate [rad/s]) under torque u [N m]; mass is 1 nominally."""
    angle, rate = x
    turn = (u[0] - 4.905 * mass * jnp.sin(angle)) / (0.3342 * mass)
    return jnp.array([angle + DT * rate + DT**2 / 2 * turn, rate + DT * turn])


PLANT = rt.Plant(pendulum, dt=DT, nx=2, nu=1, params=1.0)
COST = rt.costs.Quadratic([0.05 * DT, 0], DT / 2, goal=TOP)


def swing_up(held=True, **changes):
    """If `held`, the terminal cost is that of balancing for ever after."""
    balancing = rt.costs.Quadratic(rt.lqr(PLANT, COST).P, goal=TOP)
    given = {
        "plants": [PLANT],
        "policy": rt.policies.Sequence(np.zeros(STEPS)),
        "cost": COST,
        "terminal": balancing if held else None,
        "starts": [[0, 0]],
        "duration": STEPS * DT,
    }
    return rt.Problem(**given | changes)


def three_swings():
    """A sketch of the states: straight lines between the turning points."""
    t = np.arange(STEPS + 1) * DT
    angle = np.interp(t, [0, 0.65, 1.5, 2.35, 3.5], [0, -0.4, 0.9, -1.45, np.pi])
    return np.column_stack([angle, np.gradient(angle, DT)])


def main():
    best = rt.ddp(swing_up(), guess=three_swings())
    for name, result in {
        "From the sketch, held at the top": best,
        "From the sketch, with no terminal cost": rt.ddp(swing_up(False), guess=three_swings()),
        "From zero, with no terminal cost": rt.ddp(swing_up(False)),
    }.items():
        print(f"{name}: {result.cost:.9f}, {result.status} in {result.iterations} iterations")

    run, figure = best.trajectory(), Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(run.t, run.x[:, 0], label="optimal")
    left.plot(run.t, three_swings()[:, 0], ":", color="grey", label="first guess")
    left.set(title="A: the swing-up", xlabel="time [s]", ylabel="angle [rad]")
    right.plot(run.t[:-1], run.u[:, 0], label="torque ū [N m]")
    right.plot(run.t[:-1], best.gains[:, 0, 0], label="position gain [N m/rad]")
    right.plot(run.t[:-1], best.gains[:, 0, 1], label="velocity gain [N m s/rad]")
    right.set(title="B: the local policies along it", xlabel="time [s]")
    for axes in (left, right):
        axes.legend()
        axes.grid(alpha=0.3)
    figure.savefig("swing_up.png", dpi=130)
    print("Saved swing_up.png")


if __name__ == "__main__":
    main()
