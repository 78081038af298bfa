"""Gain scheduling: a policy whose parameters follow a measured or commanded quantity."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune.describing import inputs
from robustune.policies.policy import Law, Policy, Ports, Rule, shown


class Schedule(Policy):
    """Parameters interpolated linearly between `points`, and held beyond the first and last.

    `policies` is one policy to begin from at every point, or one for each, all of one structure.
    The schedule follows the output numbered `output`, or the reference numbered `reference`. Each
    parameter gains a first axis that runs along the points, and the memory is shared. It begins at the
    mean of their first memories.
    """

    points: np.ndarray
    output: int | None
    reference: int | None
    _model: Policy

    def __init__(
        self,
        policies: Policy | Iterable[Policy],
        points: ArrayLike,
        *,
        output: int | None = None,
        reference: int | None = None,
    ) -> None:
        grid = inputs.array(points, "points")
        if grid.ndim != 1 or len(grid) < 2 or (np.diff(grid) <= 0).any():
            raise ValueError(f"points is {shown(grid)}, but it must be two or more rising numbers.")
        if (output is None) == (reference is None):
            raise ValueError("Say what the schedule follows: either output=i or reference=i.")
        members = list(policies) if isinstance(policies, Iterable) else [policies] * len(grid)
        if len(members) != len(grid):
            raise ValueError(f"There are {len(members)} policies for {len(grid)} points.")
        for i, member in enumerate(members):
            if not isinstance(member, Policy):
                raise TypeError(f"policies[{i}] is a {type(member).__name__}, not a policy.")
            if _structure(member) != _structure(members[0]):
                raise ValueError(
                    f"policies[{i}] differs from policies[0] in kind, shapes or limits. Only the "
                    "values of their parameters may differ."
                )
        super().__init__(None)
        output, reference = (
            i if i is None else inputs.count(i, "An output's number", 0)
            for i in (output, reference)
        )
        self.__dict__.update(
            vars(self._of(members)), points=grid, output=output, reference=reference
        )

    def _of(self, members: Sequence[Policy]) -> Self:
        params = jax.tree.map(lambda *x: inputs.array(x, "params"), *(m._params for m in members))
        rules = [
            Rule(
                *(
                    np.array(
                        [np.broadcast_to(getattr(m._rules[i], f), leaf.shape[1:]) for m in members]
                    )
                    for f in ("fixed", "low", "high")
                )
            )
            for i, leaf in enumerate(jax.tree.leaves(params))
        ]
        return self._but(_params=params, _rules=rules, _model=members[0])

    @property
    def policies(self) -> list[Any]:
        """The policy at each point."""
        leaves = jax.tree.leaves(self._params)
        return [
            self._model._but(
                _params=jax.tree.map(lambda leaf, j=j: leaf[j, ...], self._params),
                _rules=[
                    Rule(*(np.broadcast_to(x, leaf.shape)[j, ...] for x in vars(rule).values()))
                    for rule, leaf in zip(self._rules, leaves, strict=True)
                ],
            )
            for j in range(len(self.points))
        ]

    def _parts(self) -> dict[str, tuple[Any, list[int]]]:
        return self._model._parts()

    def _watched(self, ny: int) -> Sequence[int]:
        return self._model._watched(ny)

    def _inputs_for(self, ny: int) -> int | None:
        return self._model._inputs_for(ny)

    def _sized(self, ports: Ports, plant: str) -> Self:
        if (followed := self.output or self.reference or 0) >= ports.ny:
            raise ValueError(f"The schedule follows number {followed}, but {plant} has {ports}.")
        return self._of([member.connected(ports, plant)[0] for member in self.policies])

    def _holding(self, params: Any, ports: Ports) -> Self:
        members = self._but(_params=params).policies
        return self._of([m._holding(m._params, ports)._but(_ports=ports) for m in members])

    def _law(self, ports: Ports) -> Law:
        law = self.policies[0]._law(ports)

        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            shares = _shares(
                r[self.reference] if self.output is None else y[self.output], self.points
            )
            return law.act(
                jax.tree.map(lambda x: jnp.tensordot(shares, x, 1), params), k, t, memory, y, r
            )

        def of_the_mean(fn: Any) -> Any:
            return fn and (lambda params: fn(jax.tree.map(lambda x: x.mean(axis=0), params)))

        def idle(params: Any) -> np.ndarray:
            return np.all(
                [law.idle_at(p._params) for p in self._but(_params=params).policies], axis=0
            )

        return dataclasses.replace(
            law,
            act=act,
            aims_at=of_the_mean(law.aims_at),
            begins=of_the_mean(law.begins),
            idle=idle,
            gain=None,
            linear=False,
            bends=True,
        )

    def __repr__(self) -> str:
        follows = f"reference={self.reference}" if self.output is None else f"output={self.output}"
        return f"Schedule({self.policies!r}, {shown(self.points)}, {follows})"


def _shares(value: Array, points: np.ndarray) -> Array:
    """Of each point. On a point, the slope is that of the span above it."""
    along = (value - points[:-1]) / np.diff(points)
    passed = jnp.where(value < points[:-1], 0.0, jnp.where(value >= points[1:], 1.0, along))
    return jnp.append(1.0, passed) - jnp.append(passed, 0.0)


def _structure(item: Any) -> Any:
    """Everything about a policy but the values of its parameters and how they are tuned."""
    if isinstance(item, Policy):
        options = {k: v for k, v in vars(item).items() if k not in ("_params", "_rules", "_ports")}
        return type(item), jax.tree.map(np.shape, item._params), _structure(options)
    if isinstance(item, dict | tuple):
        return [_structure(x) for x in (item.values() if isinstance(item, dict) else item)]
    return item.tolist() if isinstance(item, np.ndarray) else item
