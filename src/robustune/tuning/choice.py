"""The methods by name, and which one suits a problem."""

from __future__ import annotations

from robustune.problem.objective import Objective
from robustune.tuning import blocks, methods

_METHODS: dict[str, type[methods.Method]] = {
    "newton": methods.Newton,
    "quasi-newton": methods.QuasiNewton,
    "newton-cg": methods.NewtonCG,
    "block-newton": blocks.BlockNewton,
    "block-newton-cg": blocks.BlockNewtonCG,
    "gradient-descent": methods.GradientDescent,
}


def chosen(name: str, objective: Objective) -> tuple[str, type[methods.Method]]:
    name = _suited(objective) if name == "auto" else name
    if name not in _METHODS:
        raise ValueError(f"method is {name!r}, but it must be 'auto' or one of {list(_METHODS)}.")
    if name.startswith("block") and not objective.layout:
        raise ValueError(
            f"method is {name!r}, which needs a collection of local policies, such as Timed, Grid "
            "or Sequence. It must be the whole policy, with no tuned parameter that its pieces "
            "share; no cost may read s.params; and no plant may hold a while_loop. Use 'auto'."
        )
    return name, _METHODS[name]


def _suited(objective: Objective) -> str:
    if objective.is_tiled and objective.blocks_are_cheap:  # bolder steps leave the policy rough
        return "block-newton"
    overlapping = objective.layout and objective.layout.at_once == objective.layout.count
    if objective.size <= (256 if overlapping else 128):
        return "newton"
    if objective.blocks_are_cheap and not overlapping:
        return "block-newton-cg"
    return "quasi-newton" if objective.size <= 5000 else "newton-cg"
