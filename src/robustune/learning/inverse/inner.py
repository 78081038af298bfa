"""The inner level: the optimal policy for a cost, and how it moves with the cost (eq. 111-113)."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from robustune.algebra.feedback import Closed
from robustune.learning.inverse.unknowns import Unknowns
from robustune.policies import Policy
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Law, Ports
from robustune.problem import Problem
from robustune.problem.expectation import Averages
from robustune.problem.wiring import example_step
from robustune.tuning import Result, tune
from robustune.tuning.infinite import holding_offsets


class Values(NamedTuple):
    """With a row for each demonstrated state."""

    V: np.ndarray
    V_p: np.ndarray
    V_r: np.ndarray


class Inner(Protocol):
    def tuned(self, theta: np.ndarray, r: np.ndarray) -> tuple[Result, np.ndarray]:
        """From θ, with the θ that it found."""

    def curvatures(self, theta: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, ...]:
        """V_pp, V_pr, and which entries of θ are free to move."""

    def values(self, theta: np.ndarray, r: np.ndarray) -> Values: ...

    def scaling(self, r: np.ndarray) -> np.ndarray | None:
        """The change in r's free entries that would double the cost, if there is one."""


def inner(problem: Problem, unknowns: Unknowns, valued: dict[str, Any]) -> Inner:
    """`valued` holds the changes to the problem that make it run from the demonstrated states."""
    return (_ByLyapunov if problem._route.quadratics else _BySweeps)(problem, unknowns, valued)


def response(V_pp: np.ndarray, V_pr: np.ndarray, free: np.ndarray) -> np.ndarray:
    """p_r = -V_pp⁻¹ V_pr (eq. 113). A parameter on a bound stays there."""
    p_r, H = np.zeros(V_pr.shape), V_pp[np.ix_(free, free)]
    units = np.sqrt(abs(H.diagonal()) + (H.diagonal() == 0))[:, None]
    p_r[free] = -np.linalg.lstsq(H / units / units.T, V_pr[free] / units, rcond=1e-12)[0] / units
    return p_r


class _ByLyapunov:
    """The cost is linear in r, so its derivative by one entry is the cost with that entry alone."""

    def __init__(self, problem: Problem, unknowns: Unknowns, valued: dict[str, Any]) -> None:
        self.problem, self.unknowns, self.valued = problem, unknowns, valued
        self.units = self._units(problem)

    def _units(self, problem: Problem) -> list[Any]:
        """For r = 0, and then for each of its entries."""
        count = len(self.unknowns.guess)
        return [self._at(problem, r)._route.quadratics for r in np.eye(count + 1, count, -1)]

    def _at(self, problem: Problem, r: np.ndarray, **changes: Any) -> Problem:
        return problem.but(**self.unknowns.costs_at(r), **changes)

    def tuned(self, theta: np.ndarray, r: np.ndarray) -> tuple[Result, np.ndarray]:
        problem = self._at(self.problem, r, policy=self.problem.policy_at(theta))
        result = tune(problem, restarts=0, progress=False)
        return result, Parameters(result.policy).theta

    def curvatures(self, theta: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, ...]:
        zero, *slopes = (unit.evaluate(theta, 1)[1] for unit in self.units)
        V_pp, parameters = (
            self._at(self.problem, r).evaluate(theta, 2).hessian,
            self.problem._parameters,
        )
        assert V_pp is not None
        return V_pp, (slopes - zero).T, (parameters.low < theta) & (theta < parameters.high)

    @functools.cached_property
    def _from_states(self) -> tuple[Problem, list[Any]]:
        return (problem := self.problem.but(**self.valued)), self._units(problem)

    def values(self, theta: np.ndarray, r: np.ndarray) -> Values:
        problem, units = self._from_states
        own, states = self._at(problem, r)._route.quadratics, self.valued["starts"]
        assert own
        [loop] = own.closed(theta)
        z = np.pad(states, ((0, 0), (0, len(loop.P) - states.shape[1])))
        V, zero, *each = (((z @ q.closed(theta)[0].P) * z).sum(axis=1) for q in (own, *units))
        alone = (Closed(dataclasses.replace(loop.regulator, W=np.outer(x, x)), loop.F) for x in z)
        V_p = own.signs * [one.gradient()[own.rows, own.columns] for one in alone]
        return Values(V, V_p, (each - zero).T)

    def scaling(self, r: np.ndarray) -> np.ndarray | None:
        known = self._at(self.problem, r * ~self.unknowns.free)._route.calm.wiring.costs[0].weights
        return None if known and any(map(np.any, known)) else r * self.unknowns.free


