"""`train_epoch`: copies of a model, averaged as they go. A worker's part is in `worker/copies`.

epoch            the call: the plain loop, or its first steps and then the workers
checks           what is refused
spreading        an epoch of rounds
attendance       who has a copy, and what a fault leads to
briefing         the job for one round
team             the copies of one model, from one call to the next
partner          one copy, as the master knows it
tally            the loss, the shares and the progress bar
pacing           whether spreading pays; how long a round is, and how much it sends
merging          the merged weights
buffers          the merged statistics
batches          the batches that are still to do
optimizer_state  momentum and the like
script           the model, loss and optimizer, packed
data             the data set, packed
pieces           a pickle, cut so that hosts can keep its parts
keras_models     how Keras's layers are pickled
fallback         the batches that this computer trains in a worker's place
"""
