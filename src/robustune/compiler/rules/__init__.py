"""The lowering of each JAX primitive. Importing a module registers its rules."""

from robustune.compiler.rules import (
    control,
    elementwise,
    indexing,
    linalg,
    products,
    reductions,
    shapes,
)

__all__ = ["control", "elementwise", "indexing", "linalg", "products", "reductions", "shapes"]
