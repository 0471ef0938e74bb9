"""PyTorch's index and PyPI in miniature, on loopback, and computers with made-up GPUs.

The real pip and uv run against it. uv's address for PyTorch cannot be changed, so the server is
their HTTPS proxy, which answers every request itself and passes none on.
"""

import datetime
import io
import json
import os
import socket
import ssl
import threading
import venv
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from add_package.installer.environment import Environment
from center_fixture import script

# For each build: its releases, and the compute capabilities and the first driver that it works
# with. They follow PyTorch's RELEASE.md, for a few of the releases.
BUILDS = {
    "cpu": (["2.11.0", "2.13.0", "2.16.0"], None),
    "cu118": (["2.7.1"], (3.7, 9.0, 450)),
    "cu126": (["2.11.0", "2.13.0", "2.14.1"], (5.0, 9.0, 525)),
    "cu128": (["2.11.0"], (7.5, 12.0, 525)),
    "cu130": (["2.11.0", "2.13.0", "2.16.0"], (7.5, 12.0, 580)),
    "rocm7.1": (["2.13.0"], (0, 99, 0)),
    "xpu": (["2.13.0"], (0, 99, 0)),
}
# It fails as the real one does. The "hardware" is in a variable.
FAKE_TORCH = """
import json, os, types
__version__, BUILD, FITS = {version!r}, {build!r}, {fits!r}
MACHINE = json.loads(os.environ.get("FAKE_MACHINE", "{{}}"))
if MACHINE.get("lacks") and not os.path.exists(MACHINE["lacks"]):
    raise OSError('[WinError 126] Error loading "c10.dll" or one of its dependencies.')

def is_available():
    return bool(FITS) and MACHINE["driver"] >= FITS[2]

def init():
    raise RuntimeError("The driver is too old" if FITS else "Torch not compiled with CUDA enabled")

def conv2d(capability, weight):
    if error := MACHINE.get("errors", {{}}).get(BUILD):
        raise RuntimeError(error)
    if not FITS[0] <= capability <= FITS[1]:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return Space(sum=lambda: Space(item=lambda: 512.0))

def ones(*shape, device):
    return MACHINE["gpus"][int(device.partition(":")[2])]

Space = types.SimpleNamespace
cuda = xpu = Space(is_available=is_available, init=init, device_count=lambda: len(MACHINE["gpus"]))
nn = Space(functional=Space(conv2d=conv2d))
"""


def wheel(name, version, files=None, requires=()):
    """Returns the file name and the bytes of a wheel."""
    stem = f"{name.replace('-', '_')}-{version}"
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        **(files or {f"{name}/__init__.py": ""}),
        f"{stem}.dist-info/METADATA": head + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{stem}-py3-none-any.whl", data.getvalue()


def torch_wheel(version):
    """Returns a wheel of the fake torch. One without a build in its version is for the CPU."""
    build = version.partition("+")[2] or "cpu"
    code = FAKE_TORCH.format(version=version, build=build, fits=BUILDS[build][1])
    facts = f"cuda: Optional[str] = {None if build == 'cpu' else build!r}\n"
    return wheel("torch", version, {"torch/__init__.py": code, "torch/version.py": facts})


def unpack(a_wheel, folder):
    zipfile.ZipFile(io.BytesIO(a_wheel[1])).extractall(folder)


