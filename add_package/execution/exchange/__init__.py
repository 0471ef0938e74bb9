"""Computes a run whose tiles exchange their borders. `tiling/exchange/` has its arithmetic.

    master --- inputs, and "go on" ---> worker of band 0 <--+
           <-- outputs, and progress --                      | borders, through Redis
           --- inputs, and "go on" ---> worker of band 1 <--+
           <-- outputs, and progress --

A band's jobs are time slices, so no job waits for long on another worker. Every fault has one
remedy: the band starts again as a new *attempt*, on any worker. The master gives it its inputs
again, and its neighbours send their logs of borders, so they lose none of their own work.

    messages      the jobs and their results
    band_passes   the master's side: cuts the inputs into pieces, and joins the outputs
    band_runner   keeps each band's jobs in flight, and starts a band again
    band_handler  the worker's side: computes the bands that it has, a time slice for each job
    border_post   logs, sends and receives borders, on threads of its own
    piece_store   keeps pieces on the device, or else in the host's memory, or else on disk
"""
