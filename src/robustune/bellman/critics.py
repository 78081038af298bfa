"""`critic`: a network or radial basis, trained on Bellman's equation or on its derivative (§13).

The critic f sees ξ, which is x or (x, u). Some steps lead from ξ to ξ' at a cost c, so the target is
T(ξ) = c + γ f(ξ'). Every kind fits f to T: in value, in slope or in both.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from robustune.bellman.bases import BASES, Basis
from robustune.bellman.region import Region
from robustune.bellman.stage import Ahead, Stage, chosen, steps_of
from robustune.bellman.values import Approximation, Form
from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.learning.adam import Adam
from robustune.policies.blocks import taken
from robustune.policies.policy import shown
from robustune.problem import Problem
from robustune.problem.loop import ClosedLoop


class Kind(NamedTuple):
    values: bool
    slopes: bool
    sees_input: bool


_TARGETS = {"hdp": (True, False), "dhp": (False, True), "gdhp": (True, True)}
KINDS = {
    "ad" * ad + name: Kind(*both, ad) for ad in (False, True) for name, both in _TARGETS.items()
}


class _Samples(NamedTuple):
    """With a row for each. Derivatives by ξ come before a quantity's own axis."""

    xi: Any
    following: Any
    cost: Any
    following_xi: Any
    cost_xi: Any


