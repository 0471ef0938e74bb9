"""`add-package dashboard`: one live, read-only page. It never imports torch.

server     serves the `page.*` files as one document, and the state that the page asks for
monitor    looks at the cluster when asked, and finds it again when it was gone
fleet      the hosts and workers that it has seen, each worker with its `timeline`
programs   the masters' queues, errors and tile map, from their bulletins
verdict    the sentence on what limits the run
"""
