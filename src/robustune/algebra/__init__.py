"""Matrix equations and linear systems, in NumPy and LAPACK."""
