"""Draws the picture that the demo saves: its input, its output, and who computed which tile."""

from itertools import cycle
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from add_package.errors import BadOption, Error
from add_package.reporting.last_run import TileDone

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7")
# In pixels: the longer side of each of the three panels, the gap around them, and a line of text.
_PANEL, _MARGIN, _LINE = 512, 12, 26


def check_path(path: Path, source: Path | None) -> None:
    """Refuses a bad `--out` before any work is done."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or not path.parent.is_dir():
        raise BadOption(
            f"Cannot save to {path}. Give --out a .png or .jpg file in an existing folder."
        )
    if source and source.resolve() == path.resolve():
        raise BadOption(f"Saving to {path} would replace the input. Give --out another file.")


def save(path: Path, noisy: torch.Tensor, denoised: torch.Tensor, tiles: list[TileDone]) -> None:
    """Saves the three panels, with a legend of the workers below the last."""
    colours = dict(zip(sorted({tile.worker for tile in tiles}), cycle(_COLOURS)))
    panels = {"Input, with noise": _panel(noisy), "Output": _panel(denoised)}
    panels["Tiles, by worker"] = _tile_map(panels["Output"], tiles, colours)
    step, bottom = _PANEL + _MARGIN, _MARGIN + _LINE + panels["Output"].height + _MARGIN
    sheet = Image.new("RGB", (3 * step + _MARGIN, bottom + _LINE * -(-len(colours) // 3)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for index, (title, panel) in enumerate(panels.items()):
        pen.text((_MARGIN + index * step, _MARGIN), title, "black", font)
        sheet.paste(panel, (_MARGIN + index * step, _MARGIN + _LINE))
    for index, (worker, colour) in enumerate(colours.items()):
        left, top = _MARGIN + 2 * step + index % 3 * _PANEL // 3, bottom + index // 3 * _LINE
        pen.rectangle((left, top, left + 16, top + 16), colour)
        pen.text((left + 22, top - 1), worker, "black", font)
    try:
        sheet.save(path)
    except OSError as error:
        raise Error(
            f"Cannot save {path}: {error.strerror or error}. Give --out another place."
        ) from error


def _panel(image: torch.Tensor) -> Image.Image:
    pixels = Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy())
    scale = _PANEL / max(pixels.size)
    width, height = (max(round(side * scale), 1) for side in pixels.size)
    return pixels.resize((width, height))


def _tile_map(photo: Image.Image, tiles: list[TileDone], colours: dict[str, str]) -> Image.Image:
    """Tints each tile of a grey copy of the photograph with its worker's colour."""
    overlay = Image.new("RGB", photo.size)
    pen = ImageDraw.Draw(overlay)
    for worker, (*_, rows, columns), (*_, height, width) in tiles:
        left, right = (column * photo.width / width for column in columns)
        top, bottom = (row * photo.height / height for row in rows)
        pen.rectangle((left, top, right, bottom), colours[worker], "black")
    return Image.blend(ImageOps.grayscale(photo).convert("RGB"), overlay, 0.55)
