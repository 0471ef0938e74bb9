"""ssh_config means what it means to ssh."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from add_package.cluster.host_list import HostSpec
from add_package.cluster.ssh.login import resolve
from add_package.errors import HostError

needs_ssh = pytest.mark.skipif(not shutil.which("ssh") or sys.platform == "win32", reason="no ssh")
CLEAN = "Host lab\n HostName 192.0.2.7\n Port 2222\n User ada\n"
SAVED = {
    "clean": CLEAN,
    "comments": CLEAN.replace("\n", "  # router\n"),
    "Match final all": CLEAN.replace(" User", "Match final all\n User"),
    "equals and quotes": CLEAN.replace("Port 2222", "port=2222").replace("ada", '"ada"'),
    "CR": CLEAN.replace("\n", "\r"),
    "Notepad": "\ufeff" + CLEAN.replace("\n", "\r\n"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "Ada L"))
    (Path.home() / ".ssh").mkdir(parents=True)

    def read(text, host="lab", encoding="utf-8", **settings):
        (Path.home() / ".ssh" / "config").write_bytes(text.encode(encoding))
        return resolve(HostSpec(host, **settings))

    return read


@pytest.mark.parametrize("reader", [pytest.param("ssh", marks=needs_ssh), "paramiko"])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_like_a_clean_one(read, monkeypatch, reader, name):
    if reader == "paramiko":
        monkeypatch.setenv("PATH", "")
    for host in ("lab", "LAB") if name == "clean" else ("lab",):
        login = read(SAVED[name], host)
        assert (login.hostname, login.port, login.user) == ("192.0.2.7", 2222, "ada")
        assert login.known_hosts[0] == str(Path.home() / ".ssh" / "known_hosts")


@needs_ssh
def test_what_powershell_saved_is_read(read):
    assert read(CLEAN, encoding="utf-16").port == 2222


@needs_ssh
def test_matches_tokens_and_paths_with_spaces(read):
    (Path.home() / "key of ada").touch()
    (Path.home() / ".ssh" / "id_rsa").touch()
    text = """
        Match originalhost lab user ada
            IdentityFile "~/key of %r"
            UserKnownHostsFile "~/hosts of %n" /etc/hosts2
            StrictHostKeyChecking off
            ProxyJump %r@[::1]:23,gate
        Host gate
            Port 2200
            IdentitiesOnly yes
        Host piped
            ProxyCommand connect --as %r %h:%p
    """
    login = read(text, user="ada")
    assert login.key_files == [str(Path.home() / "key of ada")]
    assert login.known_hosts == [str(Path.home() / "hosts of lab"), "/etc/hosts2"]
    assert login.accepts_new_key
    first = login.jump.jump
    assert (login.jump.port, first.user, first.hostname, first.port) == (2200, "ada", "::1", 23)
    assert login.jump.key_files == [str(Path.home() / ".ssh" / "id_rsa")]
    other = read(text, user="bob")
    assert (other.key_files, other.jump, other.accepts_new_key) == ([], None, False)
    piped = read(text, "piped", user="O'Brien $x", port=2022)
    assert shlex.split(piped.proxy_command) == ["connect", "--as", "O'Brien $x", "piped:2022"]


@needs_ssh
def test_an_error_of_ssh_reaches_the_user(read):
    with pytest.raises(HostError, match=r"Ada L/\.ssh/config: line 2: Bad configuration.* prot"):
        read("Host lab\n Prot 2222\n")
