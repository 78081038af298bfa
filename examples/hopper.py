"""Make a one-legged runner that falls at once keep a steady gait, whichever of four masses it has.

python examples/hopper.py    # writes hopper.png
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import robustune as rt
from robustune.plants import Event

MASSES, SPEED, HEIGHT = (50.0, 65.0, 80.0, 95.0), 2.0, 1.05  # kg, m/s and m
STIFFNESS, DAMPING, GRAVITY = 15_000, 100, 9.81  # of a leg 1 m long
START, DURATION = [0, 1.15, 1.5, 0], 6

# x = (how far the hip is past the foot [m], height [m], speed [m/s], rate of climb [m/s])
# u = (the leg's angle ahead of the hip in flight [rad], its thrust in stance [kN])


def flight(t, x, u, mass):
    return [0, x[3], 0, -GRAVITY]


def stance(t, x, u, mass):
    length = jnp.sqrt(x[:2] @ x[:2])
    along = x[:2] / length
    force = STIFFNESS * (1 - length) - DAMPING * along @ x[2:] + 1000 * u[1]
    return jnp.append(x[2:], force / mass * along - np.array([0, GRAVITY]))


TOUCHDOWN = Event(
    lambda t, x, u, mass: x[1] - jnp.cos(u[0]),
    lambda t, x, u, mass: x.at[0].set(-jnp.sin(u[0])),
    during="flight",
    to="stance",
)
LIFTOFF = Event(lambda t, x, u, mass: 1 - x[:2] @ x[:2], during="stance", to="flight")
HOPPER = rt.Plant.hybrid({"flight": flight, "stance": stance}, [TOUCHDOWN, LIFTOFF], nx=4, nu=2)
HOPPERS = [HOPPER.with_params(mass) for mass in MASSES]


def raibert(t, y, r, p):
    """Put the foot further ahead when too fast, and push while the leg lengthens."""
    return [p["angle"] + p["slope"] * (y[2] - SPEED), p["thrust"] * jnp.tanh(y[:2] @ y[2:])]


FIRST = rt.policies.Function(raibert, {"angle": 0.1, "slope": 0.0, "thrust": 0.0})


def fallen(s):
    return s.x[1] - 0.6


def design():
    """A fall costs all the time that is left, so that staying up longer has a gradient."""
    problem = rt.Problem(
        plants=HOPPERS,
        policy=FIRST,
        cost=rt.costs.Quadratic([0, 30, 1, 0], goal=[0, HEIGHT, SPEED, 0]),
        terminal=lambda s: 10 * (DURATION - s.t),
        starts=[START],
        duration=DURATION,
        until=fallen,
    )
    return rt.tune(problem)


def run(hopper, policy, start=START, duration=40):
    return rt.simulate(hopper, policy, start=start, duration=duration, until=fallen, steps=4000)


def multiplier(hopper, policy, liftoff):
    """The most that one hop can leave of an upset: the spectral radius of the hop-to-hop map."""

    def hop(start):
        return run(hopper, policy, start, duration=2).events[1].after

    slopes = [(hop(liftoff + d) - hop(liftoff - d)) / 2e-5 for d in 1e-5 * np.eye(4)]
    return abs(np.linalg.eigvals(slopes)).max()


def show(result):
    figure = Figure(figsize=(11, 6), layout="constrained")
    print(result)
    heights, speeds = figure.subplots(2, sharex=True)
    for i, (mass, hopper) in enumerate(zip(MASSES, HOPPERS, strict=True)):
        before, after = run(hopper, FIRST), run(hopper, result.policy)
        liftoffs = [event.after for event in after.events if event.event == 1]
        print(
            f"{mass:g} kg: falls after {before.t[-1]:.2f} s at first. Tuned, it makes {len(liftoffs)} hops "
            f"in {after.t[-1]:g} s, with multiplier {multiplier(hopper, result.policy, liftoffs[-1]):.2f}"
        )
        for axes, state in ((heights, 1), (speeds, 2)):
            axes.plot(before.t, before.x[:, state], ":", color=f"C{i}")
            axes.plot(after.t, after.x[:, state], color=f"C{i}", label=f"{mass:g} kg")
    heights.set(title="Before tuning (dotted) and after", ylabel="height [m]", xlim=(0, 8))
    speeds.set(xlabel="time [s]", ylabel="speed [m/s]")
    heights.legend(loc="lower right", ncols=4)
    figure.savefig("hopper.png", dpi=130)
    print("Saved hopper.png")


if __name__ == "__main__":
    show(design())
