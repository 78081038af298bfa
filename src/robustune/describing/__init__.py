"""What plants, policies and costs have in common: checked inputs and traced functions."""
