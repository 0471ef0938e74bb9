"""Data-parallel training over slow links: local SGD with compressed, asynchronous averaging.

Each worker trains a replica of the model on its share of an epoch's batches, one round of a few
batches at a time. After each round, the master merges the replica's change into the model.

train_steps        the public function for the user's own step
train_epoch        the same for the usual step, and `argument_checks` for what it refuses
keras_fit          the same for Keras, with `keras_step`, `keras_optimizer` and `keras_data`
epoch              one epoch: the plain loop, until the workers take over
train_step         a step, with the modules and optimizers that it refers to
coordinator/       the master's side
replica/           a worker's side
messages           what the two sides send each other
delta_compression  quantization and top-k sparsification of changes to the weights
weight_vector      the weights as one vector
optimizer_state    an optimizer's state for each parameter, such as its momentum
param_groups       the settings and the state in an optimizer's `param_groups`
scheduler_calls    the calls that a step makes to its schedulers
counters           the integers that count steps
freezing           the parameters that a step freezes or unfreezes
"""
