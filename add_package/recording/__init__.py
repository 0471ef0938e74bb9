"""Runs the user's `forward` under a mode, and turns its ops into a graph."""
