"""Announces a center on the local network, and finds centers, by mDNS and DNS-SD (RFC 6762, 6763).

An announcement holds a cluster's public name, its center's IPv4 addresses, and its pairing port.
Anyone can forge one, so it only says where to try: a code or the pinned certificate decides.

zeroconf is imported on first use, since a host may lack it.
"""

import contextlib
import logging
import queue
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from add_package import system
from add_package.broker.switches import is_on
from add_package.errors import Error

if TYPE_CHECKING:
    from zeroconf import Zeroconf

SERVICE = "_add-package._tcp.local."
_VERSION = "1"
# A laptop has a few adapters. A forged announcement must not send us to hundreds of addresses.
_MAX_ADDRESSES = 16
# An answer usually holds all of a service's records. This is the time to ask for missing ones.
_RESOLVE_MS = 1000

# zeroconf logs a traceback for each adapter that cannot send, and for each malformed packet.
logging.getLogger("zeroconf").setLevel(logging.CRITICAL + 1)


class DiscoveryUnavailable(Error):
    """This computer cannot use mDNS. The message completes a sentence that ends in "because"."""


class Announcement(NamedTuple):
    """What a center says of itself."""

    cluster: str
    addresses: tuple[str, ...]
    # 0 if it has never had a code.
    pairing_port: int


def is_enabled() -> bool:
    """Says whether mDNS may be used, which ADD_PACKAGE_DISCOVERY=off forbids."""
    return is_on("ADD_PACKAGE_DISCOVERY")


def network_addresses() -> tuple[str, ...]:
    """Returns this computer's IPv4 addresses beyond loopback."""
    own = system.own_addresses()
    return tuple(sorted({a for a in own if ":" not in a and not a.startswith("127.")}))


@contextlib.contextmanager
def announcing(announcement: Announcement) -> Iterator[None]:
    """Answers queries on the networks that this computer has now, and says goodbye at the end."""
    with _open_mdns(is_one_shot=False) as mdns:
        from zeroconf import ServiceInfo

        service = ServiceInfo(
            SERVICE,
            f"{announcement.cluster}.{SERVICE}",
            announcement.pairing_port,
            properties={"txtvers": _VERSION},
            # The computer's own name belongs to its system's responder.
            server=f"add-package-{announcement.cluster}.local.",
            parsed_addresses=list(announcement.addresses),
        )
        # The name is random, so a second of probing for another owner would be wasted.
        mdns.register_service(service, cooperating_responders=True)
        yield


def find(seconds: float, is_wanted: Callable[[], bool]) -> Generator[Announcement, None, None]:
    """Yields each announcement as it is heard, for so many seconds or until `is_wanted` says no.

    It asks in two ways. Windows Firewall lets the direct answers to a one-shot query in, where
    listening on the mDNS port would make it prompt. Linux firewalls tend to admit only that port.
    """
    heard: queue.SimpleQueue[Announcement] = queue.SimpleQueue()
    with contextlib.ExitStack() as browsers:
        browsers.enter_context(_browsing(heard.put, is_one_shot=True))
        if sys.platform != "win32":
            with contextlib.suppress(DiscoveryUnavailable):  # Another program may own the port.
                browsers.enter_context(_browsing(heard.put, is_one_shot=False))
        deadline, seen = time.monotonic() + seconds, set()
        while time.monotonic() < deadline and is_wanted():
            with contextlib.suppress(queue.Empty):
                if (announcement := heard.get(timeout=0.1)) not in seen:
                    seen.add(announcement)
                    yield announcement


@contextlib.contextmanager
def _browsing(report: Callable[[Announcement], None], *, is_one_shot: bool) -> Iterator[None]:
    """Reports each center that answers, from another thread."""
    with _open_mdns(is_one_shot=is_one_shot) as mdns:
        from zeroconf import DNSQuestionType, IPVersion, ServiceBrowser, ServiceStateChange

        questions = DNSQuestionType.QU if is_one_shot else DNSQuestionType.QM

        def on_change(name: str, state_change: ServiceStateChange, **_: Any) -> None:
            if state_change is ServiceStateChange.Removed:
                return
            with contextlib.suppress(Exception):  # A forged record may raise any kind.
                service = mdns.get_service_info(SERVICE, name, _RESOLVE_MS, questions)
                if service and (found := sorted(service.parsed_addresses(IPVersion.V4Only))):
                    cluster, port = name.partition(".")[0], service.port or 0
                    report(Announcement(cluster, tuple(found[:_MAX_ADDRESSES]), port))

        with ServiceBrowser(mdns, SERVICE, handlers=[on_change], question_type=questions):
            yield


@contextlib.contextmanager
def _open_mdns(*, is_one_shot: bool) -> Iterator["Zeroconf"]:
    """Opens mDNS sockets on all networks. Every packet of discovery goes through these."""
    if not is_enabled():
        raise DiscoveryUnavailable("ADD_PACKAGE_DISCOVERY is off")
    if not (addresses := network_addresses()):
        raise DiscoveryUnavailable("this computer is on no IPv4 network")
    try:
        from zeroconf import IPVersion, Zeroconf

        mdns = Zeroconf(list(addresses), unicast=is_one_shot, ip_version=IPVersion.V4Only)
    except ImportError as error:
        raise DiscoveryUnavailable("the library zeroconf is not installed") from error
    except (OSError, RuntimeError) as error:
        raise DiscoveryUnavailable(f"mDNS cannot be used here ({error})") from error
    with contextlib.closing(mdns):
        yield mdns
