"""Fine-tune distilgpt2 with Accelerate. Recomputation is the one ``attach`` line in ``main``.

pip install ".[transformers,accelerate]"
python examples/finetune_accelerate.py --steps 20 --memory-budget 3GiB
"""

import argparse
from itertools import chain, islice, repeat
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from recomp_plugin import attach


def language_reference(name: str, seq_len: int) -> TensorDataset:
    """Python's language reference, which ships with CPython, in rows of ``seq_len`` tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    return TensorDataset(tokens.unfold(0, seq_len, seq_len))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with Accelerate.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--memory-budget", help="such as 3GiB or 80%%")
    args = parser.parse_args()

    set_seed(0)
    accelerator = Accelerator()
    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    batches = DataLoader(language_reference(args.model, args.seq_len), shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    handle = attach(model, accelerator, memory_budget=args.memory_budget)

    for step, (tokens,) in enumerate(islice(chain.from_iterable(repeat(batches)), args.steps)):
        # A KV cache is of no use in training, and it would pin the keys and values.
        loss = model(tokens, labels=tokens, use_cache=False).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        # With Accelerator(log_with=...), these metrics also reach the trackers.
        freed, peak = handle.metrics["recompute/freed_mib"], handle.metrics["recompute/peak_mib"]
        accelerator.print(
            f"step {step}: loss {loss.item():.4f}, freed {freed:.1f} MiB, peak {peak:.1f} MiB"
        )


if __name__ == "__main__":
    main()
