import json

import numpy as np
import pytest
from PIL import Image

from add_package.cli import main


@pytest.mark.usefixtures("dealt")
def test_the_demo_denoises_on_the_running_cluster(cluster, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["denoised_db"] > figures["noisy_db"] + 8
    assert list(figures["tiles_by_worker"]) == [worker.name for worker in cluster.workers()]
    assert Image.open(tmp_path / "add-package-demo.png").width > 3 * 512


@pytest.mark.parametrize(
    "pixels", [np.zeros((1, 1, 4), "u1"), np.arange(1200, dtype="u2").reshape(30, 40)]
)
def test_the_demo_takes_the_users_own_image(cluster, monkeypatch, tmp_path, capsys, pixels):
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
    Image.fromarray(pixels).save(tmp_path / "mine.png")
    assert (
        main(["demo", "--image", str(tmp_path / "mine.png"), "--out", str(tmp_path / "o.jpg")]) == 0
    )
    assert "Largest difference" in capsys.readouterr().out
    assert (tmp_path / "o.jpg").exists()


def test_bad_files_are_named_before_any_work(tmp_path, capsys):
    (tmp_path / "notes.png").write_text("not a picture")
    assert main(["demo", "--image", str(tmp_path / "notes.png")]) == 1
    assert main(["demo", "--image", str(tmp_path / "absent.png")]) == 1
    assert main(["demo", "--out", str(tmp_path / "absent" / "out.png")]) == 2
    first, second, third = capsys.readouterr().err.splitlines()
    assert "notes.png: not a picture" in first
    assert "absent.png: No such file" in second
    assert "existing folder" in third
