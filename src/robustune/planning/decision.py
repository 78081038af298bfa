"""The report on one step of an `MPC`."""

from __future__ import annotations

import jax
import numpy as np

from robustune.describing.inputs import counted
from robustune.planning.receding import Account, Receding
from robustune.planning.solver import STATUS, Stop
from robustune.planning.watch import Watch
from robustune.policies.policy import shown

_FAILED = "the solve failed, so the input is from the last plan that was sound"
TROUBLES = {
    Stop.OVERFLOW: _FAILED,
    Stop.UNDEFINED: _FAILED,
    Stop.INFEASIBLE: "the constraints cannot be met, so the input is the one that comes nearest",
}
_UNMEASURED = "the measurement is not finite, so the models' predictions stand in for it"
_NO_TARGET = "no equilibrium was found for this reference or disturbance, so the last one is kept"


class MPCWarning(RuntimeWarning):
    """A step of an `MPC` was not `ok`. Its input is still finite and within the limits."""


class Decision:
    """The report on one step of an `MPC`. Models are in the order given."""

    __slots__ = ("_account", "_program", "_watch", "troubles", "u")

    def __init__(
        self, watch: Watch, program: Receding, u: np.ndarray, account: Account, measured: bool
    ) -> None:
        self._watch, self._program, self._account = watch, program, account
        stop, _, _, lost = account.figures.tolist()
        self.u = u  #: as returned
        #: In words, all that went wrong.
        self.troubles: tuple[str, ...] = ()
        if lost or not measured or stop in TROUBLES:
            each = _UNMEASURED * (not measured), _NO_TARGET * bool(lost), TROUBLES.get(stop)
            self.troubles = tuple(filter(None, each))

    @property
    def ok(self) -> bool:
        """False after a bad measurement or a failed solve; not merely for running out of iterations."""
        return not self.troubles

    @property
    def converged(self) -> bool:
        return bool(self._account.figures[0] == Stop.MINIMUM)

    @property
    def status(self) -> str:
        missed = [self._missed] * (not self._failed and bool(self._missed))
        return "; ".join([STATUS[Stop(int(self._account.figures[0]))], *missed, *self.troubles])

    @property
    def met(self) -> bool:
        """Whether the plan keeps every hard constraint."""
        return not (self._failed or self._missed)

    @property
    def iterations(self) -> int:
        return int(self._account.figures[1]) - 1

    @property
    def cost(self) -> float:
        """Of the plan, weighted over the models; NaN if the solve failed."""
        return float(self._account.figures[2])

    @property
    def weights(self) -> np.ndarray:
        return self._account.weights[self._watch.fleet.ranks]

    @property
    def inputs(self) -> np.ndarray:
        """The plan, with shape (models, steps, nu)."""
        return self._account.u.swapaxes(0, 1)[self._watch.fleet.ranks]

    @property
    def states(self) -> list[np.ndarray]:
        """For each model, its nominal states under the plan. The first row is its estimate."""
        each = jax.tree.leaves([list(x.swapaxes(0, 1)) for x in self._account.x])
        return [each[i] for i in self._watch.fleet.ranks]

    @property
    def gain(self) -> np.ndarray | None:
        """The tuned K that follows the free inputs, if there is one."""
        K, horizon = self._account.K, self._program.horizon
        return K.reshape(horizon.nu, horizon.ny) if K.size else None

    @property
    def _failed(self) -> bool:
        return _FAILED in self.troubles

    @property
    def _missed(self) -> str:
        account, ranges = self._account, self._program.ranges
        return self._watch.missed(ranges, account.watched, account.scale) if ranges else ""

    def __repr__(self) -> str:
        return f"Decision(u={shown(self.u)} after {counted(self.iterations, 'iteration')}: {self.status})"
