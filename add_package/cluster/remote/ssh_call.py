"""Goes back, over SSH, to a host that does not answer through Redis."""

import contextlib
from typing import Any

from add_package.cluster.remote.session import Session, post
from add_package.cluster.ssh.config import resolve
from add_package.cluster.ssh.connection import Connection
from add_package.cluster.ssh.prompts import Prompts
from add_package.cluster.state import KnownHost


def visit(name: str, member: KnownHost, prompts: Prompts, call: str) -> dict[str, Any]:
    """Makes one call of the host's landing. The reply also names its `python`."""
    login = resolve(member.spec, member.known_hosts)
    with contextlib.closing(Connection(login, prompts)) as connection:
        session = Session(connection, member.spec.python, False, lambda text: None)
        with contextlib.closing(session):
            return {**session.call(call, post=post(name)), "python": session.python}
