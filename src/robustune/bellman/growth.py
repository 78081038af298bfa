"""`grow`: adding features or hidden units by generate and test (§14).

Each candidate is a function of y that would join the policy with no weight, so the cost stays as it
is. Candidates are ranked by how much of the wanted change in u they explain. Tuning tests the best.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from robustune.bellman.search import Search, Trial
from robustune.bellman.stage import Stage, steps_of
from robustune.bellman.visits import surveyor, wanted
from robustune.describing import inputs
from robustune.policies import Features, Network, Policy, Radial
from robustune.policies.features import FUNCTIONS, evaluated
from robustune.policies.policy import shown
from robustune.problem import Problem
from robustune.tuning import tune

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


def grow(
    problem: Problem,
    *,
    additions: int = 5,
    tries: int = 3,
    gain: float = 1e-3,
    max_iterations: int = 50,
    seed: int = 0,
) -> Search:
    """Add terms to a `Features` policy, hidden units to a `Network` or centres to a `Radial`.

    Args:
        additions: The most to add.
        tries: It stops once so many of the best candidates in a row have failed their test.
        gain: The test: after tuning, the cost must have fallen by this share.
        max_iterations: Of each `tune`.
    """
    Stage.of(problem, "grow")
    offered, rng = _KINDS.get(type(problem.policy)), np.random.default_rng(seed)
    if offered is None:
        raise TypeError(
            f"The policy is a {type(problem.policy).__name__}, but grow needs policies.Features, "
            "Network or Radial. For cells, use adaptive_cells."
        )
    if any(np.size(part) > 1 for rule in problem.policy._rules for part in vars(rule).values()):
        raise ValueError(
            "grow changes the parameters' shapes, so a mask or bound must be one number."
        )
    additions, tries = inputs.count(additions, "additions", 0), inputs.count(tries, "tries", 1)
    gain, rules = inputs.number(gain, "gain"), problem.policy._rules
    best = tune(problem, max_iterations=max_iterations, progress=False)
    history = [Trial("tune", best.cost, len(problem.theta), True)]
    for _ in range(additions):
        now = problem.but(policy=best.policy)
        starts, weights = now._objective.starts, now._objective.weights
        sweep = surveyor(Stage.of(now, "grow"), steps_of(now, "grow"), len(starts))
        seen = wanted(
            sweep, sweep(best.policy.params, starts), weights, getattr(best.policy, "limits", None)
        )
        rows = rng.permutation(len(seen.y))[:_MOST_VISITS]
        with np.errstate(all="ignore"):
            offers = offered(best.policy, seen.y[rows], rng)
        for candidate in itertools.islice(
            _ranked(offers, (seen.u - seen.taken)[rows], seen.weight[rows]), tries
        ):
            larger = problem.but(policy=candidate.make()._but(_rules=rules))
            tuned = tune(larger, max_iterations=max_iterations, progress=False)
            kept = tuned.cost < best.cost - gain * abs(best.cost)
            history.append(Trial(candidate.name, tuned.cost, len(larger.theta), kept))
            if kept:
                best = tuned
                break
        else:
            break
    return Search(best, tuple(history))
