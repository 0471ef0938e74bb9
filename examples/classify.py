"""Says what each picture shows, by the model.pt that train_folder.py has saved.

    python classify.py PICTURE ...

This is plain PyTorch, and needs no cluster.
"""

import argparse
from pathlib import Path

import torch
from train_folder import network, read_picture

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("pictures", type=Path, nargs="+", metavar="PICTURE")
options = parser.parse_args()
if not Path("model.pt").exists():
    parser.error("there is no model.pt in this folder. Run train_folder.py here first.")

saved = torch.load("model.pt", map_location="cpu")
model = network(len(saved["classes"])).eval()
model.load_state_dict(saved["weights"])
for path in options.pictures:
    try:
        picture = read_picture(path)
    except OSError as error:
        parser.error(f"{path} cannot be read: {error}")
    with torch.no_grad():
        chance, best = model(picture[None])[0].softmax(0).max(0)
    print(f"{path}: {saved['classes'][best]} ({chance:.0%})")
