"""Planning along trajectories: differential dynamic programming and predictive control."""
