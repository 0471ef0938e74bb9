"""Tells the user what a call did.

last_run       `fast.last_run`: the jobs, bytes and time of the latest call
trace          what the master and each worker did when, as a Chrome trace
notebook       shows `last_run` in a notebook
progress       how far a run is, and when it will end
progress_bar   shows that on a terminal
loss_curve     a model's loss over time
sizes          a number of bytes in words
"""
