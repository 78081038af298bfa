"""What the loop is put through: a start, a reference to follow and a disturbance to reject."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from robustune.compiler import require_memory
from robustune.describing import inputs
from robustune.describing.inputs import counted


@dataclass(frozen=True, eq=False, kw_only=True)
class Scenario:
    """What is left out is zero.

    A signal is a constant, an array with a row for each step, or a function of the time in seconds.
    """

    start: Any = None  #: the nominal state
    reference: Any = None  #: r, with an entry for each output
    disturbance: Any = None  #: w
    name: str | None = None

    def __post_init__(self) -> None:
        if self.start is not None:
            object.__setattr__(self, "start", nominal_state(self.start, "start"))
        for field in ("reference", "disturbance"):
            signal = getattr(self, field)
            if signal is not None and not callable(signal):
                object.__setattr__(self, field, inputs.array(signal, field))
        inputs.text(self.name, "name")


def nominal_state(value: Any, name: str) -> np.ndarray:
    state = inputs.array(value, name)
    if state.squeeze().ndim > 1 or not state.size:
        raise ValueError(f"{name} has shape {state.shape}, but it must be one state: a flat list.")
    return state.reshape(-1)


class Cases(NamedTuple):
    """Scenarios as arrays, each with a row for a scenario. None stands for zeros.

    A signal has shape (scenarios, steps, size), and its last step holds from then on.
    """

    x0: Any = None
    r: Any = None
    w: Any = None
    draw: Any = None  # with none, there is no noise

    @staticmethod
    def of(
        scenarios: dict[str, Scenario], x0: Any, cores: dict[str, Any], dt: float, steps: int | None
    ) -> Cases:
        """`x0` is from `starts_of`, and `cores` holds each plant's equations."""
        first = next(iter(cores.values()))
        if x0 is None:
            sizes = {core.start_size for core in cores.values()}
            x0 = np.zeros((len(scenarios), sizes.pop() if len(sizes) == 1 else 0))
        if any(scenario.disturbance is not None for scenario in scenarios.values()):
            require_disturbed(cores)
        r = _signal(scenarios, "reference", first.ny, "output", dt, steps)
        return Cases(x0, r, _signal(scenarios, "disturbance", first.nw, "disturbance", dt, steps))

    @property
    def total(self) -> int:
        return len(self.x0)

    @property
    def is_driven(self) -> bool:
        return self.r is not None or self.w is not None

    @property
    def varies(self) -> bool:
        shaken = self.draw is not None and self.draw.persists
        return shaken or any(signal is not None and signal.shape[1] > 1 for signal in self[1:3])

    def taken(self, rows: Any) -> Cases:
        return jax.tree.map(lambda column: column[rows], self)

    def held(self) -> tuple[Cases, np.ndarray]:
        """The distinct values that the signals end at; and for each scenario, its row among those."""
        if not self.is_driven:
            return Cases(self.x0[:1]), np.zeros(self.total, int)
        last = Cases(self.x0, *(None if s is None else s[:, -1:] for s in self[1:3]))
        ends = np.concatenate([s[:, 0] for s in last[1:] if s is not None], axis=1)
        _, firsts, rows = np.unique(ends, axis=0, return_index=True, return_inverse=True)
        return last.taken(np.sort(firsts)), firsts.argsort().argsort()[rows.ravel()]


def starts_of(scenarios: dict[str, Scenario]) -> np.ndarray | None:
    """A row for each, or None if no scenario has a start."""
    for name, scenario in scenarios.items():
        if not isinstance(scenario, Scenario):
            raise TypeError(
                f"{name} is a {type(scenario).__name__}, but it must be a "
                "Scenario(start=..., reference=..., disturbance=...)."
            )
    given = {name: s.start for name, s in scenarios.items() if s.start is not None}
    if not given:
        return None
    first, size = next((name, len(start)) for name, start in given.items())
    for name, start in given.items():
        if len(start) != size:
            raise ValueError(
                f"{name}.start has {counted(len(start), 'number')}, but {first}.start has {size}."
            )
    return np.array([given.get(name, np.zeros(size)) for name in scenarios])


def require_disturbed(cores: dict[str, Any]) -> None:
    first, nw = next((name, core.nw) for name, core in cores.items())
    for name, core in cores.items():
        if not core.nw:
            raise ValueError(
                f"A scenario has a disturbance, but {name} has no input for one. Give the plant `nw`, "
                "or use plant.with_input_disturbance() for a load that adds to its input."
            )
        if core.nw != nw:
            raise ValueError(f"{name} has nw={core.nw}, but {first} has nw={nw}. They must agree.")


def _signal(
    scenarios: dict[str, Scenario], field: str, size: int, noun: str, dt: float, steps: int | None
) -> np.ndarray | None:
    tables = [
        _rows(getattr(scenario, field), f"{name}.{field}", size, noun, dt, steps)
        for name, scenario in scenarios.items()
    ]
    if not any(table.any() for table in tables):
        return None
    length = max(map(len, tables))
    require_memory(16.0 * len(tables) * length * size, f"The {field}s", "Use fewer scenarios.")
    return np.array([np.pad(t, ((0, length - len(t)), (0, 0)), "edge") for t in tables])


def _rows(signal: Any, name: str, size: int, noun: str, dt: float, steps: int | None) -> np.ndarray:
    """One row if it is constant, and otherwise steps + 1."""
    if signal is None:
        return np.zeros((1, size))
    if not callable(signal) and signal.size == size and max(signal.shape, default=1) == size:
        return signal.reshape(1, size)
    needs = f"but the plant has {counted(size, noun)}, so it needs {counted(size, 'number')}"
    if not callable(signal) and not (signal.ndim == 1 == size or signal.shape[1:] == (size,)):
        raise ValueError(
            f"{name} has shape {signal.shape}, {needs}, or shape (steps, {size})."
            f"{' Try its transpose.' * (signal.ndim == 2 and len(signal) == size)}"
        )
    if not dt:
        raise ValueError(f"{name} varies with time, so the plant needs plant.sampled(dt).")
    if steps is None:
        raise ValueError(f"{name} varies with time, so there must be a `duration`.")
    if callable(signal):
        values = inputs.array([signal(k * dt) for k in range(steps + 1)], f"{name}(t) at step ")
        if values[0].size != size:
            raise ValueError(f"{name}(t) returns shape {values[0].shape}, {needs}.")
        signal = values
    rows = signal.reshape(len(signal), size)[: steps + 1]
    if len(rows) < steps:
        raise ValueError(
            f"{name} has {counted(len(rows), 'row')}, but the duration is {steps} steps and each "
            "needs one. For a constant, give one number for each entry."
        )
    if (rows == rows[0]).all():
        return rows[:1]
    return np.pad(rows, ((0, steps + 1 - len(rows)), (0, 0)), "edge")


def listed(scenarios: Scenario | Sequence[Scenario]) -> dict[str, Scenario]:
    """By the names that errors use."""
    given = [scenarios] if isinstance(scenarios, Scenario) else list(scenarios)
    if not given:
        raise ValueError("scenarios is empty. Give at least one, such as Scenario(reference=1).")
    return {f"scenarios[{i}]": scenario for i, scenario in enumerate(given)}
