"""Saved policies come back exactly, and whatever else is in a file gets an error that says why."""

import collections
import dataclasses
import json
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

import robustune as rt
from robustune.output import load, save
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
    Policy,
    Radial,
    Schedule,
    Sequence,
    Stack,
    StateSpace,
    Sum,
    Timed,
    TransferFunction,
)
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Ports

SAMPLES = Path(__file__).parent / "samples"
RNG = np.random.default_rng(0)


def plant(ny, nu):
    A = 0.5 * np.eye(ny) + 0.1 * np.eye(ny, k=1)
    return rt.Plant.linear(A, 0.1 + 0.1 * np.eye(ny, nu), dt=0.1)


def soft(t, y, r, params):
    return -params["limit"] * jnp.tanh(params["gain"] @ (y - r))


def forward(t, y, r, params):
    return params * r[0]


def leaky(t, memory, y, r, params):
    return -memory[0], memory + params["rate"] * (y - r - memory)


MODEL = plant(2, 1)
SOFT = Function(soft, {"gain": [0.2, 0.1], "limit": 3}).fixed("limit")
LIMITED = PID(1 / 3, 0.2, 0.01, tf=0.05, b=0.7, limits=(-1, None), anti_windup="conditional")

# A policy, the plant's outputs and inputs, and the law that loading needs.
CASES = {
    "Linear": (
        Linear(RNG.normal(size=(2, 3)), u0=[0.1, -0.0], y0=1e-320)
        .fixed(K=[True, False, False])
        .free("u0")
        .bounded(K=([[-9], [None]], 9)),
        (3, 2),
        None,
    ),
    "mask on one number": (Linear(np.eye(2)).fixed(u0=np.array([False, True])), (2, 2), None),
    "gains a step": (Linear(RNG.normal(size=(5, 1, 2)), u0=RNG.normal(size=(5, 1))), (2, 1), None),
    "LowRank": (rt.policies.LowRank([1, 2], [0.1, 0.2], np.eye(2, 3)).fixed("P1"), (3, 2), None),
    "Sequence": (Sequence(RNG.normal(size=(25, 2))).bounded(u=(-1, 1)), (1, 2), None),
    "StateSpace": (StateSpace(0.3 * np.eye(2), [1, 2], [0.1, 0.2], Ki=0.1), (1, 1), None),
    "PID": (LIMITED.free("tf"), (1, 1), None),
    "PIDs": (PID([1, 2], 0.1, 0, tf=0, limits=([-1, -2], 3), anti_windup=None), (2, 2), None),
    "RST": (RST([1, -0.7, -0.3], [0.2, 0.1], 0.3, integral=True, limits=(-2, 2)), (1, 1), None),
    "TransferFunction": (TransferFunction([0.1], [2, -2], integral=True), (1, 1), None),
    "Network": (Network((2, 3, 4, 1)).fixed("biases").bounded(weights=(-5, 5)), (2, 1), None),
    "Function": (SOFT, (2, 1), soft),
    "Schedule": (
        Schedule([LIMITED.on(1), LIMITED.fixed("kd").on(1)], [0, 1], output=0).bounded(kp=(0, 4)),
        (2, 1),
        None,
    ),
    "scheduled Function": (Schedule(SOFT, [-1, 0, 2], reference=1), (2, 1), soft),
    "On": (LIMITED.on(2).fixed("ki"), (3, 1), None),
    "Cascade": (
        Cascade(Linear([[1], [2]]).on(0), SOFT.on(2, 1).bounded(gain=(0, 1))),
        (3, 1),
        soft,
    ),
    "Stack": (Stack(z=LIMITED.on(1), a=Linear([[1, 2]])).fixed("z"), (2, 2), None),
    "Sum": (
        Sum(**{'β "x".y': Sum(type=SOFT, name=Linear([[1, 0]])), "ahead": Function(forward, 2)}),
        (2, 1),
        {'β "x".y': soft, "ahead": forward},
    ),
    "Dynamic": (
        rt.policies.Dynamic(leaky, {"rate": 0.3}, initial=[1, 2]).free("initial"),
        (2, 1),
        leaky,
    ),
    "Recurrent": (rt.policies.Recurrent((2, 3, 1)).fixed("b"), (2, 1), None),
    "Observer": (
        rt.policies.Observer(MODEL, SOFT, np.eye(2) / 3),
        (2, 1),
        {"estimator": MODEL, "policy": soft},
    ),
    "KalmanFilter": (
        rt.policies.KalmanFilter(MODEL, Linear([[1, 2]]), process=[1, 2], measurement=3).free(
            "process_root"
        ),
        (2, 1),
        MODEL,
    ),
    "Timed": (Timed([1, 2, 3], [0.1, 0.2], y0=[3, 4], hold=7, blend=True).fixed("K"), (2, 1), None),
    "Cells": (Cells([None, [0, 1, 3], [0, 7]], K=0.1, periodic=[2], limits=(-1, 1)), (3, 2), None),
    "Grid": (
        Grid([[0, 1, 2], [0, 1, 3]], [[1, 2, 3]] * 3, periodic=[0]).fixed(u=np.eye(2, 3)),
        (2, 1),
        None,
    ),
    "Nearest": (Nearest(np.eye(3, 2), [1, 2, 3], metric=[1, 2], periods=[None, 7]), (2, 1), None),
    "Features": (rt.policies.Features([1, 2, 3], [("sin", 0), ("*", 0, 1)], y0=2), (1, 1), None),
    "Tree": (rt.policies.Tree([[1, 2, 0]], [[-2, -1]], [1, 2], 1, origin=[0, 1]), (2, 1), None),
    "Radial": (Radial(np.eye(3, 2), [1, 2], 1, 1, normalised=False).free("widths"), (2, 2), None),
}


