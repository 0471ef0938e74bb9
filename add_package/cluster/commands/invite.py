"""`invite`: writes one line that makes a host of any computer with Python.

The line trusts nothing on the network. It sends the password only to the pinned certificate, and
runs the package only if that has the hash it was given.
"""

import contextlib
import ipaddress
from dataclasses import replace
from typing import NamedTuple

from add_package import system
from add_package.broker.address import Address
from add_package.broker.keys import Keys
from add_package.cluster import state as states
from add_package.cluster.center.control import ControlClient
from add_package.cluster.remote.session import center_torch
from add_package.errors import BadOption, Error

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
    """The line to paste on another computer, and the cluster's URL as it is reached from there."""

    line: str
    url: str
    # The center's addresses on other networks.
    alternatives: list[str]


def invite(host: str | None) -> Invitation:
    """Opens the cluster to the network, and returns an invitation to it.

    `host` is the center's address as the invited computer knows it, or None to guess that.
    """
    state = states.running()
    # The addresses that hosts already use come first.
    known = [member.center_address for member in state.members.values()]
    # Virtual adapters (WSL, Docker, VirtualBox) take x.1 or 172.x, and so come last.
    own = sorted(system.own_addresses(), key=lambda a: (":" in a, a[-2:] == ".1", a[:4] == "172."))
    addresses = list(filter(_is_on_network, dict.fromkeys([*known, *own])))
    with contextlib.closing(ControlClient(state)) as center:
        address = Address.of_cluster(center.call("open")["url"])
        digest = center.call("offer")["digest"]
    if host or address.is_loopback:
        if not (host or addresses):
            raise Error("This computer is on no network. Connect it, or give --address.")
        address = replace(address, host=host or addresses[0])
    if not all(char.isalnum() or char in ".:-_" for char in address.host):
        raise BadOption(
            f"{address.host!r} is not an address. Give --address a name or an IP address."
        )
    others = [other for other in addresses if other != address.host]
    return Invitation(_join_command(address, digest), address.url(), others)


def _is_on_network(text: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(text)
        return not (address.is_loopback or address.is_link_local)
    return False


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
