"""Trajectories that share their choices, as one system whose state S holds all of theirs.

S = (z of each trajectory, p). The parameters p stay constant, and the solver chooses their value.
Each step has choices v of its own, and a trajectory's input follows from c = (p, v).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from robustune.compiler import Loops
from robustune.planning.course import Course, Pull


class Group(NamedTuple):
    """Trajectories of one structure. `course` makes one from its row of each array in `rows`."""

    course: Callable[[Any], Course]
    rows: Any
    members: int
    states: int


class Quadratic(NamedTuple):
    gradient: Array
    hessian: Array


class Local(NamedTuple):
    """A step's model in (S, v): Q is its own cost plus the value of the next state."""

    Q: Quadratic
    own: Quadratic  # its own cost, with only the diagonal of the Hessian


@dataclass(frozen=True)
class Ensemble:
    loops: Loops
    groups: Sequence[Group]
    steps: int
    parameters: int = 0

    @property
    def states(self) -> int:
        return sum(group.members * group.states for group in self.groups)

    def each(self, fn: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """For each group, `fn(course, *its own rows)` stacked over its members."""

        def over(group: Group, *rows: Any) -> Any:
            def one(own: Any) -> Any:
                return fn(group.course(own[0]), *own[1:])

            if group.members > 1:
                return self.loops.each(one, (group.rows, *rows))
            return jax.tree.map(lambda x: x[None], one(jax.tree.map(_first, (group.rows, *rows))))

        return list(itertools.starmap(over, zip(self.groups, *columns, strict=True)))

    def split(self, S: Array) -> list[Array]:
        """For each group, the rows of S that are its states, with shape (members, states, ...)."""
        return self._parts(S, [group.states for group in self.groups])

    def shared_out(self, values: Any) -> list[Array]:
        """The same for a vector with equally many entries for each trajectory."""
        size = len(values) // sum(group.members for group in self.groups)
        return self._parts(values, [size] * len(self.groups))

    def _parts(self, rows: Array, sizes: Sequence[int]) -> list[Array]:
        shapes = [(group.members, size) for group, size in zip(self.groups, sizes, strict=True)]
        edges = itertools.pairwise(itertools.accumulate((m * n for m, n in shapes), initial=0))
        return [
            rows[a:b].reshape(shape + rows.shape[1:])
            for (a, b), shape in zip(edges, shapes, strict=True)
        ]

    def start(self) -> Array:
        return joined(self.each(lambda course: course.start()))

    def step(self, k: Array, S: Array, v: Array) -> tuple[Array, Array, Array]:
        """The next state, each trajectory's cost, and the watched values."""
        p = S[self.states :]

        def one(course: Course, z: Array) -> Any:
            return course.stage(k, z, course.input(k, z, jnp.append(p, v)))

        following, costs, watched = map(joined, zip(*self.each(one, self.split(S)), strict=True))
        return jnp.append(following, p), costs, watched

    def end(self, S: Array) -> tuple[Array, Array]:
        ends = self.each(lambda course, z: course.end(jnp.int64(self.steps), z), self.split(S))
        return joined([cost for cost, _ in ends]), joined([watched for _, watched in ends])

    def end_value(self, S: Array, force: Array, stiffness: Array, exact: Any) -> Quadratic:
        def one(course: Course, z: Array, force: Array, stiffness: Array) -> Any:
            return course.end_expansion(
                jnp.int64(self.steps), z, Pull(0 * z, force, stiffness, exact)
            )

        parts = self.each(one, self.split(S), self.shared_out(force), self.shared_out(stiffness))
        return Quadratic(
            jnp.pad(joined([part.gradient for part in parts]), (0, self.parameters)),
            jnp.pad(_diagonal([part.hessian for part in parts]), (0, self.parameters)),
        )

    def local(
        self, k: Array, S: Array, v: Array, V: Quadratic, pull: Pull, expected: Array | None
    ) -> Local:
        """V is the value about the state `expected` next; None if that is where this step leads.

        The dynamics are block diagonal, so the work grows with the square of the trajectories.
        """
        c, tuned = jnp.append(S[self.states :], v), self.parameters

        def one(course: Course, z: Array, V_z: Array, force: Array, stiffness: Array) -> Any:
            return course.expansion(k, z, c, Pull(V_z, force, stiffness, pull.exact))

        pulls = self.split(pull.V_z), self.shared_out(pull.force), self.shared_out(pull.stiffness)
        parts = self.each(one, self.split(S), *pulls)
        sized = [(part, group.states) for part, group in zip(parts, self.groups, strict=True)]

        def pulled_back(W: Array) -> Array:
            """F'W, for the derivative F of the next S by (S, v)."""
            rows = [part.F_T @ own for part, own in zip(parts, self.split(W), strict=True)]
            by_z, by_c = _gathered(rows, self.groups)
            by_c = by_c + jnp.pad(W[self.states :], ((0, len(v)), (0, 0))) if tuned else by_c
            return jnp.concatenate([by_z, by_c])

        gradient = jnp.concatenate(_gathered([part.gradient for part in parts], self.groups))
        H_zz = _diagonal([part.hessian[:, :n, :n] for part, n in sized])
        H_zc, H_cc = _gathered([part.hessian[:, :, n:] for part, n in sized], self.groups)
        H = jnp.block([[H_zz, H_zc], [H_zc.T, H_cc]])
        V_S = V.gradient
        if expected is not None:
            gap = joined([part.following for part in parts]) - expected[: self.states]
            V_S = V_S + V.hessian[:, : self.states] @ gap
        Q = Quadratic(
            gradient + pulled_back(V_S[:, None])[:, 0], H + pulled_back(pulled_back(V.hessian).T)
        )
        return Local(Q, Quadratic(gradient, diagonal_of(H)))


def over_steps(step: Callable[..., Any], first: Any, rows: Any, reverse: bool = False) -> Any:
    """`lax.scan` of `step(k, carry, row)`. A table of the numbers k would get the loop unrolled."""

    def counted(carry: tuple[Array, Any], row: Any) -> Any:
        following, result = step(*carry, row)
        return (carry[0] + (-1 if reverse else 1), following), result

    k = jnp.int64(len(jax.tree.leaves(rows)[0]) - 1 if reverse else 0)
    (_, last), results = lax.scan(counted, (k, first), rows, reverse=reverse)
    return last, results


def each_step(fn: Callable[..., Any], *rows: Any) -> Any:
    """`fn(k, *row)` for every row."""
    return over_steps(lambda k, _, row: (None, fn(k, *row)), None, rows)[1]


def joined(parts: Sequence[Array]) -> Array:
    return jnp.concatenate([part.ravel() for part in parts])


def diagonal_of(M: Array) -> Array:
    return M.ravel()[:: len(M) + 1]


def _first(rows: Any) -> Any:
    return rows[0]


def _gathered(parts: Sequence[Array], groups: Sequence[Group]) -> tuple[Array, Array]:
    """From each trajectory's rows for (z, c): those for z one after another, and the sum for c."""
    sized = [(part, group.states) for part, group in zip(parts, groups, strict=True)]
    by_z = [part[:, :n].reshape(len(part) * n, *part.shape[2:]) for part, n in sized]
    return jnp.concatenate(by_z), sum(part[:, n:].sum(0) for part, n in sized)  # type: ignore[return-value]


def _diagonal(stacks: Sequence[Array]) -> Array:
    """The block-diagonal matrix of every block in these stacks."""

    def spread(blocks: Array) -> Array:
        members, n, _ = blocks.shape
        own = np.eye(members, dtype=bool)[:, None, :, None]
        return jnp.where(own, blocks[:, :, None, :], 0.0).reshape(members * n, members * n)

    return block_diag(*map(spread, stacks))
