"""`dynamic_programming`: the best policy on a grid of states, with no first guess (§6)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from robustune.bellman.backups import Backups
from robustune.bellman.iteration import METHODS, Iteration, Round
from robustune.bellman.probes import reach, require_fit
from robustune.bellman.stage import Stage
from robustune.bellman.values import Values
from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.describing.inputs import counted
from robustune.plants import Plant
from robustune.policies import Grid
from robustune.policies.grids import Axis
from robustune.problem import arguments
from robustune.problem.open_loop import Idle
from robustune.problem.problem import CostLike
from robustune.problem.wiring import Wiring, require_sampled
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.progress import Progress

_FEWEST_COARSE_POINTS = 2000


@dataclass(frozen=True, eq=False)
class GridSolution(Values):
    """What `dynamic_programming` returns."""

    policy: Grid
    values: np.ndarray  #: shape (plants, *grid), with both ends of a periodic axis
    weights: np.ndarray
    converged: bool
    status: str  #: why it stopped
    #: With no discount, what each plant pays on every step for ever. `values` leaves it out.
    drift: np.ndarray
    history: tuple[Round, ...]

    @property
    def sweeps(self) -> int:
        return self.history[-1].sweeps

    @property
    def nx(self) -> int:
        return self.values.ndim - 1

    def _each(self, x: np.ndarray, plants: list[int]) -> np.ndarray:
        from scipy.interpolate import interpn  # slow to import

        axes = self.policy._axes
        inside = [
            np.clip(axis.wrapped(jnp.asarray(x[:, axis.output])), *axis.points[[0, -1]])
            for axis in axes
        ]
        return interpn(
            self.policy.points, np.moveaxis(self.values[plants], 0, -1), np.column_stack(inside)
        )

    def __repr__(self) -> str:
        return (
            f"{self.status[0].upper()}{self.status[1:]}\n"
            f"Mean value {self.values.reshape(len(self.weights), -1).mean(axis=1) @ self.weights:.6g} "
            f"after {self.sweeps:,} sweeps\n{self.policy!r}"
        )


def dynamic_programming(
    plants: Plant | Iterable[Plant],
    cost: CostLike | Iterable[CostLike],
    *,
    grid: Sequence[ArrayLike],
    limits: Any,
    periodic: Iterable[int] = (),
    weights: ArrayLike | None = None,
    discount: float = 1,
    outside: float | str = "nearest",
    method: str = "modified",
    actions: int = 1,
    order: int = 2,
    levels: int | None = None,
    hold: int = 1,
    tolerance: float = 1e-2,
    max_sweeps: int = 2000,
    seed: int = 0,
    backend: str = "auto",
    progress: bool = True,
    checkpoint: Place | None = None,
) -> GridSolution:
    """One policy for all the plants, over the infinite horizon, from every point of a grid.

    Args:
        grid: Rising points for each state. Values are multilinear between them.
        limits: `(low, high)` on the input, both finite.
        periodic: The numbers of the states that repeat. Their last point is the first again.
        outside: A step that leaves the grid goes on from the "nearest" point on it. Or give a
            number: the run then ends, at that cost.
        method: "value" iteration improves the policy on every sweep, "policy" iteration once its
            values have settled, and "modified" on every fourth.
        actions: How many random inputs each improvement tries at each point.
        order: It also tries a gradient step (1) or Newton's (2), or neither (0).
        levels: How many grids are solved in turn, each twice as fine in state and in time as the
            one before. By default the first has a few thousand points.
        hold: The steps for which an input is held on the finest grid.
        tolerance: It has converged when the values, going on as they are for as long again, would
            change by less than this share of their mean.
        max_sweeps: On each level.
        seed: Of the random inputs.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds the latest policy and values. If it exists, the sweeps go on
            from it, for up to `max_sweeps` more.
    """
    given = tuple(plants) if isinstance(plants, Iterable) else (plants,)
    named, discount = arguments.plants(given), arguments.discount(discount)
    require_sampled(named)
    if cost is None:
        raise TypeError("cost is None, but dynamic programming needs the cost of a step.")
    axes = _axes(grid, periodic)
    cost = tuple(cost) if isinstance(cost, Iterator) else cost
    costs, _ = arguments.costs(cost, None, {}, given, False)
    wiring = Wiring(named, Idle(()), None, backend, costs)
    stage = Stage(wiring, arguments.weights(weights, len(given), 1)[:, 0], discount)
    sizes = [len(axis.points) for axis in axes]
    if len(axes) != stage.nx:
        raise ValueError(
            f"grid has {counted(len(axes), 'array')} of points, but plants[0] has "
            f"{counted(stage.nx, 'state')}. Give one array for each."
        )
    _require_room(sizes, len(given), stage.nu)
    stage.require_markov("dynamic_programming")
    if method not in METHODS:
        raise ValueError(f"method is {method!r}, but it must be one of {list(METHODS)}.")
    if order not in (0, 1, 2):
        raise ValueError(f"order is {order!r}; it must be 0, 1 (gradient steps) or 2 (Newton's).")
    if any("custom_vjp_call" in batch.primitives for batch in wiring.batches):
        order = 0  # JAX cannot differentiate it forwards
    bounds, actions = stage.limits(limits), inputs.count(actions, "actions", 0)
    if levels is None:
        levels = 1 + max(int(math.log2(math.prod(sizes) / _FEWEST_COARSE_POINTS) / len(sizes)), 0)
    levels = min(inputs.count(levels, "levels", 1), max(sizes).bit_length())
    hold = inputs.count(hold, "hold", 1)
    tolerance = inputs.number(tolerance, "tolerance", positive=True)
    max_sweeps, seed = inputs.count(max_sweeps, "max_sweeps", 1), inputs.count(seed, "seed", 0)
    leaving = _leaving(outside)
    require_fit(stage, axes, bounds)
    backups = Backups(stage, axes, bounds, reach(stage, axes, bounds), leaving, int(order), actions)

    repeating = [axis.output for axis in axes if axis.periodic]
    posed: dict[str, Any] = {"plants": given, "cost": cost, "weights": stage.weights}
    posed |= {"grid": [axis.points for axis in axes], "periodic": repeating, "limits": [*bounds]}
    posed |= {"outside": backups.outside, "levels": levels, "hold": hold, "discount": discount}
    kept = Checkpoint(checkpoint, "dynamic_programming", **posed)
    with Progress(progress) as line:
        iteration = Iteration(backups, method, tolerance, max_sweeps, seed, kept, line)
        level, converged, status = iteration.solved(levels, hold)
    u = level.u.reshape(*sizes, -1)[tuple(slice(len(a.points) - a.periodic) for a in axes)]
    policy = Grid([axis.points for axis in axes], u, periodic=repeating, limits=limits)
    drift = np.where(abs(level.drift) > 1e-6 * abs(level.V).mean(axis=1), level.drift / hold, 0)
    if drift.any():
        status += (
            f"; no point of the grid is a rest that costs nothing, so the values leave out "
            f"{drift @ stage.weights:.3g} a step"
        )
    return GridSolution(
        policy._but(_ports=wiring.ports),
        inputs.array(level.V.reshape(-1, *sizes), "values"),
        stage.weights,
        converged,
        status + kept.remark,
        drift,
        tuple(iteration.history),
    )


def _axes(grid: Any, periodic: Any) -> list[Axis]:
    try:
        layout = Grid(grid, periodic=periodic)
    except ValueError as error:
        message = str(error).replace("output", "state").replace("points", "grid", 1)
        raise ValueError(
            message.split(", or None")[0].split(": try")[0].rstrip(".") + "."
        ) from None
    if any(line is None for line in layout.points):
        raise ValueError("grid holds None, but dynamic programming needs points for every state.")
    return layout._axes


def _require_room(sizes: list[int], plants: int, nu: int) -> None:
    """Each point keeps its state and input, and for each plant a value, its slopes and a step."""
    numbers = 3 * len(sizes) + 8 * nu + plants * (6 * len(sizes) + 18)
    purpose = f"A grid of {' × '.join(map(str, sizes))} = {math.prod(sizes):,} points"
    require_memory(8.0 * numbers * math.prod(sizes), purpose, "Use fewer points, or a critic.")


def _leaving(outside: Any) -> float | None:
    if isinstance(outside, str) and outside == "nearest":
        return None
    if isinstance(outside, str) or np.size(outside) != 1:
        raise ValueError(
            f"outside is {outside!r}, but it must be 'nearest' or the cost of leaving."
        )
    return inputs.array(outside, "outside").item()
