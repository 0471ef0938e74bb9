"""A reverse SSH tunnel: a port on a host's loopback that leads to the center's Redis."""

import contextlib
import socket
import threading

import paramiko

from add_package.cluster.ssh.connection import SSH_ERRORS, SshConnection
from add_package.errors import HostError

# This much fits in one SSH packet. `Channel.sendall` copies anything larger over and over.
_PACKET_BYTES = 32_000


def forward(connection: SshConnection, remote_port: int, target: tuple[str, int]) -> int:
    """Opens the tunnel, and returns its port on the host: any free one if `remote_port` is 0."""

    def accept(channel: paramiko.Channel, *_: object) -> None:
        threading.Thread(target=_relay, args=[channel, target], daemon=True).start()

    try:
        return connection.transport.request_port_forward("127.0.0.1", remote_port, accept)
    except SSH_ERRORS as error:
        raise HostError(
            "its SSH server refuses tunnels. Set AllowTcpForwarding yes in its sshd_config."
        ) from error


def _relay(channel: paramiko.Channel, target: tuple[str, int]) -> None:
    """Carries one connection, until either side ends it.

    Only this thread writes to the channel and closes it. paramiko lets two threads' messages
    overtake each other, and sshd drops the whole tunnel for one that follows a channel's close.
    """
    with contextlib.suppress(*SSH_ERRORS), channel, socket.create_connection(target, 5) as server:
        server.settimeout(None)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_copy_to_server, args=[channel, server], daemon=True).start()
        while data := server.recv(_PACKET_BYTES):
            channel.sendall(data)


def _copy_to_server(channel: paramiko.Channel, server: socket.socket) -> None:
    with contextlib.suppress(*SSH_ERRORS):
        while data := channel.recv(1 << 20):
            server.sendall(data)
    with contextlib.suppress(*SSH_ERRORS):
        server.shutdown(socket.SHUT_RDWR)  # That ends the other direction too.
