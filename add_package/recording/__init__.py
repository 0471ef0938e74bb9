"""Runs the user's `forward` under a `TorchFunctionMode`, and turns its ops into a graph.

scope           starts and ends the recording of a call
recorder        sees each op, and either records it or runs it on the master
templates       finds the nodes that an op adds to the graph, and caches them
resizing        builds the templates of the commonest ops for new sizes, without fake tensors
pending_graph   holds the ops that are recorded and not yet computed
rewriting       makes a finished graph easier to cut
deferred        the tensors that stand for results that are not yet computed
call            the state of one call, whose `evaluate` computes a pending graph
snapshots       private copies of the weights
functions       records custom autograd Functions whose gradient nobody needs
subclasses      records the ops of tensor subclasses
checkpointing   keeps a call right inside `torch.utils.checkpoint`
containers      finds the tensors in nested arguments and results
"""
