"""Each collection of local policies commands what SciPy or plain NumPy says it should."""

import jax
import numpy as np
import pytest
from agreement import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial.distance import cdist

import robustune as rt
from robustune.policies import Cells, Grid, Nearest, Radial, Timed
from robustune.policies.policy import Ports

EVEN, UNEVEN = np.linspace(-1, 1, 11), np.array([-2, -0.5, 0, 0.2, 1, 1.1])


def commands(policy, errors, backend="native"):
    """A plant that stays at zero sees minus its reference."""
    errors = np.reshape(errors, (len(errors), -1))
    ny, nu = errors.shape[1], policy._inputs_for(0)
    plant = rt.Plant.linear(np.zeros((ny, ny)), np.zeros((ny, nu)), dt=1)
    scenario = rt.Scenario(reference=-errors)
    return rt.simulate(plant, policy, scenario=scenario, duration=len(errors), backend=backend).u


def affine(u, K, offsets):
    return u - np.einsum("...ab,...b->...a", K, offsets)


def test_timed_pieces_hold_or_blend():
    u, K, y0, e = normal(4, 2), normal(4, 2, 3), normal(4, 3), normal(12, 3)
    j = np.arange(12) // 3
    assert_allclose(commands(Timed(u, K, y0=y0, hold=3), e), affine(u[j], K[j], e - y0[j]))
    hats = np.maximum(1 - abs(np.arange(10)[:, None] / 3 - np.arange(4)), 0)
    wanted = np.einsum("kj,kja->ka", hats, affine(u, K, e[:10, None] - y0))
    assert_allclose(commands(Timed(u, K, y0=y0, hold=3, blend=True), e[:10]), wanted)
    with pytest.raises(ValueError, match="values for only 10"):
        commands(Timed(u, hold=3, blend=True), e)


def test_cells_hold_their_lower_edges_and_have_no_outer_ones(backend):
    u, K, e = normal(10, 5, 2), normal(10, 5, 2, 3), normal(200, 3)
    e[:11, 0], e[11:22, 0], e[:6, 2] = EVEN, np.nextafter(EVEN, -9) - 1e-300, UNEVEN
    i, j = np.digitize(e[:, 0], EVEN[1:-1]), np.digitize(e[:, 2], UNEVEN[1:-1])
    middles = np.c_[EVEN[i] + EVEN[i + 1], np.zeros(200), UNEVEN[j] + UNEVEN[j + 1]] / 2
    got = commands(Cells([EVEN, None, UNEVEN], u, K), e, backend)
    assert_allclose(got, affine(u[i, j], K[i, j], e - middles), atol=1e-14)


def test_a_grid_of_four_axes_interpolates_wraps_and_holds(backend):
    points, u, e = [EVEN, UNEVEN, UNEVEN, EVEN[:4]], normal(11, 6, 6, 4, 2), 2 * normal(200, 4)
    u[-1] = u[0]
    u[:, :, -1] = u[:, :, 0]
    inside = np.clip(e, [p[0] for p in points], [p[-1] for p in points])
    inside[:, 0], inside[:, 2] = (e[:, 0] + 1) % 2 - 1, (e[:, 2] + 2) % 3.1 - 2
    wanted = np.clip(RegularGridInterpolator(points, u)(inside), [-0.5, -9], 0.7)
    policy = Grid(points, u, periodic=[0, 2], limits=([-0.5, None], 0.7))
    assert policy.u.shape == (10, 6, 5, 4, 2)
    assert_allclose(commands(policy, e, backend), wanted, atol=1e-13)


@settings(max_examples=12)
@given(st.lists(st.integers(-50, 50), min_size=2, max_size=40, unique=True), st.booleans())
def test_any_axis_is_searched_rightly(whole, evenly):
    points = np.sort(whole) / 7
    points = np.linspace(points[0], points[-1], len(points)) if evenly else points
    u, e = normal(len(points)), np.append(5 * normal(50), points)
    policy, law = Grid(points, u).connected(Ports(1, 1, 1), "plant")
    act = jax.vmap(lambda y: law.act(policy.params, 0, 0, (), y[None], np.zeros(1))[0][0])
    assert_allclose(jax.jit(act)(e), np.interp(e, points, u), atol=1e-11)


def test_affine_pieces_of_one_plane_blend_to_that_plane():
    K, e = normal(1, 3), 3 * normal(50, 3)
    at = np.stack(np.meshgrid(EVEN, 0, UNEVEN, indexing="ij"), -1)[:, 0]
    assert_allclose(commands(Grid([EVEN, None, UNEVEN], -at @ K.T, K), e), -e @ K.T, atol=1e-13)


