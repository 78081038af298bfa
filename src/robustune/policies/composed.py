"""Policies made of others: on chosen outputs, in cascade, added, or side by side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from robustune.describing import inputs
from robustune.describing.inputs import counted
from robustune.policies.policy import Law, Policy, Ports

Run = Callable[[str, Array, Array], Array]  # one part's u, from its y and r


class Composed(Policy):
    """`params` holds each part's under its name. The parts keep their own masks and bounds."""

    _members: dict[str, Policy]

    def __init__(self, members: dict[str, Policy]) -> None:
        for name, member in members.items():
            if not isinstance(member, Policy):
                raise TypeError(f"{name} is a {type(member).__name__}, but it must be a policy.")
        super().__init__(None)
        self.__dict__.update(vars(self._of(members)))

    def _of(self, members: dict[str, Policy]) -> Self:
        return self._but(
            _members=members,
            _params={name: member._params for name, member in members.items()},
            _rules=[rule for name in sorted(members) for rule in members[name]._rules],
        )

    @property
    def parts(self) -> dict[str, Any]:
        """Each part, with its parameters as they are now."""
        rules = iter(self._rules)
        own = {
            n: list(itertools.islice(rules, len(self._members[n]._rules)))
            for n in sorted(self._members)
        }
        return {
            name: member._but(_params=self._params[name], _rules=own[name])
            for name, member in self._members.items()
        }

    def _unlimited(self) -> Self:
        return self._of({name: part._unlimited() for name, part in self.parts.items()})

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        """What each part is connected to."""
        raise NotImplementedError

    def _joined(self, run: Run, y: Array, r: Array) -> Array:
        raise NotImplementedError

    def _sized(self, ports: Ports, plant: str) -> Self:
        wired = self._wired(ports)
        return self._of(
            {
                name: part.connected(wired[name], f"the place of {name!r} on {plant}")[0]
                for name, part in self.parts.items()
            }
        )

    def _holding(self, params: Any, ports: Ports) -> Self:
        wired = self._wired(ports)
        return self._of(
            {
                name: part._holding(params[name], wired[name])._but(_ports=wired[name])
                for name, part in self.parts.items()
            }
        )

    def _aims(self, aims: dict[str, np.ndarray], ports: Ports) -> np.ndarray:
        """Where the parts aim, from the first to say for each output."""
        rows = np.array(list(aims.values()))
        return rows[np.isnan(rows).argmin(axis=0), np.arange(ports.ny)]

    def _law(self, ports: Ports) -> Law:
        wired = self._wired(ports)
        laws = {name: part._law(wired[name]) for name, part in self.parts.items()}
        sizes = [np.size(law.memory) for law in laws.values()]
        spans = dict(zip(laws, itertools.pairwise(np.cumsum([0, *sizes])), strict=True))

        def act(params: Any, k: Array, t: Array, memory: Any, y: Array, r: Array) -> Any:
            following = {}

            def run(name: str, y: Array, r: Array) -> Array:
                a, b = spans[name]
                u, following[name] = laws[name].act(
                    params[name], k, t, memory[a:b] if a < b else (), y, r
                )
                return u

            u = self._joined(run, y, r)
            kept = [following[name] for name, size in zip(laws, sizes, strict=True) if size]
            return u, jnp.concatenate(kept) if kept else ()

        def aims_at(params: Any) -> np.ndarray:
            aims = {
                name: law.aims_at(params[name]) if law.aims_at else np.full(wired[name].ny, np.nan)
                for name, law in laws.items()
            }
            return self._aims(aims, ports)

        def idle(params: Any) -> np.ndarray:
            return np.concatenate([law.idle_at(params[name]) for name, law in laws.items()])

        def begins(params: Any) -> Array:
            return jnp.concatenate(
                [jnp.asarray(law.first(params[name])) for name, law in laws.items()]
            )

        def resting() -> Array:
            return jnp.concatenate([jnp.asarray(law.near_rest) for law in laws.values()])

        return Law(
            act,
            np.concatenate([np.ravel(law.memory) for law in laws.values()]) if any(sizes) else (),
            time_indexed=any(law.time_indexed for law in laws.values()),
            steps=min((law.steps for law in laws.values() if law.steps), default=None),
            aims_at=aims_at if any(law.aims_at for law in laws.values()) else None,
            snapshots=tuple(s for law in laws.values() for s in law.snapshots),
            idle=idle,
            resting=resting if any(law.resting for law in laws.values()) else None,
            begins=begins if any(law.begins for law in laws.values()) else None,
            linear=all(law.linear for law in laws.values()),
            bends=any(law.bends for law in laws.values()),
        )

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={part!r}" for name, part in self.parts.items())
        return f"{type(self).__name__}({parts})"


