"""A worker's part of `train_epoch`: it trains a copy of the model, one round at a time.

rounds        the job's handler
replica       the copy, and what it has not told the master yet
samples       its data set, which may still be arriving, and its loader
groups        what its optimizer keeps in `param_groups`
ownership     the check that its optimizer holds its weights
side_effects  the Python state that its training changes
stock         the host's files of data and frozen weights, which outlast a run
layout        its weights' order in memory
stepping      the training step, which the master runs too
orders        what travels
"""
