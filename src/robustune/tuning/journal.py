"""A long run made of many tunings, which skips those that its checkpoint already holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from robustune.describing.files import Place
from robustune.policies.parameters import Parameters
from robustune.problem import Problem
from robustune.tuning.checkpoints import Checkpoint
from robustune.tuning.fingerprints import fingerprint
from robustune.tuning.progress import Progress
from robustune.tuning.result import Iteration, Result
from robustune.tuning.tune import tune


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on from a tuning with what that had reached."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Journal(Progress):
    """Each answer is filed under all that it was worked out from.

    So a run that goes another way the second time loses only time, and never takes a wrong answer.
    Ctrl-C leaves the `with` block quietly, and sets `interrupted`.
    """

    def __init__(self, checkpoint: Place | None, run: str, progress: bool, /, **given: Any) -> None:
        super().__init__(progress)
        self.kept = Checkpoint(checkpoint, run, **given)
        self._answers, self._progress = dict(self.kept.saved), progress
        self.callback(lambda: self.kept.write(**self._answers))
        self.interrupted = False

    def __exit__(self, kind: Any, *details: Any) -> bool:
        super().__exit__(kind, *details)
        self.interrupted = bool(kind and issubclass(kind, KeyboardInterrupt))
        return self.interrupted

    def recalled(self, work: Callable[[], Any], *question: Any) -> Any:
        """`work()`, which gives arrays and plain data."""
        if self.kept.path is None:
            return work()
        if (key := fingerprint(question)) not in self._answers:
            self._answers[key] = work()
            if self.kept.is_due:
                self.kept.write(**self._answers)
        return self._answers[key]

    def tuned(self, problem: Problem, label: str, **options: Any) -> Result:
        """`label` is shown, and tells apart problems whose parameters begin the same."""
        fresh: list[Result] = []

        def work(problem: Problem = problem) -> dict[str, Any]:
            fresh.append(tune(problem, progress=self._progress and not self._status, **options))
            if (result := fresh[0]).status.startswith("interrupted"):
                raise Interrupted(result)
            fields = vars(result) if result.report is None else {}
            return fields | {"policy": Parameters(result.policy).theta}

        self.show(f"Tuning {label}. Ctrl-C keeps what is done.")
        fields = self.recalled(work, label, problem.theta, options)
        if not fresh and len(fields) == 1:  # a report is not plain data, so it is made again
            work(problem._starting_at(fields["policy"]))
        if fresh:
            return fresh[0]
        history = tuple(Iteration(*row) for row in fields["history"])
        policy = problem.policy_at(fields["policy"])
        return Result(**fields | {"policy": policy, "history": history, "binding": ()})
