"""Starts workers on a host that has only Python.

    session           on the center: gets any Python running on the host, and talks to it
    shell_quoting     on the center: quotes that Python's path for the host's shell
    package_archive   on the center: this package, as the zip file that travels
    bootstrap         on the host: unpacks it, and finds or makes a Python that has torch
    host_service      on the host, in that Python: tries the link, and starts or stops the agent

Everything, secrets included, goes through standard input: no shell has anything to misquote, and
no process list anything to show.
"""
