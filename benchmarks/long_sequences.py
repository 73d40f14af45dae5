"""Bytes per token and step time, beside checkpointing. Run `python -m benchmarks.long_sequences`.

Each setting of the plugin runs at the smallest budget that it says it can meet.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

from benchmarks.memory import allocator_peak
from benchmarks.peers import EAGER
from benchmarks.workloads import Workload, build
from recomp_plugin import BudgetError, attach

Step = Callable[[], object]


def fused_step(workload: Workload) -> None:
    """The model's own loss, rewritten by hand for torch's chunked `linear_cross_entropy`."""
    model: Any = getattr(workload.model, "get_base_model", lambda: workload.model)()
    tokens = workload.batch["input_ids"]
    labels = F.pad(workload.batch["labels"], (0, 1), value=-100)[:, 1:].flatten()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=workload.autocast):
        hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
    nn: Any = torch.nn
    options, weight = nn.LinearCrossEntropyOptions(), model.lm_head.weight
    nn.functional.linear_cross_entropy(hidden, weight, labels, options=options).backward()


def minimum(workload: Workload, **options: Any) -> int:
    try:
        with attach(workload.model, activation_budget=1024, **options):
            workload.step()
    except BudgetError as refusal:
        return refusal.minimum_bytes
    raise AssertionError("a step fitted 1 KiB")


def contenders(base: Workload, offload: str, handles: contextlib.ExitStack) -> dict[str, Step]:
    checkpointed = base.twin()
    EAGER["full"](checkpointed)
    steps: dict[str, Step] = {"plain": base.twin().step, "checkpointing": checkpointed.step}
    if hasattr(F, "linear_cross_entropy"):
        steps["plain, `linear_cross_entropy`"] = partial(fused_step, base.twin())
        steps["checkpointing, `linear_cross_entropy`"] = partial(fused_step, checkpointed)
    settings: dict[str, dict[str, Any]] = {
        "plugin": {},
        "plugin, `offload`": {"offload": offload},
        "plugin, `exact=False`": {"exact": False},
        "plugin, both": {"offload": offload, "exact": False},
    }
    for options in settings.values():
        options["activation_budget"] = minimum(base.twin(), engine="native", **options)
    with contextlib.suppress(torch.OutOfMemoryError):
        device = base.batch["input_ids"].device
        half = allocator_peak(steps["plain"], device) // 2
        if half > settings["plugin"]["activation_budget"]:
            settings = {"plugin at half of plain's peak": {"activation_budget": half}} | settings
    for name, options in settings.items():
        workload = base.twin()
        handles.enter_context(attach(workload.model, engine="native", **options))
        steps[name] = workload.step
    return steps


def seconds(step: Step, device: torch.device) -> float:
    """By the clock, since copies run on another thread."""
    synchronize = torch.accelerator.synchronize if device.type != "cpu" else lambda: None
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def measure(base: Workload, offload: str, rounds: int) -> list[tuple[str, float, float]]:
    """Each contender that fits the device: its name, bytes per token and least seconds."""
    tokens, peaks = base.batch["input_ids"], {}
    base.zero_gradients()
    with contextlib.ExitStack() as handles, contextlib.redirect_stdout(io.StringIO()):
        steps = contenders(base, offload, handles)
        for name, step in steps.items():
            with contextlib.suppress(torch.OutOfMemoryError):
                peaks[name] = max(allocator_peak(step, tokens.device) for _ in range(2))
        times = [[seconds(steps[name], tokens.device) for name in peaks] for _ in range(rounds)]
    least = map(min, zip(*times, strict=True))
    return [
        (n, peak / tokens.numel(), t) for (n, peak), t in zip(peaks.items(), least, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="large-vocab")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for dimension in ("--layers", "--sequence", "--batch"):
        parser.add_argument(dimension, type=int)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    torch.set_num_threads(1)
    size = {name: getattr(given, name) for name in ("layers", "sequence", "batch")}
    base = build(given.workload, device=given.device, **size)
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(base, folder if given.device == "cpu" else "host", given.rounds)
    table = [(name, size / 1e3, 1e3 * time, time / rows[0][2]) for name, size, time in rows]
    headers = ["", "kB per token", "Step, ms", f"Over {rows[0][0]}"]
    print(tabulate(table, headers, "github", floatfmt=("", ".0f", ".0f", ".2f")))


if __name__ == "__main__":
    main()
