"""Files reach two real hosts that cannot see them, for tasks, `predict` and training."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import add_package as ap
import model_zoo
import training_fixtures
from add_package.data.folders.server import FileServer
from add_package.prediction import dispatcher
from center_fixture import needs_root
from folder_fixtures import Laptop, Pictures, to_tensor, write_pictures
from support import EXACT, OwnRedis, wait_until
from training_fixtures import is_first

pytestmark = [needs_root, pytest.mark.usefixtures("predicting")]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, no_process_is_left):
    """A cluster whose only workers are on two laptops."""
    folder = tmp_path_factory.mktemp("hosts")
    with contextlib.ExitStack() as stack:
        (redis := OwnRedis(folder)).start()
        stack.callback(redis.stop)
        cluster = stack.enter_context(ap.connect(redis.address.url()))
        laptops = [Laptop(cluster, folder, name) for name in ("ada", "bob")]
        for laptop in laptops:
            stack.callback(laptop.close)
        yield cluster, laptops


@pytest.fixture
def laptops(hosts):
    for laptop in hosts[1]:
        laptop.wait()
    return hosts[1]


@pytest.fixture
def cluster(hosts, laptops):
    return hosts[0]


@pytest.fixture
def folder(laptops, tmp_path):
    """A folder that only this computer has."""
    (path := laptops[0].hidden / tmp_path.name).mkdir()
    return path


@pytest.fixture
def sent(monkeypatch):
    """The name and the bytes of each piece of a file that travels."""
    pieces, read = [], FileServer._read

    def note(server, listing, wanted):
        if isinstance((piece := read(server, listing, wanted)).data, bytes):
            pieces.append((listing.entries[wanted.file].name, len(piece.data)))
        return piece

    monkeypatch.setattr(FileServer, "_read", note)
    return pieces


def classifier():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4)).double()


def check(dataset, cluster, meeting=None, model=None, **options):
    """Asserts that `predict` equals the plain loop, paths included, and returns who computed."""
    model, loader, master = model or classifier(), DataLoader(dataset, 4, **options), os.getpid()

    def function(batch):
        if meeting and os.getpid() != master:  # Neither worker goes on before both have a batch.
            (meeting / str(os.getpid())).touch()
            wait_until(lambda: len(list(meeting.iterdir())) == 2)
        return model(batch[0]), batch[1], batch[2:], os.getpid()

    results = list(ap.predict(function, loader, cluster))
    with torch.no_grad():
        expected = list(map(function, loader))
    torch.testing.assert_close([r[:2] for r in results], [e[:2] for e in expected], **EXACT)
    assert [r[2] for r in results] == [e[2] for e in expected]
    return [pid for *_, pid in results]


def image_folder(root):
    return model_zoo.library("torchvision.datasets").ImageFolder(root, to_tensor)


def test_each_file_of_an_image_folder_crosses_once_and_an_edit_arrives(
    cluster, laptops, folder, sent, tmp_path, caplog
):
    paths = write_pictures(folder / "valid", 200)
    write_pictures(folder / "train", 8)
    data = image_folder(ap.share(folder) / "valid")
    assert set(check(data, cluster, tmp_path)[1:]) == {laptop.wait().pid for laptop in laptops}
    assert sorted(name for name, _ in sent) == [p.relative_to(folder).as_posix() for p in paths[4:]]
    for _ in range(2):
        check(data, cluster)
    first, second = (laptop.files(folder) for laptop in laptops)
    assert len(sent) == len(first) + len(second)  # No host was sent a file twice.
    paths[50].write_bytes(paths[150].read_bytes())
    assert os.getpid() not in check(data, cluster) and not caplog.text


@pytest.mark.parametrize("turn_seconds", [600, 0])
def test_a_host_gets_the_weights_once_the_other_has_them_or_has_had_its_turn(
    cluster, folder, tmp_path, monkeypatch, turn_seconds
):
    others_were_ready, submit = [], dispatcher.Dispatcher._submit

    def note(self, handle, job):
        if not (handle.is_ready or handle.jobs):
            others_were_ready.extend(h.is_ready for h in self._handles.values() if h is not handle)
        submit(self, handle, job)

    monkeypatch.setattr(dispatcher.Dispatcher, "_submit", note)
    monkeypatch.setattr(dispatcher, "_WIFI_BYTES_PER_SECOND", 1)
    monkeypatch.setattr(dispatcher, "_MAX_TURN_SECONDS", turn_seconds)
    write_pictures(folder, 40)
    large = classifier().append(nn.Linear(4, 4096).double())
    check(image_folder(ap.share(folder)), cluster, tmp_path, large)
    assert others_were_ready[0] == bool(turn_seconds)


def read_with_opencv(path):
    return importlib.import_module("cv2").imread(path)


def test_a_native_reader_in_loader_processes_gets_its_own_files(cluster, folder, sent, caplog):
    pytest.importorskip("cv2")
    paths = write_pictures(ap.share(folder))
    assert (
        os.getpid() not in check(Pictures(paths[:48], read_with_opencv), cluster, num_workers=1)[1:]
    )
    assert 0 < len(sent) <= 48 and not caplog.text


class WithNeighbours(Pictures):
    """Its list names one file for each sample, and it reads a second."""

    def __getitem__(self, index):
        image, label, path = super().__getitem__(index)
        return image + float(Path(path).with_suffix(".txt").read_text()), label, path


class WithOptionalMasks(Pictures):
    def __getitem__(self, index):
        image, label, path = super().__getitem__(index)
        return image + Path(path).with_suffix(".txt").exists(), label, path


@pytest.mark.parametrize("kind", [WithNeighbours, WithOptionalMasks])
def test_files_that_no_list_names_arrive_too(cluster, folder, caplog, kind):
    paths = write_pictures(ap.share(folder))
    for number, path in list(enumerate(paths))[:: 1 if kind is WithNeighbours else 7]:
        path.with_suffix(".txt").write_text(str(number))
    assert os.getpid() not in check(kind(paths), cluster)[-10:] and not caplog.text


class Scans(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.file = self.file or importlib.import_module("h5py").File(self.path)
        return self.file["images"][index], index


def test_one_hdf5_file_and_relative_paths(cluster, folder, monkeypatch, caplog):
    monkeypatch.chdir(folder)
    with pytest.importorskip("h5py").File("scans.h5", "w") as file:
        file["images"] = np.random.default_rng(0).random((40, 3, 8, 8))
    write_pictures("train", 40)
    ap.share("scans.h5"), ap.share("train")
    for data in (Scans("scans.h5"), image_folder("train"), Pictures(Path("train").glob("*/*"))):
        assert os.getpid() not in check(data, cluster)[1:]
    assert not caplog.text


def test_a_worker_that_is_killed_loses_no_result_and_no_file(cluster, laptops, folder, tmp_path):
    def read(path, master=os.getpid(), read=Pictures([]).read):  # noqa: B008
        if os.getpid() != master and "0042" in path and is_first(tmp_path, "died"):
            os._exit(1)
        return read(path)

    check(Pictures(write_pictures(ap.share(folder)), read), cluster)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("reader", ["ImageFolder", "silent"])
def test_the_warning_about_files_that_were_not_shared_gives_the_line(
    cluster, folder, caplog, reader
):
    def read(path):
        return Pictures([]).read(path) if Path(path).exists() else np.zeros((8, 8, 3))

    paths = write_pictures(folder, 40)
    data = image_folder(folder) if reader == "ImageFolder" else Pictures(paths, read)
    assert set(check(data, cluster)) == {os.getpid()}
    assert caplog.text.count(f"add this line to your script: ap.share({str(folder)!r})") == 2


def test_a_damaged_image_is_named_and_sends_no_more_files(cluster, folder, sent, spread, caplog):
    paths = write_pictures(ap.share(folder), 400)
    paths[30].write_bytes(paths[30].read_bytes()[:100])
    model, loader = classifier(), DataLoader(image_folder(folder), 4)
    optimizer = training_fixtures.sgd(model)
    for call in (
        lambda: list(ap.predict(model, loader, cluster)),
        lambda: ap.train_epoch(model, loader, F.cross_entropy, optimizer, cluster),
    ):
        with pytest.raises(OSError, match=f"truncated.*{paths[30].name}"):
            call()
    assert sum(map(len, ap.predict(model, loader, cluster, on_error="skip"))) == 399
    (warning,) = caplog.messages
    assert str(paths[30]) in warning and len(sent) < 2 * len(paths)


def test_the_script_of_the_manual_learns_and_each_file_crosses_about_once(
    cluster, folder, sent, spread, caplog
):
    write_pictures(folder / "train", 400), write_pictures(folder / "valid", 40, seed=1)
    photos, model = ap.share(folder), classifier()
    train = DataLoader(Pictures(sorted(photos.glob("train/*/*"))), 8, shuffle=True)
    valid, optimizer = DataLoader(image_folder(photos / "valid"), 8), training_fixtures.sgd(model)

    def step(batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        return batch[2]

    for epoch in range(3):
        seen = [path for batch in ap.train_steps(step, train, cluster) for path in batch]
        assert sorted(seen) == list(map(str, train.dataset.paths))
        assert epoch or len(sent) <= 400
        right = sum(ap.predict(lambda b: (model(b[0]).argmax(1) == b[1]).sum(), valid, cluster))
    assert right > 36 and sum(batches for _, batches in spread) > 75 and not caplog.text


def test_training_gets_the_files_that_no_list_names_or_says_what_to_share(
    cluster, folder, spread, caplog
):
    for path in (paths := write_pictures(folder)):
        path.with_suffix(".txt").write_text("0")
    model, loader = classifier(), DataLoader(WithNeighbours(paths), 2, shuffle=True)
    optimizer = training_fixtures.sgd(model)

    def step(batch):
        model(batch[0]).square().mean().backward()
        optimizer.step()
        return batch[1]

    assert len(ap.train_steps(step, loader, cluster)) == 48 and not spread
    assert f"ap.share({str(folder)!r})" in caplog.text
    ap.share(folder), caplog.clear()
    assert torch.cat(ap.train_steps(step, loader, cluster)).bincount().tolist() == [24] * 4
    assert spread and not caplog.text


class OptionalLabels(Pictures):
    """As in YOLO's layout, a picture without a file of labels is background."""

    def __getitem__(self, index):
        image, _, path = super().__getitem__(index)
        file = Path(path.replace("images", "labels")).with_suffix(".txt")
        return image, int(file.read_text()) if file.exists() else 0


