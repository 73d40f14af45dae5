"""Word a ``BudgetError`` so that it says what would work."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError
from recomp_plugin.planning.trace import Trace
from recomp_plugin.sizes import MIB, format_bytes

ACTIVATIONS, LOSS_HEAD = "activations", "loss head"
# A remedy is named if what it acts on is at least this share of the memory in question.
_WORTHWHILE = 0.1
# Of what a budget leaves for activations, this share may not shrink with the batch.
_UNSHRINKING = 0.05


class Circumstances(NamedTuple):
    """What decides whether a remedy applies."""

    # The examples in a step; 0 if that is not known.
    batch: int
    is_sharded: bool
    # The bytes that the device can give.
    device_most: int


def refuse_static(
    option: str, budget: int, static: Mapping[str, int], is_sharded: bool
) -> BudgetError:
    needed = sum(static.values())
    message = (
        f"{option} allows {format_bytes(budget)}, but static state alone takes {_exact(needed)}: "
        f"{_listing(static)}. That is a lower bound, since activations and the loss head are not "
        f"known before the first step. {_static_remedies(static, is_sharded)}"
    )
    breakdown = {**static, ACTIVATIONS: 0, LOSS_HEAD: 0}
    return BudgetError(message, needed, "memory_budget", breakdown, lower_bound=True)


def refuse_step(
    option: str,
    budget: int,
    minimum: int,
    breakdown: Mapping[str, int],
    options: Options,
    trace: Trace,
    lacks_state: bool,
    if_held: int,
    ways_out: Mapping[str, int],
    tiled: Mapping[str, int],
    kernels: Mapping[str, int],
    outside: int,
    circumstances: Circumstances,
) -> BudgetError:
    """``if_held`` is the minimum for a loop that keeps gradients from one step to the next, and
    ``ways_out`` are the minimums under other options, which tiles lower to about ``tiled``.
    ``outside`` is given if work outside the model's forward and backward has exceeded the budget.
    """
    dynamic = breakdown[ACTIVATIONS] + breakdown[LOSS_HEAD]
    static = sum(breakdown.values()) - dynamic
    parts = [
        f"{option} of {format_bytes(budget)} cannot be met. The smallest that works for the shapes "
        f"seen so far is {_exact(minimum)}. At the lowest-memory plan's peak: "
        f"{_listing(breakdown)}."
    ]
    if outside:
        parts.append(
            f"Work outside the model's forward and backward, such as a teacher, an evaluation or "
            f"the optimizer, peaked at {format_bytes(outside)}. No plan changes that."
        )
    if option == "activation_budget":
        parts.append("Only activations and the loss head count against activation_budget.")
    elif static > min(budget, dynamic):
        parts.append(_static_remedies(breakdown, circumstances.is_sharded))
    if if_held > minimum:
        parts.append(f"If gradients are accumulated, or cleared late, it is {_exact(if_held)}.")
    parts += [f"With {name} it is {_exact(size)}." for name, size in ways_out.items()]
    parts += [
        f"With {name}, tiles bring it to about {format_bytes(size)}."
        for name, size in tiled.items()
    ]
    if trace.tiles:
        parts.append(f"That is with {len(trace.tiles)} modules in tiles.")
    if kernels:
        parts.append(name_kernels(kernels))
    if lacks_state:
        parts.append(
            "That is a lower bound: the optimizer is not one of torch's, so its state is not "
            "known before its first step."
        )
    if not (options.rules.can_drop_everything or outside):
        parts.append(
            f"policy='{options.policy}' limits what may be dropped; policy='selective' does not."
        )
    if trace.unfollowed and breakdown[LOSS_HEAD] > breakdown[ACTIVATIONS]:
        parts.append(
            f"The logits had to be made whole for {trace.unfollowed}. A loss can be taken in "
            "blocks if it leaves the classes in the last dimension, and takes each row by itself."
        )
    if trace.loss_out_of_reach and breakdown[LOSS_HEAD] > _WORTHWHILE * dynamic:
        parts.append(
            "The loss is computed outside the model, where it is only measured: compute it under "
            "`with handle.step():` so that it can be taken in blocks."
        )
    elif 2 * breakdown[LOSS_HEAD] > dynamic and not (
        trace.loss_heads or any(c.variants for c in trace.calls)
    ):
        parts.append(
            "The loss takes most of that, in code that no plan changes. An ordinary cross-entropy "
            "on the model's logits can be made smaller; docs/fine-tuning.md shows how for TRL."
        )
    if not outside:
        fixed = 0 if option == "activation_budget" else static
        parts += _smaller_step(budget, minimum, min(fixed, minimum), circumstances.batch)
    if minimum + static * (option == "activation_budget") <= circumstances.device_most:
        parts.append("The device has room to raise the budget.")
    return BudgetError(" ".join(parts), minimum, option, breakdown, lacks_state)


def _static_remedies(sizes: Mapping[str, int], is_sharded: bool) -> str:
    weights, gradients, state = sizes["weights"], sizes["gradients"], sizes["optimizer"]
    least, remedies = _WORTHWHILE * (weights + gradients + state), []
    if gradients + state > least:
        remedies.append(
            f"train fewer parameters (LoRA, or freeze any that get no gradient) to save up to "
            f"{format_bytes(gradients + state)}"
        )
    if state > least:
        remedies.append(f"use an optimizer with less state to save up to {format_bytes(state)}")
    if weights > least:
        remedies.append(f"keep the {format_bytes(weights)} of weights in lower precision")
    remedies.append("shard it over more devices" if is_sharded else "shard it over devices (FSDP)")
    return f"Recomputation cannot help with static state: {'; or '.join(remedies)}."


def _smaller_step(budget: int, minimum: int, fixed: int, batch: int) -> list[str]:
    """Nearly all of ``minimum`` but ``fixed`` is taken to shrink with the inputs."""
    fixed += int(_UNSHRINKING * max(0, budget - fixed))
    if not fixed < budget < minimum:
        return []
    share = (budget - fixed) / (minimum - fixed)
    if smaller := int(share * batch):
        size = format_bytes(fixed + (minimum - fixed) * smaller / batch)
        return [
            f"A smaller batch, {smaller} in place of {batch} with gradient accumulation, needs "
            f"about {size}."
        ]
    if share * max(1, batch) < _WORTHWHILE:
        return []
    inputs = "One example at a time" if batch > 1 else "An input"
    return [f"{inputs} of about {share * max(1, batch):.0%} of this length or size would fit."]


def name_kernels(held: Mapping[str, int]) -> str:
    return (
        f"What these kernels are given or make is kept, since they are not known to be pure: "
        f"{_listing(held)}. If one writes none of its inputs and is safe to call again, name it in "
        f"replayable, as in replayable={next(iter(held))!r}."
    )


def _exact(size: int) -> str:
    """Rounded up, so that either figure can be pasted back as the budget."""
    return f"{size} bytes ({math.ceil(size * 10 / MIB) / 10} MiB)"


def _listing(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
