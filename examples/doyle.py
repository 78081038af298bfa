"""LQG has no guaranteed margins (Doyle, 1978). Tuning its two gains over several plants gives some."""

import numpy as np

import robustune as rt

A, C, DT = [[1, 1], [0, 1]], [1, 0], 0.05
COST, NOISE = rt.costs.Quadratic(50 * np.ones((2, 2)), 1), rt.Noise(process=50, measurement=1)


def plant(gain):
    """The same disturbance enters both states."""
    return rt.Plant.linear(A, [[0, 1], [gain, 1]], C, dt=0, nw=1).sampled(DT).named(f"gain {gain}")


def design():
    plants = [plant(gain) for gain in (1, 0.9, 1.1)]
    K, M = rt.lqr(plants[0], COST).K, rt.linear.kalman(plants[0], NOISE).M
    lqg = rt.policies.Observer(plants[0], rt.policies.Linear(K), M)
    return plants, lqg, rt.tune(rt.Problem(plants=plants, policy=lqg, cost=COST, noise=NOISE))


if __name__ == "__main__":
    plants, lqg, result = design()
    for each in plants:
        print(f"LQG, {each.name}: {rt.stability(each, lqg)}")
    print(result)
