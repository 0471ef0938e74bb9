"""Computes a recorded graph on the workers, forward and backward.

The master's side, in the order in which a tile passes through it:

    evaluation          has the graph planned, and fills in the report
    graph_runner        runs the plan's segments in order, on the master or on the workers
    autograd            joins each segment to PyTorch's autograd
    passes              cuts a run's inputs into tiles, and joins the tiles' outputs
    outputs             makes room for those, on their device
    lineage             remembers what each tile was given, and makes its jobs
    stage_runner        sends one phase of all tiles, and yields their outputs
    scheduler           chooses each tile's worker
    dispatch            keeps a window of jobs in flight, and races stragglers
    grad_reduce         collects the workers' sums of weight gradients
    run_blobs           the program, weights and settings that all jobs of a run name
    warm_up             sends weights over a slow link in the background
    feedback            tells the report and the planner what a run has shown
    master_timer        times a graph that stays on the master

The worker's side:

    tile_handler        computes one phase of one tile
    program_cache       keeps programs and their weights on the device

And for both:

    messages            the jobs and their results
    exchange/           both sides of a run whose tiles exchange their borders
    context             what the master's parts share during one call
    executor_transport  sends tiles to another system's Executor, such as Dask's
    executor_worker     computes them there
"""
