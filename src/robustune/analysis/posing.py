"""What the analyses take: a policy or a result that has one, on one plant or on a problem's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike

from robustune.plants import Plant
from robustune.policies import Policy
from robustune.problem import Problem
from robustune.problem.scenario import Scenario, starts_of
from robustune.problem.wiring import Wiring


class Designed(Protocol):
    """What `tune`, `lqr`, `ddp` and the like return."""

    @property
    def policy(self) -> Any: ...


PolicyLike = Policy | Designed


def policy_of(given: Any) -> Any:
    """A result's policy. Anything else comes back as it is, for the caller to check."""
    inner = getattr(given, "policy", None)
    return inner if isinstance(inner, Policy) and not isinstance(given, Policy) else given


def wired(plant: Plant, policy: Any, state: Any, backend: str, **options: Any) -> Wiring:
    """One loop. A nominal `state`, if there is one, is checked against the plant."""
    size = None if state is None else state.size
    return Wiring({"plant": plant}, policy_of(policy), size, backend, **options)


def one_run(start: ArrayLike | None, scenario: Scenario | None) -> tuple[dict[str, Scenario], Any]:
    """The scenario by its name in errors, and its start as a row or None."""
    if (start is None) == (scenario is None):
        raise TypeError("Give either start=x0 or scenario=Scenario(start=...), and not both.")
    scenarios = {"scenario": Scenario(start=start) if scenario is None else scenario}
    return scenarios, starts_of(scenarios)


def posed(
    problem: Problem, policy: Any = None, plants: Plant | Iterable[Plant] | None = None
) -> Problem:
    """The problem with this policy, on these plants."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"The first argument must be a Problem, but it is a {type(problem).__name__}."
        )
    changes = {} if policy is None else {"policy": policy_of(policy)}
    if plants is not None:
        others = tuple(plants) if isinstance(plants, Iterable) else (plants,)
        changes |= {"plants": others, "weights": None}
        changes |= {
            k: _carried(getattr(problem, k), others) for k in ("requirements", "constraints")
        }
        if has_own_costs(problem):
            changes |= {"cost": None, "terminal": None, "noise": None}
    return problem.but(**changes) if changes else problem


def has_own_costs(problem: Problem) -> bool:
    """Whether its costs are given plant by plant."""
    return any(isinstance(problem._given[k], list | tuple) for k in ("cost", "terminal"))


def _carried(requirements: Sequence[Any], plants: Sequence[Plant]) -> list[Any]:
    known = {*plants, *(getattr(plant, "name", None) for plant in plants)}
    kept = ((own, own.plants and [x for x in own.plants if x in known]) for own in requirements)
    return [own._on(chosen) for own, chosen in kept if chosen != []]
