"""A worker's side of training: it trains a replica of the model, one round at a time.

round_handler  the handler of round jobs, which owns this worker's replicas
replica        the model and its optimizer, and the training of one round
data_feed      the data set, which may still be arriving, and its loader
memory_format  channels-last weights
weight_checks  the checks that the optimizer trains the weights that the model uses
side_effects   the search for Python state that training changes
"""
