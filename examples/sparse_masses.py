"""Ten unit masses and springs between fixed walls, with a force on each. Which gains matter?"""

import numpy as np

import robustune as rt

N = 10
springs = 2 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
A = np.block([[np.zeros((N, N)), np.eye(N)], [-springs, np.zeros((N, N))]])
B = np.eye(2 * N)[:, N:]
problem = rt.Problem(
    plants=rt.Plant.linear(A, B, dt=0),
    policy=rt.policies.Linear(np.zeros((N, 2 * N))),
    cost=rt.costs.Quadratic(Q=1, R=1),
    starts=np.eye(2 * N),
)

if __name__ == "__main__":
    curve = rt.simplify.sparse(problem)
    print(curve)
    print("Within 2% of the dense cost, each force needs only its own position and speed:")
    for row in curve.within(0.02).policy.K:
        print(" ".join(f"{gain:4.2f}" if gain else "   ." for gain in row))
    curve.plot().figure.savefig("sparse_masses.png")
