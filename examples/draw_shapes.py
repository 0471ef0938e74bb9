"""Draws a folder of pictures to practise on, with a subfolder for each shape.

python draw_shapes.py FOLDER
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "circle": 40}
SIDE = 96

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path, help="where to put them; it is made if need be")
parser.add_argument("--small", action="store_true", help="a few pictures, to see that it works")
options = parser.parse_args()
count = 200 if options.small else 1000

random.seed(0)
for name, corners in CORNERS.items():
    (options.folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        dark, bright = (tuple(low + random.randrange(110) for _ in "RGB") for low in (0, 145))
        picture = Image.new("RGB", (SIDE, SIDE), dark)
        radius = random.uniform(20, 40)
        x, y = (random.uniform(radius, SIDE - radius) for _ in "xy")
        ImageDraw.Draw(picture).regular_polygon(
            (x, y, radius), corners, random.random() * 360, bright
        )
        picture.save(options.folder / name / f"{number}.jpg")
print(f"Drew {count * len(CORNERS):,} pictures into {options.folder}.")