class _Carrier(Policy):
    """A policy that carries r after its own parameters, so that the sweeps differentiate by both."""

    policy: Policy

    def __init__(self, policy: Policy, r: np.ndarray) -> None:
        super().__init__({"policy": policy._params, "r": r})
        self.__dict__.update(policy=policy, _rules=[*policy._rules, self._rules[-1]])

    def _law(self, ports: Ports) -> Law:
        def unwrapped(fn: Any) -> Any:
            return fn and (lambda params, *args: fn(params["policy"], *args))

        law = self.policy._law(ports)
        functions = {name: unwrapped(fn) for name, fn in vars(law).items() if callable(fn)}
        return dataclasses.replace(dataclasses.replace(law, **functions), gain=None)


class _BySweeps:
    """One problem in (θ, r), compiled once. Tuning holds r, and its Hessian has V_pp and V_pr."""

    def __init__(self, problem: Problem, unknowns: Unknowns, valued: dict[str, Any]) -> None:
        if any(rule.penalty is not None for rule in problem.constraints):
            raise ValueError("fit_cost takes no constraints. Add the penalty to the cost instead.")
        policy = _Carrier(problem.policy, unknowns.guess)
        self.joint, self.valued = problem.but(policy=policy, **unknowns.reading()), valued
        self.size, self.free = len(problem.theta), unknowns.free

    def _holding(self, theta: np.ndarray, r: np.ndarray) -> Problem:
        problem = self.joint._starting_at(both := np.append(theta, r))
        problem._route.objective = problem._route.objective.holding(
            np.arange(len(both)) >= self.size, both
        )
        problem._route.averages = problem._route.averages and Averages(problem._route.objective)
        return problem

    def tuned(self, theta: np.ndarray, r: np.ndarray) -> tuple[Result, np.ndarray]:
        method = "newton" if self.size <= 256 else "auto"
        result = tune(self._holding(theta, r), method=method, progress=False)
        return result, Parameters(result.policy).theta[: self.size]

    def curvatures(self, theta: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, ...]:
        both, objective, n = (
            np.append(theta, r),
            self._holding(theta, r)._route.objective,
            self.size,
        )
        H = self.joint.evaluate(both, 2).hessian
        assert H is not None
        if self.joint.duration is None and not self.joint._route.averages:
            objective = holding_offsets(objective, both)
        return H[:n, :n], H[:n, n:], ((objective.low < both) & (both < objective.high))[:n]

    @functools.cached_property
    def _from_states(self) -> Problem:
        return self.joint.but(**self.valued)

    def values(self, theta: np.ndarray, r: np.ndarray) -> Values:
        problem, both = self._from_states, np.append(theta, r)
        if problem._route.integrator:
            problem.evaluate(both)  # which finds how fine its steps must be
        objective, _, steps = problem._route.summing(both)
        [V], [slopes] = objective.gradients(both, steps)
        return Values(V if steps else V + np.inf, *np.hsplit(slopes, [self.size]))

    def scaling(self, r: np.ndarray) -> np.ndarray | None:
        """It solves l_r d = l, for the cost l at many random signals."""
        wiring, rng = self.joint._route.calm.wiring, np.random.default_rng(0)
        member, params = wiring.batches[0].first, self.joint.policy.params
        shapes = example_step(member.model.core, wiring.law.memory, None)
        count = 32 + 4 * len(r)
        s = jax.tree.map(lambda x: rng.normal(size=(count, *x.shape)).astype(x.dtype), shapes)

        def charged(r: Any, s: Any) -> Any:
            s = s._replace(params=params | {"r": r})
            both = (
                sum(term(s) for term in member.cost),
                sum(term(s.end) for term in member.terminal),
            )
            return (values := jax.numpy.array(both, float)), values

        slopes, costs = jax.jit(jax.vmap(jax.jacrev(charged, has_aux=True), (None, 0)))(r, s)
        rows = np.column_stack([np.reshape(slopes, (-1, len(r))) * self.free, np.ravel(costs)])
        rows = rows[np.isfinite(rows).all(axis=1)]
        units = np.linalg.norm(rows, axis=0) + 1e-300
        rows = rows / units
        shares = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
        exact = np.linalg.norm(rows[:, :-1] @ shares - rows[:, -1]) < 1e-9
        return np.where(abs(shares) > 1e-8, shares * units[-1] / units[:-1], 0) if exact else None
