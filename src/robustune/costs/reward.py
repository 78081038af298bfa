"""A Gymnasium environment's own reward, as a cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jax import Array

from robustune.costs.cost import Cost, End, Step, Terms
from robustune.describing.leaves import pytree, static


class Rewarded(Step):
    reward: Any


@dataclass(frozen=True)
class Reward(Cost):
    """Minus the reward that the environment gives for the step."""

    def terms(self, s: Step | End, name: str, plant: str) -> Terms:
        if isinstance(s, End):
            raise ValueError(f"{name} is a Reward, which belongs to a step. Give it as `cost`.")
        return Terms((_Negated(name),))


@pytree
class _Negated:
    name: str = static()

    def __call__(self, s: Step) -> Array:
        if not isinstance(s, Rewarded):
            raise ValueError(
                f"{self.name} holds a Reward, but only a plant from plants.from_gymnasium gives one, "
                "and only to the functions in `learning`. Write the cost as a function of s."
            )
        return -s.reward
