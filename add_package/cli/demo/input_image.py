"""Reads the demo's photograph, or the user's own, as a viewer would show it.

astronaut.jpg shows Eileen Collins. It is a NASA photograph, in the public domain.
"""

import logging
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError

from add_package.errors import Error

log = logging.getLogger(__name__)

# Plain PyTorch needs about 1 kB for each pixel, and is run four times.
_LONGEST_SIDE = 1536
# A picture that spans fewer of the 255 levels is stretched, or the noise of 25 would drown it.
_MIN_CONTRAST = 32
# What is on average lighter than this is put on black, because it would vanish on white.
_LIGHT_LEVEL = 180
# The numbers of two TIFF tags.
_SAMPLE_FORMAT, _GDAL_NODATA = 339, 42113
# What maps and scientific images often hold where they have no data, with no tag to say so.
_USUAL_NO_DATA, _HUGE = (-999, -9999, -99999, -32767, -32768, -(2**31)), 1e19
# Among fewer distinct values than this, as in a mask, none can be called an outlier.
_FEW_LEVELS = 16


def load(path: Path | None) -> torch.Tensor:
    """Returns the picture as [3, height, width], from 0 to 1."""
    try:
        with (path or files(__package__) / "astronaut.jpg").open("rb") as file:
            image = _as_rgb(Image.open(file))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = isinstance(error, OSError) and error.strerror
        if isinstance(error, UnidentifiedImageError):
            reason = "not a picture of a kind that Pillow reads"
        raise Error(
            f"Cannot read {path}: {reason or error}. Give --image a JPEG, a PNG, or a TIFF that "
            "has integers or one band of 32-bit floats."
        ) from error
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
    if (pixels == pixels[:, :1, :1]).all():
        log.warning(
            "%s has nothing to show: it is one flat colour, transparent, or without data. "
            "Give --image another picture.",
            path,
        )
    elif (span := pixels.max() - pixels.min()) < _MIN_CONTRAST:
        # Such as a mask of 0 and 1, or 12-bit colour, of which Pillow keeps the upper 4 bits.
        return (pixels - pixels.min()) / span
    return pixels / 255


def _as_rgb(image: Image.Image) -> Image.Image:
    """Turns a picture upright, and converts it to 8-bit colour without losing what it shows."""
    tags = dict(getattr(image, "tag_v2", {}))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # More than 8 bits, which `convert` would clip.
        return Image.fromarray(_stretched(*_band_values(image, tags))).convert("RGB")
    if image.has_transparency_data:
        return _on_background(image.convert("RGBA"))
    return image.convert("RGB")


def _on_background(image: Image.Image) -> Image.Image:
    """Puts a picture with transparency on white or black, whichever it stands out from."""
    visible = ImageStat.Stat(image.convert("L"), mask=image.getchannel("A"))
    is_light = visible.sum[0] > _LIGHT_LEVEL * visible.count[0]
    background = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(background, image).convert("RGB")


def _band_values(image: Image.Image, tags: dict[int, Any]) -> tuple[Any, Any]:
    """Returns the values of a picture with one band, and which of them are data."""
    values = np.asarray(image)
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow reads unsigned integers of 32 bits as signed.
    declared = (tags.get(_GDAL_NODATA), image.info.get("transparency"))
    marks = np.array([float(mark) for mark in declared if mark is not None])
    if image.mode == "F":  # The tag is decimal text, and the pixels are rounded.
        marks = marks[np.abs(marks) < _HUGE].astype(np.float32)
    values = values.astype(np.float64)
    is_data = (np.abs(values) < _HUGE) & ~np.isin(values, marks)
    # One of the usual marks is data if other data lies below it, as -999 is in a CT scan.
    lowest = values.min(where=is_data & ~np.isin(values, _USUAL_NO_DATA), initial=np.inf)
    return values, is_data & (values >= lowest)


def _stretched(values: Any, is_data: Any) -> Any:
    """Spreads the data over 256 grey levels, outliers aside. What is not data is black."""
    levels = np.unique(values[is_data])
    if len(levels) >= _FEW_LEVELS:
        # A hot pixel, or another mark for no data, is far from nearly all distinct values.
        outer = 1 + len(levels) // 50
        low, high = levels[outer], levels[-1 - outer]
        levels = levels[(levels >= low - (high - low)) & (levels <= high + (high - low))]
    if len(levels) < 2:
        return 255 * is_data.astype(np.uint8)
    grey = np.interp(values, (levels[0], levels[-1]), (0, 255))
    return np.where(is_data, grey, 0).round().astype(np.uint8)
