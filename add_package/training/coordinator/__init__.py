"""The master's side of training: it hands out an epoch's batches, and merges what comes back.

These last from one epoch to the next:

replica_group    the replicas of one model, and the data that their hosts have
replica_handle   one replica, as the master knows it
outer_optimizer  the merged weights, and the rule that merges them
model_sync       the exchange between the user's own objects and the merged state
epoch_planner    whether an epoch goes to the workers, and to which
training_policy  the thresholds of that decision, and how long to wait for a replica

These serve one epoch:

coordinator      the loop that sends rounds and merges their results
membership       which workers have a replica, and what follows from a fault
round_dealer     which batches a replica's next round has
round_builder    the job for a replica's next round
round_sizing     the arithmetic of how long a round is and how much it sends
batch_queue      the batches that are still to do
schedule         the learning rates that go with them
local_fallback   the batches that the master trains in a worker's place
buffer_merge     the merging of buffers, such as BatchNorm's statistics
metrics          the results, each worker's share, and the loss
step_payload     the step, pickled without its trained weights
"""
