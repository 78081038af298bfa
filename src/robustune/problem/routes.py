"""Which way a problem's cost is found, and what each way cannot do."""

from __future__ import annotations

from robustune.problem.noise import Noise
from robustune.problem.quadratic import obstacle
from robustune.problem.scenario import Cases
from robustune.problem.wiring import Wiring


def goes_by_lyapunov(
    wiring: Wiring, steps: int | None, cases: Cases, noise: Noise | None, backend: str
) -> bool:
    """Rollouts serve a linear-quadratic problem only if asked for, or if a long delay makes them quicker."""
    why_not = obstacle(wiring, steps, cases.is_driven)
    if noise and (
        noise.samples or noise.memory is not None or noise.method in ("samples", "sigma-points")
    ):
        why_not = why_not or "its noise needs rollouts"
    if why_not and noise and not noise.is_quiet and not wiring.ports.dt:
        raise ValueError(
            f"plants[0] is continuous (dt=0), so Noise needs a linear-quadratic problem, but "
            f"{why_not}. Use plants[0].sampled(dt) with the controller's dt."
        )
    if why_not or noise:
        return not why_not
    return backend == "auto" and all(
        not wiring.ports.dt or model.state_count <= max(150, 3 * model.core.nx)
        for model in wiring.models
    )


def require_plain_average(discount: float, asks_more: bool) -> None:
    if discount < 1:
        raise ValueError(
            "With process or measurement noise the cost is an average, so leave `discount` out."
        )
    if asks_more:
        raise ValueError(
            "An average under noise goes with requirements, constraints or combine='worst' only if the "
            "problem is linear-quadratic. Give a `duration`."
        )


def require_time_invariant(wiring: Wiring, has_terminal: bool, discount: float) -> None:
    if has_terminal:
        raise ValueError(
            "A terminal cost needs an end. Give a `duration`, or leave `terminal` out."
        )
    if wiring.law.time_indexed:
        raise ValueError("The policy depends on time, so the problem needs a `duration`.")
    if wiring.time_varying and discount == 1:
        raise ValueError(
            f"{wiring.time_varying[0]} depends on time, so there is no telling when it has settled. "
            "Give a `duration` or a `discount`."
        )
