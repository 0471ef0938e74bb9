"""`distribute`: a call's way from the user's model to the workers and back.

wrapper      stands for the model; `distribution` runs its `forward` under a recorder
recording    starts and ends a recorder, and holds `interrupts` back meanwhile
recorder     sees each PyTorch call, and defers those that have a rule, for `subclasses` too
pending      the graph of deferred calls, until something needs a value
planner      keeps a plan for that graph: `search` finds it, from `speeds` and a `forecast`
evaluation   runs the plan's segments, joined to autograd by `functions`
passes       a segment's forward and backward pass, with its `lineage` and its gradients' `sums`
stepping     one step of all tiles, handed out by the `dealer`
dispatch     sends jobs, to our queue or a `foreign` Executor, and waits for their results

`staying` skips all that for a call that stays local, except under `checkpointing`.
`report` is `last_run`, with its `trace` and its `display` in a notebook.
`explanation`, `streaming` and `verification` are `explain`, `infer_into` and `verify`.
`trials`, `casting` and `comparison` serve them.
"""
