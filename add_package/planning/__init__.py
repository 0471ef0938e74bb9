"""Decides how a graph is cut, and who computes each tile."""
