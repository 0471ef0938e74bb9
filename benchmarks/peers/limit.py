"""The limit of any way to share the work: each host computes its share, and nothing is sent.

The parts know nothing of each other, so only their time means anything. As a program, this is one
host's process. It computes its part once for each line of its input.
"""

import contextlib
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Iterator

from add_package import system
from add_package.cluster import json_lines


@contextlib.contextmanager
def limit(share: str, prefixes: list[list[str]], **order: object) -> Iterator[Callable[[], None]]:
    """Yields the function to time. Each of `prefixes`, put before a command, runs it on a host.

    `share` names a function as "module:name". Given `order`, `index` and `of`, that returns the
    call for one host.
    """
    # These processes get the allocator settings that our workers have.
    env, pipe = {**os.environ, **system.compute_environment()}, subprocess.PIPE
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for index, prefix in enumerate(prefixes):
            command = [*prefix, sys.executable, "-m", __name__]
            host = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe)
            hosts.append(cleanup.enter_context(host))
            json_lines.send(host.stdin, share=share, index=index, of=len(prefixes), **order)

        def wait() -> None:
            if not all(json_lines.receive(host.stdout) for host in hosts):
                raise RuntimeError("A host's part of the limit failed. Its error is printed above.")

        def compute() -> None:
            for host in hosts:
                json_lines.send(host.stdin)
            wait()

        wait()  # Until they have started, they would take CPU time from the other contestants.
        yield compute


def serve(share: str, **order: object) -> None:
    system.keep_freed_memory()
    call = pkgutil.resolve_name(share)(**order)
    json_lines.send(sys.stdout.buffer, is_idle=True)
    for _ in sys.stdin.buffer:
        call()
        json_lines.send(sys.stdout.buffer, is_idle=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(**json_lines.receive(sys.stdin.buffer))
