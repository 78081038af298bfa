"""Analysis, reports, saved files and C code."""

import tempfile
from pathlib import Path

import control
import numpy as np
from scipy import signal
from scipy.linalg import block_diag

import robustune as rt
from calls import Call
from calls.models import GAIN, dense, pendulums, servo, servos
from robustune.policies import PID, Linear

SERVO_PID = PID(4, 1, 1, tf=0.02)


def beam(states):
    """A, B and C of a structure with lightly damped modes, and a rate sensor beside its actuator."""
    omegas = np.arange(1.0, states // 2 + 1) ** 1.5
    A = block_diag(*([[0, w], [-w, -0.04 * w]] for w in omegas))
    B = np.tile([0.0, 1.0], len(omegas))[:, None]
    return A, B, B.T / np.sqrt(omegas).repeat(2)


def lagging_beam(states):
    return rt.Plant.linear(*beam(states), dt=0).with_input_filter(30, 0.7)


def their_beam(states):
    return control.ss(*beam(states), 0) * control.ss(control.tf(900, [1, 42, 900]))


def least(found):
    return [found.phase_deg, found.disk]


def their_least(loop, omega, by_polynomials=True):
    """Polynomials are quicker, but fail past about 20 states."""
    data = control.frd(loop, omega)
    phases = control.stability_margins(loop if by_polynomials else data, returnall=True)[1]
    return [abs(phases).min(), 1 / abs(1 / (1 + data.complex) - 0.5).max()]


def their_servo(inertia):
    """The plant, and SERVO_PID."""
    plant = control.ss([[0, 1], [0, -1 / inertia]], [[0], [1 / inertia]], [1, 0], 0).sample(0.01)
    integral, slope = control.tf(0.01, [1, -1], 0.01), control.tf([1, -1], [0.03, -0.02], 0.01)
    return plant, control.ss(4 + integral + slope)


def late(samples, dt):
    return control.ss(np.eye(samples, k=-1), np.eye(samples, 1), np.eye(samples)[-1], 0, dt)


def their_late_servo(samples):
    plant, pid = their_servo(3)
    return their_least(pid * plant * late(samples, 0.01), np.geomspace(0.05, 300, 300), False)


def swing(x, u):
    return np.array([x[1], 8 * np.sin(x[0]) - 0.1 * x[1] + u[0]])


def their_pendulum(dt, closed=False):
    def update(t, x, u, params):
        u = -GAIN.K @ x if closed else u
        a = swing(x, u)
        if not dt:
            return a
        b = swing(x + dt / 2 * a, u)
        c = swing(x + dt / 2 * b, u)
        return x + dt / 6 * (a + 2 * b + 2 * c + swing(x + dt * c, u))

    return control.nlsys(update, None, states=2, inputs=1, dt=dt)


def late_pendulum(samples):
    return pendulums(1, 0.1 / samples)[0].with_delay(0.1)


def their_pendulum_loop(samples):
    plant = their_pendulum(dt := 0.1 / samples)
    linear = plant.linearize(*control.find_operating_point(plant, [0, 0], [0]))
    return GAIN.K * linear * late(samples, dt)


def dense_loop(states):
    A, B = dense(states)
    return A, B, 2 * B.T @ A


def dense_pair(states):
    A, B, K = dense_loop(states)
    return rt.Plant.linear(A, B, dt=1), Linear(K)


def their_closed(states):
    A, B, K = dense_loop(states)
    return control.feedback(control.ss(A, B, np.eye(states), 0, 1), K)


def their_disk(states):
    """At each input in turn."""
    A, B, K = dense_loop(states)
    omega = np.linspace(0, np.pi, 1000)
    T = control.ss(A - B @ K, B, K, 0, 1)(np.exp(1j * omega), squeeze=False)
    return 1 / abs(0.5 - T.diagonal()).max()


def validated(count):
    plants = map(servo, np.linspace(0.5, 2, count))
    return rt.validate(servos(1), SERVO_PID, plants=plants).values[[0, 2]]


def their_validated(count):
    rows, t = [], np.arange(801) * 0.01
    for inertia in np.linspace(0.5, 2, count):
        plant, pid = their_servo(inertia)
        info = control.step_info(control.feedback(pid * plant), t, final_output=1)
        data = control.frd(pid * plant, np.geomspace(0.1, 30, 50))
        rows.append([info["Overshoot"], control.stability_margins(data)[1]])
    return np.transpose(rows)


def stepped(steps):
    step = rt.Scenario(reference=1)
    return rt.simulate(servo(1), SERVO_PID, scenario=step, duration=steps / 100).y[:, 0]


def their_stepped(steps):
    plant, pid = their_servo(1)
    t = np.arange(steps + 1) / 100
    return control.forced_response(control.feedback(pid * plant), t, 1).outputs


def swung(plant, duration):
    return rt.simulate(plant, GAIN, start=[0.3, 0], duration=duration).x


def their_swung(dt, t):
    accurate = {} if dt else {"solve_ivp_kwargs": {"rtol": 1e-7, "atol": 1e-10}}
    return control.input_output_response(their_pendulum(dt, True), t, 0, [0.3, 0], **accurate).x.T


def their_ringing(states):
    A, B, C = beam(states)
    return signal.lsim((A - B @ C, B, C, 0), None, np.linspace(0, 10, 1001), np.ones(states))[2]


def ringing(states):
    plant = rt.Plant.linear(*beam(states), dt=0)
    return rt.simulate(plant, Linear(1), start=np.ones(states), duration=10).x


def bending(states):
    """The beam, with a position sensor."""
    A, B, C = beam(states)
    return A, B, np.roll(C, -1)


def step_figures(states):
    found = rt.analysis.step_metrics(rt.Plant.linear(*bending(states), dt=0))
    return [found.overshoot, found.settling_time]


def their_step_figures(states):
    info = control.step_info(control.ss(*bending(states), 0), np.arange(0, 250, 0.01))
    return [info["Overshoot"], info["SettlingTime"]]


OMEGA = np.geomspace(0.1, 1000, 1000)


def sensitivity(states):
    found = rt.analysis.frequency_response(lagging_beam(states), Linear(0.2), OMEGA)
    return abs(found.sensitivity[:, 0, 0])


def in_folder(job):
    def run(size):
        with tempfile.TemporaryDirectory() as folder:
            return job(size, Path(folder))

    return run


@in_folder
def reported(count, folder):
    rt.write_report(servos(count), SERVO_PID, folder / "report.html")
    return 0


def network(width):
    return rt.policies.Network([2, width, width, 1])


@in_folder
def reloaded(width, folder):
    rt.save(network(width), folder / "policy.json")
    return rt.load(folder / "policy.json").params["weights"][1]


@in_folder
def exported(width, folder):
    rt.export_c(network(width), folder, plant=pendulums(1)[0])
    return 0


CONTROL = "python-control"
CALLS = [
    Call(
        "margins, a beam: states",
        10,
        lambda n: least(rt.margins(lagging_beam(n), Linear(0.2))),
        lambda n: their_least(0.2 * their_beam(n), np.geomspace(0.3, 1000, 2000), n < 20),
        CONTROL,
        1e-3,
    ),
    Call(
        "margins, PID: samples of delay",
        2,
        lambda n: least(rt.margins(servo(3).with_delay(n / 100), SERVO_PID)),
        their_late_servo,
        CONTROL,
        1e-3,
    ),
    Call(
        "margins, pendulum: samples of delay",
        5,
        lambda n: least(rt.margins(late_pendulum(n), GAIN)),
        lambda n: their_least(their_pendulum_loop(n), np.geomspace(0.1, 100, 300), False),
        CONTROL,
        1e-3,
    ),
    Call(
        "margins, an input for every 5 states: states",
        10,
        lambda n: rt.margins(*dense_pair(n)).disk,
        their_disk,
        CONTROL,
        1e-2,
    ),
    Call("validate: plants", 20, validated, their_validated, CONTROL, 1e-3),
    Call(
        "stability, linear: states",
        10,
        lambda n: rt.stability(*dense_pair(n)).spectral_radius,
        lambda n: abs(their_closed(n).poles()).max(),
        CONTROL,
    ),
    Call(
        "stability, pendulum: samples of delay",
        5,
        lambda n: rt.stability(late_pendulum(n), GAIN).spectral_radius,
        lambda n: abs(control.feedback(their_pendulum_loop(n)).poles()).max(),
        CONTROL,
    ),
    Call("simulate, PID: steps", 1000, stepped, their_stepped, CONTROL),
    Call(
        "simulate, linear, 1,000 steps: states",
        10,
        lambda n: rt.simulate(*dense_pair(n), start=np.ones(n), duration=1000).x,
        lambda n: control.initial_response(their_closed(n), np.arange(1001), np.ones(n)).x.T,
        CONTROL,
    ),
    Call("simulate, continuous beam: states", 10, ringing, their_ringing, "SciPy", 1e-5),
    Call(
        "simulate, pendulum: steps",
        1000,
        lambda n: swung(pendulums(1)[0], n / 50),
        lambda n: their_swung(0.02, np.arange(n + 1) / 50),
        CONTROL,
    ),
    Call(
        "simulate, continuous pendulum: seconds",
        5,
        lambda n: swung(pendulums(1, 0)[0], n),
        lambda n: their_swung(0, np.linspace(0, n, 1001)),
        CONTROL,
        1e-5,
    ),
    Call(
        "frequency_response: states",
        10,
        sensitivity,
        lambda n: abs(control.feedback(1, 0.2 * their_beam(n))(1j * OMEGA)),
        CONTROL,
    ),
    Call("step_metrics: states", 10, step_figures, their_step_figures, CONTROL, 1e-3),
    Call("write_report: plants", 10, reported),
    Call("save and load a network: width", 32, reloaded),
    Call("export_c of a network: width", 32, exported),
]
