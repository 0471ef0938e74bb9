"""Starts workers on a host that has only Python.

    session    on the center: gets any Python running there, and talks to the two below
    scout      on the host: unpacks this package, and finds or makes a Python that has torch
    landing    on the host, in that Python: tries the link, and starts or stops the host's agent
    shipping   this package, as the zip file that travels

Everything, secrets included, goes through standard input: no shell has anything to misquote, and
no process list anything to show.
"""
