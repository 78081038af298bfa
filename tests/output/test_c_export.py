"""Exported C compiles without a warning, and does what `simulate`, SciPy and XLA do."""

import ctypes
import functools
import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import robustune as rt
from robustune import compiler
from robustune.output import export_c, load, save
from robustune.policies import (
    PID,
    RST,
    Cascade,
    Cells,
    Function,
    Grid,
    Linear,
    Nearest,
    Network,
    Radial,
    Schedule,
    Sequence,
    Stack,
    StateSpace,
    Sum,
    Timed,
    TransferFunction,
)

CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = "-std=c99 -Wall -Wextra -Wconversion -Wdouble-promotion -Wshadow -pedantic -Werror"
pytestmark = pytest.mark.skipif(not shutil.which(CC[0]), reason="needs a C compiler")

DT, STEPS = 0.05, 60
NUMBERS = itertools.count()


def built(source, optimise="-O2"):
    library = source.with_name(f"{next(NUMBERS)}.so")  # a name that is loaded stays loaded
    command = [*CC, *STRICT.split(), optimise, "-shared", "-fPIC", source, "-o", library, "-lm"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return ctypes.CDLL(str(library))


def pointer(array):
    return None if array is None else array.ctypes.data_as(ctypes.c_void_p)


class Controller:
    def __init__(self, policy, folder, precision="double", **options):
        self.header, self.source = export_c(policy, folder, precision=precision, **options)
        self.library = built(self.source, "-O2" if precision == "double" else "-O0")
        self.nu = int(re.search(r"_NU (\d+)", self.header.read_text())[1])
        self.dtype = np.float64 if precision == "double" else np.float32
        self.state = np.full(10_000, 123456789123456789)  # init must not count on zeros
        self.library.controller_init(pointer(self.state))

    def __call__(self, y, r=None):
        y, r = (x if x is None else np.array(x, self.dtype, ndmin=1) for x in (y, r))
        u = np.full(self.nu, np.nan, self.dtype)
        self.library.controller_step(*map(pointer, (self.state, y, r, u)))
        return u


def matrices(ny, nu):
    return 0.8 * np.eye(ny) + 0.1 * np.eye(ny, k=1), 0.05 + 0.1 * np.eye(ny, nu)


def plant(ny=1, nu=1, dt=DT):
    return rt.Plant.linear(*matrices(ny, nu), dt=dt)


def wandering(t, y, r, p):
    """Loops, branches, look-ups and a solve."""
    e = y - r
    root = lax.while_loop(
        lambda x: abs(x * x - 1 - e @ e) > 1e-5, lambda x: (x + (1 + e @ e) / x) / 2, 1.0
    )
    filtered = lax.fori_loop(0, 100, lambda i, x: 0.9 * x + 0.01 * jnp.sin(i + e[0]), 0.0)
    turn = lax.cond(e[1] > 0.05, lambda: jnp.arctan2(e[0], 2), lambda: jnp.exp(-(root**1.3)))
    gain = p["table"][jnp.argmax(abs(e))] + jnp.interp(t, np.linspace(0, 2, 300), p["curve"])
    solved = jnp.linalg.solve(jnp.eye(3) + jnp.outer(e, e), e)
    return jnp.stack([turn + filtered - gain * jnp.sort(e)[1], -solved[2] / root])


LIMITED = PID(2, 6, 0.02, tf=0.1, b=0.7, c=0.5, limits=(-0.8, 1.2))
EVEN, UNEVEN = np.linspace(-1, 1, 9), [-2, -0.5, 0, 0.2, 1]
POLICIES = {
    "gain": (Linear([[1, 0, 0.3], [-0.2, 0.5, 1]], u0=[0.1, 0], y0=0.2), 3, 2),
    "large gain": (Linear(normal(20, 30) / 100), 30, 20),
    "gains a step": (Linear(normal(STEPS, 2, 3) / 3, u0=normal(STEPS, 2)), 3, 2),
    "sequence": (Sequence(normal(STEPS, 1)), 2, 1),
    "PID": (LIMITED, 1, 1),
    "PIDs": (PID([2, 1], 5, 0, tf=0, limits=(None, [1, 2]), anti_windup="conditional"), 2, 2),
    "RST": (RST([2, -1.4, -0.6], [1.2, -0.9], 0.3, integral=True, limits=(-1, 1)), 1, 1),
    "long RST": (RST(0.5 ** np.arange(300), normal(40) / 50, 1), 1, 1),
    "ratio": (TransferFunction([0.5, -0.2], [1, -0.3, 0.1]), 1, 1),
    "states": (StateSpace(normal(25, 25) / 8, normal(25, 3), normal(2, 25) / 50, Ki=np.eye(2, 3)), 3, 2),
    "network": (Network((3, 40, 21, 2), scale=1), 3, 2),
    "schedule": (Schedule([PID(k, 1, 0, tf=0) for k in (1, 3, 2)], [-1, 0.2, 1], output=0), 1, 1),
    "cascade": (Cascade(PID(1, 1, 0, tf=0).on(0), LIMITED.on(1)), 2, 1),
    "stack": (Stack(b=Sum(a=LIMITED.on(1), b=Sequence(normal(STEPS))), a=Linear([[1, 0]])), 2, 2),
    "function": (Function(wandering, {"table": [1, 0.5, 0.2], "curve": np.linspace(0, 1, 300) ** 2}), 3, 2),
    "recurrent": (rt.policies.Recurrent((3, 5, 2), scale=1), 3, 2),
    "observer": (rt.policies.Observer(plant(2).with_delay(2 * DT), Linear([[1, 0.5]]), np.eye(2) / 2), 2, 1),
    "filter": (rt.policies.KalmanFilter(plant(2), PID(1, 1, 0, tf=0).on(0), process=1, measurement=2), 2, 1),
    "low rank": (rt.policies.LowRank([1, 2], [0.1, 0.2], np.eye(2, 3)), 3, 2),
    "features": (rt.policies.Features([1, 0.2, 0.3], [("sin", 0), ("*", 0, 1)], y0=0.2), 1, 1),
    "tree": (rt.policies.Tree([[1, 2, 0]], [[-2, -1]], [0.1, -0.2], 1, origin=[0, 0.1]), 2, 1),
    "constant": (Function(lambda t, y, r, p: p, 2), 1, 1),
    "timed": (Timed(normal(21, 2), normal(21, 2, 3) / 3, y0=normal(21, 3), hold=3, blend=True), 3, 2),
    "cells": (Cells([EVEN, None, UNEVEN], normal(8, 4), normal(8, 4, 3) / 3, periodic=[0]), 3, 1),
    "grid": (Grid([EVEN, UNEVEN] * 2, normal(8, 5, 9, 5, 2) / 9, periodic=[0], limits=(-0.1, 1)), 4, 2),
    "nearest": (Nearest(normal(300, 2), normal(300), [1, 0], metric=[1, 2], periods=[3, None]), 2, 1),
    "radial": (Radial(normal(30, 2), 0.8, normal(30), normal(30, 2) / 3), 2, 1),
}  # fmt: skip


@pytest.mark.parametrize("name", POLICIES)
def test_closed_loop_matches_simulate(name, tmp_path):
    policy, ny, nu = POLICIES[name]
    A, B = matrices(ny, nu)
    start, reference = normal(ny), np.repeat(normal(3, ny), STEPS // 3, axis=0)
    scenario = rt.Scenario(start=start, reference=reference)
    wanted = rt.simulate(plant(ny, nu), policy, scenario=scenario, duration=STEPS * DT)
    for precision, tolerance in (("double", 1e-12), ("float", 2e-5)):
        controller, x = Controller(policy, tmp_path, precision, plant=plant(ny, nu)), start
        for r, expected in zip(reference, wanted.u, strict=True):
            assert_allclose(u := controller(x, r), expected, rtol=tolerance, atol=tolerance)
            x = A @ x + B @ u
        text = controller.source.read_text() + controller.header.read_text()
        assert re.findall("#include (.*)", text) == ['"controller.h"', "<math.h>"]
        assert precision == "double" or "double" not in text


def test_a_tuned_policy_goes_from_a_file_to_a_program(tmp_path):
    cost = rt.costs.Quadratic(1, 1)
    result = rt.tune(
        rt.Problem(plants=[plant(2)], policy=Linear([[0, 0]]), cost=cost, starts=np.eye(2))
    )
    save(result.policy, tmp_path / "policy.json")
    export_c(load(tmp_path / "policy.json"), tmp_path / "new" / "code", name="int")
    export_c(LIMITED, tmp_path / "new" / "code", name="Other", plant=plant(), precision="float")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "int.c"
        #include "Other.c"
        int main(void) {
            int_state state;
            double signals[INT_NY] = {2, 3};
            int_init(&state);
            int_step(&state, signals, NULL, signals);
            return printf("%.17g %g %d", signals[0], INT_DT, OTHER_NU) < 0;
        }""")
    command = [*CC, *STRICT.split(), "-Inew/code", "main.c", "-o", "main", "-lm"]
    subprocess.run(command, check=True, cwd=tmp_path)
    printed = subprocess.check_output(tmp_path / "main").split()
    assert_allclose(list(map(float, printed)), [-result.policy.K[0] @ [2, 3], DT, 1], rtol=1e-15)


@pytest.mark.parametrize("size", [2, 40])
def test_the_input_may_be_written_over_the_output(size, tmp_path):
    policy = Function(lambda t, y, r, p: y[::-1], ())
    controller, y = Controller(policy, tmp_path, plant=plant(size, size)), normal(size)
    controller.library.controller_step(pointer(controller.state), pointer(y), None, pointer(y))
    assert_array_equal(y, normal(size)[::-1])


def test_tables_hold_their_last_row_for_ever_while_time_runs_on(tmp_path):
    policy = Stack(table=Sequence([1, 2, 3, 4, 5]), clock=Function(lambda t, y, r, p: t, ()))
    controller = Controller(policy, tmp_path, plant=plant(1, 2))
    assert [controller(0)[0] for _ in range(7)] == [1, 2, 3, 4, 5, 5, 5]
    for k in (2**31, 2**32 + 1):
        controller.state[0] = k
        assert_array_equal(controller(0), [5, k * DT])


def test_simple_policies_read_as_their_equations(tmp_path):
    text = export_c(Linear([[973, 54]]), tmp_path, plant=plant(2))[1].read_text()
    assert "u[0] = -(973.0 * (y[0] - r[0]) + 54.0 * (y[1] - r[1]));" in text
    text = export_c(Network((3, 200, 200, 1)), tmp_path, plant=plant(3))[1].read_text()
    assert re.search(r"static const double controller_table\d\[40000\]", text)
    assert text.count("tanh(") == 2
    assert len(text[text.index("void controller_step") :].splitlines()) < 100


def test_a_continuous_linear_policy_is_sampled_as_scipy_does(tmp_path):
    top, bottom, y = [3, 2, 1, 4], [1, 900, 50, 0], normal(50)
    policy = TransferFunction(top, bottom)
    controller = Controller(policy, tmp_path, plant=plant(dt=0), dt=DT)
    wanted = signal.lfilter(*signal.bilinear(top, bottom, 1 / DT), -y)
    assert_allclose([controller(value)[0] for value in y], wanted, rtol=1e-9)
    assert Controller(Linear(2), tmp_path, plant=plant(dt=0))(3, 1) == -4


def test_a_continuous_pid_keeps_its_limits_and_its_fast_filter_stable(tmp_path):
    policy = PID(2, 3, 0.01, tf=DT / 5, limits=(-1, 1))
    controller, y = Controller(policy, tmp_path, plant=plant(dt=0), dt=DT), normal(50) / 20
    top = np.polyadd(np.polymul([2, 3], [DT / 5, 1]), [0.01, 0, 0])
    wanted = signal.lfilter(*signal.bilinear(top, [DT / 5, 1, 0], 1 / DT), -y)
    assert_allclose([controller(value)[0] for value in y], wanted, rtol=1e-9)
    assert {controller(-5)[0] for _ in range(500)} == {1}
    assert controller.state.view(float)[0] == pytest.approx(1, abs=0.02)  # not wound up


def test_users_names_stay_in_their_comment(tmp_path):
    names = ["*/ int x = ; /*", "a??/\n#error", "b\\", "β\u202e\x00", "{name}", "%s"]
    policy = Sum(
        **{name: Function(lambda t, y, r, p: sum(p.values()), {name: 1}) for name in names}
    )
    controller = Controller(policy, tmp_path, plant=plant())
    assert controller(0) == len(names)
    assert controller.header.read_bytes().isascii()


@pytest.mark.parametrize(
    "name", ["", "2nd", "a b", "a-b", "../a", "a.c", "a\n", "_a", "é", "Math", "nul"]
)
def test_a_name_that_would_break_the_c_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="name is"):
        export_c(Linear(1), tmp_path, name=name, plant=plant())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (Linear(1), {}, "not tuned.*Pass plant="),
        (Linear([[1, 2]]), {"plant": plant()}, r"needs shape \(1, 1\)"),
        (Linear(1), {"plant": plant(), "dt": 0.1}, "runs at dt=0.05, not 0.1"),
        (Linear(1), {"plant": plant(), "precision": "half"}, "'double' or 'float'"),
        (Linear(1e39), {"plant": plant(), "precision": "float"}, "float cannot hold"),
        (LIMITED, {"plant": plant(dt=0)}, "continuous.*Pass dt="),
        (StateSpace(20, 1, 1), {"plant": plant(dt=0), "dt": 0.1}, "pole at s = 2 / dt"),
        (Function(lambda t, y, r, p: jnp.linalg.eigvalsh(y[None]), ()), {"plant": plant()}, "eigh"),
    ],
)
def test_what_cannot_be_exported_says_why(policy, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_c(policy, tmp_path / "code", **options)
    assert not list(tmp_path.iterdir())


def test_someones_own_file_is_not_overwritten(tmp_path):
    (tmp_path / "controller.c").write_text("int mine;")
    with pytest.raises(FileExistsError, match="did not write it"):
        export_c(Linear(1), tmp_path, plant=plant())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["int mine;"]


def test_guards_beyond_the_range_of_float_still_guard(tmp_path):
    policy = Function(lambda t, y, r, p: jnp.minimum(y / (abs(y) + 1e-300), 1e300), ())
    controller = Controller(policy, tmp_path, "float", plant=plant())
    assert [controller(y)[0] for y in (0, -2)] == [0, -1]


# The compiler's own programs, through the C printer.

COMPILER = {
    name: value
    for file in ("random_programs", "arrays", "elementwise")
    for name, value in runpy.run_path(
        str(Path(__file__).parents[1] / f"compiler/test_{file}.py")
    ).items()
}
TYPES = {
    "f": ("double", float),
    "b": ("int", np.intc),
    **dict.fromkeys("iu", ("long long", np.int64)),
}


@functools.cache
def hasty():
    """Options with which XLA compiles the oracle four times sooner, if this release of it has them."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(jnp.negative, compiler_options=options)(1.0)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def assert_c_agrees(folder, fn, *batches, rtol=1e-8, atol=1e-9):
    def flat(*args):
        results = fn(*(x.reshape(batch.shape[1:]) for x, batch in zip(args, batches, strict=True)))
        return [jnp.ravel(x) for x in jax.tree.leaves(results)]

    batches = [np.asarray(batch) for batch in batches]
    rows = [batch.reshape(len(batch), -1) for batch in batches]
    wanted = jax.jit(jax.vmap(flat), compiler_options=hasty())(*rows)
    inputs = {f"in{i}": jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for i, x in enumerate(rows)}
    outputs = {f"out{i}": x for i, x in enumerate(wanted)}
    source = compiler.c_source(flat, inputs, list(outputs), prefix="f")
    every = inputs | outputs
    parameters = ", ".join(f"{TYPES[x.dtype.kind][0]} *{name}" for name, x in every.items())
    unused = "".join(f"(void){name};" for name in every)
    unused += "".join(f"static {kind} {name}[{size}];" for kind, name, size in source.arrays)
    text = f"#include <math.h>\n{source.definitions}void f({parameters}) {{{unused}\n{source.body}\n}}\n"
    (folder / "f.c").write_text(text)
    function = built(folder / "f.c", "-O0").f
    held = [np.array(x, TYPES[x.dtype.kind][1]) for x in rows]
    got = [np.full(x.shape, 77, TYPES[x.dtype.kind][1]) for x in wanted]
    for item in zip(*held, *got, strict=True):
        function(*map(pointer, item))
    for a, b in zip(got, wanted, strict=True):
        if b.dtype.kind == "f":
            assert_allclose(a, b, rtol=rtol, atol=atol)
        else:
            assert_array_equal(a, b)


@settings(max_examples=12)
@given(COMPILER["PROGRAMS"], st.sampled_from([2, 5, 18, 30]), st.booleans())
def test_random_programs(tmp_path_factory, program, size, looped):
    def with_gradient(a, b):
        value, pull_back = jax.vjp(program, a, b)
        return value, pull_back(jnp.cos(a))

    def in_a_loop(a, b):
        def step(state):
            i, x, y = state
            return i + 1, jnp.tanh(program(x, y)), x

        return lax.while_loop(lambda s: s[0] < COMPILER["position"](a) % 4, step, (0, a, b))

    fn, folder = in_a_loop if looped else with_gradient, tmp_path_factory.getbasetemp()
    assert_c_agrees(folder, fn, normal(4, size), normal(4, size, seed=1), rtol=1e-7)


@pytest.mark.parametrize("n", [3, 19])
def test_array_operations(n, tmp_path):
    def every(A, x, i):
        return [operation(A, x, i) for operation in COMPILER["OPERATIONS"].values()]

    assert_c_agrees(tmp_path, every, normal(4, n, n + 1), normal(4, n), [1, n + 1, -2, 0])


@pytest.mark.parametrize("size", [2, 300])
def test_loop_variables_that_swap_places(size, tmp_path):
    def rotate(count, x):
        def step(i, s):
            a, b, c, _, first = s
            return b, -c, a.at[i % size].add(first), a, -b[0]

        return lax.fori_loop(0, count, step, (x, x + 1, x * 2, x, x[1]))

    assert_c_agrees(tmp_path, rotate, [0, 1, 5], normal(3, size))


def test_special_values(tmp_path):
    def every(a, b):
        unary = [getattr(lax, name)(a) for name in COMPILER["UNARY"].split()]
        binary = [getattr(lax, name)(a, b) for name in COMPILER["BINARY"].split()]
        casts = [a.astype(kind) for kind in (jnp.int64, jnp.int32, jnp.uint8, bool, jnp.float32)]
        p, q = a > 1, b > 1
        logic = [p < q, ~p <= q, p == q, p ^ q, ~p & q | p, jnp.signbit(jnp.nan_to_num(a))]
        others = [a**-2, a**1.5, jnp.rint(a), jnp.arctan2(0 - a, -1), a - (b - a), a / (b / a) * -b]
        bits = lax.bitcast_convert_type(jnp.nan_to_num(a), jnp.int64)
        logic += [bits >> 52, lax.bitcast_convert_type(bits | 2**62, jnp.float64) > 4]
        return unary, binary, casts, logic, others, jnp.where(p, jnp.nan, -jnp.inf)

    a, b = np.array(list(itertools.product(COMPILER["SPECIAL"], repeat=2))).T
    usual = np.isin(abs(np.array([a, b])), [1e-300, 1e300]).sum(0) == 0  # XLA flushes subnormals
    assert_c_agrees(tmp_path, every, a[usual], b[usual], rtol=1e-12, atol=1e-305)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_integers_wrap_and_never_trap(dtype, tmp_path):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, 31, 64, -1, -7, limits.min, limits.max]).astype(dtype)
    names = "add sub mul div rem max lt bitwise_xor shift_left shift_right_logical shift_right_arithmetic"

    def every(a, b):
        large = jnp.where(a < b, 2**30, 3) * jnp.where(a > 1, 2**30, -5)
        others = [~a, -a, a + 1 > a, a <= a, 100 >> b, 1 << b, large, jnp.clip(a, 0, 9) // 2 - 1]
        return [getattr(lax, name)(a, b) for name in names.split()], others

    assert_c_agrees(tmp_path, every, *np.array(list(itertools.product(values, values))).T)
