import io

import numpy as np
import pytest
from agreement import normal
from collections_of_plants import needs_data, read
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.io import loadmat, savemat
from scipy.linalg import solve_continuous_are, solve_discrete_are

import robustune as rt
from robustune.linear import care, dare

ROOT = 0.9**0.5


@given(st.integers(1, 7), st.integers(1, 3), st.integers(0, 99), st.sampled_from([1e-30, 1, 1e30]))
def test_random_equations_with_cross_terms_at_any_scale(n, m, seed, scale):
    A, B, root = (
        normal(n, n, seed=seed),
        normal(n, m, seed=seed + 1),
        normal(n + m, n + m + 2, seed=seed),
    )
    joint = root @ root.T
    weights = joint[:n, :n], joint[n:, n:], joint[:n, n:]
    for ours, theirs in ((dare, solve_discrete_are), (care, solve_continuous_are)):
        wanted = theirs(A, B, *weights[:2], s=weights[2])
        assert_allclose(
            ours(A, B, *(scale * M for M in weights)).P / scale, wanted, atol=1e-7 * norm(wanted)
        )


def test_singular_A():
    solution = dare([[0, 1], [0, 0]], [0, 1], 1, 1)
    assert_allclose(solution.P, np.diag([1, 2]))
    assert_allclose(solution.K, [[0, 0]])


def test_singular_and_indefinite_R():
    assert_allclose(dare(2, 1, 1, 0).K, 2)  # free control is deadbeat
    # With an opponent: 0 = -2P - P² (1 - 1/4) + 1.
    assert_allclose(care(-1, [1, 1], 1, [1, -4]).P, max(np.roots([0.75, 2, -1])))


def test_the_root_that_stabilises_is_chosen():
    A, B = ROOT * np.array([[1, 0], [0.225, 0]]), ROOT * np.array([[0], [1.11111]])
    Q = [[2.89634, -4.0404], [-4.0404, 8.16243]]
    assert_allclose(
        dare(A, B, Q, 8.16243, [4.0404, -8.16243]).K, [[0.20250284, -0.9000018]], atol=1e-7
    )
    assert_allclose(dare(2, 1, 0, 1).P, 3)


def test_a_rounding_error_in_Q_is_no_obstacle():
    C = np.array([[-100, 1]])
    assert_allclose(
        dare([[1, 0.1], [0, 1]], [0.005, 0.1], C.T @ C, 1).K, [[49.91690313, 10.00414794]]
    )


@pytest.mark.parametrize(
    ("solve", "args", "cause"),
    [
        (dare, ([[0, -1], [0, 2]], [[1, 0], [1, 1]], [1, 0], [[4, 2], [2, 1]]), "marginal"),
        (care, (np.diag([1, -1]), [0, 1], 1, 1), r"mode at \+1 is not stable, and no input"),
        (dare, (np.diag([1, 0.5]), [0, 1], 1, 1), r"mode at \+1 is not stable"),
        (dare, (1, 1, 0, 1), "costs nothing"),
        (dare, ([[1, 0], [1, 1]], [1, 0], 0, 1), "costs nothing"),
        (care, (np.diag(np.arange(1, 15)), np.ones(14), 1, 1), "ill-conditioned"),
        (care, ([[0, 1], [-4, 0]], [0, 1], 0, 1), r"± 2j .* costs nothing"),
        (care, (1, 1, 1, 0), "R is singular"),
        (care, (0, 1, -1, 1), "no lower limit"),
        (dare, (np.eye(2), [0, 1], np.eye(3), 1), r"Q has shape \(3, 3\)"),
    ],
)
def test_refusals_name_the_cause(solve, args, cause):
    with pytest.raises(ValueError, match=cause):
        solve(*args)


def test_matrices_as_loadmat_returns_them():
    file = io.BytesIO()
    savemat(
        file,
        {"A": sparse.csc_array([[1.0, 1], [0, 1]]), "B": np.uint8([[0], [1]]), "R": 2, "dt": 1},
    )
    file.seek(0)
    m, Q = loadmat(file), np.eye(2).astype(">f8")
    wanted = dare([[1, 1], [0, 1]], [0, 1], 1, 2).K
    assert_allclose(dare(m["A"], m["B"], Q, m["R"]).K, wanted)
    assert_allclose(
        rt.lqr(rt.Plant.linear(m["A"], m["B"], dt=m["dt"]), rt.costs.Quadratic(Q, m["R"])).K, wanted
    )


@needs_data
@pytest.mark.parametrize("case", read("[cd]arex/*arex_*.json"), ids=lambda case: case["name"])
def test_benchmark_collections(case):
    A, B, Q, R = (np.array(case[name], float) for name in "ABQR")
    N, discrete = np.array(case.get("S", 0 * B)), case["name"].startswith("d")
    if case["name"] in ("carex_2_05", "carex_2_08"):
        with pytest.raises(ValueError, match="marginal"):
            care(A, B, Q, R)
        return
    P = (dare if discrete else care)(A, B, Q, R, N).P
    if "X" in case:
        assert norm(P - case["X"]) <= 1e-7 * norm(case["X"])
        return
    coupling, weight = (A.T @ P @ B + N, R + B.T @ P @ B) if discrete else (P @ B + N, R)
    terms = [
        *((A.T @ P @ A, -P) if discrete else (A.T @ P, P @ A)),
        -coupling @ np.linalg.solve(weight, coupling.T),
        Q,
    ]
    assert norm(sum(terms)) <= (1e-9 if case["name"] == "carex_2_02" else 1e-12) * sum(
        map(norm, terms)
    )
