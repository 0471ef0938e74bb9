"""Tells the user what a call did: `last_run`, traces and progress bars."""
