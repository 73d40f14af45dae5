"""Train a small diffusers U-Net to denoise. Recomputation is the one ``attach`` line in ``main``.

pip install ".[accelerate]" diffusers
python examples/train_diffusers.py --steps 20 --memory-budget 1GiB
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel

from recomp_plugin import attach


def stripes(count: int, side: int) -> torch.Tensor:
    """Images of waves, each of a random direction, so that no dataset is needed."""
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, side)] * 2)
    return (torch.randn(count, 3, 2) @ grid.T).sin().view(count, 3, side, side)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a diffusion model with Accelerate.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--side", type=int, default=32, help="of an image, in pixels")
    parser.add_argument("--memory-budget", help="such as 1GiB or 80%%")
    args = parser.parse_args()

    set_seed(0)
    accelerator, scheduler = Accelerator(), DDPMScheduler()
    model = UNet2DModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    model.enable_gradient_checkpointing()  # As in diffusers' own scripts. It is taken over.
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    handle = attach(model, accelerator, memory_budget=args.memory_budget)

    for step in range(args.steps):
        images = stripes(4, args.side).to(accelerator.device)
        noise = torch.randn_like(images)
        times = torch.randint(1000, (len(images),), device=images.device)
        with handle.step():
            predicted = model(scheduler.add_noise(images, noise, times), times).sample
            loss = torch.nn.functional.mse_loss(predicted, noise)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        freed = handle.metrics["recompute/freed_mib"]
        accelerator.print(f"step {step}: loss {loss.item():.4f}, freed {freed:.1f} MiB")


if __name__ == "__main__":
    main()