class Training(NamedTuple):
    basis: Basis
    samples: int
    lookahead: int
    tolerance: float
    max_epochs: int

    @staticmethod
    def of(
        stage: Stage,
        steps: int,
        basis: str,
        units: Any,
        samples: int,
        lookahead: Any,
        tolerance: float,
        max_epochs: int,
    ) -> Training:
        """From what users typed."""
        if basis not in BASES:
            raise ValueError(f"basis is {basis!r}, but it must be one of {list(BASES)}.")
        sizes = tuple(inputs.count(size, "units", 1) for size in np.ravel(units).tolist())
        if not sizes or (basis == "radial" and len(sizes) > 1):
            raise ValueError(
                f"units is {units!r}. Give one number, or for a network one for each layer."
            )
        samples = inputs.count(samples, "samples", sizes[-1])
        needed = 8.0 * 6 * samples * sizes[-1] * (1 + stage.nx + stage.nu)
        require_memory(needed, "Training the critic", "Use fewer samples or units.")
        return Training(
            BASES[basis](sizes),
            samples,
            inputs.count(-(-steps // 10) if lookahead is None else lookahead, "lookahead", 1),
            inputs.number(tolerance, "tolerance"),
            inputs.count(max_epochs, "max_epochs", 0),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Approximation):
    """What `critic` returns."""

    kind: str
    #: For each plant, the error in Bellman's equation (in its slope for DHP), as a share of the cost in it.
    residual: np.ndarray
    #: With no discount, what each plant seems to pay on every step for ever. Values leave it out.
    drift: np.ndarray

    def __repr__(self) -> str:
        return f"Critic({self.kind}, residual {self.residual.max():.2g}, drift {abs(self.drift).max():.2g})"


@dataclass(eq=False)
class Trainer(Form):
    """Trains a critic for any parameters of the policy, each time from where it left off."""

    stage: Stage
    kind: str
    training: Training
    region: Region
    limits: Any
    discount: float
    hold: int  # of the input that the critic sees
    steps: int  # in which the policy goes everywhere that it will
    confined: bool  # whether runs are held within a region's width of the region

    def __post_init__(self) -> None:
        if str(self.kind).lower() not in KINDS:
            raise ValueError(f"kind is {self.kind!r}, but it must be one of {list(KINDS)}.")
        self.kind, self.lookahead = self.kind.lower(), max(self.training.lookahead, self.hold)
        self.targets, self.basis = KINDS[self.kind], self.training.basis
        region, self.fade = self.region, self.discount**self.lookahead
        low, high = self.stage.limits(self.limits) if self.targets.sees_input else np.zeros((2, 0))
        self.low, self.high = np.append(region.low, low), np.append(region.high, high)
        self.halves = np.where(self.high > self.low, (self.high - self.low) / 2, 1)
        self.spread = self.halves.copy()  # of the samples
        # Dense layers are what XLA is quick at, and native code would unroll them.
        self._rows, self._slope = jax.jit(self._equations), jax.jit(jax.grad(self._missed))

    def V(self, table: Any, loop: ClosedLoop, plant: Array, x: Array) -> Array:
        return self._read(table, plant, self._seen(loop, x))

    def Q(
        self, table: Any, loop: ClosedLoop, plant: Array, x: Array, u: Array, ahead: Ahead
    ) -> Array:
        if self.targets.sees_input:
            return self._read(table, plant, jnp.append(x, u))
        return super().Q(table, loop, plant, x, u, ahead)

    def fitted(self, params: Any, rng: np.random.Generator) -> Critic:
        each = self._sampled(params, rng)
        bodies = self.learnt or [self.basis.first(self._encoded(x.xi.T, np).T, rng) for x in each]
        found = map(self._trained, self.stage.wiring.names, bodies, each)
        *table, residuals, drifts = map(np.array, zip(*found, strict=True))
        self.learnt = list(table[0])
        return Critic(self.kind, residuals, drifts)._reading(self.stage, self, table, params)

    def _sampled(self, params: Any, rng: np.random.Generator) -> list[_Samples]:
        """For each plant: half from the region, and half from where the policy leads from there."""
        nx, count = self.stage.nx, self.training.samples
        xi, draws = rng.uniform(self.low, self.high, (count, len(self.low))), rng.random(count)
        waits = np.choose(np.arange(count) % 4, [0, 0, self.steps * draws, self.steps**draws])
        call = self.stage.bind(self._steps, (params, self.lookahead), [xi, waits.astype(int)])
        parts = call(steps=self.steps)
        finite = np.all(
            [np.isfinite(x).reshape(*x.shape[:2], -1).all(axis=2) for x in parts], axis=0
        )
        if not self.confined:
            apart = abs(parts[0][..., :nx] - (self.low + self.halves)[:nx]) * ~self.region.repeats
            far = np.where(finite, (apart / self.halves[:nx]).max(axis=2), np.inf)
            early = np.minimum(far[waits < self.steps / 2].max(axis=0), 1e4)
            if (lost := far > 1.5 * np.maximum(early, 1)).any():
                sample, plant = np.argwhere(lost)[0]
                raise ValueError(
                    f"From x={shown(xi[sample, :nx])}, {self.stage.wiring.names[plant]} runs away, or "
                    "meets a derivative that is not finite. A critic needs runs that stay bounded: "
                    "shrink the region, or begin with a policy that holds it."
                )
            self.spread[:nx] = np.maximum(self.halves[:nx], apart.max(axis=(0, 1)) / 1.5)
        return [_Samples(*(x[own, plant] for x in parts)) for plant, own in enumerate(finite.T)]

    def _steps(self, params: Any, lookahead: Array, data: Any, xi: Array, wait: Array) -> Any:
        nx, region = self.stage.nx, self.region
        margin = np.where(region.repeats | (not self.confined), np.inf, region.widths)

        run = Ahead(lookahead, self.hold, self.discount, region.low - margin, region.high + margin)

        def own(loop: ClosedLoop, _: Array) -> Any:
            def ahead(xi: Array) -> tuple[Array, Array]:
                x, cost = run(loop, xi[:nx], xi[nx:])
                return self._seen(loop, x), cost

            x = lax.fori_loop(0, wait, lambda _, x: run.step(loop, x, chosen(loop, x))[0], xi[:nx])
            values, slopes = _with_slopes(ahead, begun := jnp.append(x, xi[nx:]), np.eye(len(xi)))
            return begun, *values, *slopes

        return self.stage.each(data, own, params)

    def _trained(self, plant: str, body: np.ndarray, samples: _Samples) -> Any:
        """Adam moves the hidden units. On each step the last layer is solved for, so that f = T."""
        failure = ValueError(
            f"The critic found no finite values for {plant}. Check that the plant and the cost have "
            "finite derivatives throughout the region."
        )
        if not len(samples.xi):
            raise failure
        scales, epochs, adam = self._scales(samples), self.training.max_epochs, Adam()
        cost = _centred(
            scales * np.column_stack([samples.cost, samples.cost_xi])[:, : scales.shape[1]]
        )
        rows, head = jax.device_put((samples, scales)), np.zeros(self.basis.sizes[-1])
        best, size = (np.inf, body, head), np.vdot(cost, cost) + 1e-300
        for epoch in range(epochs + 1):
            now, gap = (
                _centred(np.array(x)).reshape(-1, len(head)) for x in self._rows(body, *rows)
            )
            ridge = 1e-11 * np.vdot(now, now) / len(head) + 1e-300
            head = np.linalg.solve(now.T @ gap + ridge * np.eye(len(head)), cost.ravel() @ now)
            errors = (gap @ head).reshape(cost.shape) - cost
            missed = np.vdot(errors, errors)
            best = min(best, (np.sqrt(missed / size), body, head), key=lambda found: found[0])
            if epoch == epochs or best[0] <= self.training.tolerance:
                break
            slope = np.asarray(self._slope(body, head, errors, *rows))
            direction, adam = adam.after(slope / missed)
            body = body - 0.015 * (1 + np.cos(np.pi * epoch / epochs)) * direction
        residual, body, head = best
        if residual == np.inf:
            raise failure
        scales = np.ones_like(scales)
        now, gap = (np.asarray(x)[:, 0] @ head for x in self._rows(body, samples, scales))
        left = np.mean(samples.cost - gap)  # for the constant term
        if self.discount < 1:
            return body, head, left / (1 - self.fade), residual, 0.0
        return body, head, -(now - gap).min(), residual, left / self.lookahead

    def _scales(self, samples: _Samples) -> np.ndarray:
        """How much each sample's equations count: that of its value, and then any of its slopes."""
        values = np.full((len(samples.xi), 1), float(self.targets.values))
        if not self.targets.slopes:
            return values
        # Where runs part, as at the edge of a basin, a few slopes would outweigh all the rest.
        size = np.linalg.norm(
            samples.following_xi * self.spread[:, None] / self.spread, axis=(1, 2)
        )
        return np.hstack(
            [values, self.spread / 2 / np.maximum(size / len(self.halves), 1)[:, None]]
        )

    def _sides(self, f: Any, sample: _Samples, scales: Array) -> tuple[Array, Array]:
        """f(ξ), and f(ξ) - γ f(ξ'). Each has a row for its value, and then any for its slopes."""

        def rows(xi: Array, directions: Any) -> Array:
            if not self.targets.slopes:
                return f(xi)[None]
            value, slopes = _with_slopes(f, xi, directions)
            return jnp.concatenate([value[None], slopes])

        now, later = (
            rows(sample.xi, np.eye(len(self.low))),
            rows(sample.following, sample.following_xi),
        )
        return scales[:, None] * now, scales[:, None] * (now - self.fade * later)

    def _equations(self, body: Array, samples: _Samples, scales: Array) -> Any:
        return jax.vmap(partial(self._sides, partial(self._units, body)))(samples, scales)

    def _missed(
        self, body: Array, head: Array, errors: Array, samples: _Samples, scales: Array
    ) -> Array:
        """Its slope is that of half the squared error, with the last layer and the targets held.

        With the targets moving too, the fit improves more slowly and global steps stall.
        """
        sides = partial(self._sides, lambda xi: (self._units(body, xi) @ head)[None])
        return jnp.vdot(errors, jax.vmap(sides)(samples, scales)[0])

    def _seen(self, loop: ClosedLoop, x: Array) -> Array:
        return jnp.append(x, chosen(loop, x)) if self.targets.sees_input else x

    def _encoded(self, xi: Any, xp: Any = jnp) -> Any:
        """For one ξ, or for a column of each."""
        rows, repeats = [], {*np.flatnonzero(self.region.repeats)}
        for i, middle in enumerate(self.low + self.halves):
            own = (xi[i] - middle) / self.spread[i]
            rows += [xp.cos(np.pi * own), xp.sin(np.pi * own)] if i in repeats else [own]
        return xp.stack(rows)

    def _units(self, body: Any, xi: Array) -> Array:
        return self.basis.units(body, self._encoded(xi))

    def _read(self, table: Any, plant: Array, xi: Array) -> Array:
        body, head, constant = jax.tree.map(lambda rows: taken(rows, plant), table)
        return self._units(body, xi) @ head + constant


def _with_slopes(fn: Any, xi: Array, directions: Any) -> Any:
    return jax.vmap(lambda d: jax.jvp(fn, [xi], [d]), out_axes=(None, 0))(directions)


def _centred(rows: np.ndarray) -> np.ndarray:
    """In place. The constant term is left for later, so values are measured from their means."""
    rows[:, 0] -= rows[:, 0].mean(axis=0)
    return rows


def critic(
    problem: Problem,
    kind: str = "gdhp",
    *,
    region: Any,
    periodic: Iterable[int] = (),
    limits: Any = None,
    basis: str = "network",
    units: int | Sequence[int] = 64,
    samples: int = 2000,
    lookahead: int | None = None,
    tolerance: float = 1e-4,
    max_epochs: int = 100,
    seed: int = 0,
) -> Critic:
    """The cost to go of the problem's policy, for ever and with its discount, over a region.

    Args:
        kind: "hdp" fits values, "dhp" slopes and "gdhp" both. With "ad" in front, the critic is a
            function of the input too, which is drawn from within `limits`.
        region: `(lows, highs)` of the states.
        periodic: The states that repeat, from the region's low side to its high one.
        basis: A "network" of tanh units, or "radial" Gaussians.
        units: A number, or one for each layer of a network.
        samples: Half are drawn from the region, and half from where the policy leads.
        lookahead: The steps in a target. By default a tenth of the problem's.
        tolerance: The `residual` at which training stops.
        max_epochs: Each is a step of Adam on the hidden units.
        seed: Of the samples and the first units.
    """
    stage, rng = Stage.of(problem, "critic"), np.random.default_rng(inputs.count(seed, "seed", 0))
    box, steps = Region.of(region, stage.nx, periodic), steps_of(problem, "critic")
    training = Training.of(stage, steps, basis, units, samples, lookahead, tolerance, max_epochs)
    trainer = Trainer(stage, kind, training, box, limits, stage.discount, 1, steps, confined=False)
    return trainer.fitted(problem.policy.params, rng)
