"""What a saved file holds for each kind of policy, and how the policy is made again.

To add a kind, add a row here, a case to tests/output/test_saving.py and a row to the manual.
Names that files already use never change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from robustune import policies
from robustune.output.documents import Field
from robustune.policies import Policy
from robustune.policies.observers import Estimator


@dataclass(frozen=True)
class Kind:
    """`make(contents, **options)` calls the constructor, which checks what the file says.

    The contents are the policy's `params`, or else the `members` that hold them: a dictionary of
    named parts, or a list. Each option is an attribute, given with the function that reads it.
    """

    cls: type[Policy]
    make: Callable[..., Policy]
    options: Mapping[str, Callable[[Field], Any]] = field(default_factory=dict)
    members: Callable[[Any], dict[str, Policy] | list[Policy]] | None = None
    # Parameters that the constructor wants positive, but that tuning may not keep so.
    positive: tuple[str, ...] = ()
    needs: str | None = None  # what `load` must be given as `law`: a "function" or a "plant"


def _by_name(cls: Any, members: Any = None, **options: Callable[[Field], Any]) -> Kind:
    """A kind whose constructor takes each parameter or part by its name."""
    return Kind(cls, lambda contents, **given: cls(**contents, **given), options, members)


def _optional(read: Callable[[Field], Any]) -> Callable[[Field], Any]:
    return lambda given: None if given.value is None else read(given)


def _limits(given: Field) -> tuple[np.ndarray, ...]:
    return tuple(side.bounds() for side in given.items(2))


def _parts(policy: Any) -> dict[str, Policy]:
    return policy.parts


def _network(params: Any) -> Policy:
    weights = params["weights"]
    return policies.Network([weights[0].shape[1], *map(len, weights)])


def _lines(given: Field) -> list[np.ndarray | None]:
    return list(map(_optional(Field.numbers), given.items()))


def _terms(given: Field) -> list[tuple[Any, ...]]:
    rows = (term.items() for term in given.items())
    return [(*(x.text() for x in row[:1]), *(x.count() for x in row[1:])) for row in rows]


def _local(cls: Any, **options: Callable[[Field], Any]) -> Kind:
    return _by_name(cls, **options, limits=_optional(_limits))


def _estimating(cls: Any, **stand_ins: Any) -> Kind:
    def make(members: dict[str, Any]) -> Policy:
        made, saved = (
            cls(members["estimator"].model, members["policy"], **stand_ins),
            members["estimator"],
        )
        if set(saved.params) != set(made.params["estimator"]) or len(members) != 2:
            raise ValueError(f"its estimator has {list(saved.params)}")
        return made._of(members)

    return Kind(cls, make, {}, _parts)


KINDS = {
    "Linear": _by_name(policies.Linear),
    "LowRank": _by_name(policies.LowRank),
    "Sequence": _by_name(policies.Sequence),
    "StateSpace": _by_name(policies.StateSpace),
    "PID": replace(
        _by_name(policies.PID, limits=_optional(_limits), anti_windup=_optional(Field.text)),
        positive=("tf",),
    ),
    "RST": _by_name(policies.RST, integral=Field.flag, limits=_optional(_limits)),
    "TransferFunction": _by_name(policies.TransferFunction, integral=Field.flag),
    "Network": Kind(policies.Network, _network),
    "Function": Kind(
        policies.Function, lambda params, law: policies.Function(law, params), needs="function"
    ),
    "Dynamic": Kind(
        policies.Dynamic,
        lambda params, law: policies.Dynamic(law, params["law"], initial=params["initial"]),
        needs="function",
    ),
    "Recurrent": Kind(
        policies.Recurrent,
        lambda p: policies.Recurrent([*p["law"]["U"].shape[::-1], len(p["law"]["V"])]),
    ),
    "Estimator": Kind(Estimator, lambda params, law: Estimator(law, params), needs="plant"),
    "Observer": _estimating(policies.Observer),
    "KalmanFilter": _estimating(policies.KalmanFilter, process=1, measurement=1),
    "Timed": _local(policies.Timed, y0=Field.numbers, hold=Field.count, blend=Field.flag),
    "Cells": _local(policies.Cells, edges=_lines, periodic=Field.counts),
    "Grid": _local(policies.Grid, points=_lines, periodic=Field.counts),
    "Nearest": _local(
        policies.Nearest, centres=Field.numbers, metric=Field.numbers, periods=Field.numbers
    ),
    "Radial": _local(policies.Radial, normalised=Field.flag, periods=Field.numbers),
    "Features": _local(policies.Features, terms=_terms, y0=Field.numbers),
    "Tree": _local(
        policies.Tree, **dict.fromkeys(("cuts", "branches", "origin", "periods"), Field.numbers)
    ),
    "Schedule": Kind(
        policies.Schedule,
        policies.Schedule,
        {
            "points": Field.numbers,
            "output": _optional(Field.count),
            "reference": _optional(Field.count),
        },
        lambda policy: policy.policies,
    ),
    "On": Kind(
        policies.On,
        lambda members, outputs: policies.On(*members, outputs=outputs),  # type: ignore[misc]
        {"outputs": Field.counts},
        lambda policy: [policy.policy],
    ),
    "Cascade": _by_name(policies.Cascade, _parts),
    "Sum": _by_name(policies.Sum, _parts),
    "Stack": _by_name(policies.Stack, _parts),
}
