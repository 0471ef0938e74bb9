"""Denoise a photograph, or train a CNN, on the workers, and compare with plain PyTorch.

input_image    reads the photograph, or the user's own picture
denoising      adds noise to it, and times its removal both ways
output_image   draws the input, the output and the tile map side by side
digits         draws the pictures to train on
training       trains on them both ways
"""

import argparse
from pathlib import Path

from add_package.cli.output import as_json
from add_package.errors import BadOption, Error

_OUT = Path("add-package-demo.png")
_AVERAGED = "The workers' copies of the model are averaged, so the numbers are close, not the same."
_NO_COPIES = "Copies need two workers, so this was the plain loop. `add-package invite` adds more."
_ONE_HOST = "All workers are on one computer. For more speed, add others with `add-package invite`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind", nargs="?", choices=["denoise", "train"], default="denoise", help="default: denoise"
    )
    parser.add_argument("--image", type=Path, metavar="FILE", help="a picture of your own")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help=f"where to save the denoised picture (default: {_OUT})",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.installer.systems import runtime_advice

    if advice := runtime_advice():
        raise Error(f"torch cannot load. {advice}")
    (_train if options.kind == "train" else _denoise)(options)
    return 0


def _train(options: argparse.Namespace) -> None:
    if options.image or options.out:
        raise BadOption("--image and --out are for the photograph. Run `demo train` without them.")
    from add_package.cli.demo.training import compare_training  # It imports torch.
    from add_package.cli.redis_offer import offer_redis

    offer_redis()
    figures = compare_training()
    if options.json:
        print(as_json(**figures))
        return
    shares = figures["batches_by_worker"]
    counts = {**shares, "this script": figures["batches"] - sum(shares.values())}
    print(
        f"Plain PyTorch       {figures['plain_seconds']:.1f} s, "
        f"accuracy {figures['plain_accuracy']:.1%}\n"
        f"On the workers      {figures['seconds']:.1f} s ({figures['speedup']:.2f}x), "
        f"accuracy {figures['accuracy']:.1%}\n"
        f"Batches             {', '.join(f'{name}: {n}' for name, n in counts.items())}"
    )
    print(_AVERAGED if shares else _NO_COPIES)
    if shares and figures["hosts"] == 1:
        print(_ONE_HOST)


def _denoise(options: argparse.Namespace) -> None:
    from add_package.cli.demo import denoising, input_image, output_image  # These import torch.
    from add_package.cli.redis_offer import offer_redis

    out = options.out or _OUT
    output_image.check_path(out, options.image)
    photo = input_image.load(options.image)
    offer_redis()
    result = denoising.denoise(photo)
    output_image.save(out, result.noisy, result.denoised, result.tiles)

    figures = {**result.figures, "picture": str(out.absolute())}
    if options.json:
        print(as_json(**figures))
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
        if figures["hosts"] == 1:
            print(_ONE_HOST)
    if not figures["largest_difference"] < denoising.TOLERANCE:
        raise Error("That difference is more than rounding. Please report this.")
