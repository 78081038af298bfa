"""`critic`: a network or radial basis, trained on Bellman's equation or on its derivative (§13).

The critic f sees ξ, which is x or (x, u). Some steps lead from ξ to ξ' at a cost c, so the target is
T(ξ) = c + γ f(ξ'). Every kind fits f to T: in value, in slope or in both.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from robustune.describing import extras, inputs
from robustune.policies.blocks import taken
from robustune.policies.policy import Limits, shown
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
    weight: Any  # 0 where something was not finite


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Approximation):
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
    basis: Basis
    region: Region
    limits: Limits | None
    discount: float
    hold: int  # of the input that the critic sees
    lookahead: int
    samples: int
    epochs: int
    rng: np.random.Generator
    steps: int  # in which the policy goes everywhere that it will
    confined: bool  # whether runs are held within a region's width of the region

    def __post_init__(self) -> None:
        self.targets, self.bodies = KINDS[self.kind], [None] * len(self.stage.weights)
        region, self.fade = self.region, self.discount**self.lookahead
        low, high = self.limits if self.targets.sees_input and self.limits else np.zeros((2, 0))
        self.low, self.high = np.append(region.low, low), np.append(region.high, high)
        self.halves = np.where(self.high > self.low, (self.high - self.low) / 2, 1)
        self.spread = self.halves.copy()  # of the samples
        self.optax = extras.require("optax", "learning")
        self._train = jax.jit(self._trained)

    def V(self, table: Any, loop: ClosedLoop, plant: Array, x: Array) -> Array:
        return self._read(table, plant, self._seen(loop, x))

    def Q(
        self, table: Any, loop: ClosedLoop, plant: Array, x: Array, u: Array, ahead: Ahead
    ) -> Array:
        if self.targets.sees_input:
            return self._read(table, plant, jnp.append(x, u))
        return super().Q(table, loop, plant, x, u, ahead)

    def fitted(self, params: Any) -> Critic:
        tables, residuals, drifts = [], [], []
        for plant, samples in enumerate(self._sampled(params)):
            body = self.bodies[plant] or self.basis.first(
                np.asarray(jax.vmap(self._encoded)(samples.xi)), self.rng
            )
            *table, residual, drift = jax.tree.map(np.asarray, self._train(body, samples))
            if not np.isfinite(residual):
                raise ValueError(
                    f"The critic found no finite values for {self.stage.wiring.names[plant]}. Check "
                    "that the plant and the cost have finite derivatives throughout the region."
                )
            self.bodies[plant] = table[0]
            tables.append(table)
            residuals.append(residual)
            drifts.append(drift)
        stacked = jax.tree.map(lambda *rows: np.stack(rows), *tables)
        return Critic(
            self.stage, self, stacked, params, self.kind, np.array(residuals), np.array(drifts)
        )

    def _sampled(self, params: Any) -> list[_Samples]:
        """For each plant: half from the region, and half from where the policy leads from there."""
        nx, count, rng = self.stage.nx, self.samples, self.rng
        xi, draws = rng.uniform(self.low, self.high, (count, len(self.low))), rng.random(count)
        waits = np.choose(np.arange(count) % 4, [0, 0, self.steps * draws, self.steps**draws])
        call = self.stage.bind(self._steps, (params,), [xi, waits.astype(int)])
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
        parts = [np.where(finite.T, part.T, 0).T.astype(float) for part in (*parts, finite)]
        return [_Samples(*(part[:, plant] for part in parts)) for plant in range(finite.shape[1])]

    def _steps(self, params: Any, data: Any, xi: Array, wait: Array) -> Any:
        nx, region = self.stage.nx, self.region
        margin = np.where(region.repeats | (not self.confined), np.inf, region.widths)

        run = Ahead(
            self.lookahead, self.hold, self.discount, region.low - margin, region.high + margin
        )

        def own(loop: ClosedLoop, _: Array) -> Any:
            def ahead(xi: Array) -> tuple[Array, Array]:
                x, cost = run(loop, xi[:nx], xi[nx:])
                return self._seen(loop, x), cost

            x = lax.fori_loop(0, wait, lambda _, x: run.step(loop, x, chosen(loop, x))[0], xi[:nx])
            values, slopes = _with_slopes(ahead, begun := jnp.append(x, xi[nx:]))
            return begun, *values, *slopes

        return self.stage.each(data, own, params)

    def _trained(self, body: Any, samples: _Samples) -> Any:
        """Adam moves the hidden units. On each step the last layer is solved for, so that f = T."""
        adam = self.optax.adam(self.optax.cosine_decay_schedule(0.03, max(self.epochs, 1)))

        def loss(body: Any) -> Any:
            now, later, cost = self._equations(body, samples)
            own, later = lax.stop_gradient((now, later))
            A = own.T @ (own - later)
            ridge = 1e-11 * jnp.vdot(own, own) / len(A) * np.eye(len(A))
            head = jnp.linalg.solve(A + ridge, own.T @ cost)
            error = (now - later) @ head - cost
            return jnp.log(error @ error / (cost @ cost + 1e-300) + 1e-300) / 2, head

        def epoch(carry: Any, _: None) -> Any:
            body, state, best = carry
            (value, head), slope = jax.value_and_grad(loss, has_aux=True)(body)
            best = jax.tree.map(
                lambda a, b: jnp.where(value < best[0], a, b), (value, body, head), best
            )
            change, state = adam.update(slope, state)
            return (self.optax.apply_updates(body, change), state, best), None

        blank = jnp.inf, body, jnp.zeros(self.basis.sizes[-1])
        value, body, head = lax.scan(epoch, (body, adam.init(body), blank), length=self.epochs + 1)[
            0
        ][2]
        now, later = (jax.vmap(lambda xi: self._units(body, xi) @ head)(xi) for xi in samples[:2])
        gap = jnp.average(samples.cost + self.fade * later - now, weights=samples.weight)
        if self.discount < 1:
            return body, head, gap / (1 - self.fade), jnp.exp(value), 0.0
        least = jnp.where(samples.weight > 0, later, jnp.inf).min()
        return body, head, -least, jnp.exp(value), gap / self.lookahead

    def _equations(self, body: Any, samples: _Samples) -> tuple[Array, Array, Array]:
        """Rows of `now @ head = later @ head + cost`, for the values, the slopes or both.

        The constant term is left for later, so the values are measured from their means.
        """
        each = jax.vmap(lambda xi: _with_slopes(lambda xi: self._units(body, xi), xi))
        (now, now_xi), (later, later_xi) = each(samples.xi), each(samples.following)
        rows, weight = [], samples.weight[:, None]
        if self.targets.values:
            parts = now, self.fade * later, samples.cost[:, None]
            rows.append([(x - (weight * x).sum(axis=0) / weight.sum()) * weight for x in parts])
        if self.targets.slopes:
            later_xi = self.fade * (samples.following_xi[..., None] * later_xi[:, None]).sum(axis=2)
            # Where runs part, as at the edge of a basin, a few slopes would outweigh all the rest.
            size = jnp.linalg.norm(
                samples.following_xi * self.spread[:, None] / self.spread, axis=(1, 2)
            )
            scale = (weight * self.spread / 2 / jnp.maximum(size / len(self.halves), 1)[:, None])[
                ..., None
            ]
            parts = now_xi, later_xi, samples.cost_xi[..., None]
            rows.append([(x * scale).reshape(-1, x.shape[-1]) for x in parts])
        now, later, cost = (jnp.concatenate(column) for column in zip(*rows, strict=True))
        return now, later, cost[:, 0]

    def _seen(self, loop: ClosedLoop, x: Array) -> Array:
        return jnp.append(x, chosen(loop, x)) if self.targets.sees_input else x

    def _encoded(self, xi: Array) -> Array:
        scaled, repeats = (
            (xi - self.low - self.halves) / self.spread,
            np.flatnonzero(self.region.repeats),
        )
        turns = np.pi * scaled[repeats]
        return jnp.concatenate([jnp.delete(scaled, repeats), jnp.cos(turns), jnp.sin(turns)])

    def _units(self, body: Any, xi: Array) -> Array:
        return self.basis.units(body, self._encoded(xi))

    def _read(self, table: Any, plant: Array, xi: Array) -> Array:
        body, head, constant = jax.tree.map(lambda rows: taken(rows, plant), table)
        return self._units(body, xi) @ head + constant


def _with_slopes(fn: Any, xi: Array) -> Any:
    return jax.vmap(lambda d: jax.jvp(fn, [xi], [d]), out_axes=(None, 0))(np.eye(len(xi)))


def trainer(
    stage: Stage,
    kind: str,
    region: Region,
    limits: Any,
    discount: float,
    hold: int,
    seed: int,
    steps: int,
    confined: bool,
    *,
    lookahead: int | None = None,
    basis: str = "network",
    units: int | Sequence[int] = 64,
    samples: int = 2000,
    epochs: int = 100,
) -> Trainer:
    """From what users typed."""
    kind = kind.lower() if isinstance(kind, str) else kind
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}, but it must be one of {list(KINDS)}.")
    if basis not in BASES:
        raise ValueError(f"basis is {basis!r}, but it must be one of {list(BASES)}.")
    sizes = tuple(inputs.count(size, "units", 1) for size in np.ravel(units).tolist())
    if not sizes or (basis == "radial" and len(sizes) > 1):
        raise ValueError(
            f"units is {units!r}. Give one number, or for a network one for each layer."
        )
    samples = inputs.count(samples, "samples", sizes[-1])
    needed = 8.0 * 20 * samples * sum(sizes) * (1 + stage.nx + stage.nu)
    require_memory(needed, "Training the critic", "Use fewer samples or units.")
    return Trainer(
        stage,
        kind,
        BASES[basis](sizes),
        region,
        stage.limits(limits) if KINDS[kind].sees_input else None,
        discount,
        hold,
        max(
            -(-steps // 10) if lookahead is None else inputs.count(lookahead, "lookahead", 1), hold
        ),
        samples,
        inputs.count(epochs, "epochs", 0),
        np.random.default_rng(seed),
        steps,
        confined,
    )


def critic(
    problem: Problem,
    kind: str = "gdhp",
    *,
    region: Any,
    periodic: Iterable[int] = (),
    limits: Any = None,
    seed: int = 0,
    **options: Any,
) -> Critic:
    """The cost to go of the problem's policy, for ever and with its discount, over a region.

    Args:
        kind: "hdp" fits values, "dhp" slopes and "gdhp" both. With "ad" in front, the critic is a
            function of the input too, which is drawn from within `limits`.
        region: `(lows, highs)` of the states.
        periodic: The states that repeat, from the region's low side to its high one.
        options: `basis`, "network" or "radial"; `units`, 64 or a number for each layer; `samples`,
            2,000; `epochs`, 100; and `lookahead`, the steps in a target: a tenth of the problem's.
    """
    stage = Stage.of(problem, "critic")
    box = Region.of(region, stage.nx, periodic)
    made = trainer(
        stage,
        kind,
        box,
        limits,
        stage.discount,
        1,
        seed,
        steps_of(problem, "critic"),
        False,
        **options,
    )
    return made.fitted(problem.policy.params)
