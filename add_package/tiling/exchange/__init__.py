"""Halo exchange: tiles keep their activations, and swap borders in place of recomputing them.

A run is cut into stages, each an ordinary `Program` with a grid of its own. A value that leaves a
stage lies in *pieces*, one for each tile. Each worker has a *band* of the image, and computes that
band's tiles of every stage. What its tiles read of another band's pieces is a *border*.

                 band 0            band 1            band 2
    inputs    [-----------]     [-----------]     [-----------]
                     |       X        |        X        |          borders
    stage 1   [---|---|---]     [---|---|---]     [---|---|---]
                     |       X        |        X        |
    stage 2   [-----------]     [-----------]     [-----------]

    stages      the stages of a run, as the master and the workers both know them
    boundaries  chooses where stages end, which is how often to exchange
    staging     makes the stages, and lays their grids
    routes      which pieces each tile reads, and which borders each band sends
    band        computes one band, forward and backward, each tile once its pieces are there

Any choice of boundaries and grids is exact. They decide only what is sent and what is done twice.
"""
