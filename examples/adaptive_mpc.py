"""Balance a pendulum whose load is unknown and whose motor may be wired backwards.

python examples/adaptive_mpc.py    # writes adaptive_mpc.png
"""

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import robustune as rt


def pendulum(t, x, u, params):
    """dx/dt for x = (angle from upright [rad], rate [rad/s]) under the command u [N m]."""
    (angle, rate), (mass, motor) = x, params
    return jnp.array([rate, (motor * u[0] + 4.905 * mass * jnp.sin(angle)) / (0.3342 * mass)])


def variant(mass, motor):
    plant = rt.Plant(pendulum, dt=0, nx=2, nu=1, params=(mass, motor)).sampled(0.02)
    return plant.named(f"mass ×{mass:g}, motor ×{motor:g}")


MODELS = [variant(1, 1), variant(3, 1), variant(1, -1), variant(3, -1)]
REAL = [variant(2.7, 0.9), variant(1.2, -0.9)]  # neither is one of the models
COST = rt.costs.Quadratic([10, 0.1], 1)


def main():
    options = {"horizon": 0.4, "limits": (-8, 8)}
    nominal = rt.MPC(MODELS[0], COST, **options)
    adaptive = rt.MPC(MODELS, COST, weights=[4, 2, 1, 1], adapt=True, **options)
    figure = Figure(figsize=(11, 6), layout="constrained")
    for real, (above, below) in zip(REAL, figure.subplots(2, 2).T, strict=True):
        for name, mpc in {"nominal": nominal, "adaptive": adaptive}.items():
            run = rt.simulate(real, mpc, start=[0.2, 0], duration=4)
            outcome = "holds" if abs(run.x[-50:, 0]).max() < 0.01 else "loses"
            print(f"{real.name}: {name} MPC {outcome} it, and ends at {run.x[-1, 0]:.2g} rad")
            above.plot(run.t, run.x[:, 0], label=f"{name} MPC")
        weights = np.array([decision.weights for decision in run.decisions])
        below.plot(run.t[:-1], weights, label=[model.name for model in MODELS])
        above.set(title=real.name, xlabel="time [s]", ylabel="angle [rad]", ylim=(-0.2, 1.5))
        below.set(xlabel="time [s]", ylabel="the models' weights", xlim=(0, 0.5))
    above.legend()
    below.legend()
    figure.savefig("adaptive_mpc.png", dpi=130)
    print("Saved adaptive_mpc.png")


if __name__ == "__main__":
    main()
