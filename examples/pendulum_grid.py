"""Swing a pendulum up with no first guess, and draw the paper's figure 2C, D and E.

python examples/pendulum_grid.py    # writes pendulum_grid.png
"""

import numpy as np
from matplotlib.figure import Figure
from swing_up import COST, PLANT, TOP, swing_up

import robustune as rt

ANGLES, RATES, LIMITS = np.linspace(-np.pi, 2 * np.pi, 403), np.linspace(-12, 12, 401), (-6, 6)


def main():
    solution = rt.dynamic_programming([PLANT], COST, grid=[ANGLES, RATES], limits=LIMITS)
    run = rt.simulate(PLANT, solution.policy, start=[0, 0], duration=5)
    best = rt.ddp(swing_up(), guess=run.x)
    print(f"{solution}\nPolished by DDP, the swing-up costs {best.cost:.9f}")

    starts = np.random.default_rng(0).uniform([-2.5, -7], [5.5, 7], (300, 2))
    tree = rt.policies.Tree(origin=TOP, limits=LIMITS)
    problem = rt.Problem(plants=[PLANT], policy=tree, cost=COST, starts=starts, duration=8)
    cells = rt.bellman.adaptive_cells(problem, guide=solution, rounds=4, max_iterations=1).policy

    errors = np.stack(np.meshgrid(ANGLES, RATES, indexing="ij"), axis=-1) - TOP
    numbers = np.zeros(errors.shape[:2], int)
    for i, (cut, branches) in enumerate(zip(cells.cuts, cells.branches, strict=True)):
        numbers = np.where(
            numbers == i, branches[(errors @ cut[:2] >= cut[2]).astype(int)], numbers
        )
    numbers = -1 - numbers
    torques = (cells.u[numbers, 0] - (cells.K[numbers, 0] * errors).sum(axis=-1)).clip(*LIMITS)
    borders = np.any([numbers != np.roll(numbers, 1, axis) for axis in (0, 1)], axis=0)

    figure, path = Figure(figsize=(15, 4.5), layout="constrained"), best.trajectory().x
    panels = {
        "C: the value, cut off at 10": (solution.values[0].clip(max=10), "viridis"),
        "D: the grid's torque [N m]": (solution.policy.u[..., 0], "PuOr"),
        f"E: the torque of {len(cells.u)} affine cells": (
            np.where(borders, np.nan, torques),
            "PuOr",
        ),
    }
    for axes, (title, (table, colours)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        figure.colorbar(axes.pcolormesh(ANGLES, RATES, table.T, cmap=colours))
        axes.plot(*path.T, color="red")
        axes.set(title=title, xlabel="angle [rad]", ylabel="rate [rad/s]", facecolor="black")
    figure.savefig("pendulum_grid.png", dpi=110)
    print("Saved pendulum_grid.png")


if __name__ == "__main__":
    main()
