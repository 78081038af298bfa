"""The quadratic model of an ensemble's step, from those of its trajectories.

The dynamics are block diagonal, and most of a delay line is a shift. So the work grows with the
square of the number of states, not its cube.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.planning.course import Course, Expansion, Pull
from robustune.planning.ensemble import Ensemble, diagonal_of, joined


class Quadratic(NamedTuple):
    gradient: Array
    hessian: Array


class Local(NamedTuple):
    """Q is the step's own cost l plus the value of the next state."""

    Q_S: Array
    Q_v: Array
    Q_SS: Array
    Q_vS: Array
    Q_vv: Array
    l_S: Array
    l_SS: Array  # only the diagonal
    l_vv: Array  # the same


def end_value(ensemble: Ensemble, S: Array, pull: Pull) -> Quadratic:
    def one(course: Course, z: Array, force: Array, stiffness: Array) -> Expansion:
        return course.end_expansion(
            jnp.int64(ensemble.steps), z, Pull(z, force, stiffness, pull.exact)
        )

    parts = ensemble.each(one, ensemble.split(S), *map(ensemble.shared_out, pull[1:3]))
    return side_by_side(ensemble, parts)


def side_by_side(ensemble: Ensemble, parts: Sequence[Any]) -> Quadratic:
    """The sum of the trajectories' own quadratics, as `Ensemble.each` gives them."""
    size = ensemble.states + ensemble.parameters
    hessian = jnp.zeros((size, size))
    for part, places in zip(parts, ensemble.split(np.arange(size)), strict=True):
        hessian = _with_blocks(hessian, places, part.hessian)
    gradient = jnp.pad(joined([part.gradient for part in parts]), (0, ensemble.parameters))
    return Quadratic(gradient, hessian)


def local(
    ensemble: Ensemble, k: Array, S: Array, v: Array, V_SS: Array, pull: Pull, expected: Any
) -> Local:
    """The value is taken about the state `expected` next; None if that is where this step leads."""
    n, tuned, groups = ensemble.states, ensemble.parameters, ensemble.groups
    lines, c = [group.lines for group in groups], jnp.append(S[n:], v)

    def one(course: Course, z: Array, V_z: Array, force: Array, stiffness: Array) -> Expansion:
        return course.expansion(k, z, c, Pull(V_z, force, stiffness, pull.exact))

    pulls = ensemble.split(pull.V_z), *map(ensemble.shared_out, pull[1:3])
    parts = ensemble.each(one, ensemble.split(S), *pulls)
    sized = [(part, len(line.active)) for part, line in zip(parts, lines, strict=True)]

    def gathered(by_z: Sequence[Array], by_c: Array) -> tuple[Array, Array]:
        """From each group's rows for its states, and those for c: the rows for S, and for v."""
        flat = [rows.reshape(-1, *rows.shape[2:]) for rows in by_z]
        return jnp.concatenate([*flat, by_c[:tuned]] if tuned else flat), by_c[tuned:]

    def scattered(rows: Sequence[Array]) -> tuple[Array, Array]:
        """The same from rows for each trajectory's active states and c."""
        both = [(own[:, :a], own[:, a:].sum(0)) for own, (_, a) in zip(rows, sized, strict=True)]
        by_z = [line.filled(own, None) for line, (own, _) in zip(lines, both, strict=True)]
        return gathered(by_z, _total([own for _, own in both]))

    def pulled_back(W: Array) -> tuple[Array, Array]:
        """F'W, for the derivatives F of the next S by S and by v."""
        each = list(zip(sized, lines, ensemble.split(W), strict=True))
        by_z = [line.filled(part.F_T[:, :a] @ own, own) for (part, a), line, own in each]
        by_c = _total(
            [jnp.einsum("mcn,mnk->ck", part.F_T[:, a:], own) for (part, a), _, own in each]
        )
        return gathered(by_z, by_c.at[:tuned].add(W[n:]) if tuned else by_c)

    V_S = pull.V_z
    if expected is not None:
        V_S = V_S + V_SS[:, :n] @ (joined([part.following for part in parts]) - expected[:n])
    (F_S, F_v), (G_S, G_v) = pulled_back(V_S[:, None]), pulled_back(V_SS)
    (Q_SS, Q_vS), (_, Q_vv) = pulled_back(G_S.T), pulled_back(G_v.T)

    l_S, l_v = scattered([part.gradient for part in parts])
    l_SS, l_vv = scattered([diagonal_of(part.hessian) for part in parts])
    l_Sc, l_vc = scattered([part.hessian[:, :, a:] for part, a in sized])
    for (part, a), line, places in zip(sized, lines, ensemble.split(np.arange(n)), strict=True):
        Q_SS = _with_blocks(Q_SS, places[:, line.active], part.hessian[:, :a, :a])
    if tuned:
        Q_SS = Q_SS.at[:, n:].add(l_Sc[:, :tuned]).at[n:, :n].add(l_Sc[:n, :tuned].T)
    Q_vS, Q_vv = Q_vS + l_Sc[:, tuned:].T, Q_vv + l_vc[:, tuned:]
    return Local(l_S + F_S[:, 0], l_v + F_v[:, 0], Q_SS, Q_vS, Q_vv, l_S, l_SS, l_vv)


def _total(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _with_blocks(M: Array, places: np.ndarray, blocks: Array) -> Array:
    """With each block added at the rows and columns that its row of `places` names."""
    if places.shape == (1, len(M)):
        return M + blocks[0]
    at = M.at[places[:, :, None], places[:, None, :]]
    return at.add(
        blocks, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
