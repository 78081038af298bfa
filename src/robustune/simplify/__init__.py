"""Simpler policies (§12): sparse, of low rank, or tuned in a few directions."""

from robustune.simplify.rank import low_rank
from robustune.simplify.sparsity import sparse
from robustune.simplify.tradeoff import Tradeoff
from robustune.tuning.subspaces import Eigenvectors, PastSteps

__all__ = ["Eigenvectors", "PastSteps", "Tradeoff", "low_rank", "sparse"]