def facts(item):
    """Everything that a policy holds, with each number as its bytes."""
    if isinstance(item, Schedule):
        return facts([item.policies, item.points, item.output, item.reference, item._ports])
    if isinstance(item, Policy):
        return type(item), facts(
            vars(item) | {"_members": list(getattr(item, "parts", {}).items())}
        )
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype, item.shape, item.tobytes()
    if isinstance(item, dict):
        return {key: facts(value) for key, value in item.items()}
    if dataclasses.is_dataclass(item):
        return facts(vars(item))
    return [facts(x) for x in item] if isinstance(item, list | tuple) else item


def bound(policy, ny, nu):
    """As tuning leaves it, with parameters that use every bit."""
    ports = Ports(0.1, ny, nu)
    parameters = Parameters(policy.connected(ports, "plant")[0])
    return parameters.policy_at(parameters.theta * np.pi / 3, ports)


def again(policy, folder, law=None):
    save(policy, folder / "policy.json")
    return load(folder / "policy.json", law=law)


@pytest.mark.parametrize("name", CASES)
def test_round_trip_is_exact(name, tmp_path):
    untuned, ports, law = CASES[name]
    for policy in (untuned, bound(untuned, *ports)):
        loaded = again(policy, tmp_path, law)
        assert facts(loaded) == facts(policy)
        first = (tmp_path / "policy.json").read_bytes()
        json.loads(first.decode("ascii"), parse_constant=pytest.fail)
        save(loaded, tmp_path / "policy.json")
        assert json.loads((tmp_path / "policy.json").read_bytes()) == json.loads(first)
    assert (loaded.dt, loaded.ny, loaded.nu) == (0.1, *ports)


def test_every_kind_of_policy_has_a_case():
    public = {
        x for x in vars(rt.policies).values() if isinstance(x, type) and issubclass(x, Policy)
    }
    missing = public - {type(policy) for policy, *_ in CASES.values()}
    assert {kind.__name__ for kind in missing} <= {"Policy", "Local"}  # which are only bases