class On(Composed):
    """A policy that sees only some outputs, and their references. `policy.on(...)` makes one."""

    outputs: tuple[int, ...]

    def __init__(self, policy: Policy, outputs: Sequence[int]) -> None:
        super().__init__({"policy": policy})
        chosen = tuple(inputs.count(i, "An output's number", 0) for i in np.ravel(outputs).tolist())
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(
                f"The outputs are {chosen}, but there must be one or more, all different."
            )
        self.__dict__["outputs"] = chosen

    policy = property(lambda self: self.parts["policy"])

    def __getattr__(self, name: str) -> Any:
        """The policy's own parameters, such as `kp`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.policy, name)

    def _parts(self) -> dict[str, tuple[Any, list[int]]]:
        return self.policy._parts()

    def _watched(self, ny: int) -> Sequence[int]:
        if max(self.outputs) >= ny:
            raise ValueError(
                f"The policy is on output {max(self.outputs)}, but there {'is' if ny == 1 else 'are'} "
                f"{counted(ny, 'output')}, numbered from 0."
            )
        return [self.outputs[i] for i in self.policy._watched(len(self.outputs))]

    def _inputs_for(self, ny: int) -> int | None:
        return self.policy._inputs_for(len(self.outputs))

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        self._watched(ports.ny)
        return {"policy": ports._replace(ny=len(self.outputs))}

    def _joined(self, run: Run, y: Array, r: Array) -> Array:
        return run("policy", *(jnp.stack([v[i] for i in self.outputs]) for v in (y, r)))

    def _aims(self, aims: dict[str, np.ndarray], ports: Ports) -> np.ndarray:
        aim = np.full(ports.ny, np.nan)
        aim[list(self.outputs)] = aims["policy"]
        return aim

    def __repr__(self) -> str:
        return f"{self.policy!r}.on({', '.join(map(str, self.outputs))})"


class Cascade(Composed):
    """What `outer` commands is the reference for the outputs that `inner` is on.

    For position over speed: `Cascade(PID(...).on(0), PID(...).on(1))`.
    """

    def __init__(self, outer: Policy, inner: Policy) -> None:
        super().__init__({"outer": outer, "inner": inner})

    outer = property(lambda self: self.parts["outer"])
    inner = property(lambda self: self.parts["inner"])

    def _watched(self, ny: int) -> Sequence[int]:
        return self.outer._watched(ny)

    def _inputs_for(self, ny: int) -> int | None:
        return self.inner._inputs_for(ny)

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        return {"outer": ports._replace(nu=len(self.inner._watched(ports.ny))), "inner": ports}

    def _joined(self, run: Run, y: Array, r: Array) -> Array:
        placing = np.eye(len(y))[:, list(self.inner._watched(len(y)))]
        return run("inner", y, jnp.dot(placing, run("outer", y, r)))

    def _aims(self, aims: dict[str, np.ndarray], ports: Ports) -> np.ndarray:
        return aims["outer"]


class Sum(Composed):
    """The inputs of named policies, added: `Sum(feedback=PID(...), feedforward=Function(...))`."""

    def __init__(self, **parts: Policy) -> None:
        super().__init__(_several(parts, "Sum"))

    def _watched(self, ny: int) -> Sequence[int]:
        return list(dict.fromkeys(i for part in self._members.values() for i in part._watched(ny)))

    def _inputs_for(self, ny: int) -> int | None:
        return next(filter(None, (part._inputs_for(ny) for part in self._members.values())), None)

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        return dict.fromkeys(self._members, ports)

    def _joined(self, run: Run, y: Array, r: Array) -> Array:
        first, *rest = (run(name, y, r) for name in self._members)
        return sum(rest, first)


class Stack(Sum):
    """Named policies side by side. In the order given, each sets the next of the plant's inputs."""

    def __init__(self, **parts: Policy) -> None:
        Composed.__init__(self, _several(parts, "Stack"))

    def _inputs_for(self, ny: int) -> int | None:
        counts = [part._inputs_for(ny) for part in self._members.values()]
        return None if None in counts else sum(filter(None, counts))

    def _wired(self, ports: Ports) -> dict[str, Ports]:
        counts = {name: part._inputs_for(ports.ny) for name, part in self._members.items()}
        left, open_ = (
            ports.nu - sum(filter(None, counts.values())),
            list(counts.values()).count(None),
        )
        if left < open_ or (left and not open_) or 1 < open_ < left:
            said = ", ".join(f"{name} sets {count or 'some'}" for name, count in counts.items())
            raise ValueError(
                f"The plant has {counted(ports.nu, 'input')}, but in the stack {said}. Put each part "
                "on its own outputs, as in PID(...).on(0)."
            )
        return {name: ports._replace(nu=count or left // open_) for name, count in counts.items()}

    def _joined(self, run: Run, y: Array, r: Array) -> Array:
        return jnp.concatenate([run(name, y, r) for name in self._members])


def _several(parts: dict[str, Policy], kind: str) -> dict[str, Policy]:
    if not parts:
        raise ValueError(f"{kind} needs named policies, as in {kind}(first=..., second=...).")
    return parts