def test_an_affine_piece_sees_a_periodic_output_the_short_way_round():
    e = np.linspace(-7, 7, 29) + 0.01
    wrapped = (e + 1) % 2 - 1
    assert_allclose(commands(Cells([[-1, 1]], K=[1], periodic=0), e)[:, 0], -wrapped, atol=1e-14)
    # Pieces whose gains agree cancel between their points, and only if each offset is short.
    assert_allclose(commands(Grid(EVEN, K=[1], periodic=0), e), 0, atol=1e-14)


def test_the_nearest_centre_is_by_the_metric(backend):
    centres, u, K, e = normal(40, 2), normal(40, 1), normal(40, 1, 2), 2 * normal(200, 2)
    metric = np.array([[1, 1.5], [1.5, 4]])
    j = cdist(e, centres, "mahalanobis", VI=metric).argmin(axis=1)
    got = commands(Nearest(centres, u, K, metric=metric), e, backend)
    assert_allclose(got, affine(u[j], K[j], e - centres[j]))
    copies = np.vstack([centres + np.array([3 * n, 0]) for n in range(-4, 5)])
    j = cdist(e, copies).argmin(axis=1)
    got = commands(Nearest(centres, u, K, periods=[3, None]), e, backend)
    assert_allclose(got, affine(u[j % 40], K[j % 40], e - copies[j]))


@pytest.mark.parametrize("count", [5, 30])
def test_radial_weights_are_gaussian(count):
    centres, u, K, e = normal(count, 2), normal(count, 3), normal(count, 3, 2), normal(20, 2)
    widths, apart = 0.5 + abs(normal(count, 2, seed=1)), e[:, None] - centres
    weights = np.exp(-0.5 * ((apart / widths) ** 2).sum(axis=2))
    plain = np.einsum("kj,kja->ka", weights, affine(u, K, apart))
    assert_allclose(commands(Radial(centres, widths, u, K, normalised=False), e), plain)
    assert_allclose(commands(Radial(centres, widths, u, K), e), plain / weights.sum(1)[:, None])


def test_normalised_weights_do_not_vanish_far_away():
    assert_array_equal(commands(Radial([0, 1], 0.01, [3, 4]), [-1e3, 1e3]), [[3], [4]])


def test_a_mask_of_the_grids_shape_fixes_whole_pieces():
    policy = Grid([[0, 1], [0, 1]], np.arange(8).reshape(2, 2, 2)).fixed(u=[[1, 0], [1, 1]])
    plant, cost = rt.Plant.linear(np.eye(2), np.eye(2), dt=1), rt.costs.Quadratic(1)
    problem = rt.Problem(plants=plant, policy=policy, cost=cost, starts=[[0, 0]], duration=1)
    assert_array_equal(problem.theta, [2, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid([[0, 1], [1, 1]]), r"points\[1\].*rising"),
        (lambda: Grid([None, None]), "divides no output"),
        (lambda: Grid([EVEN, None], periodic=[1]), r"among \[0\]"),
        (lambda: Grid([EVEN, EVEN], periodic=[True, False]), "must list numbers"),
        (lambda: Grid([EVEN, [0, 1]], periodic=[1]), "three or more"),
        (lambda: Grid([EVEN], EVEN, periodic=[0]), "differs between them by 2"),
        (lambda: Grid([EVEN, UNEVEN], normal(6, 11)), r"needs shape \(11, 6, nu\)"),
        (lambda: Grid([[0, 1]] * 9), "512 pieces"),
        (lambda: Cells([np.arange(1000)] * 4), "1,000,000,000,000 points"),
        (lambda: Cells([EVEN] * 3, [0]), "laid out over 3 outputs"),
        (lambda: Cells([EVEN, EVEN], [0], normal(10, 10, 2, 1)), r"needs shape \(1, 2\)"),
        (lambda: Nearest(normal(4, 2), metric=[1, -1]), "semidefinite"),
        (lambda: Nearest(normal(4, 2), metric=np.eye(3)), "2 columns"),
        (lambda: Nearest(normal(4, 2), periods=[6]), "Each needs its period"),
        (lambda: Radial(normal(4, 2), [1, 0]), "above 0"),
        (lambda: Radial(normal(4, 2), [1, 2, 3]), r"widths has shape \(3,\)"),
        (lambda: Timed(0), r"\(pieces, nu\)"),
        (lambda: Timed([0], blend=True), "two or more"),
        (lambda: Timed([0, 0, 0], hold=0.5), "whole number"),
        (lambda: Timed([0, 0, 0], 1, y0=normal(3, 3)), "rows of 3"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(ValueError, match=message):
        commands(make(), np.zeros((1, 2)))
