"""Data-parallel training over slow links: local SGD with compressed, asynchronous averaging.

Each worker trains a replica of the model on its share of an epoch's batches, one round of about a
dozen batches at a time. After each round, the master merges the replica's change into the model.

train_epoch        the public function, which runs the plain loop or hands the epoch to the workers
argument_checks    the arguments that it refuses
coordinator/       the master's side
replica/           a worker's side
messages           what the two sides send each other
delta_compression  quantization and top-k sparsification of changes to the weights
train_step         one optimizer step, and the weights as one vector
optimizer_state    an optimizer's state for each parameter, such as its momentum
param_groups       the settings and the state in an optimizer's `param_groups`
"""
