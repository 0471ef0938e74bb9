"""Pure arithmetic, with no I/O: from PyTorch calls to tiles, and running one tile.

    capture   a PyTorch call -> nodes of a graph      (one function per op, in rules/)
    plan      a graph -> runs of layers, each a program with a grid of tiles
    program   a tile -> the region of every value that it needs      (one Rule per op)
    cost      a program -> its effort and its bytes
    execute   runs a tile, stage by stage, forward and backward

Every plan is exact: an op that cannot make a part of a dimension makes all of it. The planner
decides only how much work is done twice.
"""

from add_package.tiling import rules  # noqa: F401  (fills the registries)
