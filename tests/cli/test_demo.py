import json

import numpy as np
import pytest
import torch
from PIL import Image

from add_package.cli import main
from add_package.cli.demo import denoising, training


@pytest.mark.usefixtures("dealt")
def test_the_demo_denoises_on_the_running_cluster(cluster, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["denoised_db"] > figures["noisy_db"] + 8
    assert list(figures["tiles_by_worker"]) == [worker.name for worker in cluster.workers()]
    assert Image.open(tmp_path / "add-package-demo.png").width > 3 * 512


@pytest.mark.parametrize("has_cluster", [True, False])
def test_the_training_demo_learns_on_the_workers(cluster, monkeypatch, capsys, has_cluster):
    monkeypatch.setattr(training, "_EPOCHS", 2 if has_cluster else 1)
    monkeypatch.setattr(training, "_TEST_PICTURES", 300)
    if has_cluster:
        monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
        assert main(["demo", "train", "--json"]) == 0
        figures = json.loads(capsys.readouterr().out)
        assert min(figures["accuracy"], figures["plain_accuracy"]) > 0.7  # Chance is 0.1.
        assert set(figures["batches_by_worker"]) <= {worker.name for worker in cluster.workers()}
        assert (
            figures["batches"] / 2 < sum(figures["batches_by_worker"].values()) < figures["batches"]
        )
    else:
        monkeypatch.setattr(training, "_TRAINING_PICTURES", 1600)
        assert main(["demo", "train"]) == 0
        output, errors = capsys.readouterr()
        assert "close, not the same" in output and "All workers are on one computer" in output
        assert errors.count("Epoch 1") == 2 and "trained" not in errors


def test_the_training_demo_takes_no_picture(capsys):
    assert main(["demo", "train", "--image", "mine.png"]) == 2
    assert "without them" in capsys.readouterr().err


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


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """Saves an image, and returns the grey levels that the demo would denoise, from 0 to 1."""

    class Enough(Exception):
        pass

    def stop(pixels):
        raise Enough(pixels)

    def see(image, name, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        if image:
            image.save(tmp_path / name, **options)
        with pytest.raises(Enough) as stopped:
            main(["demo", "--image", str(tmp_path / name), "--out", str(tmp_path / "out.png")])
        (pixels,) = stopped.value.args
        assert pixels.dtype == torch.float32
        return pixels.mean(0).numpy()

    monkeypatch.setattr(denoising, "denoise", stop)
    return see


RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
INK = np.zeros((24, 32), "u1")
INK[4:12, 6:20] = 1


@pytest.mark.parametrize(("ink", "paper"), [(0, 1), (255, 0)], ids=["black", "white"])
@pytest.mark.parametrize("form", ["RGBA.png", "LA.png", "RGBA.tif", "P.png", "P.gif", "RGB.png"])
def test_a_drawing_on_transparency_is_seen(seen, caplog, form, ink, paper):
    mode, options = form.partition(".")[0], {}
    if mode == "P":
        image, options = Image.fromarray(INK).convert("P"), {"transparency": 0}
        image.putpalette([ink] * 6)
    elif mode == "RGB":  # One colour stands for transparency.
        image = Image.fromarray(np.where(INK, ink, ink ^ 1).astype("u1")).convert("RGB")
        options = {"transparency": (ink ^ 1,) * 3}
    else:
        image = Image.fromarray(np.dstack([np.full_like(INK, ink), 255 * INK])).convert(mode)
    np.testing.assert_array_equal(seen(image, form, **options), np.where(INK, ink / 255, paper))
    assert not caplog.messages


@pytest.mark.parametrize("rows", [1, 15], ids=["one pixel", "most pixels"])
@pytest.mark.parametrize(
    ("dtype", "mark", "tag"),
    [
        *(("f4", mark, None) for mark in (np.nan, np.inf, -np.inf, -9999, -3.4e38, 9.97e36, 1e6)),
        ("f4", 0.1, "0.1"),
        ("f4", -3.4e38, "-1.7976931348623157e+308"),
        ("f4", np.nan, "nan"),
        ("i4", -32768, None),
        ("u2", 65535, None),
        ("u2", 0, "0"),
    ],
)
def test_pixels_without_data_do_not_hide_the_others(seen, dtype, mark, tag, rows):
    is_data = np.ones(RAMP.shape, bool)
    is_data[4 : 4 + rows, 5 : 6 if rows == 1 else None] = False
    values = np.where(is_data, 1000 + 2000 * RAMP, mark).astype(dtype)
    grey = seen(values, "map.tif", tiffinfo={42113: tag} if tag else {})
    np.testing.assert_allclose(grey[is_data], RAMP[is_data], atol=0.01)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("12 bits.png", (4095 * RAMP).astype("u2")),
        ("big-endian.tif", (65535 * RAMP).astype(">u2")),
        ("signed.tif", (2000 * RAMP - 1500).astype("i4")),
        ("tiny.tif", (1e-12 * RAMP).astype("f4")),
        ("dark.png", (15 * RAMP).round().astype("u1")),
        ("cmyk.jpg", Image.fromarray((255 * RAMP).astype("u1")).convert("CMYK")),
        ("cmyk.tif", Image.fromarray((255 * RAMP).astype("u1")).convert("CMYK")),
    ],
)
def test_any_depth_and_colour_space_is_seen(seen, name, image):
    np.testing.assert_allclose(seen(image, name), RAMP, atol=0.04)


def test_tiffs_that_pillow_cannot_write_are_seen(seen, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "unsigned.tif", (4e9 * RAMP).astype("u4"))
    tifffile.imwrite(tmp_path / "colour.tif", np.dstack([4095 * RAMP] * 3).astype("u2"))
    for name in ("unsigned.tif", "colour.tif"):
        np.testing.assert_allclose(seen(None, name), RAMP, atol=0.07)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_a_mask_is_seen(seen, dtype):
    np.testing.assert_array_equal(seen(INK.astype(dtype), "mask.tif"), INK)


@pytest.mark.parametrize(("name", "dtype"), [("a.jpg", "u1"), ("a.png", "u2"), ("a.tif", "f4")])
def test_a_photograph_is_turned_as_its_camera_says(seen, name, dtype):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = seen((255 * RAMP).astype(dtype), name, exif=exif)
    np.testing.assert_allclose(grey, np.rot90(RAMP, -1), atol=0.04)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("clear.png", np.dstack([255 * RAMP, 0 * RAMP]).astype("u1")),
        ("red.png", Image.new("RGB", (9, 9), "red")),
        ("no data.tif", np.full((9, 9), np.nan, "f4")),
        ("level.tif", np.full((9, 9), 7, "f4")),
    ],
)
def test_an_image_with_nothing_to_show_gets_a_warning(seen, caplog, name, image):
    assert np.ptp(seen(image, name)) == 0
    assert f"{name} has nothing to show" in caplog.text
