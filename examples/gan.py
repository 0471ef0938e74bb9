"""A DCGAN (Radford et al., 2015) learns to draw Fashion-MNIST: two models and two optimizers."""

import argparse

import fashion_mnist
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import add_package as ap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
count, width, epochs = (3200, 8, 3) if parser.parse_args().small else (60_000, 64, 20)

torch.manual_seed(0)
device = ap.device()
images = fashion_mnist.pixels(train=True)[:count, None] / 127.5 - 1
loader = DataLoader(images, batch_size=32, shuffle=True)
generator = nn.Sequential(
    *(nn.ConvTranspose2d(64, 2 * width, 7), nn.BatchNorm2d(2 * width), nn.ReLU()),
    *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU()),
    *(nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Tanh()),
).to(device)
critic = nn.Sequential(
    *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
    *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(2 * width, 1, 7)),
).to(device)
rate = 2e-4 * 64 / width
generator_optimizer = torch.optim.Adam(generator.parameters(), rate, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), rate, betas=(0.5, 0.999))


def draw(number):
    return generator(torch.randn(number, 64, 1, 1, device=device))


def step(real):
    fake = draw(len(real))
    critic_optimizer.zero_grad()
    critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
    critic_loss.backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    generator_loss = F.softplus(-critic(fake)).mean()
    generator_loss.backward()
    generator_optimizer.step()
    return critic_loss.item(), generator_loss.item()


@torch.no_grad()
def distance():
    """How far the mean of the drawn pictures is from that of the real ones."""
    return (draw(500).mean(0).cpu() - images.mean(0)).abs().mean().item()


print(f"Before training: distance {distance():.3f}")
for epoch in range(1, epochs + 1):
    losses = torch.tensor(ap.train_steps(step, loader)).mean(0)  # [step(real) for real in loader]
    print(f"Epoch {epoch}: losses {losses[0]:.2f} and {losses[1]:.2f}, distance {distance():.3f}")

sheet = draw(64).detach().view(8, 8, 28, 28).permute(0, 2, 1, 3).reshape(224, 224)
Image.fromarray(((sheet + 1) * 127.5).byte().cpu().numpy()).save("drawn.png")
print("drawn.png has 64 of its pictures.")
