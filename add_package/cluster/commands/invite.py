"""`invite`: opens a code for `join`, and writes a line that makes a host of any computer.

The line trusts nothing on the network. It sends the password only to the pinned certificate, and
runs the package only if that has the hash it was given.
"""

import contextlib
import ipaddress
import re
from dataclasses import replace
from typing import NamedTuple

from add_package import system
from add_package.broker import discovery
from add_package.broker.address import Address
from add_package.broker.keys import Keys
from add_package.cluster import state as states
from add_package.cluster.center.control import ControlClient
from add_package.cluster.commands.up import ClusterLaunch
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.remote.session import center_torch
from add_package.cluster.ssh.prompts import ProgressListener
from add_package.cluster.state import ClusterState, DamagedState
from add_package.errors import BadOption, Error, NotRunning

# Between double quotes, sh, cmd and PowerShell agree on every character but " $ ` \ % and !.
_JOIN_SCRIPT = """
import socket as n,ssl,sys,io,zipfile;from hashlib import sha256 as h
q=sys.exit
sys.excepthook=lambda k,e,t:print('Cannot join {host}:{port}:',e,'{advice}',file=sys.stderr)
c={context}
s=c.wrap_socket(n.create_connection(('{host}',{port}),10),server_hostname='{host}')
'{pin}' in h(s.getpeercert(True)).hexdigest() or q('Wrong certificate. Ask for a new invitation.')
f=s.makefile('rwb');f.write(bytes.fromhex('{commands}'));f.flush()
r=[f.readline() for _ in range({replies})][-1][1:].strip();z=f.read(int(r)) if r.isdigit() else b''
h(z).hexdigest()=='{digest}' or q('The package does not match its hash. Ask for a new invitation.')
exec(zipfile.ZipFile(io.BytesIO(z)).read('add_package/cluster/remote/bootstrap.py'))
invited(z,{url},'{torch}')
"""
_PINNED = (
    "ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT);c.check_hostname=False;c.verify_mode=ssl.CERT_NONE"
)
_ADVICE = "- is the cluster up, and this port open in its firewall?"


class Invitation(NamedTuple):
    """The ways to join from another computer, and the cluster's URL as it is reached from there."""

    # The code for `join`, or None if a note says why there is none.
    code: str | None
    line: str
    url: str
    # The center's address in the line, and those on its other networks.
    host: str
    alternatives: list[str]
    notes: list[str]


def invite(host: str | None, seconds: float, listener: ProgressListener) -> Invitation:
    """Opens the cluster to the network, and returns an invitation. Without one, it starts one.

    `host` is the center's address as the invited computer knows it, or None to guess that. The
    code lasts for `seconds`.
    """
    if host is not None and not re.fullmatch(r"[\w.:-]+", host):
        raise BadOption(f"{host!r} is not an address. Give --address a name or an IP address.")
    is_announced = discovery.is_enabled()
    try:
        state, notes = states.running(), list[str]()
    except (NotRunning, DamagedState):
        _choose_host(host, _network_addresses([]))  # On no network, nothing should start.
        state, notes = _start_center(listener)
    addresses = _network_addresses([member.center_address for member in state.members.values()])
    with contextlib.closing(ControlClient(state)) as center:
        address = Address.of_cluster(center.call("open")["url"])
        digest = center.call("offer")["digest"]
        if host or address.is_loopback:
            address = replace(address, host=_choose_host(host, addresses))
        try:
            code = center.call("pair", seconds=seconds, public=not address.is_loopback)["code"]
        except Error as error:
            # The line works without it, also with the supervisor of an earlier release.
            code = None
            notes.append(
                f"There is no code for `join`. {error}\n"
                "After an upgrade, run `add-package down`, and invite again."
            )
    if not address.is_loopback:
        notes += system.firewall_blocks()
        if code and not is_announced:
            notes.append("ADD_PACKAGE_DISCOVERY is off, so `join` needs --address.")
    others = [] if address.is_loopback else [other for other in addresses if other != address.host]
    line = _join_command(address, digest)
    return Invitation(code, line, address.url(), address.host, others, notes)


def _start_center(listener: ProgressListener) -> tuple[ClusterState, list[str]]:
    """Does what `up` does without hosts. Returns the state, and what the user should know."""
    with ClusterLaunch(UpOptions([], expects_guests=True), listener) as launch:
        if failure := launch.failures.get(system.host_name()):
            raise Error(
                f"{system.host_name()}: {failure}\n"
                "To compute only on the other computers, run `add-package up --no-center-worker` "
                "first."
            )
        launch.keep()
    failures = [f"{name}: {failure}" for name, failure in launch.failures.items()]
    started = "No cluster was running, so this has started one. To stop it: add-package down"
    return launch.state, [started, *launch.notes, *failures]


def _choose_host(host: str | None, addresses: list[str]) -> str:
    if not (host or addresses):
        raise Error("This computer is on no network. Connect it, or give --address.")
    return host or addresses[0]


def _network_addresses(in_use: list[str]) -> list[str]:
    """Returns the addresses at which others may reach this computer, the likeliest first."""

    def rank(text: str) -> tuple[bool, ...]:
        # Virtual adapters (WSL, Docker, VirtualBox) take x.1 or 172.x. A cable between two
        # computers gives 169.254.x.
        is_virtual = text.endswith(".1"), text.startswith("172.")
        return text not in in_use, ":" in text, text.startswith("169.254."), *is_virtual

    def is_usable(text: str) -> bool:
        address = ipaddress.ip_address(text)
        return not (address.is_loopback or (address.version == 6 and address.is_link_local))

    return sorted(filter(is_usable, dict.fromkeys(system.own_addresses())), key=rank)


def _encode_command(words: list[str]) -> bytes:
    """Returns a command in RESP, since the invited computer has no Redis client yet."""
    parts = (b"$%d\r\n%s\r\n" % (len(word), word) for word in map(str.encode, words))
    return b"*%d\r\n" % len(words) + b"".join(parts)


def _join_command(address: Address, digest: str) -> str:
    credentials = filter(None, [address.username, address.password])
    commands = [["AUTH", *credentials]] if address.password else []
    commands += [["SELECT", str(address.db)], ["GET", Keys(address.cluster)("package")]]
    request = b"".join(map(_encode_command, commands))
    url = address.url()
    code = _JOIN_SCRIPT.format(
        host=address.host,
        port=address.port,
        advice=_ADVICE,
        context=_PINNED if address.pin else "ssl.create_default_context()",
        pin=address.pin or "",
        commands=request.hex(),
        replies=len(commands),
        digest=digest,
        url=f"bytes.fromhex('{url.encode().hex()}').decode()" if "%" in url else repr(url),
        torch=center_torch(),
    )
    return f'python -c "{";".join(code.strip().splitlines())}"'
