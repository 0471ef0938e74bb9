"""`distribute`: a call's way from the user's model to the workers and back.

wrapper      stands for the model; `distribution` runs its `forward` under a recorder
recorder     sees each PyTorch call, and defers those that have a rule
pending      the graph of deferred calls, until something needs a value
evaluation   plans that graph and runs its segments, joined to autograd by `functions`
passes       a segment's forward and backward pass, as tile jobs
dispatch     sends jobs, and waits for their results
"""
