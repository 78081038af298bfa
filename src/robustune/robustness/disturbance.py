"""A bounded disturbance policy, tuned to raise a problem's cost (§18)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from robustune import sweeps
from robustune.analysis.posing import PolicyLike, posed
from robustune.describing import inputs
from robustune.describing.leaves import pytree, static
from robustune.plants import Plant
from robustune.plants.models import ByIdentity, Model, State, Wrapper
from robustune.policies import Policy, Sequence
from robustune.policies.parameters import Parameters
from robustune.policies.policy import Law, Ports
from robustune.problem import Problem, Scenario
from robustune.problem.batch import Trajectory
from robustune.problem.loop import ClosedLoop
from robustune.problem.scenario import require_disturbed
from robustune.problem.wiring import require_sampled
from robustune.tuning.progress import Progress


@dataclass(frozen=True, eq=False)
class Opponent:
    """The worst that a local search found, which is no proof that nothing is worse."""

    policy: Policy  #: from the nominal state to the disturbance, before it is bounded
    cost: float  #: the problem's, under this opponent
    unopposed: float  #: and without it
    #: The problem's own, with a feedback opponent in the plants, or a sequence in the scenarios.
    plants: tuple[Plant, ...]
    scenarios: tuple[Scenario, ...]

    def __repr__(self) -> str:
        kind = type(self.policy).__name__
        return f"Opponent({kind}, raising the cost from {self.unopposed:.6g} to {self.cost:.6g})"


def worst_disturbance(
    problem: Problem,
    policy: PolicyLike | None = None,
    *,
    bound: ArrayLike,
    opponent: Policy | None = None,
    effort: float = 0,
    restarts: int = 4,
    seed: int = 0,
    progress: bool = True,
) -> Opponent:
    """Tune a disturbance to maximise the problem's cost less `effort` times its own sum of squares.

    It adds to each scenario's own, and each entry stays within ±`bound`. By default it is a free
    sequence. An `opponent` such as `policies.Linear` feeds the nominal state back instead, through
    `bound * tanh(a / bound)`. The search begins from that, and from `restarts` random ones.
    `progress` is as in `tune`.
    """
    problem = posed(problem, policy)
    contest = Contest(problem, bound, opponent, effort, restarts)
    with Progress(progress) as line:
        return contest.outcome(problem.theta, contest.best(problem.theta, [], seed, line.show))


@pytree
class Opposed(Wrapper):
    """A model with an opponent built in. `push(t, x)` adds to its disturbance."""

    push: Any = static()
    rests: bool = static()  # whether stability is judged without it, as under any disturbance

    def near_rest(self, unsaturated: Array) -> Model:
        return self.inner.near_rest(unsaturated) if self.rests else super().near_rest(unsaturated)

    def step(self, k: Array, t: Array, z: State, u: Array, w: Array) -> State:
        return self.inner.step(k, t, z, u, w + self.push(t, self.nominal(z)))

    def observe(self, t: Array, z: State, w: Array) -> Array:
        return self.inner.observe(t, z, w + self.push(t, self.nominal(z)))


@dataclass(frozen=True)
class _Opposition:
    """A plant's variant."""

    push: ByIdentity = field(repr=False)
    rests: bool = field(repr=False)

    def around(self, model: Model, dt: float) -> Model:
        return Opposed(model, self.push, self.rests)


@dataclass(frozen=True)
class _Contested:
    """The closed loop as the opponent sees it. Its outputs are the cost and the opponent's effort."""

    loop: ClosedLoop
    push: Any

    def start(self) -> Any:
        return self.loop.start()

    def act(self, k: Array, z: Any) -> Array:
        return self.push(k, self.loop.time(k), self.loop.x(z))

    def advance(self, k: Array, z: Any, w: Array) -> Any:
        loop = disturbed(self.loop, k, w)
        return loop.advance(k, z, loop.act(k, z))

    def outputs(self, k: Array, z: Any, w: Array, following: Any) -> Array:
        loop = disturbed(self.loop, k, w)
        return jnp.stack([loop.outputs(k, z, loop.act(k, z), following), w @ w])

    def finish(self, k: Array, z: Any) -> Array:
        return jnp.stack([disturbed(self.loop, k, self.act(k, z)).finish(k, z), 0])


def disturbed(loop: ClosedLoop, k: Array, w: Array) -> ClosedLoop:
    """For step k alone, with more disturbance."""
    return replace(loop, case=loop.case._replace(w=(loop.w(k) + w)[None]))


