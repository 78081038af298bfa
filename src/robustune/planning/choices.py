"""A policy with its own parameters for each step, as the choices v that the solver makes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax import Array

from robustune.policies import Policy
from robustune.policies.blocks import taken
from robustune.policies.policy import Limits
from robustune.problem.wiring import Wiring

_KINDS = "policies.Sequence(u), or policies.Linear(K, u0=...) with a K and u0 for each step"


class Choices:
    """`table` has a row of all the parameters for each step; v is its `columns`.

    A `lone` trajectory can have any input through the policy's offset, so only that is chosen.
    """

    def __init__(self, wiring: Wiring, steps: int, lone: bool, limits: Limits | None) -> None:
        self.parameters, self.ports, self.steps = wiring.parameters, wiring.ports, steps
        self.policy = policy = wiring.parameters.policy
        blocks = policy._blocks(wiring.ports)
        if not blocks or blocks.at_once > 1 or blocks.shape != (wiring.law.steps,):
            raise TypeError(
                f"ddp needs a policy with its own parameters for each step: {_KINDS}. This is "
                f"{policy!r}; use tune for it."
            )
        self.blocks, self.names = blocks, blocks.names
        places, size = self.parameters.places(), len(self.parameters.theta)
        for name in set(places) - set(self.names):
            if (places[name] < size).any():
                raise ValueError(
                    f"policy.{name} is free, but all steps share it. Give it a row for each step, "
                    f"as in {name}=np.zeros(({blocks.count}, {places[name].size})), or use tune."
                )
        self.table = self._flat(policy._params)
        self._owners = np.repeat(self.names, [policy._params[name][0].size for name in self.names])
        self._offset = "u0" if "u0" in places else "u"
        self.is_direct = self.names == ("u",)  # v is the input itself
        places = self._flat(places)
        free = places < size
        if not free.any():
            raise ValueError(
                "Every parameter of the policy is fixed. Use policy.free(name) to tune one."
            )
        low = np.where(free, np.append(self.parameters.low, 0)[places], self.table)
        high = np.where(free, np.append(self.parameters.high, 0)[places], self.table)
        clips = getattr(policy, "limits", None)
        if self.is_direct:
            low, high = _within(*_within(low, high, limits), clips)
        roomy: Any = (np.isneginf(low) & np.isposinf(high)).all(axis=0)
        self.by_offset = lone and not self.is_direct and not clips
        self.by_offset &= self._offset in self.names and roomy[self._owners == self._offset].all()
        self.takes_gains = self.by_offset and roomy[self._owners == "K"].all()
        chosen = self._owners == self._offset if self.by_offset else free.any(axis=0)
        self.columns = np.flatnonzero(chosen | self.is_direct)
        self.has_gains = bool((self._owners[self.columns] != self._offset).any())
        self.bounds = None
        if not roomy[self.columns].all():
            self.bounds = low[:, self.columns], high[:, self.columns]
        self.first = np.clip(self.table, low, high)[:, self.columns]

    @property
    def traits(self) -> Hashable:
        """What a program reads here, apart from the table."""
        shared = (x.tobytes() for name, x in self.policy._params.items() if name not in self.names)
        return self.steps, self.columns.tobytes(), self.has_gains, *shared

    def _flat(self, params: Any) -> np.ndarray:
        return np.hstack(
            [params[name][: self.steps].reshape(self.steps, -1) for name in self.names]
        )

    def steer(self, table: Array, r: Callable[[Array], Array]) -> Any:
        """The input from k, y and v, traced; None if it is v."""

        def steer(k: Array, y: Array, v: Array) -> Array:
            row, params = taken(table, k).at[self.columns].set(v), dict(self.policy._params)
            for name in self.names:
                params[name] = row[self._owners == name].reshape(1, *params[name].shape[1:])
            return self.blocks.act(params, self.blocks.find(k, y - r(k))[1], k, y - r(k))

        return None if self.is_direct else steer

    def policy_with(self, v: np.ndarray, K: Any = None, errors: Any = None) -> Policy:
        """With these choices. Given K, it has that gain and the same inputs where y - r is `errors`."""
        params = dict(self.policy._params)
        if self.is_direct and len(v) == self.blocks.count:
            params["u"] = v
        else:
            table = self.table.copy()
            table[:, self.columns] = v
            for name in self.names:
                params[name] = params[name].copy()
                rows = params[name][: self.steps]
                rows[:] = table[:, self._owners == name].reshape(rows.shape)
        if K is not None:
            y0 = self.policy.y0  # type: ignore[attr-defined]
            offsets = errors - (y0[: self.steps] if y0.ndim == 2 else y0)
            params[self._offset][: self.steps] += np.einsum(
                "kij,kj->ki", K - params["K"][: self.steps], offsets
            )
            params["K"][: self.steps] = K
        for name in self.names:
            params[name].setflags(write=False)
        return self.policy._but(_params=params, _ports=self.ports)


def _within(low: np.ndarray, high: np.ndarray, limits: Limits | None) -> tuple[Any, Any]:
    if limits is None:
        return low, high
    if ((low > limits.high) | (high < limits.low)).any():
        raise ValueError(
            f"The policy has an input that is fixed or bounded outside the limits {limits!r}."
        )
    return np.maximum(low, limits.low), np.minimum(high, limits.high)