def test_a_tuned_policy_runs_and_tunes_on_as_before(tmp_path):
    def problem(policy):
        cost = rt.costs.Quadratic(1, 0.1)
        return rt.Problem(plants=[plant(2, 1)], policy=policy, cost=cost, starts=np.eye(2))

    result = rt.tune(problem(Linear([[0, 0.5]]).fixed(K=[False, True]).bounded(K=(None, 0.3))))
    loaded = again(result.policy, tmp_path)
    assert problem(loaded).evaluate().value == problem(result.policy).evaluate().value
    assert_array_equal(rt.tune(problem(loaded)).policy.K, [[0.3, 0.5]])
    with pytest.raises(ValueError, match=r"tuned at dt=0\.1"):
        rt.stability(rt.Plant.linear(np.eye(2), [1, 1], dt=0.2), loaded)
    assert facts(again(result, tmp_path)) == facts(result.policy)


ARRAYS = arrays(
    float,
    array_shapes(min_dims=0, min_side=0, max_side=3),
    elements=st.floats(allow_nan=False, allow_infinity=False),
)
TREES = st.recursive(
    ARRAYS | st.none(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text() | st.sampled_from(["type", "items"]), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=3),
        st.dictionaries(st.text(), inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(TREES)
def test_any_tree_of_any_numbers(tmp_path_factory, params):
    policy = Function(soft, params).bounded(params=(-1, None))
    loaded = again(policy, tmp_path_factory.getbasetemp(), soft)
    assert jax.tree.structure(loaded.params) == jax.tree.structure(policy.params)
    assert facts(loaded) == facts(policy)


class Gains(NamedTuple):
    slope: float
    offset: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: float
    gains: Gains


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Powered:
    weight: float
    power: int = dataclasses.field(metadata={"static": True})


def test_records_load_with_the_law_alone(tmp_path):
    def law(t, y, r, params):
        slope, offset = params.gains
        return -params.weight * (slope * y + params.gains.offset + offset)

    policy = Schedule(Function(law, Layer(2, Gains(0.5, 0.1))).fixed("weight"), [0, 1], output=0)
    loaded = again(policy, tmp_path, law)
    assert_allclose(rt.simulate(plant(1, 1), loaded, start=[1], duration=0.1).u, [[-1.4]])
    typed = load(tmp_path / "policy.json", law=Function(law, Layer(0, Gains(0, 0))))
    assert facts(typed) == facts(policy)
    assert isinstance(typed.params.gains, Gains)


def test_other_classes_need_an_example(tmp_path):
    def law(t, y, r, params):
        return params["a"].weight * y ** params["a"].power

    policy = Function(law, {"a": Powered(2, 3)})
    with pytest.raises(ValueError, match=r"params\.a is a Powered.*Function\(law, Powered"):
        again(policy, tmp_path, law)
    assert again(policy, tmp_path, Function(law, {"a": Powered(0, 3)})).params == policy.params
    with pytest.raises(
        ValueError, match=r"has \['a'\], but the given policy's params have \['b'\]"
    ):
        again(policy, tmp_path, Function(law, {"b": Powered(0, 3)}))


class Acting(NamedTuple):
    gain: float

    def act(self, y):
        return self.gain * y


@pytest.mark.parametrize("params", [{(0, 1): 2.0}, {0.5: 2.0}, Acting(2.0)])
def test_nothing_stands_in_for_what_would_act_differently(params, tmp_path):
    policy = Function(soft, params)
    with pytest.raises(ValueError, match="Give an example"):
        again(policy, tmp_path, soft)
    example = Function(soft, jax.tree.map(np.zeros_like, params))
    assert facts(again(policy, tmp_path, example)) == facts(policy)


def test_what_tuning_reached_loads_though_the_constructor_would_refuse_it(tmp_path):
    parameters = Parameters(LIMITED.free("tf").bounded(tf=(None, 1)))
    policy = parameters.policy_at(-parameters.theta, Ports(0.1, 1, 1))
    assert again(policy, tmp_path).tf == -0.05


@pytest.mark.parametrize(
    ("name", "law", "message"),
    [
        ("Function", None, "needs law=function"),
        ("Function", "soft", "but got str"),
        ("Function", lambda t, y, r, params: params["gains"], "does not fit the given law"),
        ("Cascade", None, "needs law={'inner': function}"),
        ("Sum", soft, "{'type': function}, 'ahead': function}, but got function"),
        ("Sum", {"ahead": forward}, r"but got \['ahead'\]"),
        ("Stack", soft, "leave law out"),
    ],
)
def test_a_missing_or_wrong_law_is_named(name, law, message, tmp_path):
    policy, ports, _ = CASES[name]
    with pytest.raises(ValueError, match=message):
        again(bound(policy, *ports), tmp_path, law)


def test_version_1_of_a_pid_still_opens():
    pid = load(SAMPLES / "version-1-pid.json")
    assert (pid.kp, pid.ki, pid.kd, pid.tf, pid.b, pid.c) == (2.5, 1 / 3, 0.125, 0.05, 0.7, 1)
    assert (pid.dt, pid.ny, pid.nu, pid.anti_windup) == (0.1, 1, 1, "conditional")
    assert pid.limits == (-1, np.inf)
    expected = PID(2.5, 1 / 3, 0.125, tf=0.05).fixed("kd").bounded(kp=(0, 10))
    assert facts(pid._rules) == facts(expected._rules)


def every_kind():
    def record(t, y, r, params):
        return params["gains"].slope * params["pair"][0] * params["by number"][3] * y[0]

    tree = {"gains": Gains(0.5, 0), "pair": (0.25, None), "by number": {3: 2}, "list": [np.ones(2)]}
    policy = Stack(
        second=Sum(
            linear=Linear([[1, 2]], u0=0.5).fixed(K=[True, False]),
            table=Sequence([1, 2, 3]),
            function=Function(record, tree),
            network=Network((2, 2, 1))._but(
                _params={
                    "weights": [np.eye(2), np.ones((1, 2))],
                    "biases": [np.ones(2), np.ones(1)],
                }
            ),
        ),
        first=Cascade(
            Schedule([PID(k, 1, 0, tf=0) for k in (1, 2)], [0, 1], reference=0).on(0),
            Sum(
                rst=RST([1, -1], [0.5, 0.25], 0.75, integral=True, limits=(-2, 2)),
                ratio=TransferFunction([0.5], [1, -0.5]),
                states=StateSpace(0.5, 1, 0.25, Ki=0.125).bounded(A=(-1, 1)),
            ).on(1),
        ),
    )
    return policy, record


def test_version_1_of_every_kind_still_opens():
    policy, law = every_kind()
    assert facts(load(SAMPLES / "version-1-kinds.json", law=law)) == facts(policy)


PID_TEXT = (SAMPLES / "version-1-pid.json").read_text("ascii")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_editors_and_tools_save_them(encoding, tmp_path):
    policy, _, law = CASES["Sum"]
    policy = bound(Stack(z=policy, a=LIMITED.on(0)), 2, 2)
    save(policy, path := tmp_path / "policy.json")
    whole = json.loads(
        path.read_text(), parse_float=lambda x: int(v) if (v := float(x)) % 1 == 0 else v
    )
    text = json.dumps(whole, sort_keys=True, indent="\t", ensure_ascii=False)
    path.write_bytes(f"\n{text}\n\n".replace("\n", " \r\n").encode(encoding))
    assert facts(load(path, law={"z": law})) == facts(policy)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PID_TEXT, "", "it is empty"),
        (PID_TEXT, "[1, 2]", "JSON, but not a saved policy"),
        (PID_TEXT, "[" * 100_000, "nesting is too large"),
        (PID_TEXT, "\x80\x04\x95cos\nsystem\n", "not text"),
        ('"version": 1', '"version": 2, "extra": 0', "version 2, from a newer robustune"),
        ('"version": 1', '"version": true', "version is True"),
        ('"PID"', '"os.system"', "unknown kind 'os.system'"),
        ("2.5", "NaN", "NaN, which is not a JSON number"),
        ("2.5", "1e999", r"kp\.values is inf, but it must be finite"),
        ("2.5", "9" * 400, "too large"),
        ("2.5", "9" * 5000, "thousands of digits"),
        ("2.5", "2,5", r"line \d+, column \d+"),
        ("2.5", '"2.5"', r"policy\.params\.kp\.values is '2\.5'"),
        ("2.5", "[2.5, 1]", r"shape \(2,\), but its shape is \(\)"),
        ("2.5", '2.5, "values": 3', "'values' is given twice"),
        ('"high"', '"hihg"', "'hihg', which is none of"),
        ("10.0", "-10", "low bound above"),
        ('"limits": [-1.0, "inf"],', "", "policy has no 'limits'"),
        ('"conditional"', '"sometimes"', "not a valid PID: anti_windup is 'sometimes'"),
        ("0.05", "-0.05", "a filter time must be at least 0"),
        ('"kd"', '"kq"', "not a valid PID"),
        ('"ny": 1', '"ny": 2', "damaged: A PID has one output"),
        ('"dt": 0.1', '"dt": -0.1', "dt of at least 0"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_named(old, new, message, tmp_path):
    assert old in PID_TEXT
    (tmp_path / "bad.json").write_bytes(PID_TEXT.replace(old, new).encode("latin-1"))
    with pytest.raises(ValueError, match=rf"bad\.json .*{message}"):
        load(tmp_path / "bad.json")


def test_a_records_fields_are_only_names(tmp_path):
    text = (SAMPLES / "version-1-kinds.json").read_text().replace('"slope"', '"x=print(1)"')
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match="must be names of fields"):
        load(tmp_path / "bad.json", law=soft)


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    for length in range(0, len(PID_TEXT.rstrip()), 7):
        (tmp_path / "cut.json").write_text(PID_TEXT[:length])
        with pytest.raises(ValueError, match="cut short"):
            load(tmp_path / "cut.json")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.sampled_from(["gone", None, True, -1, 0.5, "x", [], {}, [[1], 2]]))
