"""Makes a folder of pictures for the examples that were given none, out of Fashion-MNIST."""

from pathlib import Path

import fashion_mnist
from PIL import Image

CLASSES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905


def make(folder: Path, train: int, valid: int) -> Path:
    """Writes `folder/train/<class>/<number>.png` and the same for `valid`, unless they exist."""
    for part, count in (("train", train), ("valid", valid)):
        is_train = part == "train"
        labels = fashion_mnist.load(is_train, count).tensors[1].tolist()
        pairs = zip(fashion_mnist.pixels(is_train), labels, strict=False)
        for number, (pixels, label) in enumerate(pairs):
            if not (path := folder / part / CLASSES[label] / f"{number}.png").exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.numpy()).save(path)
    return folder
