"""Upscales every picture of a folder on the workers. Run it again, and it goes on where it stopped.

    python upscale_folder.py FOLDER --weights RealESRGAN_x4plus.pth

The weights may be any that `pip install spandrel` opens. Without them, a small network first learns
to double Fashion-MNIST's pictures. The workers read the pictures, and return finished PNG files.
"""

import argparse
import io
from pathlib import Path

import fashion_mnist
import numpy as np
import photo_folder
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

import add_package as ap

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}


class Pictures(Dataset):
    """Sample i is a picture with values from 0 to 1, and its path."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        picture = ImageOps.exif_transpose(Image.open(self.paths[index])).convert("RGB")
        return torch.tensor(np.array(picture)).permute(2, 0, 1) / 255, self.paths[index]


def small_upscaler(steps):
    """Trains an ESPCN (Shi et al., 2016) here, in seconds."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 12, 3, padding=1)
    model = nn.Sequential(*layers, nn.PixelShuffle(2))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for pixels in fashion_mnist.pixels(train=True)[: 16 * steps].split(16):
        sharp = pixels[:, None].expand(-1, 3, -1, -1) / 255
        optimizer.zero_grad()
        F.mse_loss(model(F.avg_pool2d(sharp, 2)), sharp).backward()
        optimizer.step()
    return model


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", nargs="?", type=Path, help="default: made from Fashion-MNIST")
parser.add_argument("--weights", type=Path)
parser.add_argument("--out", type=Path, default=Path("upscaled"))
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
options = parser.parse_args()

count, steps = (40, 100) if options.small else (2000, 1000)
photos = ap.share(options.folder or photo_folder.make(Path("photos"), 0, count) / "valid")
if options.weights:
    import spandrel

    model = spandrel.ModelLoader().load_from_file(options.weights).model
else:
    model = small_upscaler(steps)
model.eval().to(ap.device())


def target_of(path):
    """Keeps the old suffix, so that a.jpg and a.png stay two files."""
    name = path.relative_to(photos)
    return options.out / (name if name.suffix == ".png" else f"{name}.png")


def upscale(sample):
    """Runs on a worker. A PNG file is a fraction of the tensor, so that is what travels back."""
    picture, path = sample
    pixels = model(picture[None])[0].clamp(0, 1).mul(255).round().byte().permute(1, 2, 0)
    Image.fromarray(pixels.cpu().numpy()).save(file := io.BytesIO(), "PNG")
    return path, file.getvalue()


found = (path for path in sorted(photos.rglob("*")) if path.suffix.lower() in SUFFIXES)
paths = [path for path in found if not path.is_relative_to(options.out.absolute())]
left, done = [path for path in paths if not target_of(path).exists()], 0
for path, data in ap.predict(upscale, DataLoader(Pictures(left), None), on_error="skip"):
    (target := target_of(path)).parent.mkdir(parents=True, exist_ok=True)
    # It gets its name only once it is whole, so a run that is stopped leaves no half a picture.
    target.with_suffix(".part").write_bytes(data)
    target.with_suffix(".part").replace(target)
    done += 1
print(f"Upscaled {done} pictures into {options.out}. {len(paths) - len(left)} were there already.")
