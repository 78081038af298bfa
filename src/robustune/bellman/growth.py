"""`grow`: adding features or hidden units by generate and test (§14).

Each candidate is a function of y that would join the policy with no weight, so the cost stays as it
is. Candidates are ranked by how much of the wanted change in u they explain. Tuning tests the best.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from robustune.bellman.search import Search, Searcher
from robustune.bellman.stage import Stage, steps_of
from robustune.bellman.visits import surveyor, wanted
from robustune.describing import inputs
from robustune.describing.files import Place
from robustune.policies import Features, Network, Policy, Radial
from robustune.policies.features import FUNCTIONS, evaluated
from robustune.policies.policy import shown
from robustune.problem import Problem

_DRAWN = 200
_MOST_VISITS = 4000


class Candidate(NamedTuple):
    name: str
    values: np.ndarray  # at each visit
    make: Callable[[], Policy]


Offers = tuple[np.ndarray, list[Candidate]]  # with the policy's present units at each visit


def _terms(policy: Features, y: np.ndarray, rng: np.random.Generator) -> Offers:
    """Every function of one feature, and every product of two. A function may come with its product."""
    values = policy._features(y, np)
    count = len(values)
    singles = [(name, i) for name in FUNCTIONS for i in range(count)]
    ways: list[list[Any]] = [[term] for term in singles]
    ways += [[("*", *pair)] for pair in itertools.combinations_with_replacement(range(count), 2)]
    ways += [
        [(name, i), ("*", count, j)]
        for name, i in singles
        for j in range(y.shape[1])
        if i < y.shape[1]
    ]

    def candidate(terms: list[Any]) -> Candidate:
        K, own = np.pad(policy.K, ((0, 0), (0, len(terms)))), list(values)
        new = Features(K, [*policy.terms, *terms], u0=policy.u0, y0=policy.y0, limits=policy.limits)
        for term in terms:
            own.append(evaluated(term, own, np))
        return Candidate(new.names[-1], own[-1], lambda: new)

    return np.array(values), [candidate(terms) for terms in ways]


def _hidden_units(policy: Network, y: np.ndarray, rng: np.random.Generator) -> Offers:
    """In the last hidden layer, each turning at one of the visits."""
    weights, biases = policy.params["weights"], policy.params["biases"]
    if len(weights) < 2:
        raise ValueError("The network has no hidden layer to grow. Give it one, as in (4, 1, 1).")
    layers = [y]
    for W, b in zip(weights[:-1], biases, strict=False):
        layers.append(np.tanh(layers[-1] @ W.T + b))
    below, spread = layers[-2], layers[-2].std(axis=0)

    def candidate() -> Candidate:
        w = rng.normal(size=len(spread)) * rng.uniform(0.2, 2) / np.where(spread > 1e-9, spread, 1)
        b = -w @ below[rng.integers(len(y))]
        params = {
            "weights": [
                *weights[:-2],
                np.vstack([weights[-2], w]),
                np.pad(weights[-1], ((0, 0), (0, 1))),
            ],
            "biases": [*biases[:-2], np.append(biases[-2], b), biases[-1]],
        }
        return Candidate(
            "a hidden unit", np.tanh(below @ w + b), lambda: policy._but(_params=params)
        )

    return layers[-1].T, [candidate() for _ in range(_DRAWN)]


def _centres(policy: Radial, y: np.ndarray, rng: np.random.Generator) -> Offers:
    """At the visits. In a normalised blend, the new piece begins as what the others give there."""

    def apart(centres: np.ndarray) -> np.ndarray:
        gaps, periods = y - centres[:, None], policy.periods
        return gaps - periods * np.round(gaps / np.where(periods, periods, np.inf))

    gaps = apart(policy.centres)
    powers = -0.5 * ((gaps / policy.widths[:, None]) ** 2).sum(axis=2)
    total = np.logaddexp.reduce(powers) if policy.normalised else 0
    shares = np.exp(powers - total)

    def candidate(i: int) -> Candidate:
        width = policy.widths[powers[:, i].argmax()] * 2 ** rng.uniform(-2, 0.5)
        power = -0.5 * ((apart(y[i : i + 1])[0] / width) ** 2).sum(axis=1)
        own = policy.normalised * shares[:, i]
        u, K = own @ policy.u, None
        if policy.K is not None:
            u = u - np.einsum("j,jab,jb", own, policy.K, gaps[:, i])
            K = np.concatenate([policy.K, np.tensordot(own, policy.K, 1)[None]])

        def make() -> Policy:
            centres, widths = np.vstack([policy.centres, y[i]]), np.vstack([policy.widths, width])
            more = {name: getattr(policy, name) for name in ("normalised", "periods", "limits")}
            return Radial(centres, widths, np.vstack([policy.u, u]), K, **more)

        values = np.exp(power - (np.logaddexp(total, power) if policy.normalised else 0))
        return Candidate(f"a centre at {shown(y[i])}", values, make)

    return shares, [candidate(i) for i in rng.integers(len(y), size=_DRAWN)]


_KINDS: dict[type, Callable[[Any, np.ndarray, np.random.Generator], Offers]] = {
    Features: _terms,
    Network: _hidden_units,
    Radial: _centres,
}


def _ranked(offers: Offers, change: np.ndarray, weight: np.ndarray) -> Iterator[Candidate]:
    """Best first, counting only what the present units and the candidates before it cannot do."""
    root, (present, candidates) = np.sqrt(weight), offers
    values = (
        np.nan_to_num([candidate.values for candidate in candidates], posinf=0, neginf=0) * root
    )
    sizes, basis = (
        (values**2).sum(axis=1),
        np.linalg.qr((np.vstack([present, 0 * root + 1]) * root).T)[0],
    )
    while True:
        values -= (values @ basis) @ basis.T
        new = (values**2).sum(axis=1)
        gains = ((values @ (change * root[:, None])) ** 2).sum(axis=1) / (
            new + 1e-6 * sizes + 1e-300
        )
        if not (gains := gains * (new > 1e-10 * sizes)).any():
            return
        yield candidates[best := gains.argmax()]
        basis = values[best, :, None] / np.sqrt(new[best])


def _candidates(problem: Problem, rng: np.random.Generator) -> Iterator[Candidate]:
    """Best first, for the problem's policy."""
    policy, starts, weights = (
        problem.policy,
        problem._route.objective.starts,
        problem._route.objective.weights,
    )
    sweep = surveyor(Stage.of(problem, "grow"), steps_of(problem, "grow"), len(starts))
    seen = wanted(sweep, sweep(policy.params, starts), weights, getattr(policy, "limits", None))
    rows = rng.permutation(len(seen.y))[:_MOST_VISITS]
    with np.errstate(all="ignore"):
        offers = _KINDS[type(policy)](policy, seen.y[rows], rng)
    return _ranked(offers, (seen.u - seen.taken)[rows], seen.weight[rows])


