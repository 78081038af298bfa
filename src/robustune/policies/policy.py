"""What every policy has: parameters, a choice of which are tuned, and the loop it was tuned for."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from robustune.algebra.systems import System
from robustune.describing import extras, inputs
from robustune.describing.inputs import counted
from robustune.describing.leaves import clipped
from robustune.policies.blocks import Blocks

if TYPE_CHECKING:
    from robustune.policies.composed import On


class Ports(NamedTuple):
    """What a policy is connected to."""

    dt: float
    ny: int
    nu: int

    def __str__(self) -> str:
        return f"{counted(self.nu, 'input')} and {counted(self.ny, 'output')}"


@dataclass(frozen=True)
class Law:
    """A policy as the closed loop runs it: `act(params, k, t, memory, y, r)` is `(u, memory')`."""

    act: Callable[..., tuple[jax.Array, Any]]
    memory: Any = ()  # at the start: a vector, or nothing
    time_indexed: bool = False
    steps: int | None = None  # how many it has values for
    # From params, the y - r that it tries to hold; NaN for an output that it leaves be.
    aims_at: Callable[[Any], np.ndarray] | None = None
    # If the law is (u, memory') = -F (y, memory): F from params, each of which fills one entry.
    gain: Callable[[Any], np.ndarray] | None = None
    snapshots: tuple[Any, ...] = ()  # of its user's functions
    # From params, the entries of the memory that play no part, as the integral does when ki is 0.
    idle: Callable[[Any], np.ndarray] | None = None
    linear: bool = False  # in memory, y and r, offsets apart
    bends: bool = False  # whether it has a kink outside its user's functions
    begins: Callable[[Any], Any] | None = None  # from params, the first memory, if they set it
    # Traces a memory to seek equilibria from, if the first would mislead.
    resting: Callable[[], Any] | None = None

    @property
    def near_rest(self) -> Any:
        return self.resting() if self.resting else self.memory

    def first(self, params: Any) -> Any:
        return self.begins(params) if self.begins else self.memory

    def idle_at(self, params: Any) -> np.ndarray:
        return self.idle(params) if self.idle else np.zeros(np.size(self.memory), bool)

    def timeless(self, params: Any, seen: jax.Array, r: jax.Array) -> jax.Array:
        """(u, memory') as one vector, from (y, memory) as one."""
        y, memory = seen[: len(r)], seen[len(r) :] if np.size(self.memory) else ()
        u, following = self.act(params, jnp.int64(0), jnp.zeros(()), memory, y, r)
        return jnp.append(u, jnp.asarray(following))


class Limits(NamedTuple):
    """On what a policy commands."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(limits: Any) -> Limits | None:
        if limits is None:
            return None
        sides = [inputs.array(x, "limits", infinite=True) for x in inputs.limits(limits, "limits")]
        if len({side.size for side in sides} - {1}) > 1:
            raise ValueError(f"limits has {sides[0].size} low ones, but {sides[1].size} high ones.")
        low, high = (side.reshape(-1) if side.size > 1 else side.reshape(()) for side in sides)
        inputs.require_ordered(low, high, "limits")
        return Limits(low, high)

    def require_size(self, nu: int) -> None:
        for side in self:
            inputs.vector(side, "policy.limits", nu, "input", infinite=True)

    def clip(self, u: jax.Array) -> jax.Array:
        return clipped(u, self.low, self.high)

    def __repr__(self) -> str:
        return f"({shown(self.low)}, {shown(self.high)})"


@dataclass(frozen=True)
class Rule:
    """How one array of parameters is tuned. Each field broadcasts against it."""

    fixed: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def following(self, given: np.ndarray, sized: np.ndarray) -> Rule:
        """For an array that was given flat and is needed as a column, or the like."""
        if given.size != sized.size:
            return self
        own = vars(self).values()
        return Rule(*(x.reshape(sized.shape) if x.shape == given.shape else x for x in own))


class Policy:
    """A controller with tunable parameters. It is immutable: each method returns a new policy."""

    _params: Any
    _rules: list[Rule]
    _ports: Ports | None

    def __init__(self, params: Any) -> None:
        free = Rule(np.array(False), np.array(-math.inf), np.array(math.inf))
        rules = [free] * len(jax.tree.leaves(params))
        self.__dict__.update(_params=params, _rules=rules, _ports=None)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A policy is immutable. Make a new one.")

    @property
    def params(self) -> Any:
        """Every parameter, tuned or not."""
        return jax.tree.map(lambda leaf: leaf, self._params)

    @property
    def dt(self) -> float | None:
        """The sample time that it was tuned at, if it was."""
        return self._ports.dt if self._ports else None

    @property
    def ny(self) -> int | None:
        return self._ports.ny if self._ports else None

    @property
    def nu(self) -> int | None:
        return self._ports.nu if self._ports else None

    def fixed(self, *names: str, **masks: Any) -> Self:
        """Leave parameters as they are: wholly if named, or `name=mask` where the mask is True."""
        rules = list(self._rules)
        for name, mask in (dict.fromkeys(_listed(names), True) | masks).items():
            for i, given in self._spread(name, mask, f"The mask for {name}"):
                if not np.isin(given, (0, 1)).all():
                    raise ValueError(
                        f"The mask for {name} must hold True (fixed) or False (tuned)."
                    )
                rules[i] = Rule(given.astype(bool), rules[i].low, rules[i].high)
        return self._but(_rules=rules)

    def free(self, *names: str) -> Self:
        """Tune every entry of these parameters."""
        return self.fixed(**dict.fromkeys(_listed(names), False))

    def bounded(self, **limits: Any) -> Self:
        """Keep parameters within `name=(low, high)`: numbers, arrays, or None for no limit."""
        rules = list(self._rules)
        for name, pair in limits.items():
            label = f"The bound on {name}"
            lows, highs = (self._spread(name, side, label) for side in inputs.limits(pair, label))
            for (i, low), (_, high) in zip(lows, highs, strict=True):
                inputs.require_ordered(low, high, label)
                rules[i] = Rule(rules[i].fixed, low, high)
        return self._but(_rules=rules)

    def on(self, *outputs: int) -> On:
        """The same policy, seeing only the outputs with these numbers, and their references."""
        from robustune.policies.composed import On

        return On(self, outputs)

    def to_system(self, dt: float | None = None) -> Any:
        """A linear policy as python-control's K, where u = -K y. An untuned one needs `dt`.

        Offsets and limits are left out.
        """
        if dt is None and self.dt is None:
            raise ValueError(
                "The policy is not tuned, so it has no time base. Pass dt, or 0 if continuous."
            )
        if dt is not None and self.dt not in (None, dt):
            raise ValueError(f"The policy was tuned at dt={self.dt:g}, not {dt:g}. Leave dt out.")
        shape, kind = self._shape, type(self).__name__
        ports = self._ports or (shape and Ports(inputs.number(dt, "dt"), shape[1], shape[0]))
        if not ports:
            raise TypeError(
                f"This {kind} policy is not a linear system of known size until it is tuned."
            )
        policy, law = self._unlimited().connected(ports, "the system")
        if not law.linear or law.time_indexed:
            raise TypeError(
                f"This {kind} policy is not a linear system that is the same at all times."
            )
        seen, r = np.zeros(ports.ny + np.size(law.memory)), np.zeros(ports.ny)
        slopes = np.asarray(jax.jit(jax.jacfwd(law.timeless, 1))(policy._params, seen, r))
        system = System.controller(slopes, ports.ny).without(law.idle_at(policy._params))
        return extras.require("control", "control").ss(*system, ports.dt)

    def _unlimited(self) -> Self:
        return self._but(limits=None)

    @property
    def _shape(self) -> tuple[int, int] | None:
        """Its numbers of inputs and outputs, if its parameters tell."""
        return None

    def _inputs_for(self, ny: int) -> int | None:
        """How many inputs it sets, given so many outputs."""
        return self._shape[0] if self._shape else None

    def _watched(self, ny: int) -> Sequence[int]:
        """The outputs whose references it follows."""
        return range(ny)

    def connected(self, ports: Ports, plant: str) -> tuple[Self, Law]:
        """Checked against a plant: the policy with its parameters at full size, and its law."""
        if self._ports and not math.isclose(self._ports.dt, ports.dt, rel_tol=1e-9):
            raise ValueError(
                f"The policy was tuned at dt={self._ports.dt:g}, but {plant} has dt={ports.dt:g}. "
                "To use the same numbers at another rate, build a new policy from them."
            )
        if self._ports and self._ports[1:] != ports[1:]:
            raise ValueError(f"The policy was tuned for {self._ports}, but {plant} has {ports}.")
        sized = self._sized(ports, plant)
        leaves = jax.tree.leaves(self._params), jax.tree.leaves(sized._params)
        sized = sized._but(_rules=list(map(Rule.following, sized._rules, *leaves)))
        return sized, sized._law(ports)

    def _sized(self, ports: Ports, plant: str) -> Self:
        return self

    def _holding(self, params: Any, ports: Ports) -> Self:
        """With these parameters, and any that follow from them brought up to date."""
        return self._but(_params=params)

    def _law(self, ports: Ports) -> Law:
        raise NotImplementedError

    def _blocks(self, ports: Ports) -> Blocks | None:
        """The same law, if only some of its parameters act on each step."""
        return None

    def _but(self, **changes: Any) -> Self:
        policy = copy.copy(self)
        policy.__dict__.update(changes)
        return policy

    def _parts(self) -> dict[str, tuple[Any, list[int]]]:
        """Each name's subtree and the numbers of its leaves. `params` names them all."""
        numbers = iter(range(len(self._rules)))
        return self._named(jax.tree.map(lambda _: next(numbers), self._params))

    @staticmethod
    def _named(numbered: Any) -> dict[str, tuple[Any, list[int]]]:
        children = jax.tree.leaves_with_path(numbered, is_leaf=lambda node: node is not numbered)
        named = {
            getattr(path[0], "key", getattr(path[0], "name", 0)): x for path, x in children if path
        }
        parts = {"params": numbered, **{k: x for k, x in named.items() if isinstance(k, str)}}
        return {name: (part, jax.tree.leaves(part)) for name, part in parts.items()}

    def _spread(self, name: str, value: Any, label: str) -> list[tuple[int, np.ndarray]]:
        """One array for each leaf under the name, from one for all or a tree of them."""
        parts, leaves = self._parts(), jax.tree.leaves(self._params)
        if name not in parts:
            raise ValueError(f"The policy has no parameter {name!r}. It has {', '.join(parts)}.")
        part, numbers = parts[name]
        if np.isscalar(value) or isinstance(value, np.ndarray | jax.Array):
            values = [value] * len(numbers)
        else:
            try:
                values = jax.tree.leaves(jax.tree.map(lambda _, x: np.asarray(x), part, value))
            except ValueError as error:
                raise ValueError(f"{label} is not arranged as {name} is: {error}") from None
        arrays = [inputs.array(x, label, infinite=True) for x in values]
        for i, given in zip(numbers, arrays, strict=True):
            shape = leaves[i].shape
            fits = all(a in (1, b) for a, b in zip(given.shape[::-1], shape[::-1], strict=False))
            if shape and (given.ndim > len(shape) or not fits):
                raise ValueError(f"{label} has shape {given.shape}, but {name} has shape {shape}.")
        return list(zip(numbers, arrays, strict=True))


def _listed(names: Sequence[Any]) -> list[Any]:
    """Whether they came one by one, or as a list."""
    return [x for name in names for x in (name if isinstance(name, list | tuple | set) else [name])]


def shown(values: np.ndarray) -> str:
    return np.array2string(values, precision=6, separator=", ", threshold=60).replace("\n", "")
