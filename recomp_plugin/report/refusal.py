"""Word a ``BudgetError`` so that it says what would work."""

from __future__ import annotations

import math
from collections.abc import Mapping

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError
from recomp_plugin.planning.trace import Trace
from recomp_plugin.sizes import MIB, format_bytes

ACTIVATIONS, LOSS_HEAD = "activations", "loss head"
_STATIC_REMEDY = (
    "Recomputation cannot help with static state: shard it (FSDP), train fewer parameters (LoRA), "
    "or use lower precision or an optimizer with less state. Freeze any that get no gradient."
)


def refuse_static(option: str, budget: int, static: Mapping[str, int]) -> BudgetError:
    needed = sum(static.values())
    message = (
        f"{option} allows {format_bytes(budget)}, but static state alone takes {_exact(needed)}: "
        f"{_listing(static)}. That is a lower bound, since activations and the loss head are not "
        f"known before the first step. {_STATIC_REMEDY}"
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
) -> BudgetError:
    """``if_held`` is the minimum for a loop that keeps gradients from one step to the next, and
    ``ways_out`` are the minimums under other options, which tiles lower to about ``tiled``.
    ``outside`` is given if work outside the model's forward and backward has exceeded the budget.
    """
    dynamic = breakdown[ACTIVATIONS] + breakdown[LOSS_HEAD]
    static = sum(breakdown.values()) - dynamic
    parts = [
        f"{option} of {format_bytes(budget)} cannot be met. The smallest that works for the shapes "
        f"seen so far is {_exact(minimum)}. At the leanest plan's peak: {_listing(breakdown)}."
    ]
    if outside:
        parts.append(
            f"Work outside the model's forward and backward, such as a teacher, an evaluation or "
            f"the optimizer, peaked at {format_bytes(outside)}. No plan changes that."
        )
    if option == "activation_budget":
        parts.append("Only activations and the loss head count against activation_budget.")
    elif static > min(budget, dynamic):
        parts.append(_STATIC_REMEDY)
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
    if not options.rules.can_drop_everything:
        parts.append(
            f"policy='{options.policy}' limits what may be dropped; policy='selective' does not."
        )
    if trace.unfollowed and breakdown[LOSS_HEAD] > breakdown[ACTIVATIONS]:
        parts.append(
            f"The logits had to be made whole for {trace.unfollowed}. A loss can be taken in "
            "blocks if it leaves the classes in the last dimension, and takes each row by itself."
        )
    if trace.loss_out_of_reach:
        parts.append(
            "The loss is computed outside the model, where it is only measured: compute it under "
            "`with handle.step():` so that it can be taken in blocks."
        )
    parts.append("Raise the budget, or use a smaller batch with gradient accumulation.")
    return BudgetError(" ".join(parts), minimum, option, breakdown, lacks_state)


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
