"""How much worse each noisy input turned out than the others tried at that step.

Arrays lead with (steps, groups, tries). The tries of a group share a plant, a start and its noise.
"""

from __future__ import annotations

import numpy as np

_MOST_CROSSED = 10  # signals whose products are all features
_MOST_ROWS = 20_000


def whole_run(costs: np.ndarray, signals: np.ndarray, discount: float) -> np.ndarray:
    """V⁰ - V_b for every step (eq. 127)."""
    return np.broadcast_to(cost_to_go(costs, signals, discount)[0], costs[1:].shape)


def cost_to_go(costs: np.ndarray, signals: np.ndarray, discount: float) -> np.ndarray:
    """The realised Vⁱ of eq. 126, less a baseline."""
    return _faded(_less_the_others(_onwards(costs, discount)), discount)


def with_critic(
    costs: np.ndarray, signals: np.ndarray, discount: float, trace: float
) -> np.ndarray:
    """Σ (γ λ)ʲ δ for λ = `trace`, where δ = l + γ V' - V, and V is fitted to the other half of the tries.

    At λ = 1 that is the realised cost to go less V, and a poor fit adds no bias.
    """
    costs, features = _centred(costs), _centred(_features(signals))
    returns, values = _onwards(costs, discount), np.zeros_like(costs)
    for half in (0, 1) if costs.shape[2] >= 4 else ():
        rows, wanted = (_centred(x[:, :, 1 - half :: 2]) for x in (features, returns))
        every = 1 + wanted.size // _MOST_ROWS
        rows, wanted = rows[::every].reshape(-1, rows.shape[-1]), wanted[::every].ravel()
        gram = rows.T @ rows
        ridge = np.diag(1e-4 * gram.diagonal() + (gram.diagonal() == 0))
        values[:, :, half::2] = features[:, :, half::2] @ np.linalg.solve(
            gram + ridge, wanted @ rows
        )
    if not np.square(returns - values).sum() < np.square(returns).sum():
        values, trace = np.zeros_like(costs), 1.0
    surprises = costs - values
    surprises[:-1] += discount * values[1:]
    return _faded(_less_the_others(_onwards(surprises, discount * trace)), discount)


def _features(signals: np.ndarray) -> np.ndarray:
    """Quadratics of the signals, with coefficients that bend as the end nears."""
    flat = signals.reshape(-1, signals.shape[-1])
    spread = flat.std(axis=0)
    kept = np.unique(spread, return_index=True)[1]  # the output is often the state itself
    kept = kept[spread[kept] > 0]
    s = (signals[..., kept] - flat.mean(axis=0)[kept]) / spread[kept]
    i, j = np.triu_indices(len(kept)) if len(kept) <= _MOST_CROSSED else [np.arange(len(kept))] * 2
    shapes = np.concatenate([s, s[..., i] * s[..., j]], axis=-1)
    elapsed = np.linspace(0, 1, len(s))[:, None, None, None]
    return np.concatenate([shapes * elapsed**power for power in (0, 2, 12)], axis=-1)


def _onwards(costs: np.ndarray, factor: float) -> np.ndarray:
    sums = costs.copy()
    for k in range(len(sums) - 2, -1, -1):
        sums[k] += factor * sums[k + 1]
    return sums


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=2, keepdims=True)


def _less_the_others(values: np.ndarray) -> np.ndarray:
    """The baseline is the mean of the other tries, which this one's noise cannot have moved."""
    tries = values.shape[2]
    return _centred(values) * tries / (tries - 1)


def _faded(values: np.ndarray, discount: float) -> np.ndarray:
    return values[:-1] * discount ** np.arange(len(values) - 1)[:, None, None]
