"""Escaping local optima: value functions over a whole region, and policies that grow."""

from robustune.bellman.programming import GridSolution, dynamic_programming

__all__ = ["GridSolution", "dynamic_programming"]
