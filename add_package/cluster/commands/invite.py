"""`invite`: one line that turns any computer with Python into a worker.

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
from add_package.cluster.center.control import Control
from add_package.cluster.remote.session import centers_torch
from add_package.errors import BadOption, Error

# Between double quotes, sh, cmd and PowerShell agree on every character but " $ ` \ % and !.
_FETCH = """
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
    line: str
    url: str
    # The center's addresses on other networks.
    alternatives: list[str]


def invite(host: str | None) -> Invitation:
    """`host` is the center's address as the invited computer knows it."""
    state = states.running()
    # First those that hosts already use.
    known = [member.center_address for member in state.members.values()]
    addresses = list(dict.fromkeys(a for a in (*known, *_network_addresses()) if _is_on_network(a)))
    with contextlib.closing(Control(state)) as center:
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
    return Invitation(_line(address, digest), address.url(), others)


def _is_on_network(text: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(text)
        return not (address.is_loopback or address.is_link_local)
    return False


def _network_addresses() -> list[str]:
    """The likeliest first: virtual adapters (WSL, Docker, VirtualBox) take 172.x, or x.1."""
    return sorted(
        system.own_addresses(), key=lambda a: (":" in a, a.endswith(".1"), a.startswith("172."))
    )


def _line(address: Address, digest: str) -> str:
    commands = (
        [["AUTH", *filter(None, [address.username, address.password])]] if address.password else []
    )
    commands += [["SELECT", str(address.db)], ["GET", Keys(address.cluster)("package")]]
    request = b"".join(
        b"*%d\r\n" % len(words)
        + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in map(str.encode, words))
        for words in commands
    )
    url = address.url()
    code = _FETCH.format(
        host=address.host,
        port=address.port,
        advice=_ADVICE,
        context=_PINNED if address.pin else "ssl.create_default_context()",
        pin=address.pin or "",
        commands=request.hex(),
        replies=len(commands),
        digest=digest,
        url=f"bytes.fromhex('{url.encode().hex()}').decode()" if "%" in url else repr(url),
        torch=centers_torch(),
    )
    return f'python -c "{";".join(code.strip().splitlines())}"'
