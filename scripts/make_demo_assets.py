"""Rebuilds the demo's photograph and trains its denoiser. Needs scikit-image; takes 15 minutes.

The network learns to predict Gaussian noise of standard deviation 0.1, on patches of public-domain
and CC0 photographs. The photograph that the demo shows is not among them.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

from add_package.bench.models import denoiser

ASSETS = Path(__file__).parents[1] / "add_package" / "cli" / "demo"
STEPS, BATCH, PATCH, NOISE = 4000, 16, 40, 0.1


def random_patch(photos: list[torch.Tensor], rng: np.random.Generator) -> torch.Tensor:
    photo = photos[rng.integers(len(photos))]
    top, left = (rng.integers(size - PATCH) for size in photo.shape[1:])
    patch = photo[rng.permutation(3), top : top + PATCH, left : left + PATCH]
    patch = patch.rot90(int(rng.integers(4)), (1, 2))
    return 1 - patch if rng.random() < 0.3 else patch


def main() -> None:
    Image.fromarray(data.astronaut()).save(ASSETS / "astronaut.jpg", quality=92)
    sources = [data.coffee(), data.chelsea(), data.rocket(), np.stack([data.camera()] * 3, -1)]
    photos = [torch.from_numpy(source).permute(2, 0, 1) / 255 for source in sources]

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = denoiser().to(memory_format=torch.channels_last)
    for conv in model[:-1:2]:
        torch.nn.init.orthogonal_(conv.weight.data.permute(0, 2, 3, 1), gain=1.2)
        torch.nn.init.zeros_(conv.bias)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, STEPS, pct_start=0.05)
    for step in range(STEPS):
        clean = torch.stack([random_patch(photos, rng) for _ in range(BATCH)])
        noisy = (clean + NOISE * torch.randn_like(clean)).clamp(0, 1)
        with torch.autocast("cpu", torch.bfloat16):
            noise = model(noisy - 0.5)
        loss = torch.nn.functional.mse_loss(noisy - noise.float(), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: {-10 * loss.log10().item():.1f} dB", flush=True)
    weights = {name: value.half().contiguous() for name, value in model.state_dict().items()}
    np.savez_compressed(ASSETS / "denoiser.npz", **weights)


if __name__ == "__main__":
    main()
