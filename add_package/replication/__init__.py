"""Copies the user's function and data set onto workers. Training and `predict` both build on it.

On the master:
reachable         walks the objects that a function can reach
module_globals    carries the variables of the user's own modules
function_payload  the function and all that it refers to, pickled, with its tensors apart
keras_pickling    the pickling of Keras's layers and optimizers
data_payload      the data set, pickled, with its large arrays in blocks
pickle_pieces     the cutting of a pickle into pieces that hosts can cache
file_supply       the shared files of one call, and which host holds which
setup             the message that brings all of that to a worker
missing_files     whether the user's code could overlook a file that has not arrived
spot_check        loads a few samples on the master, to see which files they need
local_loading     loads batches on the master, and names a sample that cannot be loaded
dealing           how the last batches are shared out
policy_holder     the policy that a call follows, which a test may substitute
arguments         the arguments that are refused
warning_log       warnings that are given only once

Between the two:
messages          what a worker needs to make its copy, and how it says that it has failed
batches           moves batches and results between devices
observation       which modules the function really calls
side_effects      the search for Python state that the function changes

On a worker:
resources         what the handlers share, and one copy's data, files and modules
data_feed         the data set, which may still be arriving, and its loader
read_ahead        loads and uploads a GPU's next batch during a step
device_names      makes a script's "cuda" mean the worker's device
memory_format     channels-last weights
"""
