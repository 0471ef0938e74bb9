"""The master's side of training."""
