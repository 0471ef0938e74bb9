"""Pure arithmetic, with no I/O: from PyTorch calls to tiles, and running one tile.

    graph              the nodes of a recorded computation
    capture            turns a PyTorch call into nodes
    rule               what tiling must know about an op; `rules/` has one for each
    regions            boxes within a tensor
    axes               finds the dimensions that a split cuts
    partition          divides a graph into segments
    fusion             grows one run of layers, and lays its grid
    exchange/          cuts a run into stages, between which tiles swap their borders
    sizing             chooses the size of tiles
    program            a run with its grid, and the regions that each tile needs
    cost               the effort, bytes and memory of a node, a run and a tile
    execute            runs a tile, stage by stage, forward and backward
    crops              crops a value for all its readers, with a cheap backward pass
    precision          PyTorch's switches that change a result
    inference_kernels  faster kernels for when no gradient is wanted
    training_kernels   a faster gradient of filters, for large images on a CPU
    in_place           pointwise ops that overwrite an operand which nothing else needs

Every plan is exact: an op that cannot make a part of a dimension makes all of it. The planner
decides only how much work is done twice.
"""

from add_package.tiling import rules  # noqa: F401  (fills the registries)
