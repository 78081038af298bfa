"""The loop in the frequency domain, linearised at its equilibrium if it is not linear."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from robustune.algebra.lyapunov import Lyapunov
from robustune.algebra.systems import Response, System
from robustune.analysis.stability import resting_loop
from robustune.describing import inputs
from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem.open_loop import OpenLoop
from robustune.problem.wiring import Wiring

_MOST_SECTIONS = 60


@dataclass(frozen=True, eq=False)
class FrequencyResponse:
    """For u = -K y and y = P u. Each response has shape (frequencies, outputs, inputs)."""

    omega: np.ndarray  #: rad/s
    plant: np.ndarray  #: P
    controller: np.ndarray  #: K
    loop: np.ndarray  #: L = K P, opened at the plant's input
    sensitivity: np.ndarray  #: (I + L)⁻¹
    complementary: np.ndarray  #: L (I + L)⁻¹
    output_sensitivity: np.ndarray  #: (I + P K)⁻¹
    control_sensitivity: np.ndarray  #: K (I + P K)⁻¹
    disturbance_sensitivity: np.ndarray  #: (I + P K)⁻¹ P

    def __repr__(self) -> str:
        span = f"{self.omega.min():.3g} to {self.omega.max():.3g} rad/s"
        return f"FrequencyResponse({len(self.omega)} frequencies, {span})"


def frequency_response(
    plant: Plant, policy: Policy, omega: ArrayLike | None = None, *, at: ArrayLike | None = None
) -> FrequencyResponse:
    """At these frequencies in rad/s, or on a grid that resolves every pole."""
    loop = LinearLoop(plant, policy, at)
    frequencies = loop.frequencies() if omega is None else inputs.array(omega, "omega").reshape(-1)
    P, K = loop.plant(frequencies), loop.controller(frequencies)
    if not (np.isfinite(P).all() and np.isfinite(K).all()):
        raise ValueError(
            "omega holds a frequency at which the loop has a pole, as 0 is for an integrator."
        )
    L = K @ P
    S, S_y = np.linalg.inv(np.eye(L.shape[1]) + L), np.linalg.inv(np.eye(P.shape[1]) + P @ K)
    return FrequencyResponse(frequencies, P, K, L, S, L @ S, S_y, K @ S_y, S_y @ P)


class LinearLoop:
    """A continuous plant's delay stays apart from its matrices, and is exact in each response."""

    def __init__(self, plant: Plant, policy: Policy, at: ArrayLike | None) -> None:
        self.dt = plant.dt if isinstance(plant, Plant) else 0
        plant, self.delay = plant.split_delay() if isinstance(plant, Plant) else (plant, 0.0)
        wiring = Wiring({"plant": plant}, policy, None, "auto")
        smooth = plant.is_linear and wiring.law.gain is not None
        if smooth:
            m, K, self.stable = plant.model.matrices(), System(*policy._system()), True
        else:
            wiring, rest = resting_loop(plant, policy, at, "auto")
            z, memory = np.split(rest.z[0], [wiring.batches[0].first.model.state_count])
            u, K = _linearised(wiring, memory, rest.y[0])
            m, self.stable = OpenLoop(plant).at(z, u)[0], bool(rest.stable[0] or self.delay)
        P = System(m.A, m.B, m.C, np.zeros((len(m.C), plant.nu)))
        self._plant, self.controller = Response(P, self.dt), Response(K, self.dt)
        self.system = L = P.then(K)
        closed = L.A - L.B @ L.C
        each_opened = [closed + np.outer(b, c) for b, c in zip(L.B.T, L.C, strict=True)]
        self.poles = np.linalg.eigvals(
            [L.A, closed, *each_opened[: len(L.C) * (len(L.C) > 1)]]
        ).ravel()
        if self.delay:
            L = System.delay(self.delay, self._sections(), plant.nu).then(L)
        self.stable &= Lyapunov.of(L.A - L.B @ L.C, bool(self.dt)).stable

    def plant(self, omega: np.ndarray) -> np.ndarray:
        return self._plant(omega) * np.exp(-1j * omega * self.delay)[:, None, None]

    def __call__(self, omega: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.controller(omega) @ self.plant(omega)

    def opened_at(self, i: int) -> Callable[[np.ndarray], np.ndarray]:
        """The loop through input i. The others are closed in state space, where nothing cancels."""
        A, B, C, _ = self.system
        if len(C) == 1:
            return lambda omega: self(omega)[:, 0, 0]
        others = np.delete(B, i, axis=1) @ np.delete(C, i, axis=0)
        if not self.delay:
            response = Response(System(A - others, B[:, [i]], C[[i]], np.zeros((1, 1))), self.dt)
            return lambda omega: response(omega)[:, 0, 0]

        def at(s: complex) -> complex:
            lag = np.exp(-s * self.delay)
            return lag * C[i] @ np.linalg.solve(s * np.eye(len(A)) - A + lag * others, B[:, i])

        return lambda omega: np.array([at(1j * w) for w in omega], complex)

    def frequencies(self) -> np.ndarray:
        """Logarithmic, dense around lightly damped poles and zeros, and even where delay turns the phase."""
        roots = np.concatenate(
            [self.poles, *(_zeros(self.system, i) for i in range(len(self.system.C)))]
        )
        if self.dt:
            roots = np.log(roots[abs(roots) > 1e-8].astype(complex)) / self.dt
        sizes = np.append(abs(roots), [1 / span for span in (self.delay, self.dt) if span] or [])
        sizes = sizes[sizes > 1e-13 * sizes.max()] if sizes.any() else np.ones(1)
        low, high = 1e-4 * sizes.min(), math.pi / self.dt if self.dt else 1e4 * sizes.max()
        parts = [np.geomspace(low, high, int(50 * math.log10(high / low)))]
        offsets = np.geomspace(0.1, 1e3, 20)
        for root in roots[roots.imag > 3 * abs(roots.real)]:
            width = max(abs(root.real), 1e-7 * root.imag) * offsets
            parts += [root.imag + sign * width[width < 0.3 * root.imag] for sign in (1, -1)]
        if self.dt:
            parts.append(np.linspace(0, high, 8 * len(self.system.A) + 50))
        elif self.delay:
            reach = min(max(2 * abs(self.poles).max() * self.delay, 20), 2000)
            parts.append(np.arange(0, reach, 0.2) / self.delay)
        omega = np.unique(np.concatenate(parts))
        return omega[(omega >= low) & (omega <= high)]

    def _sections(self) -> int:
        """Enough Padé sections to be true wherever the gain is large enough to matter to stability."""
        omega = self.frequencies()
        loud = omega[np.linalg.norm(self(omega), axis=(1, 2)) > 0.9]
        sections = math.ceil(loud.max(initial=0) * self.delay / 2) + 1
        if sections > _MOST_SECTIONS:
            raise ValueError(
                f"The delay turns the phase by {loud.max() * self.delay:.0f} rad while the loop's gain is "
                f"still near 1; the limit is {2 * _MOST_SECTIONS}. Sample the plant."
            )
        return sections


def _linearised(wiring: Wiring, memory: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, System]:
    """The policy's output at this point, and the K of u = -K y there."""
    params, zero = wiring.parameters.policy.params, jnp.zeros(())

    def act(flat: Any, y: Any) -> tuple[Any, Any]:
        u, following = wiring.law.act(
            params, jnp.int64(0), zero, flat if len(flat) else (), y, 0 * y
        )
        return -u, following if len(flat) else flat

    jacobian = jax.jacfwd if "while" in wiring.batches[0].primitives else jax.jacrev
    (C, D), (A, B) = jax.tree.map(np.asarray, jacobian(act, (0, 1))(memory, y))
    if not np.isfinite(D).all():
        raise ValueError(
            "The policy has no finite derivative at the equilibrium, so there is no linear loop."
        )
    return -np.asarray(act(memory, y)[0]), System(A, B, C, D)


def _zeros(system: System, i: int) -> np.ndarray:
    from scipy.linalg import eigvals

    n = len(system.A)
    pencil = np.block([[system.A, system.B[:, [i]]], [system.C[[i]], np.zeros((1, 1))]])
    top, bottom = eigvals(pencil, np.diag([*np.ones(n), 0]), homogeneous_eigvals=True)
    finite = abs(top) < 1e4 * (abs(system.A).max() + 1) * abs(bottom)
    return top[finite] / bottom[finite]
