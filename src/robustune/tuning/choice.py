"""The methods by name, and which one suits a problem."""

from __future__ import annotations

from robustune.problem.objective import Objective
from robustune.tuning import methods

_METHODS: dict[str, type[methods.Method]] = {
    "newton": methods.Newton,
    "quasi-newton": methods.QuasiNewton,
    "newton-cg": methods.NewtonCG,
    "gradient-descent": methods.GradientDescent,
}


def chosen(name: str, objective: Objective) -> tuple[str, type[methods.Method]]:
    name = _by_size(objective.size) if name == "auto" else name
    if name not in _METHODS:
        raise ValueError(f"method is {name!r}, but it must be 'auto' or one of {list(_METHODS)}.")
    return name, _METHODS[name]


def _by_size(parameters: int) -> str:
    if parameters <= 128:
        return "newton"
    return "quasi-newton" if parameters <= 5000 else "newton-cg"
