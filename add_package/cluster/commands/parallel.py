"""Does something for several hosts at once."""

import threading
from collections.abc import Callable, Iterable

from add_package.errors import Error


def for_each_host(action: Callable[[str], object], names: Iterable[str]) -> dict[str, str]:
    """Calls `action` for all names at once. Returns the error message of each that has failed.

    A thread pool would hold up Ctrl-C, and the program's exit, for a host that is silent.
    """
    failures = {}

    def attempt(name: str) -> None:
        try:
            action(name)
        except Exception as error:
            is_ours = isinstance(error, Error)
            failures[name] = str(error) if is_ours else f"{error!r}. Please report this."

    threads = [threading.Thread(target=attempt, args=[name], daemon=True) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.2)  # On Windows, Ctrl-C does not interrupt a wait without a limit.
    return failures
