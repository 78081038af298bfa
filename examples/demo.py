"""Two problems on which a design for one model fails, each tuned over several. Saves demo.png."""

import time

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import robustune as rt


def delayed_mass():
    """Atkeson's §1: a mass whose force may arrive 49 ms late. The LQR gain ignores that."""
    dt = 0.001
    mass = rt.Plant.linear([[1, dt], [0, 1]], [[dt**2 / 2], [dt]], dt=dt)
    return rt.Problem(
        plants=[mass, mass.with_delay(0.049)],
        policy=rt.policies.Linear([[973, 54]]),
        cost=rt.costs.Quadratic(Q=np.diag([500, 0.5]), R=0.0005),
        starts=[[1, 0]],
    )


def cartpole(t, x, u, params):
    """dx/dt for x = (position [m], angle from upright [rad], their rates) under a force u [N].

    The cart weighs 1 kg. The parameters are the pole's mass [kg] and half its length [m].
    """
    mass, length = params
    sin, cos = jnp.sin(x[1]), jnp.cos(x[1])
    push = (u[0] + mass * length * x[3] ** 2 * sin) / (1 + mass)
    turn = (9.81 * sin - cos * push) / (length * (4 / 3 - mass * cos**2 / (1 + mass)))
    return jnp.array([x[2], x[3], push - mass * length * turn * cos / (1 + mass), turn])


def cartpoles(variants, policy):
    """Each variant is a pole's mass and half length, and the delay of a motor limited to 10 N."""
    plant = rt.Plant(cartpole, dt=0, nx=4, nu=1).sampled(0.01).with_saturation((-10, 10))
    return rt.Problem(
        plants=[plant.with_params((m, length)).with_delay(delay) for m, length, delay in variants],
        policy=policy,
        cost=rt.costs.Quadratic(Q=[10, 10, 0.1, 0.1], R=0.01),
        starts=[[0.3, 0.15, 0, 0]],
        duration=6,
    )


def tuned(title, problem):
    begun = time.perf_counter()
    result = rt.tune(problem)
    print(f"{title}, tuned in {time.perf_counter() - begun:.1f} s\n{result}\n")
    return result.policy


def compare(axes, plants, before, after, *, start, duration, state):
    for policy, colour, label in (
        (before, "tab:red", "one model"),
        (after, "tab:blue", "all models"),
    ):
        for plant in plants:
            run = rt.simulate(plant, policy, start=start, duration=duration)
            [line] = axes.plot(run.t, run.x[:, state], color=colour, alpha=0.7, linewidth=1)
        line.set_label(f"tuned on {label}")
    axes.legend(loc="upper right", framealpha=1)


def main():
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)

    problem = delayed_mass()
    policy = tuned("A mass, with and without a delay", problem)
    compare(left, problem.plants, problem.policy, policy, start=[1, 0], duration=1.2, state=0)
    left.set(
        title="Mass, with and without a delay",
        xlabel="time [s]",
        ylabel="position [m]",
        ylim=(-2, 2),
    )

    masses, lengths = np.linspace(0.1, 0.4, 8), np.linspace(0.3, 0.7, 8)
    variants = [
        (m, length, d) for m in masses for length in lengths for d in (0.01, 0.02, 0.04, 0.06)
    ]
    nominal = rt.tune(cartpoles([(0.25, 0.5, 0)], rt.policies.Linear(np.zeros(4)))).policy
    problem = cartpoles(variants, nominal)
    policy = tuned("256 cart-poles with a saturating, delayed motor", problem)
    compare(
        right, problem.plants[::17], nominal, policy, start=[0.3, 0.15, 0, 0], duration=4, state=1
    )
    right.set(
        title="16 of the 256 cart-poles", xlabel="time [s]", ylabel="angle [rad]", ylim=(-0.4, 0.4)
    )

    figure.savefig("demo.png", dpi=130)
    print("Saved demo.png")


if __name__ == "__main__":
    main()