def grow(
    problem: Problem,
    *,
    tolerance: float = 1e-3,
    max_additions: int = 5,
    max_failures: int = 3,
    max_iterations: int = 50,
    seed: int = 0,
    progress: bool = True,
    checkpoint: Place | None = None,
) -> Search:
    """Add terms to a `Features` policy, hidden units to a `Network` or centres to a `Radial`.

    Args:
        tolerance: An addition stays if, after tuning, the cost has fallen by more than this share.
        max_additions: The most that stay.
        max_failures: It stops once so many of the best candidates in a row have not stayed.
        max_iterations: Of each `tune`.
        seed: Of the random units.
        progress: Whether a run longer than a second shows its progress, in a terminal.
        checkpoint: A file that holds each finished tuning. If it exists, those are not done again.

    Ctrl-C ends the search and returns the best policy so far.
    """
    Stage.of(problem, "grow")
    if type(problem.policy) not in _KINDS:
        raise TypeError(
            f"The policy is a {type(problem.policy).__name__}, but grow needs policies.Features, "
            "Network or Radial. For cells, use adaptive_cells."
        )
    if any(np.size(part) > 1 for rule in problem.policy._rules for part in vars(rule).values()):
        raise ValueError(
            "grow changes the parameters' shapes, so a mask or bound must be one number."
        )
    additions = inputs.count(max_additions, "max_additions", 0)
    tries, rules = inputs.count(max_failures, "max_failures", 1), problem.policy._rules
    tolerance = inputs.number(tolerance, "tolerance")
    reason = "stopped: the limit on additions was reached"
    with Searcher("grow", max_iterations, seed, progress, checkpoint, problem=problem) as search:
        search.attempt("the start", problem)
        for i in range(additions):
            assert search.best
            candidates = _candidates(problem.but(policy=search.best.policy), search.random(i))
            for candidate in itertools.islice(candidates, tries):
                larger = problem.but(policy=candidate.make()._but(_rules=rules))
                if search.attempt(candidate.name, larger, tolerance):
                    break
            else:
                reason = "finished: no further addition pays"
                break
    return search.result(reason)
