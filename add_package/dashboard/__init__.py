"""`add-package dashboard`: one live, read-only page. It never imports torch.

server       serves the `page.*` files as one document, and the state that the page asks for
monitor      reads the cluster when a page asks, and finds it again after it was gone
hosts        tracks the hosts and their workers, the lost ones included
timeline     keeps what one worker did in each tick of the last minute
masters      tracks the masters' queues, errors and tile maps, from their telemetry reports
bottleneck   says in one sentence what limits the run
"""
