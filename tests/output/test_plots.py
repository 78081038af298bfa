"""What is drawn agrees with NumPy and SciPy, and the report tells the truth in plain text."""

import ast
import base64
import dataclasses
import io
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import signal

import robustune as rt
from robustune import requirements as req
from robustune.output.charts.sheets import thinned
from robustune.tuning.result import Iteration

DT, GAIN = 0.1, 0.8
NAMES = ["_hidden", r"$\nosuch$ & $x$", "<script>alert(1)</script>", "日本\x00\udc80"]


@pytest.fixture(autouse=True)
def no_display():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def lag(a, b=0.5):
    return rt.Plant.linear(a, b, dt=DT).with_input_disturbance()


def lags(poles=(0.9, 0.7), **options):
    defaults = {
        "plants": [lag(a) for a in poles],
        "policy": rt.policies.Linear(GAIN),
        "scenarios": [rt.Scenario(reference=2, name="step")],
        "duration": 2,
        "requirements": [req.Overshoot(10)],
    }
    return rt.Problem(**defaults | options)


def delayed(*delays):
    plants = [rt.Plant.linear(-1, 1, dt=0).with_delay(delay) for delay in delays]
    return rt.Problem(plants=plants, policy=rt.policies.Linear(2), requirements=req.PhaseMargin(30))


def drawn(axes, gid):
    return [line.get_xydata().T for line in axes.lines if line.get_gid() == gid]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


