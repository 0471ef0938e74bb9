"""Exact inference over a data set: each worker loads batches, and calls its copy of the function.

    reader's thread    predict -> BatchBoard <- Dispatcher ---- PredictJob ---> PredictHandler
                       (may compute batches)    (a thread)  <-- PredictDone ---

predict          the public function, and the reader's loop
backends         what differs between our clusters and other executors
local_function   the function on the master, and the checks that a copy would give the same
local_batches    the batches that the master computes itself
batch_board      the batches that wait, and the results that are not read yet
dispatcher       the thread that gives workers their batches, and deals with their faults
job_builder      the jobs, and the answers to the workers' questions
worker_handle    one worker, as the dispatcher knows it
sessions         what is kept from one call to the next
predict_policy   the thresholds that decide whether workers are used
messages         what the two sides send each other
predict_handler  a worker's side

On another system's Executor, such as Dask's:
executor_dispatcher  hands out the batches
executor_worker      computes one
"""
