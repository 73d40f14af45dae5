"""timm's and diffusers' main families, with their own checkpointing on and a budget just above it.

Run `python -m benchmarks.vision [--device cuda] [NAME...]` for the tables in docs/families.md.
It exits with 1 if a family misses its budget or plain training's gradients.
"""

import argparse
import contextlib
import gc
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import nn

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning, attach
from recomp_plugin.model.layers import find_layers

TIMM = """
    vit_tiny_patch16_224 deit3_small_patch16_224 eva02_tiny_patch14_224 cait_xxs24_224
    xcit_nano_12_p16_224 mixer_s32_224 swin_tiny_patch4_window7_224 hiera_tiny_224 pvt_v2_b0
    davit_tiny focalnet_tiny_srf maxvit_pico_rw_256 coatnet_nano_rw_224 poolformer_s12
    convnext_atto inception_next_atto edgenext_xx_small mambaout_femto efficientformer_l1
    fastvit_t8 mobilevit_xxs resnet26 resnetv2_50 regnety_002 nf_resnet26 densenet121
    efficientnet_b0 mobilenetv3_small_100 mobilenetv4_conv_small ghostnet_050 rexnet_100 repvgg_a0
""".split()  # noqa: SIM905
_WIDTHS = {"block_out_channels": (32, 64, 64), "norm_num_groups": 8}
_SMALL = {"num_layers": 4, "num_attention_heads": 2, "attention_head_dim": 32}
_IMAGE, _TEXT, _STEP = (2, 4, 32, 32), (2, 16, 32), torch.tensor([3, 5])
_CROSS = ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")
_CONDITIONED = _WIDTHS | {
    "down_block_types": _CROSS,
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 32,
}
_PROMPTED = {"sample": _IMAGE, "timestep": _STEP, "encoder_hidden_states": _TEXT}
_LATENT = {"hidden_states": _IMAGE, "timestep": _STEP}
# A class, its settings, and its inputs, where a tuple is the shape of a random one.
DIFFUSERS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "DDPM UNet": (
        "UNet2DModel",
        _WIDTHS
        | {
            "in_channels": 4,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        },
        {"sample": _IMAGE, "timestep": _STEP},
    ),
    "Stable Diffusion UNet": ("UNet2DConditionModel", _CONDITIONED, _PROMPTED),
    "SDXL-style UNet": (
        "UNet2DConditionModel",
        _CONDITIONED | {"transformer_layers_per_block": (2, 3, 3)},
        _PROMPTED,
    ),
    "VAE": (
        "AutoencoderKL",
        _WIDTHS
        | {
            "down_block_types": ("DownEncoderBlock2D",) * 3,
            "up_block_types": ("UpDecoderBlock2D",) * 3,
        },
        {"sample": (2, 3, 64, 64)},
    ),
    "DiT": ("DiTTransformer2DModel", _SMALL, _LATENT | {"class_labels": _STEP}),
    "PixArt": (
        "PixArtTransformer2DModel",
        _SMALL | {"sample_size": 32, "cross_attention_dim": 64, "caption_channels": 32},
        _LATENT | {"encoder_hidden_states": _TEXT},
    ),
    "Stable Diffusion 3": (
        "SD3Transformer2DModel",
        _SMALL
        | {"in_channels": 4, "joint_attention_dim": 32, "caption_projection_dim": 64}
        | {"pooled_projection_dim": 32},
        _LATENT | {"encoder_hidden_states": _TEXT, "pooled_projections": (2, 32)},
    ),
    "Flux": (
        "FluxTransformer2DModel",
        _SMALL
        | {"num_single_layers": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": (8, 12, 12)},
        {"hidden_states": (2, 256, 64), "timestep": _STEP, "encoder_hidden_states": _TEXT}
        | {"pooled_projections": (2, 32), "img_ids": (256, 3), "txt_ids": (16, 3)},
    ),
    "Wan": (
        "WanTransformer3DModel",
        _SMALL | {"text_dim": 32, "ffn_dim": 256},
        {"hidden_states": (2, 16, 4, 16, 16), "timestep": _STEP, "encoder_hidden_states": _TEXT},
    ),
}
SLACK = 1.1


class Family(NamedTuple):
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    switch_checkpointing_on: Callable[[], None]


class Outcome(NamedTuple):
    plain: int
    own: int
    # The highest of the steps under the budget; None if it was refused.
    budgeted: int | None
    is_exact: bool
    notices: list[str]

    @property
    def holds(self) -> bool:
        return self.is_exact and self.budgeted is not None and self.budgeted <= SLACK * self.own


def build(name: str, device: str, batch: int = 2) -> Family:
    torch.manual_seed(0)
    if name not in DIFFUSERS:
        import timm

        model = timm.create_model(name, num_classes=10).to(device).train()
        images = torch.randn(batch, *model.pretrained_cfg["input_size"], device=device)
        return Family(model, lambda: model(images).square().mean(), model.set_grad_checkpointing)
    import diffusers

    kind, settings, given = DIFFUSERS[name]
    model = getattr(diffusers, kind)(**settings).to(device).train()
    inputs = {k: (torch.randn(v) if type(v) is tuple else v).to(device) for k, v in given.items()}
    switch = model.enable_gradient_checkpointing
    return Family(model, lambda: model(**inputs).sample.square().mean(), switch)


def compare(family: Family, steps: int = 3, slack: float = SLACK) -> Outcome:
    parameters = list(family.model.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)

    def step() -> tuple[int, list[Any]]:
        family.model.zero_grad(set_to_none=False)
        torch.manual_seed(1)
        peak = allocator_peak(lambda: family.loss().backward(), parameters[0].device)
        return peak, [p.grad.to("cpu", copy=True) for p in parameters if p.grad is not None]

    if parameters[0].is_cuda:
        step()  # cuBLAS takes its workspaces.
    plain, expected = step()
    family.switch_checkpointing_on()
    own, peaks, is_exact, refusals = step()[0], [], True, []
    with warnings.catch_warnings(record=True) as said, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            with attach(family.model, activation_budget=int(slack * own)):
                for _ in range(steps):
                    peak, gradients = step()
                    peaks.append(peak)
                    is_exact &= all(map(torch.equal, gradients, expected))
        except BudgetError as error:
            refusals.append(str(error))
    notices = [str(each.message) for each in said if each.category is RecomputeWarning]
    return Outcome(plain, own, None if refusals else max(peaks), is_exact, refusals + notices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TIMM, *DIFFUSERS], help="or any timm model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=2, help="for timm's models")
    given = parser.parse_args()
    rows, holds = [], True
    for name in given.names:
        gc.collect()
        torch.cuda.empty_cache()  # Blocks that another model left would be handed out whole.
        family = build(name, given.device, given.batch)
        layers, outcome = len(find_layers(family.model)), compare(family)
        ratio = "refused" if outcome.budgeted is None else f"{outcome.budgeted / outcome.own:.2f}"
        sizes = (f"{size / 2**20:.1f}" for size in (outcome.plain, outcome.own))
        rows.append([name, layers, *sizes, ratio, "equal" if outcome.is_exact else "differ"])
        print(*rows[-1], *outcome.notices, flush=True)
        holds &= outcome.holds
    headers = [
        "Model",
        "Layers",
        "Plain, MiB",
        "Checkpointed, MiB",
        "Under the budget",
        "Gradients",
    ]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    raise SystemExit(not holds)


if __name__ == "__main__":
    main()
