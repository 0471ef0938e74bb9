"""`add-package dashboard`: one live, read-only page. It never imports torch.

server       serves the files in `page/` as one document, and the state that the page asks for
monitor      finds the clusters, and reads one when a page asks
tracker      makes that state from one cluster's snapshots, with the next four
hosts        tracks the hosts and their workers, the lost ones included
masters      tracks the programs: their runs, queues and errors
tile_maps    chooses the tile map to show
bottleneck   says in one sentence what limits the run
timeline     keeps what one worker did in each tick of the last minute
"""