def test_labels_that_may_be_missing_are_never_taken_for_missing(cluster, folder, spread, caplog):
    paths = write_pictures(folder / "images", 40)
    ap.share(folder / "images")
    for file in (folder / "labels" / path.relative_to(folder / "images") for path in paths):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".txt").write_text("1")
    model, data = classifier(), OptionalLabels(paths)
    optimizer = training_fixtures.sgd(model)

    def step(batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        return batch[1].sum()

    assert set(check(data, cluster)) == {os.getpid()}
    assert sum(ap.train_steps(step, DataLoader(data, 2), cluster)) == 40 and not spread
    # Each call gives the advice, though it may end before it has heard from both hosts.
    advice = [text for text in caplog.messages if f"ap.share({str(folder)!r})" in text]
    assert {text.partition(":")[0] for text in advice} == {"predict", "train_steps"}
    ap.share(folder / "labels"), caplog.clear()
    assert os.getpid() not in check(data, cluster)[1:]
    assert sum(ap.train_steps(step, DataLoader(data, 2), cluster)) == 40
    assert spread and not caplog.text


class NamedByPlace(Pictures):
    def __init__(self, paths, place):
        super().__init__(map(str, paths))
        self.place = place

    def __getitem__(self, index):
        return super().__getitem__(index)[0], len(self.paths[index].split("/")[self.place])


def test_a_label_from_a_fixed_place_in_an_absolute_path_stays_here(cluster, folder, caplog):
    paths = write_pictures(ap.share(folder), 40)
    assert os.getpid() not in check(NamedByPlace(paths, -2), cluster)[1:] and not caplog.text
    assert set(check(NamedByPlace(paths, len(folder.parts)), cluster)) == {os.getpid()}
    assert "Count from the end" in caplog.text


def test_skipping_does_not_hide_a_folder_that_was_not_shared(cluster, folder, caplog):
    loader = DataLoader(Pictures(write_pictures(folder, 40)), 4)
    assert sum(ap.predict(lambda batch: len(batch[0]), loader, cluster, on_error="skip")) == 40
    assert f"ap.share({str(folder)!r})" in caplog.text


def test_tasks_get_whole_folders_and_return_the_masters_paths(cluster, folder, sent, caplog):
    def survey(root, stored):
        return {path: path.read_text() for path in Path(root).iterdir()}, stored[0].read_text()

    (folder / "a.txt").write_text("one")
    with pytest.raises(FileNotFoundError):
        cluster.submit(Path.read_text, folder / "a.txt").result()
    assert f"ap.share({str(folder)!r})" in caplog.text
    ap.share(folder, cluster)
    assert cluster.submit(os.getpid).result() and not sent
    for text in ("one", "two"):
        (folder / "a.txt").write_text(text)
        found = cluster.submit(survey, str(folder), cluster.put([folder / "a.txt"])).result()
        assert found == ({folder / "a.txt": text}, text)
    assert list(cluster.map(lambda _: (folder / "a.txt").read_text(), range(20))) == ["two"] * 20
    assert len(sent) <= 3
    with pytest.raises(PermissionError, match="travels one way"):
        cluster.submit(Path.write_text, folder / "b.txt", "lost").result()


def test_a_folder_that_a_module_shares_as_it_is_imported(cluster, folder, tmp_path, monkeypatch):
    (folder / "a.txt").write_text("one")
    source = f"import add_package as ap\nROOT = ap.share({str(folder)!r})\n"
    (tmp_path / "reading.py").write_text(source + "def read(): return (ROOT / 'a.txt').read_text()")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert cluster.submit(importlib.import_module("reading").read).result() == "one"
    finally:
        del sys.modules["reading"]


def test_status_shows_the_caches_and_one_command_empties_them(cluster, laptops, folder):
    def run(*words):
        command = [sys.executable, "-m", "add_package", *words]
        env = os.environ | {"ADD_PACKAGE_URL": cluster._address.url()}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout

    (ap.share(folder) / "large").write_bytes(bytes(3_000_000))
    assert cluster.submit(os.path.getsize, folder / "large").result() == 3_000_000
    wait_until(
        lambda: max(h["cache_bytes"] for h in json.loads(run("status", "--json"))["hosts"]) > 3e6
    )
    assert " Cache " in run("status")
    assert run("cache", "--clear") == "ada: 0.0 MB\nbob: 0.0 MB\n"
    assert not any(laptop.files(folder) for laptop in laptops)
    assert cluster.submit(os.path.getsize, folder / "large").result() == 3_000_000


def test_a_host_with_a_full_disk_is_named_and_nothing_is_lost(shared_cluster, tmp_path, caplog):
    master = ap.connect(shared_cluster._address.url())
    with master, contextlib.closing(Laptop(master, tmp_path, "small", disk="300k")) as laptop:
        paths = write_pictures(folder := ap.share(laptop.hidden), 40)
        (folder / "large").write_bytes(bytes(1_000_000))
        laptop.wait()

        def is_named(text):
            assert set(master.map(os.path.getsize, [folder / "large"] * 9)) == {1_000_000}
            check(WithOptionalMasks(paths), master)
            return any(text in message and "is full" in message for message in caplog.messages)

        wait_until(lambda: is_named("leaves tasks to this computer"))
        wait_until(lambda: is_named("small is left out: the disk of"))


def test_a_run_that_stays_too_short_for_the_other_computers_says_so_once(cluster, caplog):
    model, batches = training_fixtures.cnn(), training_fixtures.loader(batch_size=128)
    optimizer, said = training_fixtures.sgd(model), []
    for _ in range(5):
        ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster)
        said.append(caplog.text.count("the run is too short to repay the workers' start"))
    assert said == [0, 0, 1, 1, 1]