@dataclass(frozen=True)
class _Push:
    """The opponent's law, held within its bound."""

    law: Law
    bound: np.ndarray
    is_sequence: bool

    def __call__(self, params: Any, k: Any, t: Array, x: Array) -> Array:
        a = self.law.act(params, k, t, (), x, jnp.zeros_like(x))[0]
        if self.is_sequence:
            return jnp.where(abs(a) > self.bound, jnp.sign(a) * self.bound, a)
        return self.bound * jnp.tanh(a / np.where(self.bound > 0, self.bound, 1))


class Contest:
    """The problem's cost as a function of the controller's parameters θ and the opponent's, p."""

    def __init__(
        self, problem: Problem, bound: Any, opponent: Policy | None, effort: float, restarts: int
    ) -> None:
        if not problem.has_cost or not problem._route.steps or problem._given["noise"]:
            raise ValueError(
                "An opponent raises the cost of runs of a given length, so the problem needs a `cost` "
                "and a `duration`, and no `noise`."
            )
        require_sampled({"plants[0]": problem.plants[0]})
        self.problem, self.effort = problem, inputs.number(effort, "effort")
        self.restarts = inputs.count(restarts, "restarts", 0)
        self.steps, wiring = problem._route.steps, problem._route.objective.wiring
        cores = {name: m.core for name, m in zip(wiring.names, wiring.models, strict=True)}
        require_disturbable(cores)
        core = wiring.models[0].core
        self.bound = half_widths(bound, "bound", core.nw, "disturbance")
        if opponent is None:
            opponent = Sequence(np.zeros((self.steps, core.nw)))
        if not isinstance(opponent, Policy):
            raise TypeError(
                f"opponent is {opponent!r}, but it must be a policy, such as policies.Linear."
            )
        self._ports = Ports(wiring.ports.dt, core.nominal_size, core.nw)
        opponent, law = opponent.connected(self._ports, "the opponent's side of the loop")
        self.is_sequence = isinstance(opponent, Sequence)
        if self.is_sequence:
            opponent = opponent.bounded(params=(-self.bound, self.bound))
        _check(law, self.is_sequence, self.steps)
        self._parameters = Parameters(opponent)
        if not len(self._parameters.theta):
            raise ValueError(
                "Every parameter of the opponent is fixed. Use free(name) to tune one."
            )
        self._push = _Push(law, self.bound, self.is_sequence)
        leading = problem.theta, self._parameters.theta, self.steps, 1.0
        cases = problem._route.objective.cases
        self._calls = [(b.places, b.bind(self._program, leading, cases)) for b in wiring.batches]

    def _program(
        self, own: Trajectory, theta: Array, p: Array, steps: Array, on: Array, _: None
    ) -> Any:
        def build(pieces: Any) -> _Contested:
            params = self._parameters.assembled(pieces, self._parameters.frozen)
            return _Contested(own.at(theta), lambda *args: on * self._push(params, *args))

        discount = self.problem._route.objective.discount
        horizon = sweeps.Horizon(steps, jnp.float64(discount) if discount < 1 else None)
        args = build, self._parameters.pieces(p), horizon, jnp.array([1, -self.effort])
        totals, slopes = swept(own, *args)
        return totals, jnp.concatenate([slope.ravel() for slope in slopes])

    def at(
        self, theta: np.ndarray, p: np.ndarray, on: float = 1.0
    ) -> tuple[float, float, np.ndarray]:
        """The cost, what the opponent maximises, and the gradient of that."""
        weights = self.problem._route.objective.weights
        totals, slopes = np.empty((*weights.shape, 2)), np.empty((*weights.shape, len(p)))
        for places, call in self._calls:
            totals[places], slopes[places] = call(theta, p, self.steps, on, steps=self.steps)
        counted = weights > 0
        weights, totals, slopes = weights[counted], totals[counted], slopes[counted]
        if not np.isfinite(totals).all():
            return np.inf, np.inf, np.zeros(len(p))
        gains = weights * (totals @ [1, -self.effort])
        if self.problem.combine == "worst":
            weights = weights * (np.arange(len(gains)) == gains.argmax())
        return weights @ totals[:, 0], weights @ totals @ [1, -self.effort], weights @ slopes

    def best(
        self, theta: np.ndarray, earlier: list[np.ndarray], seed: int, show: Callable[[str], None]
    ) -> np.ndarray:
        """The best of the climbs from the given opponent, from `earlier` ones and from random ones."""
        own, rng = self._parameters, np.random.default_rng(inputs.count(seed, "seed", 0))
        scale = np.where(
            np.isfinite(own.high - own.low), (own.high - own.low) / 2, self.bound.max()
        )
        starts = [own.theta, *earlier]
        for i in range(self.restarts):
            # In opposite pairs, of which the first has one sign throughout.
            draw = rng.normal(size=len(scale)) if i else np.ones(len(scale))
            starts.append(2 * own.theta - starts[-1] if i % 2 else own.theta + scale * draw)
        summits = []
        for i, p in enumerate(starts, 1):
            show(f"Searching for the worst disturbance: climb {i} of {len(starts)}")
            with np.errstate(all="ignore"):
                summits.append(self._climb(theta, p.clip(own.low, own.high), scale))
        return max(summits, key=lambda summit: summit[0])[1]

    def _climb(
        self, theta: np.ndarray, p: np.ndarray, scale: np.ndarray
    ) -> tuple[float, np.ndarray]:
        from scipy.optimize import Bounds, minimize  # slow to import

        low, high = self._parameters.low, self._parameters.high
        _, gain, slope = self.at(theta, p)
        # A cost that is convex in the sequence is greatest at a vertex, so go by vertices first.
        for _ in range(200 * self.is_sequence):
            vertex = np.where(slope > 0, high, np.where(slope < 0, low, p))
            _, there, onward = self.at(theta, vertex)
            if not there > gain:
                break
            p, gain, slope = vertex, there, onward
        best: list[Any] = [gain, p]
        unit = np.where(scale > 0, scale, 1)
        size = abs(slope * unit).max()

        def loss(q: np.ndarray) -> tuple[float, np.ndarray]:
            _, there, slope = self.at(theta, q * unit)
            if there > best[0]:
                best[:] = there, (q * unit).clip(low, high)
            return (gain - there) / size, -slope * unit / size

        if 0 < size < np.inf:
            bounds, options = (
                Bounds(low / unit, high / unit),
                {"maxfun": 500, "gtol": 1e-9, "ftol": 1e-11},
            )
            minimize(loss, p / unit, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return best[0], best[1]

    def outcome(self, theta: np.ndarray, p: np.ndarray, rests: bool = False) -> Opponent:
        problem, policy = self.problem, self._parameters.policy_at(p, self._ports)
        plants, scenarios = problem.plants, self.scenarios()
        if self.is_sequence:
            [w] = policy.params.values()
            scenarios = self.scenarios(w[: self.steps].clip(-self.bound, self.bound))
        else:
            push = ByIdentity(functools.partial(self._push, policy.params, np.int64(0)))
            plants = tuple(plant._with(_Opposition(push, rests)) for plant in plants)  # type: ignore[arg-type]
        cost = float(self.at(theta, p)[0])
        return Opponent(policy, cost, self.unopposed(theta), plants, scenarios)

    def unopposed(self, theta: np.ndarray) -> float:
        return float(self.at(theta, self._parameters.theta, on=0.0)[0])

    def scenarios(self, w: np.ndarray | None = None) -> tuple[Scenario, ...]:
        """The problem's, with a sequence added to their disturbances."""
        problem = self.problem
        own = problem.scenarios or tuple(Scenario(start=x) for x in problem._given["starts"])
        if w is None:
            return own
        before, w = problem._route.objective.cases.w, np.vstack([w, w[-1:]])
        return tuple(
            replace(s, disturbance=w + (0 if before is None else before[i]), name=None)
            for i, s in enumerate(own)
        )


def swept(own: Trajectory, *args: Any) -> Any:
    """`sweeps.gradient`, or forward sensitivities for a model that cannot run backwards."""
    if "while" in own.batch.primitives:
        return sweeps.sensitivities(*args)
    return sweeps.gradient(own.loops, *args)


def half_widths(given: Any, name: str, size: int, of: str) -> np.ndarray:
    if ((widths := inputs.vector(given, name, size, of)) < 0).any():
        raise ValueError(
            f"{name} is {widths}, but it bounds both directions, so it cannot be negative."
        )
    return widths


def require_disturbable(cores: dict[str, Any]) -> None:
    for name, core in cores.items():
        if not core.nw:
            raise ValueError(
                f"The opponent acts through disturbances, and {name} has none. Give the plant `nw`, or "
                "use plant.with_input_disturbance() for a load that adds to its input."
            )
    require_disturbed(cores)


def _check(law: Law, is_sequence: bool, steps: int) -> None:
    if np.size(law.memory) or (law.time_indexed and not is_sequence):
        raise ValueError(
            "The opponent must be a policies.Sequence, or a function of the state alone, with no memory "
            "and no dependence on time."
        )
    if law.steps is not None and law.steps < steps:
        raise ValueError(f"The duration is {steps} steps, but the opponent has only {law.steps}.")
