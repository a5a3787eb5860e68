"""Train a small Wasserstein GAN with a gradient penalty, in float16, on scikit-learn's digits.

The penalty differentiates the critic's gradient, so its normalisation layers run double backward.
`optimizer.grad` takes that gradient at the loss scale and returns its true value.
"""

import argparse
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import halfwise as hw

NOISE, BATCH, CRITIC_STEPS, PENALTY = 16, 64, 2, 2.0


class Outcome(NamedTuple):
    distance_before: float
    distance_after: float
    slope: float
    skipped: int


def make_generator() -> nn.Module:
    return nn.Sequential(
        nn.Linear(NOISE, 128),
        nn.BatchNorm1d(128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.Sigmoid(),
    )


def make_critic() -> nn.Module:
    # No batch norm here: the penalty is on each image's own gradient.
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.GroupNorm(4, 16),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(256, 128),
        nn.LayerNorm(128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 1),
    )


def prepared(model: nn.Module, dtype: str):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.9))
    return hw.prepare(model, optimizer, policy=dtype)


def critic_step(critic: nn.Module, optimizer, real: Tensor, fake: Tensor) -> float:
    """Update the critic. Return its mean slope, which the penalty pulls towards 1."""
    between = torch.lerp(real, fake, torch.rand_like(real[:, :1])).requires_grad_()
    (gradient,) = optimizer.grad(critic(between).sum(), between, create_graph=True)
    slopes = gradient.norm(dim=1)
    loss = critic(fake).mean() - critic(real).mean() + PENALTY * (slopes - 1).square().mean()
    optimizer.zero_grad()
    optimizer.backward(loss)
    optimizer.step()
    return slopes.mean().item()


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets of images."""
    first, second = first.cpu().double(), second.cpu().double()
    a, b = first.T.cov(), second.T.cov()
    shared = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + (a + b).trace() - 2 * shared)


def as_text(images: Tensor) -> str:
    shades = " .:+*#@"
    levels = (images.view(-1, 8, 8) * (len(shades) - 1)).round().long().transpose(0, 1).tolist()
    return "\n".join(
        "  ".join("".join(shades[level] * 2 for level in row) for row in line) for line in levels
    )


def train(steps: int, dtype: str, device: str = "cpu") -> Outcome:
    torch.manual_seed(0)
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32, device=device)
    generator, generator_optimizer = prepared(make_generator().to(device), dtype)
    critic, critic_optimizer = prepared(make_critic().to(device), dtype)
    fixed_noise = torch.randn(len(digits), NOISE, device=device)

    def generate() -> Tensor:
        return generator(torch.randn(BATCH, NOISE, device=device))

    @torch.no_grad()
    def samples() -> Tensor:
        images = generator.eval()(fixed_noise)
        generator.train()
        return images

    before = distance = frechet_distance(samples(), digits)
    skipped = 0
    print(f"{'step':>5} {'distance':>9} {'slope':>6} {'loss scale':>11} {'skipped':>8}")
    print(f"{0:5} {distance:9.3f}")
    for step in range(1, steps + 1):
        for _ in range(CRITIC_STEPS):
            real = digits[torch.randint(len(digits), (BATCH,), device=device)]
            with torch.no_grad():
                fake = generate()
            slope = critic_step(critic, critic_optimizer, real, fake)
            skipped += not critic_optimizer.last_step.applied

        critic.requires_grad_(False)
        generator_optimizer.zero_grad()
        generator_optimizer.backward(-critic(generate()).mean())
        generator_optimizer.step()
        critic.requires_grad_(True)
        skipped += not generator_optimizer.last_step.applied

        if step % max(steps // 10, 1) == 0 or step == steps:
            distance = frechet_distance(samples(), digits)
            scale = critic_optimizer.last_step.scale
            print(f"{step:5} {distance:9.3f} {slope:6.2f} {scale:11g} {skipped:8}", flush=True)

    print(f"\n{as_text(samples()[:5])}\n")
    best = frechet_distance(digits[::2], digits[1::2])
    print(f"Fréchet distance to the digits: {before:.2f} before, {distance:.2f} after.")
    print(f"Between two halves of the digits it is {best:.2f}.")
    print(f"Skipped {skipped} of {steps * (CRITIC_STEPS + 1)} optimizer steps.")
    return Outcome(before, distance, slope, skipped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="updates of the generator")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    train(options.steps, options.dtype, options.device)


if __name__ == "__main__":
    main()
