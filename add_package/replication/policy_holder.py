"""Holds the policy that a public function follows, so that tests can substitute another."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

_P = TypeVar("_P")


class PolicyHolder(Generic[_P]):
    """Holds one policy for all threads of this process."""

    def __init__(self, policy: _P) -> None:
        self._policy = policy

    def current(self) -> _P:
        """Returns the policy that is followed now."""
        return self._policy

    @contextlib.contextmanager
    def substituted(self, policy: _P) -> Iterator[None]:
        """Makes `policy` the current one within this context."""
        before, self._policy = self._policy, policy
        try:
            yield
        finally:
            self._policy = before
