"""Denoise a photograph on the workers, and compare with plain PyTorch."""

import argparse
import json
import sys
from pathlib import Path

from add_package.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", type=Path, metavar="FILE", help="a picture of your own")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("add-package-demo.png"),
        metavar="FILE",
        help="where to save the result (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cli.demo import denoising, photo, pictures  # These import torch.

    pictures.check_target(options.out, options.image)
    pixels = photo.load(options.image)
    outcome = denoising.denoise(pixels, say=lambda text: print(text, file=sys.stderr))
    pictures.save(options.out, outcome.noisy, outcome.denoised, outcome.tiles)

    figures = {"version": 1, **outcome.figures, "picture": str(options.out.absolute())}
    if options.json:
        print(json.dumps(figures))
    else:
        tiles = ", ".join(f"{name}: {count}" for name, count in figures["tiles_by_worker"].items())
        print(
            f"Plain PyTorch       {figures['plain_seconds']:.2f} s\n"
            f"On the workers      {figures['seconds']:.2f} s ({figures['speedup']:.2f}x)\n"
            f"Largest difference  {figures['largest_difference']:.1e} (pixels run from 0 to 1)\n"
            f"Tiles               {tiles}\n"
            f"Signal to noise     {figures['noisy_db']:.1f} dB before, "
            f"{figures['denoised_db']:.1f} dB after\n"
            f"Picture             {figures['picture']}"
        )
    if not figures["largest_difference"] < denoising.TOLERANCE:
        raise Error("That difference is more than rounding. Please report this.")
    return 0
