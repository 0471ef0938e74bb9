"""A mirror and its server, with nothing but function calls between them."""

import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Dataset, Subset
from tqdm import tqdm

import add_package as ap
from add_package.data.folders import download, guard, names, paths, shares
from add_package.data.folders.job_files import Mirrors
from add_package.data.folders.messages import (
    PIECE_BYTES,
    FilesUnavailable,
    Folder,
    SharedFolders,
    WantedPiece,
    WantIndex,
    WantPieces,
)
from add_package.data.folders.sample_files import FileIndex, files_of_samples
from add_package.data.folders.server import FileServer
from add_package.data.tables import NotArrived
from add_package.replication.missing_files import may_overlook_files
from add_package.replication.reachable import reachable
from add_package.storage import folder_cache
from add_package.storage.folder_cache import FolderCache
from add_package.wire import pickling
from add_package.wire.packing import pack
from support import traced_memory


class Link:
    """Each `run` is a new program on the master, and a new worker on the host."""

    def __init__(self, folder):
        self.cache, self.traffic = FolderCache(folder), 0
        self.before_answer = lambda: None

    def open(self, root):
        declared = shares.shared_by("")
        (share,) = (share for share in declared if share.root == str(root))
        self.server = FileServer([listing := share.listing(declared)])
        self.traffic, self.listing = 0, listing
        return Mirrors(self.cache).open(shares.describe([listing]), self.ask)

    def ask(self, question):
        self.before_answer()
        answer = self.server.answer("worker", question)
        self.traffic += len(answer)
        return answer

    def run(self, root):
        """Asserts that the mirror equals the folder, and returns the bytes of files sent."""
        (files := self.open(root)).pull(None, self.ask)
        self.mirror = Path(files.paths.to_host(str(root)))
        assert contents(self.mirror) == contents(root) and files.is_complete
        return self.server.bytes_sent


def contents(root):
    found = [root] if root.is_file() else root.rglob("*")
    return {p.relative_to(root): p.is_file() and p.read_bytes() for p in found}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "photos" / "empty").mkdir(parents=True)
    (tmp_path / "photos" / "Köln 猫").mkdir()
    for name, size in {
        "a": 10,
        "none": 0,
        "Köln 猫/b.jpg": 1000,
        "large": 5 * PIECE_BYTES // 2,
    }.items():
        (tmp_path / "photos" / name).write_bytes(os.urandom(size))
    return ap.share(tmp_path / "photos")


@pytest.fixture
def link(tmp_path, monkeypatch):
    """The host has nothing at the master's own paths."""
    candidates = download._candidates
    hidden = lambda places, at: candidates(places._replace(original=tmp_path / "?"), at)  # noqa: E731
    monkeypatch.setattr(download, "_candidates", hidden)
    return Link(tmp_path / "host")


