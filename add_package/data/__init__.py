"""Loads batches on a worker as the user's DataLoader would. It knows nothing of training.

folders/        shared folders, and their mirrors on other hosts
loaders         `InProcessLoader` and `ProcessLoader`, which a worker asks for batches
source          one epoch's data set as it reaches a loader, and the copy that is made from it
tables          a data set's large arrays, which processes share and which may still be arriving
loader_handle   one loader process as its worker sees it, and how a hang is noticed
loader_process  the program of a loader process
messages        what a worker and a loader process tell each other
spawning        starts a process that cannot outlive its worker
rng             pickles random generators, so that each copy draws its own numbers
open_files      pickles a data set that has opened its files, as it was before it did
attribute_assignments
                reads which attributes a class's methods assign, for `open_files`
"""
