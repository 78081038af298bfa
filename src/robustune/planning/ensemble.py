"""Trajectories that share their choices, as one system whose state S holds all of theirs.

S = (z of each trajectory, p). The parameters p stay constant, and the solver chooses their value.
Each step has choices v of its own, and a trajectory's input follows from c = (p, v).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from robustune.compiler import Loops
from robustune.planning.course import Course
from robustune.planning.lines import Lines


class Group(NamedTuple):
    """Trajectories of one structure. `course` makes one from its row of each array in `rows`."""

    course: Callable[[Any], Course]
    rows: Any
    members: int
    lines: Lines

    @property
    def states(self) -> int:
        return self.lines.size


@dataclass(frozen=True)
class Ensemble:
    loops: Loops
    groups: Sequence[Group]
    steps: int
    parameters: int = 0
    bilinear: bool = False  # whether the choices include gains
    # If given, v is a row of inputs. All use the first before this step, and each its own from then on.
    parting: int | None = None

    @staticmethod
    def of(course: Course, steps: int) -> Ensemble:
        return Ensemble(course.loops, [Group(lambda _: course, None, 1, course.lines)], steps)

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

    def altered(self, change: Callable[..., Course], *columns: Any) -> Ensemble:
        """With each course as `change(course, *its own rows)` makes it."""

        def group(old: Group, *rows: Any) -> Group:
            return old._replace(
                course=lambda row: change(old.course(row[0]), *row[1:]), rows=(old.rows, *rows)
            )

        each = zip(self.groups, *columns, strict=True)
        return replace(self, groups=list(itertools.starmap(group, each)))

    def split(self, S: Any) -> list[Any]:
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


def over_steps(
    step: Callable[..., Any], first: Any, rows: Any, reverse: bool = False, begin: int = 0
) -> Any:
    """`lax.scan` of `step(k, carry, row)`, from k = `begin`.

    A constant among the rows would get the loop written out, so k is carried instead.
    """

    def counted(carry: tuple[Array, Any], row: Any) -> Any:
        following, result = step(*carry, row)
        return (carry[0] + (-1 if reverse else 1), following), result

    k = jnp.int64(begin + (len(jax.tree.leaves(rows)[0]) - 1) * reverse)
    (_, last), results = lax.scan(counted, (k, first), rows, reverse=reverse)
    return last, results


def each_step(fn: Callable[..., Any], *rows: Any) -> Any:
    """`fn(k, *row)` for every row."""
    return over_steps(lambda k, _, row: (None, fn(k, *row)), None, rows)[1]


def joined(parts: Sequence[Array]) -> Array:
    return jnp.concatenate([part.ravel() for part in parts])


def diagonal_of(M: Array) -> Array:
    """Of the last two axes."""
    return M.reshape(*M.shape[:-2], -1)[..., :: M.shape[-1] + 1]


def _first(rows: Any) -> Any:
    return rows[0]
