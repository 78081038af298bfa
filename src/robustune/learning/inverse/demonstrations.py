"""What was shown, and how far a policy is from it (eq. 108-110)."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.learning.inverse.inner import Inner, Values
from robustune.problem import Problem
from robustune.problem.batch import Trajectory
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring


class Demonstrations:
    """Residuals are measured in the RMS of their own kind of target, so that kinds can be mixed."""

    def __init__(
        self,
        problem: Problem,
        plant: int,
        states: Any,
        targets: dict[str, Any],
        times: Any,
        references: Any,
        weights: Any,
    ) -> None:
        if inputs.count(plant, "plant", 0) >= len(problem.plants):
            raise ValueError(
                f"plant is {plant}, but the problem has {counted(len(problem.plants), 'plant')}."
            )
        name, model = f"plants[{plant}]", problem._route.calm.wiring.models[int(plant)]
        self.states = _rows(states, "states", None, model.core.start_size, "state")
        count, (dt, ny, nu) = len(self.states), problem._route.calm.wiring.ports
        sizes = {
            "actions": (nu, "input"),
            "next_states": (model.core.nominal_size, "state"),
            "costs": (1, "cost"),
        }
        self.targets = {
            kind: _rows(given, kind, count, *sizes[kind])
            for kind, given in targets.items()
            if given is not None
        }
        if not self.targets:
            raise ValueError(
                "Give what was demonstrated at those states: actions, next_states or costs."
            )
        self.weights = inputs.vector(1 if weights is None else weights, "weights", count, "state")
        if (self.weights < 0).any() or not self.weights.any():
            raise ValueError("weights must not be negative, and at least one must be above 0.")
        only = problem.plants[int(plant)]
        self.valued = {"plants": only, "starts": self.states, "weights": None, "noise": None}
        wiring = Wiring(
            {name: only}, problem.policy, model.core.start_size, problem._given["backend"]
        )
        if "costs" in self.targets and (times is not None or references is not None):
            raise ValueError(
                "costs are those of whole runs from the states, so leave out times and references."
            )
        if "next_states" in self.targets and (not dt or model.state_count > model.core.start_size):
            raise ValueError(
                f"{name} {'has hidden states' if dt else 'is continuous'}, so a state and an input "
                "do not give its next state. Demonstrate actions or costs."
            )
        self.call = None
        if set(self.targets) != {"costs"}:
            _require_known(wiring, problem, times, references)
            r = (
                None
                if references is None
                else _rows(references, "references", count, ny, "output")[:, None]
            )
            steps = _steps(times, count, wiring)
            self.call = wiring.batches[0].bind(
                _predicted, (problem.theta,), Cases(self.states, r), steps[None]
            )

    def residuals(self, inner: Inner, theta: np.ndarray, r: np.ndarray) -> Values:
        """With their derivatives by θ, and by r where it acts directly."""
        found = self.call(theta, steps=1) if self.call else {}
        parts = []
        for kind, target in self.targets.items():
            if kind == "costs":
                own = Values(*(x[:, None] for x in inner.values(theta, r)))
            else:
                slopes, values = (x[0] for x in found[kind])
                own = Values(values, slopes, np.zeros((*values.shape, len(r))))
            # A next state is mostly the state itself, which tells nothing.
            told = (
                target - self.states
                if kind == "next_states" and target.shape == self.states.shape
                else target
            )
            scales = np.sqrt(self.weights / (self.weights @ np.square(told).sum(axis=1) or 1))[
                :, None
            ]
            V, V_p, V_r = (
                (own.V - target) * scales,
                own.V_p * scales[..., None],
                own.V_r * scales[..., None],
            )
            used = self.weights > 0
            parts.append([x[used].reshape(-1, *x.shape[2:]) for x in (V, V_p, V_r)])
        return Values(*map(np.concatenate, zip(*parts, strict=True)))


def _rows(given: Any, name: str, count: int | None, size: int, noun: str) -> np.ndarray:
    rows = inputs.array(given, name)
    rows = rows.reshape(-1, size) if rows.ndim < 2 and size in (1, rows.size) else rows
    if rows.ndim != 2 or rows.shape[1] != size or not rows.size or count not in (None, len(rows)):
        turned = rows.ndim == 2 and len(rows) == size != rows.shape[1]
        short = count is not None and len(rows) == count - 1
        raise ValueError(
            f"{name} has shape {rows.shape}, but it needs a row for each demonstration"
            f"{f' ({count})' * bool(count)}, with {counted(size, noun)}."
            f"{' From a simulation, give x[:-1] as the states.' * short}"
            f"{' Try its transpose.' * turned}"
        )
    return rows


def _require_known(wiring: Wiring, problem: Problem, times: Any, references: Any) -> None:
    """That the demonstrations hold all that the policy acts on."""
    if np.size(wiring.law.memory):
        raise ValueError(
            "The policy has memory, so a state alone does not give its action. Fit with a policy "
            "that has none, or demonstrate costs."
        )
    if times is None and not wiring.time_invariant:
        raise ValueError("The loop depends on time, so give each demonstration's `times`.")
    if references is None and problem._route.calm.cases.r is not None:
        raise ValueError(
            "The scenarios have references, so give each demonstration's `references`."
        )


def _steps(times: Any, count: int, wiring: Wiring) -> np.ndarray:
    if times is None:
        return np.zeros(count)
    if not wiring.ports.dt:
        raise ValueError("times need a sampled plant. Use plant.sampled(dt).")
    exact = inputs.vector(times, "times", count, "state") / wiring.ports.dt
    steps = exact.round()
    if (
        wrong := (abs(exact - steps) > 1e-6) | (steps < 0) | (steps >= (wiring.law.steps or np.inf))
    ).any():
        raise ValueError(
            f"times holds {exact[wrong][0] * wiring.ports.dt:g} s, but each must be a whole number "
            f"of steps of {wiring.ports.dt:g} s, at which the policy acts."
        )
    return steps


def _predicted(own: Trajectory, theta: Array, step: Array) -> Any:
    """For each kind of target, its derivatives by θ and its value."""

    def both(theta: Array) -> Any:
        loop, k = own.at(theta), step.astype(int)
        a = loop.act(k, z := loop.start())
        found = {"actions": jnp.asarray(a[0]), "next_states": loop.x(loop.advance(k, z, a))}
        return found, found

    slopes, values = jax.jacrev(both, has_aux=True)(theta)
    return {kind: (slopes[kind], values[kind]) for kind in values}
