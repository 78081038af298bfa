"""Escaping local optima: value functions over a whole region, and policies that grow."""

from robustune.bellman.alternation import improve
from robustune.bellman.cells import adaptive_cells
from robustune.bellman.critics import Critic, critic
from robustune.bellman.factoring import Groups, independent_groups
from robustune.bellman.growth import grow
from robustune.bellman.programming import GridSolution, dynamic_programming
from robustune.bellman.quadratics import Library, library
from robustune.bellman.search import Search, Trial

__all__ = [
    "Critic",
    "GridSolution",
    "Groups",
    "Library",
    "Search",
    "Trial",
    "adaptive_cells",
    "critic",
    "dynamic_programming",
    "grow",
    "improve",
    "independent_groups",
    "library",
]
