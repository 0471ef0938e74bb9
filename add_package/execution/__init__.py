"""Computes a planned graph on the workers, forward and backward."""