def test_any_wrong_field_loads_or_gets_our_error(tmp_path_factory, number, value):
    document = json.loads((SAMPLES / "version-1-kinds.json").read_bytes())
    every = list(places(document))
    node, key = every[number % len(every)]
    node[key] = value
    if value == "gone":
        del node[key]
    (path := tmp_path_factory.getbasetemp() / "changed.json").write_text(json.dumps(document))
    try:
        assert isinstance(load(path, law=soft), Stack)
    except ValueError as error:
        assert str(error).startswith(str(path))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    class Mine(Linear):
        pass

    def full(descriptor):
        raise OSError("No space left on device")

    save(Linear(1), path := tmp_path / "policy.json")
    with pytest.raises(TypeError, match="Mine cannot be saved"):
        save(Sum(a=Mine(2)), path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(Linear(2), path)
    assert load(path).K == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_links_and_permissions_survive(tmp_path):
    save(Linear(1), target := tmp_path / "target.json")
    target.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(target)
    save(Linear(2), str(link))
    assert link.is_symlink()
    assert (load(target).K, target.stat().st_mode & 0o777) == (2, 0o640)


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        save(Linear(1), tmp_path / "absent" / "policy.json")
    with pytest.raises(ValueError, match="is a folder"):
        save(Linear(1), tmp_path)
    with pytest.raises(TypeError, match="It comes first"):
        save("policy.json", Linear(1))
