"""Ctrl-C at a chosen moment of a run that is made of tunings."""

import dataclasses
import itertools

from robustune.tuning import journal, tune


def counting_tunings(monkeypatch, interrupted=None):
    """A list that grows with each tuning. The one of this number reports Ctrl-C."""
    results, numbers = [], itertools.count(1)

    def counted(problem, **options):
        results.append(result := tune(problem, **options))
        stopped = next(numbers) == interrupted
        return dataclasses.replace(result, status="interrupted") if stopped else result

    monkeypatch.setattr(journal, "tune", counted)
    return results
