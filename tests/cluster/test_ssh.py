"""Logging in, and finding Python, against real sshds."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import paramiko
import pytest

from add_package.cluster.host_list import HostSpec
from add_package.cluster.remote.session import HostSession
from add_package.cluster.remote.shell_quoting import python_command
from add_package.cluster.ssh import tunnel
from add_package.cluster.ssh.connection import SshConnection
from add_package.cluster.ssh.login import resolve
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError
from center_fixture import COMMAND, hosts_that_compute, needs_root, needs_sshd, script
from sshd import make_key
from support import wait_until

pytestmark = needs_sshd


@pytest.fixture(autouse=True)
def users_home(center, monkeypatch):
    monkeypatch.setenv("HOME", center.env["HOME"])


def log_in(host, prompts=None, **options):
    spec = HostSpec(host) if isinstance(host, str) else HostSpec(host.address, port=host.port)
    return contextlib.closing(SshConnection(resolve(spec, **options), prompts or Prompts()))


def python_on(host, named=None):
    with (
        log_in(host) as connection,
        contextlib.closing(HostSession(connection, named, False, print)) as session,
    ):
        return session.python


def test_a_tunnel_outlasts_its_connections_however_late_their_ends_are_sent(center, monkeypatch):
    send, close = paramiko.Transport._send_user_message, paramiko.Channel.close

    def send_late(transport, message):
        if message.asbytes()[0] == paramiko.common.MSG_CHANNEL_EOF:
            time.sleep(0.05)
        send(transport, message)

    def close_late(channel):
        time.sleep(0.01)
        close(channel)

    monkeypatch.setattr(paramiko.Transport, "_send_user_message", send_late)
    monkeypatch.setattr(paramiko.Channel, "close", close_late)
    with log_in(center.host()) as connection, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        port = tunnel.forward(connection, 0, server.getsockname())
        for _ in range(20):
            with (
                socket.create_connection(("127.0.0.1", port), 30) as far,
                server.accept()[0] as near,
            ):
                far.sendall(b"?")
                assert near.recv(1) == b"?"
                near.sendall(b"!")
                assert far.recv(1) == b"!"
                far.shutdown(socket.SHUT_WR)
                assert near.recv(1) == far.recv(1) == b""
        assert connection.is_alive()


def environment_at(folder):
    """A Python that has what this one has."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (next(folder.glob("lib/*/site-packages")) / "all.pth").write_text("\n".join(sys.path[1:]))
    return str(folder / "bin" / "python")


def test_host_keys_are_learned_hashed_matched_by_pattern_and_revoked(center):
    host, file = center.host(known=False), center.ssh / "known_hosts"
    key = host.known_hosts_line.split(" ", 1)[1]
    file.write_text(f"@cert-authority *.example {key}not a valid line")
    with pytest.raises(HostError, match=r"unknown \(ssh-ed25519 SHA256:"), log_in(host):
        pass
    with log_in(host, accept_new=True), log_in(host):
        assert file.read_text().endswith(f"line\n{host.known_hosts_line.rsplit(' ', 1)[0]}\n")
    file.write_text(host.known_hosts_line)
    subprocess.run(["ssh-keygen", "-H", "-f", file], check=True, capture_output=True)
    with log_in(host):
        assert file.read_text().startswith("|1|")
    file.write_text(f"other,[127.0.0.?]:* {key}")
    with log_in(host):
        file.write_text(f"{host.known_hosts_line}@revoked * {key}")
    with pytest.raises(HostError, match="revoked"), log_in(host, accept_new=True):
        pass


def test_a_changed_key_is_refused_even_when_new_ones_are_accepted(center):
    host, other = center.host(known=False), center.host(known=False)
    (center.ssh / "known_hosts").write_text(
        other.known_hosts_line.replace(str(other.port), str(host.port))
    )
    with (
        pytest.raises(HostError, match=r"has changed[\s\S]*delete line 1"),
        log_in(host, accept_new=True),
    ):
        pass
    assert "Accepted" not in host.log.read_text()


def test_an_alias_with_an_include_a_jump_host_and_its_own_key(center, tmp_path):
    key = make_key(tmp_path / "rsa key", kind="rsa")
    shutil.copy(f"{key}.pub", tmp_path / "authorized.pub")
    jump, target = center.host(), center.host(key=tmp_path / "authorized")
    (center.ssh / "config").write_text(
        f"Include more/*\nHost gate\n HostName 127.0.0.1\n Port {jump.port}\n"
    )
    (center.ssh / "more").mkdir()
    (center.ssh / "more" / "lab").write_text(
        f"Host lab\n HostName 127.0.0.1\n Port {target.port}\n"
        f' User {getpass.getuser()}\n IdentityFile "{key}"\n ProxyJump gate\n'
    )
    center.up("lab", "--link", "tunnel")
    assert hosts_that_compute() == {"lab"}
    assert "Accepted publickey" in jump.log.read_text()


def test_two_names_for_one_computer_start_it_once(center):
    host = center.host()
    (center.ssh / "config").write_text(f"Host twin\n HostName 127.0.0.1\n Port {host.port}\n")
    assert len(center.up(host, "twin")["workers"]) == 1
    assert len(center.up(host, "twin")["workers"]) == 1


def test_a_key_in_the_agent(center, tmp_path, monkeypatch):
    key = make_key(tmp_path / "key")
    host, socket = center.host(key=key), f"/tmp/add-package-agent-{os.getpid()}"
    with pytest.raises(HostError, match="refused the login"), log_in(host):
        pass
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
        try:
            wait_until(Path(socket).exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", socket)
            subprocess.run(["ssh-add", "-q", key], check=True)
            with log_in(host) as connection:
                assert connection.is_alive()
        finally:
            agent.terminate()


class Passphrases(Prompts):
    def __init__(self, *answers):
        self.answers = list(answers)

    def secret(self, question):
        return self.answers.pop(0)


@pytest.mark.parametrize("passphrase", ["", "sésame"])
@pytest.mark.parametrize(
    ("kind", "form"),
    [("ed25519", "RFC4716"), ("ecdsa", "RFC4716"), ("ecdsa", "PEM"), ("rsa", "PEM")],
)
def test_each_kind_of_key_file_logs_in(center, kind, form, passphrase):
    key = center.ssh / f"id_{kind}"
    options = ["-t", kind, "-m", form, "-N", passphrase, "-a", "1", "-f", key]
    subprocess.run(["ssh-keygen", "-q", *options], check=True)
    key.write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    host = center.host(key=key)
    if passphrase:
        with pytest.raises(HostError, match="needs its passphrase"), log_in(host):
            pass
    prompts = Passphrases(*["wrong", passphrase] * bool(passphrase))
    with log_in(host, prompts) as connection:
        assert (connection.is_alive(), prompts.answers) == (True, [])


def test_a_file_that_is_no_key_is_named(center, tmp_path):
    host = center.host(key=make_key(tmp_path / "key"))
    shutil.copy(tmp_path / "key.pub", center.ssh / "id_rsa")
    with pytest.raises(HostError, match="id_rsa is not a private key"), log_in(host):
        pass


def test_a_key_with_a_certificate_logs_in_by_either(center, tmp_path):
    knows_the_key, authority = center.host(), make_key(tmp_path / "authority")
    signing = ["-s", authority, "-I", "test", "-n", getpass.getuser()]
    subprocess.run(["ssh-keygen", "-q", *signing, center.ssh / "id_ed25519.pub"], check=True)
    knows_the_authority = center.host(
        key=make_key(tmp_path / "other"), options=[f"TrustedUserCAKeys {authority}.pub"]
    )
    for host in (knows_the_key, knows_the_authority):
        with log_in(host) as connection:
            assert connection.is_alive()


def converse(center, arguments, *exchanges):
    """Runs `up` at a terminal. Returns its exit code and all that it showed."""
    pexpect = pytest.importorskip("pexpect")
    words = [*COMMAND[1:], "up", "--no-center-worker", "--workers-per-host=1", *map(str, arguments)]
    terminal = pexpect.spawn(
        COMMAND[0], words, env={**os.environ, **center.env}, encoding="utf-8", timeout=90
    )
    shown = ""
    for question, answer in exchanges:
        terminal.expect_exact(question)
        shown += terminal.before
        terminal.sendline(answer)
    return (shown := shown + terminal.read()) and terminal.wait(), shown


def test_a_new_host_key_and_a_passphrase_are_asked_for(center, tmp_path):
    key = make_key(tmp_path / "key", "open sesame")
    host = center.host(known=False, key=key)
    exchanges = ("Trust it?", "yes"), ("Passphrase", "wrong"), ("Passphrase", "open sesame")
    code, shown = converse(center, [host, "-i", key, "--link", "tunnel"], *exchanges)
    assert (code, "sesame" in shown) == (0, False), shown
    assert hosts_that_compute()


@needs_root
def test_another_user_with_a_password(center, tmp_path):
    """The account exists only in this sshd's view of /etc."""
    hashed = subprocess.check_output(["openssl", "passwd", "-6", "open sesame"], text=True).strip()
    (tmp_path / "passwd").write_text(
        f"{Path('/etc/passwd').read_text()}ada:x:0:0::{tmp_path}:/bin/sh\n"
    )
    (tmp_path / "shadow").write_text(f"ada:{hashed}:20000:0:99999:7:::\n")
    mounts = [f"mount --bind {tmp_path / name} /etc/{name}" for name in ("passwd", "shadow")]
    prefix = ["unshare", "-m", "sh", "-c", f'{" && ".join(mounts)} && exec "$@"', "sh"]
    host = center.host(
        prefix=prefix, options=["PasswordAuthentication yes", "PubkeyAuthentication no"]
    )

    assert "run this in a terminal" in center.up(f"ada@{host}", code=1)["failed"]["127.0.0.1"]
    code, shown = converse(center, [f"ada@{host}"], *[("Password of ada", "wrong")] * 3)
    assert (code, "The password was refused" in shown) == (1, True), shown
    code, shown = converse(
        center, [f"ada@{host}", "--link", "tunnel"], ("Password of ada", "open sesame")
    )
    assert (code, "sesame" in shown) == (0, False), shown
    assert hosts_that_compute()
    stored = [
        file
        for file in tmp_path.rglob("*")
        if file.is_file() and b"open sesame" in file.read_bytes()
    ]
    assert stored == []
    center.run("down")
    center.assert_nothing_is_left()


def test_a_python_whose_path_has_spaces(center, tmp_path):
    python = environment_at(tmp_path / "Program Files" / "env")
    assert python_on(center.host(), python) == python


def test_a_conda_environment_that_is_not_on_the_path(center):
    host = center.host(env={"PATH": "/usr/bin:/bin"})
    python = environment_at(host.home / "miniconda3" / "envs" / "torch")
    assert python_on(host) == python


def test_an_environment_that_only_an_interactive_shell_activates(center, tmp_path):
    host = center.host(env={"PATH": "/usr/bin:/bin", "SHELL": "/bin/bash"})
    python = environment_at(tmp_path / "somewhere")
    (host.home / ".bashrc").write_text(
        f"echo Welcome; case $- in *i*) PATH={Path(python).parent}:$PATH;; esac"
    )
    assert python_on(host) == python


def test_a_host_without_python_says_so(center):
    host = center.host(options=["ForceCommand echo \"'python' is not recognized\"; exit 1"])
    with pytest.raises(HostError, match="found no Python there"):
        python_on(host)


@pytest.mark.parametrize("shell", ["no shell at all", "PowerShell"])
def test_a_host_whose_shell_is_not_posix(center, tmp_path, shell):
    if shell == "PowerShell":
        pwsh = shutil.which("pwsh") or pytest.skip("no pwsh")
        runner = f'{pwsh} -NoProfile -Command "$SSH_ORIGINAL_COMMAND"'
    else:
        words = "shlex.split(os.environ['SSH_ORIGINAL_COMMAND'])"
        code = f"import os, shlex; words = {words}; os.execvp(words[0], words)"
        runner = f"{sys.executable} -c {shlex.quote(code)}"
    host = center.host(options=[f"ForceCommand {script(tmp_path / 'shell', f'exec {runner}')}"])
    center.up(host, "--python", environment_at(tmp_path / "with space"))
    assert hosts_that_compute()


def patched(tmp_path, code):
    """The environment of a host whose Python runs this code at its start."""
    folder = tmp_path / f"patch{len(list(tmp_path.glob('patch*')))}"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def test_where_a_process_may_not_outlive_the_session_the_center_holds_it_open(center, tmp_path):
    refusal = """
import signal
import subprocess
start = subprocess.Popen.__init__
def refuse_once(self, command, *args, refused=[], **options):
    if "add_package.worker.agent" in command and not refused:
        raise refused.append(1) or PermissionError("as Windows does")
    start(self, command, *args, **options)
subprocess.Popen.__init__ = refuse_once
"""
    center.up(center.host(env=patched(tmp_path, refusal)), "--python", sys.executable)
    assert hosts_that_compute()
    assert center.running("add_package.cluster.remote.host_service")
    center.run("down")
    center.assert_nothing_is_left()


def test_torch_versions_are_listed_and_one_that_is_too_old_is_refused(center, tmp_path):
    def having(version):
        code = f"""
import sys
if "add_package.worker_main" in sys.orig_argv:
    import torch
    torch.__version__ = type(torch.__version__)({version!r})
"""
        return center.host(env=patched(tmp_path, code))

    newer, older = having("2.99.0"), having("2.4.1")
    report = center.up(newer, older, "--python", sys.executable, code=1)
    assert report["hosts"][1]["torch"] == "2.99.0"
    assert "it has torch 2.4.1, and needs 2.9" in report["failed"][str(older)]


def test_ctrl_c_at_a_prompt_leaves_the_terminal_echoing(center, tmp_path):
    pexpect = pytest.importorskip("pexpect")
    key = make_key(tmp_path / "key", "open sesame")
    words = [*COMMAND[1:], "up", "--no-center-worker", "-i", str(key), str(center.host(key=key))]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    terminal = pexpect.spawn(
        COMMAND[0], words, env={**os.environ, **center.env}, preexec_fn=restore
    )
    terminal.expect_exact("Passphrase")
    wait_until(lambda: not terminal.getecho())
    terminal.sendintr()
    terminal.expect_exact("Interrupted.")
    assert terminal.getecho()
    center.assert_nothing_is_left()


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "fish", "tcsh", "pwsh"])
def test_a_pythons_path_stays_text_in_every_shell(center, tmp_path, shell):
    program = shutil.which(shell) or pytest.skip(f"no {shell}")
    runner = script(tmp_path / "shell", f'exec {program} -c "$SSH_ORIGINAL_COMMAND"')
    host = center.host(options=[f"ForceCommand {runner}"])
    for name in (
        "a$b",
        "a b's; (c) & *",
        f'`true` $(true) "%PATH%" !1 \'\u2019 {{a,b}} {chr(92) * 2}',
    ):
        if shell == "pwsh":
            name = name.replace("\\", "")  # It takes that for a separator on every system.
        python = script(tmp_path / name / "python", f'exec {shlex.quote(sys.executable)} "$@"')
        assert python_on(host, str(python)) == sys.executable


def test_a_percent_sign_and_an_ampersand_stay_text_for_cmd():
    command, _ = python_command(r"C:\R&D $1\%OS%\python.exe", "-V", lambda _: "Windows_NT $ShellId")
    assert command == r'"C:\R&D $1\"^%"OS"^%"\python.exe" -V'
