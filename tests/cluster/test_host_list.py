import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from add_package.cluster.host_list import HostSpec, read_hosts
from add_package.errors import BadOption

CLEAN = "laptop2\nada@laptop3:2222 workers=2 python=C:\\Program Files\\Zoë\\python.exe\n"
MEANT = [
    HostSpec("laptop2"),
    HostSpec("laptop3", "ada", 2222, python="C:\\Program Files\\Zoë\\python.exe", workers=2),
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hosts").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_hosts([], tmp_path / "hosts")

    return read


SAVED = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "DOS": (CLEAN + "\x1a").encode("cp1252"),
    "CR": CLEAN.replace("\n", "\r"),
    "comments and blanks": "# mine\n\n  \t\n" + CLEAN.replace("\n", "  # note\n"),
    "tabs": CLEAN.replace(" workers", "\t\tworkers"),
    "pasted": CLEAN.replace(" workers=2", "\u00a0workers = 2\u200b"),
    "upper-case settings": CLEAN.replace("workers", "SLOTS"),
    "quoted": CLEAN.replace("C:", '"C:').replace(".exe", '.exe"'),
    "twice": CLEAN + "LAPTOP2\nlaptop3:2222 user=ada max_slots=8\n",
    "with its version": "version=1\n" + CLEAN,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_like_a_clean_one(read, name):
    assert read(SAVED[name]) == MEANT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_very_short_file_is_not_misread(read, encoding, ending):
    assert read(f"pc{ending}".encode(encoding)) == [HostSpec("pc")]
    for user in ("Åsa", "é", "Ñu"):
        assert read(f"{user}@pc{ending}".encode(encoding)) == [HostSpec("pc", user)]


def test_a_pasted_zero_width_character_or_a_foreign_comment_changes_nothing(read):
    for content in ("10.0.0.1\u200b2\n", "\u200e10.0.0.12", "10.0.0.12 # für".encode("cp850")):
        assert read(content) == [HostSpec("10.0.0.12")]


def test_every_setting_and_form_of_address(read, tmp_path):
    assert read(
        "fe80::1\n[::1]:2200 devices=0,cuda:1 key=keys/a\nme@corp@pc port=5 python='/a #b/py'"
    ) == [
        HostSpec("fe80::1"),
        HostSpec("::1", port=2200, devices="cuda:0,cuda:1", key=str(tmp_path / "keys" / "a")),
        HostSpec("pc", "me@corp", 5, python="/a #b/py"),
    ]
    assert read_hosts(["a,b", "c slots=2", "A"], None) == [
        HostSpec("a"),
        HostSpec("b"),
        HostSpec("c", workers=2),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pc:4", "port=4 or workers=4"),
        ("pc 4", "workers=4 or port=4"),
        ("pc1 pc2", "one host on each line"),
        ("pc1,pc2", "one host on each line"),
        ("pc slots=two", "whole number"),
        ("pc slots=0", "whole number"),
        ("pc:99999", "from 1 to 65535"),
        ("pc colour=red", "no setting 'colour'"),
        ("pc python=", "no value"),
        ("pc devices=gpu", "Use cpu, cuda"),
        ("ada:secret@pc", "password does not belong"),
        ("laptop2 workers=3", "but 2 in .*line 2"),
        ("version=2", "Upgrade"),
        ("pc\1\2", "not text"),
    ],
)
def test_an_ambiguous_line_is_named_by_its_number(read, line, message):
    with pytest.raises(BadOption, match=f"line 3: .*{message}") as raised:
        read(f"# hosts\nlaptop2 workers=2\n{line}\n")
    assert "secret" not in str(raised.value)


def test_a_file_with_zero_bytes_in_it_is_refused(read):
    for damage in ("\0\1\n", "\0" * 512):
        with pytest.raises(BadOption, match=r"line \d: .*one host on each line"):
            read(f"# hosts\nlaptop2 workers=2\npc{damage}")


def test_a_list_without_hosts_is_not_taken_for_the_center_alone(read):
    with pytest.raises(BadOption, match="names no host"):
        read("# laptop2\n")


def test_a_missing_file_names_the_one_that_notepad_saved(tmp_path):
    (tmp_path / "hosts.txt").touch()
    with pytest.raises(BadOption, match=r"Did you mean .*hosts\.txt"):
        read_hosts([], tmp_path / "hosts")


@given(
    st.lists(
        st.sampled_from([*"a1@:=[]#'\" ,\n\\~²", " key=", " slots=", " devices=", "::"]),
        max_size=12,
    )
)
def test_any_text_is_read_or_refused(words):
    with contextlib.suppress(BadOption):
        assert all(host.host for host in read_hosts(["".join(words)], None))


def test_a_windows_user_name_may_have_spaces(read):
    meant = [HostSpec("pc", "Ada Lovelace", workers=2)]
    assert read_hosts(["Ada Lovelace@pc slots=2"], None) == meant
    for line in (
        '"Ada Lovelace"@pc slots=2',
        '"Ada Lovelace@pc" slots=2',
        "pc user=Ada Lovelace slots=2",
    ):
        assert read(line) == meant
    with pytest.raises(BadOption, match=r"^Host 'ada:\.\.\.@pc': a password"):
        read_hosts(["ada:secret@pc"], None)
