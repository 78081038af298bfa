"""The input before this one, for costs and limits on its rate of change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from robustune.plants import Plant, sampling
from robustune.policies.policy import Law, Policy, Ports


class Remembering(Policy):
    """Stands where a policy would, and makes `s.memory` the last input."""

    def _law(self, ports: Ports) -> Law:
        return Law(lambda params, k, t, memory, y, r: (memory, memory), np.zeros(ports.nu))


def without_rate_limit(plants: Sequence[Any]) -> tuple[Sequence[Any], np.ndarray | None]:
    """If all limit the commanded input's rate alike: the plants without that, and the most a step.

    The best input often lies on that kink, which the solver can only find as a constraint.
    """
    stripped, changes = [], []
    for plant in plants:
        variants = list(plant._recipe.variants) if isinstance(plant, Plant) else []
        passed = sampling.Delay | sampling.Saturation
        outer = [i for i, variant in enumerate(variants) if not isinstance(variant, passed)]
        limit = variants.pop(outer[-1]) if outer else None
        if not isinstance(limit, sampling.RateLimit):
            return plants, None
        stripped.append(plant._but(variants=tuple(variants)))
        changes.append(limit.rate * plant.dt)
    alike = all(np.array_equal(change, changes[0]) for change in changes)
    return (stripped, changes[0]) if alike else (plants, None)