class TorchIndex(ThreadingHTTPServer):
    """Serves the wheels. `refusals` maps a part of a URL to the status that it gets instead."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Request)
        self.folder, self.tls = folder, _make_certificates(folder)
        self.requests, self.refusals, self.pages = [], {}, {}
        for build, (releases, _) in BUILDS.items():
            for release in releases:
                index, version = f"download.pytorch.org/whl/{build}", f"{release}+{build}"
                self.add(index, torch_wheel(version))
                self.add(index, wheel("torchvision", version, requires=[f"torch=={release}"]))
        # As on Windows, PyPI's torch is for the CPU.
        for release in ("2.13.0", "2.16.0"):
            self.add("pypi.org/simple", torch_wheel(release))
        for name in (
            "redis",
            "msgspec",
            "numpy",
            "psutil",
            "platformdirs",
            "zeroconf",
            "cryptography",
        ):
            self.add("pypi.org/simple", wheel(name, "99.0"))
        dll = {"msvc_runtime-14.44.data/data/msvcp140.dll": ""}
        self.add("pypi.org/simple", wheel("msvc-runtime", "14.44", dll))
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def add(self, index, a_wheel):
        name, data = a_wheel
        page = f"{index}/{name.partition('-')[0].replace('_', '-')}/"
        link = f'<a href="{quote(name)}">{name}</a>\n'.encode()
        self.pages[page] = self.pages.get(page, b"<!DOCTYPE html>\n") + link
        self.pages[page + name] = data

    def handle_error(self, request, client_address):
        """Ignores a client that hangs up, as uv does once it has its answer."""

    def variables(self):
        """Returns the environment in which pip and uv reach nothing but this server."""
        settings = ("PIP_", "UV_", "CUDA_", "PYTHONPATH")
        variables = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith(settings) or name.upper().endswith("_PROXY"))
        }
        authority = str(self.folder / "authority.pem")
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"):
            variables[name] = authority
        variables["HTTPS_PROXY"] = variables["HTTP_PROXY"] = f"http://127.0.0.1:{self.server_port}"
        variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
        return variables | {"UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        if self.server.refusals.get(self.path) == "proxy":
            return self.send_error(403)
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
            _Request(tunnel, self.client_address, self.server)
        self.close_connection = True

    def do_GET(self):
        url = self.headers["Host"] + unquote(self.path)
        self.server.requests.append(url)
        body = self.server.pages.get(url, b"")
        refusal = [status for part, status in self.server.refusals.items() if part in url]
        self.send_response(refusal[0] if refusal else 200 if body else 404)
        self.send_header("Content-Type", "text/html" if url[-1] == "/" else "application/zip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def _make_certificates(folder):
    """Writes an authority that only these tests trust, and returns a context that it signed."""
    key = ec.generate_private_key(ec.SECP256R1())

    def name(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def certificate(subject, *extensions):
        dates = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
        serial, public = x509.random_serial_number(), key.public_key()
        builder = x509.CertificateBuilder(name("tests"), name(subject), public, serial, *dates)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    (folder / "authority.pem").write_bytes(certificate("tests", x509.BasicConstraints(True, None)))
    hosts = x509.SubjectAlternativeName(map(x509.DNSName, ["download.pytorch.org", "pypi.org"]))
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "server.pem").write_bytes(certificate("index", hosts) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context


class Computer:
    """Gives this process and its children made-up GPUs, and only the index for a network."""

    def __init__(self, folder, index, monkeypatch):
        self.folder, self.index, self._monkeypatch = folder, index, monkeypatch
        self.programs, self.said = folder / "programs", []
        index.requests.clear()
        index.refusals.clear()
        variables = index.variables() | {"PATH": str(self.programs)}
        for name in set(os.environ) - set(variables):
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("add_package.installer.gpus._TOOL_FOLDERS", [])
        monkeypatch.setattr("add_package.installer.gpus._has_intel_gpu", lambda: False)
        self.tools = _link_pip_and_uv(folder / "tools")

    def set_machine(self, **facts):
        """Changes what the fake torch finds: `gpus`, `driver`, `errors` by build, `lacks`."""
        machine = json.loads(os.environ.get("FAKE_MACHINE", "{}")) | facts
        self._monkeypatch.setenv("FAKE_MACHINE", json.dumps(machine))

    def plug_in(self, *rows, folder=None):
        """Installs an nvidia-smi with these rows of "name, driver_version, compute_cap"."""
        fields = [row.split(", ") for row in rows]
        driver = int(fields[0][1].partition(".")[0])
        self.set_machine(driver=driver, gpus=[float(row[2]) for row in fields])

        def echo(lines):
            return "printf '%s\\r\\n' " + " ".join(f"'{line}'" for line in lines)

        with_capability = echo(["name, driver_version, compute_cap", *rows])
        if driver < 500:
            with_capability = echo(['Field "compute_cap" is not a valid field to query.', ""])
        without = echo(["name, driver_version", *(", ".join(row[:2]) for row in fields)])
        listing = echo(f"GPU {n}: {row[0]} (UUID: GPU-0)" for n, row in enumerate(fields))
        cases = f"*compute_cap*) {with_capability};; --query*) {without};; -L) {listing};;"
        script((folder or self.programs) / "nvidia-smi", f'case "$1" in {cases} esac')

    def python(self, name, *wheels):
        """Makes an environment with these wheels, which borrows pip and uv to save seconds."""
        venv.create(self.folder / name, symlinks=True)
        environment = Environment(self.folder / name, self.said.append)
        (environment.site_folder / "tools.pth").write_text(str(self.tools))
        for a_wheel in wheels:
            unpack(a_wheel, environment.site_folder)
        return environment

    def cut_off(self):
        """Leaves the computer with no network: its proxy's port is closed."""
        self._closed = socket.socket()
        self._closed.bind(("127.0.0.1", 0))
        self._monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{self._closed.getsockname()[1]}")


def _link_pip_and_uv(folder):
    import uv

    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "uv").symlink_to(uv.find_uv_bin())
    for name in ("pip", "uv"):
        site = Path(metadata.distribution(name).locate_file(""))
        for path in [site / name, *site.glob(f"{name}-*.dist-info")]:
            (folder / path.name).symlink_to(path)
    return folder
