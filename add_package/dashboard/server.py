"""The HTTP server. It has two things to GET, the page and its state, and nothing else."""

import base64
import contextlib
import errno
import hashlib
import hmac
import ipaddress
import os
import secrets
import socket
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

from add_package.dashboard.monitor import Monitor
from add_package.errors import BadOption, Error

# The files in `page/` that go into each of these tags, in order.
_PARTS = {"style": ["style.css"], "script": ["dom.js", "progress.js", "cluster.js", "main.js"]}


class Dashboard(socketserver.ThreadingTCPServer):
    """The server at `url`. If other computers can reach it, every request needs its `token`."""

    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        """Listens at once. Port 0 is any free one."""
        super().__init__((host, port), _RequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = _listen(host, port)
        bound, self.port = self.socket.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        self.token = None if address.is_loopback else secrets.token_urlsafe(24)
        name = socket.gethostname() if address.is_unspecified else bound
        self.url = f"http://[{name}]:{self.port}/" if ":" in name else f"http://{name}:{self.port}/"
        if self.token:
            self.url += f"?token={self.token}"
        self.monitor = Monitor()
        self.page, self.policy = _assemble_page()


def _listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, by IPv4 if the host has that, or names the option at fault."""
    if not 0 <= port <= 65535:
        raise BadOption(f"--port is {port}. Give a number up to 65535, or 0 for any free port.")
    advice = "Give --host an address of this computer, or 0.0.0.0 for all of them."
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BadOption(f"--host is {host!r}, which names no address. {advice}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise BadOption(f"--host is {host!r}, which is another computer. {advice}") from None
        is_taken = error.errno == errno.EADDRINUSE
        reason = os.strerror(error.errno or 0)
        problem = "is taken, perhaps by another dashboard" if is_taken else f"is refused ({reason})"
        raise Error(
            f"Port {port} on {host} {problem}. Name another with --port, or 0 for any free one."
        ) from error


def _assemble_page() -> tuple[bytes, str]:
    """Returns the page as one document, and a Content-Security-Policy that allows nothing else."""
    folder = files(__package__) / "page"
    page = (folder / "index.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:"]
    for tag, names in _PARTS.items():
        text = "\n".join((folder / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    policy += ["base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"]
    return page.encode(), "; ".join(policy)


def _names_loopback(host_header: str) -> bool:
    """Returns whether a Host header names this computer. SSH may forward it from any port."""
    with contextlib.suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


class _RequestHandler(BaseHTTPRequestHandler):
    """Answers the requests of one connection. Its base class refuses every method but GET."""

    server: Dashboard
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # An open page asks every second, so a connection this quiet only ties up a thread.
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if refusal := self._refusal(query):
            self._answer(HTTPStatus.FORBIDDEN, "text/plain", refusal.encode())
        elif path == "/":
            self._answer(HTTPStatus.OK, "text/html", self.server.page)
        elif path == "/state":
            state = self.server.monitor.state(parse_qs(query).get("cluster", [""])[0])
            self._answer(HTTPStatus.OK, "application/json", state)
        else:
            self._answer(HTTPStatus.NOT_FOUND, "text/plain", b"The dashboard is at /.")

    def _refusal(self, query: str) -> str | None:
        """Returns why this request is forbidden, if it is."""
        if token := self.server.token:
            given = parse_qs(query).get("token", [""])[0]
            if not hmac.compare_digest(given.encode(), token.encode()):
                return "The token is missing or wrong. Open the whole URL that the command printed."
        # A web site can point its own name at 127.0.0.1, and its scripts could then read us.
        elif not _names_loopback(self.headers.get("Host", "")):
            return f"This dashboard answers only at {self.server.url}. For others, use --host."
        return None

    def _answer(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self.server.policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The page was closed.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing. There would be a line every second, with the token in it."""
