"""The methods by name, and which one suits a problem."""

from __future__ import annotations

from robustune.problem.objective import Objective
from robustune.tuning import blocks, methods

MOST_FOR_NEWTON = 128  # parameters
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
    if not isinstance(name, str) or name not in _METHODS:
        raise ValueError(f"method is {name!r}, but it must be 'auto' or one of {list(_METHODS)}.")
    if name.startswith("block") and not objective.blockwise:
        raise ValueError(
            f"method is {name!r}, which needs a collection of local policies, such as Timed, Grid "
            "or Sequence. It must be the whole policy, with no tuned parameter that its pieces "
            "share; no cost may read s.params; and no plant may hold a while_loop. Use 'auto'."
        )
    return name, _METHODS[name]


def _suited(objective: Objective) -> str:
    own = objective.blockwise
    if own and own.is_tiled and own.is_cheap:  # bolder steps leave the policy rough
        return "block-newton"
    if objective.size <= (256 if own and own.overlaps else MOST_FOR_NEWTON):
        return "newton"
    if own and own.is_cheap and not own.overlaps:
        return "block-newton-cg"
    return "quasi-newton" if objective.size <= 5000 else "newton-cg"