def test_a_progress_bar_shows_the_first_transfer_alone(root, link, monkeypatch, capsys):
    monkeypatch.setattr("add_package.reporting.progress_bar._DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    link.before_answer = lambda: time.sleep(0.11)  # tqdm draws at most ten times a second.
    total = tqdm.format_sizeof(link.run(root))
    assert re.search(rf"Sending photos: +\d+%.*/{total}", capsys.readouterr().err)
    link.run(root)
    assert not capsys.readouterr().err


def test_only_what_has_changed_travels_again(root, link):
    assert link.run(root) == 1010 + 5 * PIECE_BYTES // 2
    assert link.run(root) == 0 and link.traffic < 100
    (root / "large").touch()
    assert link.run(root) == 0

    before = (root / "a").stat()
    (root / "a").write_bytes(b"0123456789")
    if os.name != "nt":  # Windows's listings show no edit that restores the time.
        os.utime(root / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    with (root / "large").open("r+b") as file:
        file.seek(PIECE_BYTES + 5)
        file.write(b"edited")
    assert link.run(root) == 10 + PIECE_BYTES

    (root / "Köln 猫").rename(root / "cats")
    (root / "large").rename(root / "empty" / "moved")
    assert link.run(root) == 0

    shutil.rmtree(root / "cats")
    (root / "cats").write_text("now a file")
    (root / "a").unlink()
    (root / "a").mkdir()
    assert link.run(root) == 10
    assert link.cache.size() == pytest.approx(5 * PIECE_BYTES // 2, abs=3000)


def test_a_single_file_travels(root, link, tmp_path):
    (tmp_path / "labels.csv").write_text("cat")
    assert link.run(ap.share(tmp_path / "labels.csv")) == 3


def test_a_host_that_has_equal_files_at_that_path_is_sent_nothing(root, tmp_path):
    assert Link(tmp_path / "host").run(root) == 0


def test_a_broken_transfer_resumes(root, link):
    def break_off():
        if link.server.bytes_sent > PIECE_BYTES:
            raise ConnectionResetError

    link.before_answer = break_off
    with pytest.raises(FilesUnavailable):
        link.run(root)
    sent, link.before_answer = link.server.bytes_sent, lambda: None
    assert sent + link.run(root) == 1010 + 5 * PIECE_BYTES // 2


def test_a_file_that_changes_in_transit_arrives_as_it_is_then(root, link, caplog):
    def rewrite(times):
        if link.server.bytes_sent > PIECE_BYTES and times:
            times.pop()
            (root / "large").write_bytes(os.urandom(2 * PIECE_BYTES + len(times) + 1))

    link.before_answer = lambda times=[0]: rewrite(times)
    link.run(root)
    assert f"{root / 'large'} changed while it travelled" in caplog.text
    link.cache.clear()
    link.before_answer = lambda times=[0] * 99: rewrite(times)
    with pytest.raises(FilesUnavailable, match="large keeps changing while it travels"):
        link.run(root)
    assert not (link.mirror / "large").exists()


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_are_followed_only_within_what_is_shared(root, link, tmp_path, caplog):
    (tmp_path / "secret").write_text("secret")
    targets = {"in": root / "a", "folder": root / "Köln 猫", "loop": root, "broken": root / "?"}
    for name, target in (targets | {"out": tmp_path / "secret", "up": tmp_path}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    link.open(root).pull(None, link.ask)
    listed = {entry.name for entry in link.listing.entries}
    assert {"in", "folder/b.jpg"} < listed and not listed & {"out", "up", "loop", "broken", "pipe"}
    assert caplog.text.count("leads out of the shared folders, and so do 1 more") == 1


def test_a_request_for_a_file_outside_the_shared_folders_is_refused(root, link, tmp_path):
    (tmp_path / "secret").write_text("secret")
    link.open(root)
    digest, number = link.listing.folder.listing, link.listing.numbers[os.path.normcase(root / "a")]

    def piece(file, offset=0):
        return link.ask(pack(WantPieces(digest, [WantedPiece(file, offset, [])], 0)))

    assert (root / "a").read_bytes() in piece(number)
    for file in (-1, len(link.listing.entries)):
        with pytest.raises(ap.Error, match="no such file in the shared folders"):
            piece(file)
    with pytest.raises(ap.Error, match="not a valid message"):
        piece(str(tmp_path / "secret"))
    with pytest.raises(ap.Error, match="not shared with this job"):
        link.ask(pack(WantIndex(bytes(32))))
    if os.name != "nt":
        (root / "a").unlink()
        (root / "a").symlink_to(tmp_path / "secret")
        with pytest.raises(ap.Error, match="leads out of the shared folders"):
            piece(number)


def test_a_full_cache_evicts_what_is_not_in_use_or_says_so(root, link, tmp_path, monkeypatch):
    monkeypatch.setenv("ADD_PACKAGE_CACHE", "7MB")
    shutil.copytree(root, tmp_path / "others")
    link.run(root)
    first = link.open(root)
    with pytest.raises(FilesUnavailable, match=r"cache is full.*ADD_PACKAGE_CACHE"):
        link.run(ap.share(tmp_path / "others"))
    monkeypatch.setattr(folder_cache, "_IN_USE_SECONDS", -1)
    link.run(tmp_path / "others")
    assert link.cache.size() < 7e6 and not Path(first.paths.roots[0]).exists()
    monkeypatch.chdir(tmp_path)
    with (
        pytest.raises(FilesUnavailable, match="emptied while the files were in use"),
        first.in_use(),
    ):
        pass


def test_many_files_are_listed_in_pages_and_memory_does_not_grow_with_their_bytes(root, link):
    for number in range(3000):
        (root / "empty" / f"{number}.txt").touch()
    with (root / "large").open("wb") as file:
        file.truncate(30 * PIECE_BYTES)
    with traced_memory() as peak:
        link.open(root).pull(None, link.ask)
        assert peak() < 10 * PIECE_BYTES
    (root / "empty" / "new.txt").write_text("new")
    link.open(root).pull(None, link.ask)
    assert link.server.bytes_sent == 3 and link.traffic < sum(map(len, link.listing.pages))


@pytest.mark.skipif(os.name == "nt", reason="the names cannot be made")
def test_names_that_windows_cannot_hold_are_named(root, link, caplog, monkeypatch):
    for name in ("cat.jpg", "Cat.JPG", "12:30.png"):
        (root / name).write_text(name)
    link.run(root)
    assert "'Cat.JPG' and 'cat.jpg' would be the same file" in caplog.text
    assert "does not allow the name '12:30.png'" in caplog.text
    monkeypatch.setattr(paths, "folds_names", lambda folder: True)
    with pytest.raises(FilesUnavailable, match=r"would be the same file.*Rename it"):
        link.run(root)


def test_which_names_collide_or_are_forbidden():
    assert names.collision(["caf\u00e9", "cafe\u0301"]) and not names.collision(["a/b", "b/a"])
    assert all(names.forbidden_on_windows([n]) for n in ("a/NUL.txt", "com1", "a./b", "b ", "a?"))
    assert not names.forbidden_on_windows(["", "nullable", "a/.b", "console/x.y z"])


def path_map(tmp_path, root, cwd, real=None):
    folders = [Folder(root, real or root, b"")]
    return paths.PathMap(SharedFolders("center", cwd, "\\" in root, True, folders), tmp_path)


def test_a_windows_masters_paths_are_translated_and_come_back(tmp_path):
    found = path_map(tmp_path, r"C:\Users\ada\photos", r"C:\Users\ada", r"D:\photos")
    local = Path(found.base, "C/Users/ada/photos/cats/1.jpg")
    spellings = r"c:\users\ADA\Photos\cats\1.jpg", "D:/photos/cats/1.jpg", r"photos\x\..\cats\1.jpg"
    assert {found.to_host(text) for text in spellings} == {str(local)}
    assert found.to_master(str(local)) == spellings[0] and Path(found.cwd) == local.parents[2]
    assert found.to_master(str(local.with_suffix(".txt"))) == r"C:\Users\ada\photos\cats\1.txt"
    assert found.to_host(r"C:\Users\ada\photos2") == r"C:\Users\ada\photos2"


@given(st.lists(st.text("ab .é猫", min_size=1).filter(lambda name: name.strip(". ")), max_size=3))
def test_any_path_comes_back_as_it_left(parts):
    found, text = (
        path_map(Path("/cache").absolute(), "/data/x", "/home"),
        "/".join(["/data/x", *parts]),
    )
    assert found.to_host(text).startswith(found.roots[0])
    assert found.to_master(found.to_host(text)) == text


def test_paths_are_found_at_any_depth_and_words_stay_words(root, tmp_path, monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)

    def values(file):
        texts = [str(file)]
        return {
            texts[0]: (file, np.array(texts), np.array(texts)[0]),
            "frame": pandas.Series(texts),
        }

    def travelled(value):
        finder = paths.PathFinder(shares.shared_by(""))
        pickled = bytearray().join(pickling.dumps(value, paths=finder).buffers)
        return pickling.loads(pickled, locate=lambda text: text + "!"), len(finder.used)

    assert repr(travelled(values(root / "a"))) == repr((values(root / "a!"), 1))
    assert travelled(["photos", Path("photos/a")]) == (["photos", Path("photos/a")], 1)
    others = [f"{root}2", str(root / ".." / "secret"), "photos of cats", "photos/\0"]
    assert travelled(others) == (others, 0)


def test_share_returns_at_once_or_says_what_is_wrong(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ap.share("photos/") == root == tmp_path / "photos"
    assert [share.root for share in shares.shared_by("") if ap.share(root / "empty")] == [str(root)]
    with pytest.raises(FileNotFoundError, match=r"Cannot share 'fotos'.*working folder") as raised:
        ap.share("fotos")
    assert isinstance(raised.value, ap.Error)
    for wrong in (None, b"photos", ["photos"], ""):
        with pytest.raises(ap.Error, match=r"share (takes|got)"):
            ap.share(wrong)


def test_a_mirror_refuses_writes_and_a_missing_file_cannot_be_swallowed(root, tmp_path):
    with guard.read_only([str(root)]):
        (tmp_path / "elsewhere").write_bytes((root / "a").read_bytes())
        with pytest.raises(PermissionError, match="travels one way"):
            (root / "out.png").write_text("lost")
    for action in ((root / "b").read_bytes, lambda: list(root.glob("*"))):
        with pytest.raises(NotArrived), guard.incomplete([str(root)]):
            try:  # noqa: SIM105
                action()
            except BaseException:
                pass


class Holding(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 3


def test_a_samples_files_are_found_in_the_usual_data_sets(tmp_path):
    pandas = pytest.importorskip("pandas")
    images, masks = (
        [str(tmp_path / f"{kind}/{n}.{end}") for n in "abc"]
        for kind, end in (("i", "jpg"), ("m", "png"))
    )
    index = FileIndex({os.path.normcase(path): n for n, path in enumerate(images + masks)})
    one, both = [[0], [1], [2]], [[0, 3], [1, 4], [2, 5]]
    listed = Holding(samples=[(Path(path), 7) for path in images])
    for dataset, expected in [
        (listed, one),
        (images, one),
        (Holding(subset=Subset(listed, [2, 0, 1])), [[2], [0], [1]]),
        (ConcatDataset([listed, masks]), [[n] for n in range(6)]),
        (
            Holding(rows=[{"image": i, "label": m} for i, m in zip(images, masks, strict=True)]),
            both,
        ),
        (Holding(ids=np.array(["a", "b", "c"])), both),
        (Holding(table=pandas.DataFrame({"file": ["a.jpg", "b.jpg", "c.jpg"], "y": 0})), one),
    ]:
        assert files_of_samples(dataset, index).tolist() == expected
    assert files_of_samples(Holding(root=str(tmp_path)), index) is None


def test_code_that_could_overlook_a_missing_file_is_recognized():
    def opens(self, path):
        with path.open() as file:
            return self.transform(file) if self.transform is not None else file

    def reads(self, path):
        return self.cv2.imread(path) if self.transform is None else 0

    def asks(self, path):
        return path.exists() and path.read_bytes()

    def tests_for_none(self, path):
        image = self.cv2.imread(path)
        return 0 if image is None else image

    def catches(self, path):
        try:
            return self.read(path)
        except OSError:
            return 0

    functions = opens, reads, asks, tests_for_none, catches
    found = [may_overlook_files(list(reachable({"f": f})), counts_except=True) for f in functions]
    assert found == [False, False, True, True, True]
