import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees, normal
from jax import lax

from robustune import compiler

SIZES = [
    0.0,
    1e-300,
    1e-20,
    0.5,
    1.0,
    1.5,
    2.0,
    2.5,
    3.0,
    50.0,
    705.0,
    709.7,
    1e3,
    1e22,
    1e300,
    np.inf,
]
SPECIAL = np.array([*SIZES, *(-x for x in SIZES), np.nan])

UNARY = (
    "neg abs sign floor ceil round is_finite square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
)
BINARY = "add sub mul div rem max min pow atan2 eq ne lt le gt ge"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_on_special_values(name):
    assert_agrees(getattr(lax, name), SPECIAL, rtol=1e-12, atol=1e-305)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_on_special_values(name):
    a, b = np.array(list(itertools.product(SPECIAL, SPECIAL))).T
    assert_agrees(getattr(lax, name), a, b, rtol=1e-14, atol=1e-305)


def test_constant_operands_on_special_values():
    def many(x):
        powers = [x**p for p in (-2, 3, 0, 2.0, 0.5, -0.5, 1.5, 0.3)]
        others = [
            jnp.clip(x, -1, 2),
            jnp.rint(x),
            x % 2,
            x.astype(jnp.float32),
            jnp.arctan2(0 - x, -1),
        ]
        return powers, others, [x.astype(kind) for kind in (jnp.int64, jnp.int32, jnp.uint8, bool)]

    assert_agrees(many, SPECIAL, rtol=1e-14, atol=1e-305)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint32, np.int8])
def test_integers_wrap_and_never_trap(dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, 31, 64, -1, -7, limits.min, limits.max]).astype(dtype)
    a, b = np.array(list(itertools.product(values, values))).T
    names = "add sub mul div rem max lt bitwise_xor shift_left shift_right_logical shift_right_arithmetic"
    assert_agrees(
        lambda a, b: [getattr(lax, n)(a, b) for n in names.split()] + [~a, a * 1.5 > 2], a, b
    )


def spread(low, high, count=20_000):
    """Both signs, evenly in the logarithm."""
    rng = np.random.default_rng(0)
    return np.exp(rng.uniform(math.log(low), math.log(high), count)) * rng.choice([-1, 1], count)


NEAR_RIGHT_ANGLES = np.arange(1, 600_000, 97) * (np.pi / 2)
ANGLES = np.r_[spread(1e-8, 1e300), spread(0.1, 1e6), NEAR_RIGHT_ANGLES]
RANGES = {
    "sin": ANGLES,
    "cos": ANGLES,
    "tan": ANGLES,
    "exp": spread(1e-8, 708),
    "expm1": spread(1e-20, 709),
    "log": np.r_[abs(spread(1e-300, 1e300)), 1 + spread(1e-12, 0.9)],
    "log1p": np.r_[abs(spread(1e-20, 1e300)), spread(1e-3, 0.999)],
    "tanh": np.r_[spread(1e-20, 1e3), spread(0.1, 3)],
    "sinh": spread(1e-20, 710),
    "cosh": spread(1e-8, 710),
    "atan": np.r_[spread(1e-20, 1e20), spread(0.1, 10)],
    "asin": spread(1e-3, 1),
    "acos": spread(1e-3, 1),
}


@pytest.mark.parametrize("name", RANGES)
def test_within_four_units_in_the_last_place_of_libm(name):
    x = RANGES[name]
    got = compiler.compile(getattr(lax, name), (0,))(x)
    wanted = np.array([getattr(math, name)(value) for value in x])
    assert np.max(abs(got - wanted) / np.spacing(abs(wanted))) <= 4


def test_floor_of_a_quotient_in_a_loop_is_exact():
    def counts(step):
        return lax.scan(lambda x, _: (x + step, jnp.floor(x / step)), step, length=200)[1]

    got = compiler.compile(counts, (0,))(np.array([49.0, 3.0]))
    np.testing.assert_array_equal(got, np.tile(np.arange(1, 201), (2, 1)))


def test_subnormals_are_flushed_inside_and_kept_outside():
    assert compiler.compile(lambda x: x * 1e-10, (None,))(1e-300) == 0
    assert np.float64(1e-300) * normal(1)[0] * 1e-10 != 0


def test_power_within_five_units_in_the_last_place_of_libm():
    x, y = np.r_[abs(spread(1e-60, 1e60)), abs(spread(0.1, 10))], np.tile(spread(0.01, 5)[::-1], 2)
    got = compiler.compile(lax.pow, (0, 0))(x, y)
    wanted = np.array(list(map(math.pow, x, y)))
    assert np.max(abs(got - wanted) / np.spacing(wanted)) <= 5
