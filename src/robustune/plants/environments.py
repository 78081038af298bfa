"""Gymnasium environments as black-box plants."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from robustune.describing import extras, inputs
from robustune.plants.boxes import Box, Runs, boxed
from robustune.plants.plant import Plant


def from_gymnasium(
    env: Any, *, dt: float, place: Callable[[Any, np.ndarray], Any] | None = None
) -> Plant:
    """A black box whose state and output are the environment's observation, flattened.

    Args:
        env: Its id, a function that makes it, or the environment itself, which is copied.
        dt: The seconds that one of its steps stands for.
        place: `place(env, start)` moves a freshly reset environment to a start, and returns the
            observation there. Without it, `reset` chooses every start.
    """
    box = _Environment(_maker(env), place)
    env = box.make()
    try:
        nx, nu = box.examine(env, inputs.number(dt, "dt"))
    finally:
        env.close()
    return boxed(box, dt, nx=nx, nu=nu)


def _maker(env: Any) -> Callable[[], Any]:
    gymnasium = extras.require("gymnasium", "learning")
    if isinstance(env, str):
        return functools.partial(gymnasium.make, env)
    if callable(env):
        return env
    if isinstance(getattr(env, "unwrapped", None), gymnasium.utils.EzPickle):
        raise ValueError(
            "A copy of this environment would lose any change made since it was built. Give a "
            "function that makes it, as in lambda: gymnasium.make(...)."
        )
    return functools.partial(copy.deepcopy, copy.deepcopy(env))


class _Environment(Box):
    nw, keeps_state = 0, True

    def __init__(self, make: Callable[[], Any], place: Callable[..., Any] | None) -> None:
        self.make, self.place = make, place

    def examine(self, env: Any, dt: float) -> tuple[int, int]:
        """Note its spaces, and count its observations and inputs."""
        gymnasium = extras.require("gymnasium", "learning")
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env gives a {type(env).__name__}, but it must be a single gymnasium.Env, its id, "
                "or a function that makes one."
            )
        own = getattr(env.unwrapped, "dt", None)
        if isinstance(own, float) and not math.isclose(own, dt, rel_tol=1e-6):
            raise ValueError(f"dt is {dt:g}, but the environment steps by {own:g} s. Give that.")
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.most_steps = (env.spec and env.spec.max_episode_steps) or math.inf
        self.flat = functools.partial(gymnasium.spaces.flatten, env.observation_space)
        self.actions = actions = env.action_space
        self.is_discrete = isinstance(actions, gymnasium.spaces.Discrete)
        if self.is_discrete:
            self.exploration = 0.5
        elif not isinstance(actions, gymnasium.spaces.Box) or actions.dtype.kind != "f":
            raise ValueError(
                f"The actions are {actions}, but they must be Discrete or a Box of floats. Wrap the "
                "environment in a gymnasium.ActionWrapper."
            )
        elif actions.is_bounded():
            self.exploration = np.ravel(actions.high.astype(float) - actions.low) / 4
        return gymnasium.spaces.flatdim(env.observation_space), math.prod(actions.shape)

    def action(self, u: np.ndarray) -> Any:
        """Discrete actions stand one apart, about zero, and the nearest is taken."""
        space = self.actions
        if self.is_discrete:
            return int(space.start + min(max(math.floor(u[0] + space.n / 2), 0), space.n - 1))
        return u.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)

    def require_fit(self, plant: str, steps: int, has_starts: bool) -> None:
        if steps > self.most_steps:
            raise ValueError(
                f"The episodes have {steps:,} steps, but {plant} ends them after {self.most_steps:,}. "
                "Shorten the duration, or make the environment with a larger max_episode_steps."
            )
        if has_starts and self.place is None:
            raise ValueError(
                f"{plant} is an environment, whose reset chooses the start. Use "
                "scenarios=Scenario() in place of starts, or give from_gymnasium a `place` function."
            )

    def runs(self, params: Any, plant: str) -> Runs:
        return _Copies(self, plant)


class _Copies(Runs):
    def __init__(self, box: _Environment, plant: str) -> None:
        self.box, self.plant = box, plant
        self.envs: list[Any] = []

    def begin(self, starts: np.ndarray, given: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        box, seen = self.box, []
        self.envs += [box.make() for _ in starts[len(self.envs) :]]
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError(
                f"The function that makes {self.plant} returns the same environment each time, but "
                "each run needs its own. Call gymnasium.make inside it."
            )
        for env, start, chosen, seed in zip(self.envs, starts, given, seeds, strict=True):
            observation, _ = env.reset(seed=int(seed))
            if chosen and box.place and (observation := box.place(env, start.copy())) is None:
                raise ValueError(f"{self.plant}'s place returns None. Return the observation.")
            seen.append(box.flat(observation))
        self.going = np.ones(len(starts), bool)
        return np.array(seen, float)

    def step(self, t: float, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        """A run that has ended stays where it is, so that ending early dodges no cost."""
        sound = np.isfinite(u).all(axis=1)
        following, rewards = np.where(sound[:, None], x, np.nan), np.zeros(len(x))
        for i in np.flatnonzero(self.going & sound):
            observation, rewards[i], *ended, _ = self.envs[i].step(self.box.action(u[i]))
            following[i], self.going[i] = self.box.flat(observation), not any(ended)
        return following, rewards, self.going

    def close(self) -> None:
        for env in self.envs:
            env.close()
