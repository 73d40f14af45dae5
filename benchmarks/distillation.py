"""Distillation's smallest budget over checkpointing's peak: `python -m benchmarks.distillation`."""

import argparse
import contextlib
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, attach


def kl_div(student: Tensor, teacher: Tensor) -> Tensor:
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def soft_targets(student: Tensor, teacher: Tensor) -> Tensor:
    return F.cross_entropy(student.flatten(0, 1), teacher.flatten(0, 1).softmax(-1))


def by_hand(student: Tensor, teacher: Tensor) -> Tensor:
    log_q = teacher.log_softmax(-1)
    return (log_q.exp() * (log_q - student.log_softmax(-1))).sum(-1).mean()


def jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    log_m = torch.stack([log_p, log_q]).logsumexp(0) - math.log(2)
    of_p, of_q = (F.kl_div(log_m, x, reduction="sum", log_target=True) for x in (log_p, log_q))
    return of_p + of_q


def llama(width: int, layers: int, vocabulary: int, device: torch.device) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": layers}
    heads = max(1, width // 64)
    config = LlamaConfig(vocab_size=vocabulary, num_attention_heads=heads, use_cache=False, **sizes)
    with device:
        return LlamaForCausalLM(config).to(
            torch.float32 if device.type == "cpu" else torch.bfloat16
        )


def peaks(student: Any, teacher: nn.Module, ids: Tensor, loss: Callable[..., Tensor]) -> list[int]:
    """Under checkpointing; and at the smallest budget, with ``exact`` and without."""

    def train(scope: Callable[[], Any], steps: int = 1) -> None:
        for _ in range(steps):
            with scope():
                with torch.no_grad():
                    targets = teacher(ids).logits
                value = loss(student(ids).logits, targets)
            value.backward()
            del targets

    student.gradient_checkpointing_enable()
    train(contextlib.nullcontext)
    found = [allocator_peak(lambda: train(contextlib.nullcontext), ids.device)]
    student.gradient_checkpointing_disable()
    for exact in True, False:
        budget, peak = 2048, 0
        while not peak:
            try:
                with attach(student, activation_budget=budget, exact=exact) as handle:
                    peak = allocator_peak(lambda: train(handle.step, 2), ids.device)
            except BudgetError as error:
                budget = max(error.minimum_bytes, budget + 1)
        found.append(max(peak, budget))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("vocabulary", 32000), ("tokens", 512), ("width", 32), ("layers", 2):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # The first budget is too small on purpose.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    student = llama(args.width, args.layers, args.vocabulary, device)
    teacher = llama(2 * args.width, args.layers, args.vocabulary, device).eval()
    ids = torch.randint(args.vocabulary, (1, args.tokens), device=device)
    print("| Loss | Checkpointing, MiB | Same bits | `exact=False` |\n|---|---|---|---|")
    for loss in kl_div, soft_targets, by_hand, jensen_shannon:
        with contextlib.redirect_stdout(io.StringIO()):
            full, *ours = peaks(student, teacher, ids, loss)
        shares = " | ".join(f"{peak / full:.2f}" for peak in ours)
        print(f"| `{loss.__name__}` | {full / 2**20:,.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
