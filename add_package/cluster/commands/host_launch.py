"""Brings one host into the cluster, over SSH."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from add_package import system
from add_package.broker import hosts
from add_package.broker.address import Address
from add_package.broker.connection import CommandRefused, RedisConnection
from add_package.cluster.center.control import Control
from add_package.cluster.host_list import HostSpec
from add_package.cluster.remote.session import Session, post
from add_package.cluster.ssh.config import Login, resolve
from add_package.cluster.ssh.connection import Connection
from add_package.cluster.ssh.prompts import Prompts
from add_package.cluster.state import KnownHost
from add_package.errors import HostError, RedisUnavailable
from add_package.wire.signing import new_id

# A first import of torch, under a virus scanner, can take minutes.
_READY_SECONDS = 300


class ProgressListener(Prompts):
    """Whoever watches `up`."""

    def progress(self, host: str, text: str) -> None:
        pass


@dataclass
class LaunchContext:
    """What the launches of one `up` share."""

    address: Address
    control: Control
    audience: ProgressListener
    link: str
    install: bool
    known_hosts: str | None
    accept_new_keys: bool
    linger: float
    # For each address and port that is in use, the host's name.
    taken: dict[str, str] = field(default_factory=dict)
    cancelled: threading.Event = field(default_factory=threading.Event)


class SameHost(Exception):
    """This name turned out to be another for a host that the cluster has."""


def is_center(spec: HostSpec) -> bool:
    """An MPI hostfile lists the computer that it is used on."""
    if spec.port:
        return False
    try:
        login = resolve(spec)
    except HostError:
        return False
    own = {*system.own_addresses(), "localhost", system.host_name(), socket.gethostname().lower()}
    return login.port == 22 and not login.jump and login.hostname.lower() in own


def wait_until_ready(
    campaign: LaunchContext, is_it: Callable[[hosts.Host], bool], check: Callable[[], object]
) -> None:
    """`check` is called once a second, and raises if there is no point in waiting."""
    with contextlib.closing(RedisConnection(campaign.address, timeout=8)) as link:
        for tick in range(_READY_SECONDS * 4):
            try:
                listed = hosts.read(link)
            except CommandRefused:
                raise
            except RedisUnavailable:
                listed = []  # It restarts when it is opened to the network.
            for host in filter(is_it, listed):
                if host.failure:
                    raise HostError(host.failure)
                if host.ready:
                    return
            if tick % 4 == 3:
                check()
            if campaign.cancelled.wait(0.25):
                raise HostError("interrupted.")
    raise HostError(
        f"its workers were not ready in {_READY_SECONDS} s. Does `import torch` work there?"
    )


class Launch:
    def __init__(self, campaign: LaunchContext, name: str, spec: HostSpec) -> None:
        self._campaign, self.name, self._spec = campaign, name, spec
        self._connection: Connection | None = None
        self._session: Session | None = None
        self.notes: list[str] = []

    def run(self) -> KnownHost:
        campaign, spec = self._campaign, self._spec
        self._say("logging in")
        login = resolve(spec, campaign.known_hosts, campaign.accept_new_keys)
        connection = self._connection = Connection(login, campaign.audience)
        peer = login.hostname if login.jump else connection.peer_address or login.hostname
        place = f"{peer} {login.port}"
        if (other := campaign.taken.setdefault(place, self.name)) != self.name:
            raise SameHost(other)

        self._say("looking for Python and torch")
        session = self._session = Session(connection, spec.python, campaign.install, self._say)
        campaign.control.call("release", name=self.name)
        link, address = self._choose_link(session, connection)
        settings = {
            "url": address.url(),
            "name": self.name,
            "id": new_id(),
            "link": link,
            "workers": spec.workers,
            "devices": spec.device_list,
            "linger": campaign.linger,
        }
        self._say("starting workers")
        self._start_agent(session, login, settings)
        return KnownHost(spec, campaign.known_hosts, connection.own_address, place, campaign.link)

    def keep(self) -> None:
        if self._session:
            self._session.call("keep")

    def close(self) -> None:
        """Undoes the launch, unless it was kept."""
        if self._session:
            self._session.close()
        if self._connection:
            self._connection.close()

    def _say(self, text: str) -> None:
        self._campaign.audience.progress(self.name, text)

    def _choose_link(self, session: Session, connection: Connection) -> tuple[str, Address]:
        campaign = self._campaign
        if campaign.link == "direct" or (campaign.link == "auto" and campaign.address.tls):
            self._say("trying the direct link")
            address = Address.of_cluster(campaign.control.call("open")["url"])
            if address.is_loopback:
                address = replace(address, host=connection.own_address or system.host_name())
            problem = session.call("reach", url=address.url())["problem"]
            if problem is None:
                return "direct", address
            blocked = f"it cannot reach Redis at {address} ({problem})."
            advice = system.firewall_advice(address.port)
            if campaign.link == "direct":
                raise HostError(f"{blocked}\n{advice}, or use --link tunnel.")
            self.notes.append(f"It uses the slower SSH tunnel, because {blocked} {advice}.")
        self._say("opening a tunnel")
        held = campaign.control.call(
            "hold", name=self.name, login=asdict(connection.login), agent=None
        )
        address = replace(campaign.address, host="127.0.0.1", port=held["port"])
        if problem := session.call("reach", url=address.url())["problem"]:
            raise HostError(
                f"it cannot reach Redis through the tunnel ({problem}). Try --link direct."
            )
        return "tunnel", address

    def _start_agent(self, session: Session, login: Login, settings: dict[str, Any]) -> None:
        detached = session.call("start", post=post(self.name), settings=settings)["detached"]
        if not detached:
            # It would die with this session, so the center's supervisor opens one that lasts.
            session.call("stop", post=post(self.name))
            agent = {"python": session.python, "post": post(self.name), "settings": settings}
            self._campaign.control.call("hold", name=self.name, login=asdict(login), agent=agent)

        def check() -> None:
            seen = session.call("look", post=post(self.name))
            if detached and not seen["alive"]:
                last_words = seen["log"][-1] if seen["log"] else "it left no message"
                raise HostError(f"its supervisor stopped: {last_words}\nRun again with --install.")

        wait_until_ready(self._campaign, lambda host: host.id == settings["id"], check)