class Page(HTMLParser):
    def __init__(self, folder, *arguments, **options):
        super().__init__()
        self.tags, self.words, self.pictures = set(), [], []
        rt.write_report(*arguments, folder / "report.html", **options)
        self.source = (folder / "report.html").read_text("utf-8")
        self.feed(self.source)
        self.text = "\n".join(self.words)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        for name, value in attrs:
            if name in ("src", "href"):
                svg = base64.b64decode(value.removeprefix("data:image/svg+xml;base64,"))
                self.pictures.append("\n".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.words.append(data)


def test_responses_and_their_limits():
    requirements = [req.Overshoot(10), req.Envelope("e", low=lambda t: -3 + t), req.PeakInput(1.7)]
    y_axes, u_axes = rt.plots.responses(lags(requirements=requirements)).axes
    for i, a in enumerate((0.9, 0.7)):
        ((t, y),) = drawn(y_axes, f"plant-{i}")
        assert_allclose(t, DT * np.arange(21))
        pole = a - 0.5 * GAIN
        assert_allclose(y, GAIN * (1 - pole ** np.arange(21)) / (1 - pole))
        assert_allclose(drawn(u_axes, f"plant-{i}")[0][1][:-1:2], GAIN * (2 - y[:-1]))
    assert_allclose(drawn(y_axes, "limit-0")[0], [[0, 2], [2.2, 2.2]])
    ((t, low),) = drawn(y_axes, "limit-1")
    assert_allclose(low, 2 - 3 + t, atol=1e-12)
    assert [y[0] for _, y in drawn(u_axes, "limit-2")] == [-1.7, 1.7]


def test_recovery_is_drawn_in_shares_of_each_peak():
    problem = lags(scenarios=rt.Scenario(disturbance=3), requirements=req.RecoveryTime(1))
    axes = rt.plots.responses(problem).axes[-1]
    assert [drawn(axes, f"plant-{i}")[0][1].max() for i in (0, 1)] == [1, 1]
    t, high = drawn(axes, "limit-0")[1]
    assert_allclose([t[np.isfinite(high)][0], np.nanmax(high)], [1, 0.05])


@pytest.mark.parametrize(
    ("requirement", "cut"),
    [
        (req.Overshoot(10), True),
        (req.Envelope("y", high=lambda t: 3 if t < 45 else 2.5), False),
        (req.Envelope("y", high=1), False),
    ],
)
def test_a_settled_tail_is_cut_unless_a_limit_changes_or_breaks(requirement, cut):
    axes = rt.plots.responses(lags(duration=50, requirements=requirement)).axes[0]
    assert (axes.get_xlim()[1] < 5) == cut


def test_a_loop_at_rest_is_stepped_and_a_delayed_plant_is_left_out():
    figure = rt.plots.responses(delayed(0, 0.2))
    ((t, y),) = drawn(figure.axes[0], "plant-0")
    assert_allclose(y, 2 / 3 * (1 - np.exp(-3 * t)), atol=1e-6)
    assert not drawn(figure.axes[0], "plant-1")
    assert "Left out: plant 1" in figure.get_supxlabel()
    with pytest.raises(ValueError, match="with a delay cannot be simulated"):
        rt.plots.responses(delayed(0.2))


def test_bode_keeps_a_delay_exact_and_marks_the_margin():
    gain, phase = rt.plots.bode(delayed(0.2)).axes
    ((w, decibels),) = drawn(gain, "plant-0")
    assert_allclose(decibels, 20 * np.log10(2 / np.hypot(1, w)))
    assert_allclose(drawn(phase, "plant-0")[0][1], -np.degrees(np.arctan(w) + 0.2 * w))
    assert_allclose(phase.collections[0].get_segments(), [[[3**0.5, -210], [3**0.5, -150]]])


def test_sensitivities_and_a_weighted_bound():
    bound = req.Sensitivity(2, of="T", weight=lambda s: s / 5, band=(5, 20))
    S, T, *_ = rt.plots.sensitivity(lags(requirements=bound)).axes
    ((w, decibels),) = drawn(S, "plant-1")
    L = signal.dfreqresp(([0.5 * GAIN], [1, -0.7], DT), w * DT)[1]
    assert_allclose(10 ** (decibels / 20), abs(1 / (1 + L)))
    assert_allclose(10 ** (drawn(T, "plant-1")[0][1] / 20), abs(L / (1 + L)))
    ((w, decibels),) = drawn(T, "limit-0")
    w, decibels = w[np.isfinite(decibels)], decibels[np.isfinite(decibels)]
    assert (w[0], w[-1]) == (5, 20)
    assert_allclose(10 ** (decibels / 20), 10 / w)


def test_several_inputs_and_outputs():
    A, B, K = np.diag([-1.0, -2, -3]), np.array([[1, 0.5], [0, 1], [1, 0]]), np.eye(2, 3) + 0.2
    problem = rt.Problem(
        plants=rt.Plant.linear(A, B, dt=0),
        policy=rt.policies.Linear(K),
        cost=rt.costs.Quadratic(1, 1),
        starts=[[1, 0, 0]],
    )
    assert len(rt.plots.responses(problem).axes) == 5
    ((w, decibels),) = drawn(rt.plots.sensitivity(problem).axes[0], "plant-0")
    P = np.linalg.solve(1j * w[:, None, None] * np.eye(3) - A, B[None])
    largest = np.linalg.svd(np.linalg.inv(np.eye(3) + P @ K), compute_uv=False)[:, 0]
    assert_allclose(10 ** (decibels / 20), largest)
    L = K @ P
    second = L[:, 1, 1] - L[:, 1, 0] * L[:, 0, 1] / (1 + L[:, 0, 0])
    assert_allclose(
        10 ** (drawn(rt.plots.bode(problem).axes[1], "plant-0")[0][1] / 20), abs(second)
    )


def test_a_diverging_plant_does_not_set_the_scale():
    problem = lags(duration=100)
    figure = rt.plots.responses(problem, plants=[lag(0.9), lag(30)])
    assert figure.axes[0].get_ylim()[1] < 3
    assert legend(figure)[:2] == ["plant 0", "plant 1 (unstable)"]
    alone = rt.plots.responses(problem, plants=lag(30))
    assert 100 < alone.axes[0].get_ylim()[1] < 1e4
    for each in (figure, alone):
        each.savefig(io.BytesIO())


def test_many_plants_and_starts_show_the_worst(tmp_path):
    starts = np.linspace(-1, 1.01, 50)[:, None]
    poles = np.append(np.linspace(0.5, 1.2, 60), 1.5)
    options = {"requirements": None, "scenarios": None, "duration": None, "starts": starts}
    problem = lags(poles, cost=rt.costs.Quadratic(1, 1), **options)
    figure = rt.plots.responses(problem)
    assert legend(figure)[:2] == ["plant 60 (unstable)", "plant 59"]
    assert legend(figure)[-1] == "56 other plants"
    assert [axes.get_title() for axes in figure.axes[:2]] == ["start 49", "start 0"]
    assert rt.plots.responses(problem, scenarios=7).axes[0].get_title() == "start 7"
    page = Page(tmp_path, problem, problem.policy)
    assert "Not stable: plant 60" in page.text
    assert all(page.words.count(f"plant {i}") >= 2 for i in range(61))
    assert len(page.source) < 1e6


def test_thinning_keeps_every_extreme_in_order():
    y = np.random.default_rng(0).normal(size=(3, 10_007))
    x, kept = thinned(np.arange(10_007), y, 300)
    assert kept.shape[1] <= 302
    assert (np.diff(x) >= 0).all()
    assert (kept == np.take_along_axis(y, x, axis=1)).all()
    assert (np.ptp(kept, axis=1) == np.ptp(y, axis=1)).all()


@pytest.fixture(scope="module")
def tuned():
    problem = lags(
        requirements=[req.Sensitivity(1.3), req.Sensitivity(0.5, band=(0, 1), hard=False)]
    )
    return problem, rt.tune(problem, restarts=0)


def test_convergence_joins_only_what_compares(tuned):
    steps = [(0.3, 0, "stability"), (5, 10), (4, 10), (90, 100), (80, 100), (np.inf, 100)]
    result = dataclasses.replace(tuned[1], history=tuple(Iteration(*step) for step in steps))
    growth, cost = rt.plots.convergence(result).axes
    assert growth.lines[0].get_xydata().tolist() == [[1, 0.3]]
    assert [line.get_xydata()[:2].tolist() for line in cost.lines] == [
        [[2, 5], [3, 4]],
        [[4, 90], [5, 80]],
    ]
    rt.plots.convergence(dataclasses.replace(result, history=())).savefig(io.BytesIO())
    with pytest.raises(TypeError, match="needs what tune returned"):
        rt.plots.convergence(result.policy)


def test_report_of_a_result(tuned, tmp_path):
    problem, result = tuned
    page = Page(tmp_path, problem, result)
    assert "Every requirement is met" in page.words
    assert f"{result.binding[0].requirement}, on plant {result.binding[0].plant}" in page.words
    K = ast.literal_eval(re.search("^K = (.*)", page.text, re.MULTILINE)[1])
    assert result.policy.K.tolist() == K
    assert f"{20 * np.log10(1.9 / (0.5 * K[0][0])):.4g}" in page.words
    assert len(page.pictures) == 4
    assert not pyplot.get_fignums()
    other = Page(tmp_path, problem, result, plants=[lag(9)])
    assert "A loop is not stable" in other.words


def test_report_names_a_miss_the_margins_and_what_cannot_be_drawn(tmp_path):
    page = Page(tmp_path, problem := delayed(1.0), problem.policy)
    margin = 120 - np.degrees(3**0.5)
    assert "A hard requirement is not met" in page.words
    assert f"Phase margin ≥ 30°: {margin:.4g}° on plant 0" in page.words
    assert f"{np.radians(margin) / 3**0.5:.4g}" in page.words
    assert "with a delay cannot be simulated" in page.text


def test_a_policy_that_depends_on_time(tmp_path):
    end = rt.constraints.Terminal(lambda s: s.x[0], high=5)
    problem = lags(policy=rt.policies.Linear(np.ones((20, 1, 1))), constraints=end)
    with pytest.raises(ValueError, match="The policy depends on time"):
        rt.plots.bode(problem)
    page = Page(tmp_path, problem, problem.policy)
    assert "Stability is not judged" in page.text
    assert len(page.pictures) == 1


def test_names_stay_text(tmp_path):
    problem = lags(
        plants=[lag(0.9).named(name) for name in NAMES],
        scenarios=rt.Scenario(reference=1, name=NAMES[1]),
        requirements=[req.Envelope(lambda s: s.x, high=0.1, name=name) for name in NAMES[:3]],
    )
    figure = rt.plots.responses(problem, plants=problem.plants[:3])
    assert legend(figure)[:3] == NAMES[:3]
    figure.savefig(io.BytesIO())  # mathtext would fail on \nosuch
    with matplotlib.rc_context({"text.usetex": True}):
        page = Page(tmp_path, problem, problem.policy, title=f"</title>{NAMES[2]}")
        assert matplotlib.rcParams["text.usetex"]
    assert "script" not in page.tags
    for name in (*NAMES[:3], "日本"):
        assert name in page.text
        assert all(name in picture for picture in page.pictures)


def test_a_failed_report_leaves_the_old_one(tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(TypeError, match="must be a policy"):
        rt.write_report(lags(), "gains", path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_matplotlib_is_imported_on_use_and_pyplot_not_for_a_report(tmp_path):
    script = """
import sys
import robustune as rt
assert "matplotlib" not in sys.modules
plant, policy = rt.Plant.linear(-1, 1, dt=0).with_delay(0.1), rt.policies.Linear(1)
problem = rt.Problem(plants=plant, policy=policy, requirements=rt.requirements.GainMargin(6))
rt.write_report(problem, policy, sys.argv[1])
assert "matplotlib" in sys.modules and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "report.html"], check=True)


def test_a_notebook_closes_the_figure_that_it_shows(monkeypatch):
    figure = rt.plots.bode(delayed(0.2))
    figure._repr_html_()
    assert pyplot.get_fignums() == [figure.number]
    monkeypatch.setattr(matplotlib, "get_backend", lambda: "inline")
    figure._repr_html_()
    assert not pyplot.get_fignums()


def test_noise_and_a_discounted_plant_that_depends_on_time(tmp_path):
    options = {"requirements": None, "duration": None, "cost": rt.costs.Quadratic(1, 1)}
    noisy = lags(scenarios=None, noise=rt.Noise(process=1), **options)
    assert "Noise is left out" in Page(tmp_path, noisy, noisy.policy).pictures[0]
    plant = rt.Plant(lambda t, x, u, params: (0.5 + 0.1 * jnp.sin(t)) * x + u, dt=DT, nx=1, nu=1)
    varying = lags(plants=plant, discount=0.9, **options)
    ((t, y),) = drawn(rt.plots.responses(varying).axes[0], "plant-0")
    assert t[-1] > 5
    assert_allclose(y[1:], (0.5 + 0.1 * np.sin(t[:-1])) * y[:-1] + GAIN * (2 - y[:-1]))
