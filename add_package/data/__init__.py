"""Loads batches on a worker as the user's DataLoader would. It knows nothing of training.

loaders         what a worker asks for batches: `InProcessLoader` and `ProcessLoader`
source          one epoch's data set as it reaches a loader, and the copy that is made from it
tables          a data set's large arrays, which processes share and which may still be arriving
child           one loader process as its worker sees it, and how a hang is noticed
loader_process  the program of a loader process
messages        what a worker and a loader process tell each other
spawning        starting a process that cannot outlive its worker
generators      pickling random generators, so that each copy draws its own numbers
handles         pickling a data set that has opened its files, as it was before it did
assignments     which attributes a class's methods assign, for `handles`
"""
