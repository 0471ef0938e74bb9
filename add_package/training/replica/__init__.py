"""A worker's side of training: it trains a replica of the model, one round at a time.

round_handler  the handler of round jobs, which owns this worker's replicas
replica        the model and its optimizer, and the training of one round
moments        the learning rates, schedulers and counters that a step sees
weight_checks  the checks that the optimizer trains the weights that the model uses
"""
