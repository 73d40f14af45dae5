"""Fine-tune distilgpt2 with Lightning. Recomputation is the one callback in ``main``.

pip install ".[transformers]"
python examples/finetune_lightning.py --steps 20 --memory-budget 3GiB
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from recomp_plugin import SelectiveRecompute


class FineTune(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        # from_pretrained returns a model in eval mode, and Lightning leaves it so.
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        (tokens,) = batch
        # A KV cache is of no use in training, and it would pin the keys and values.
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def language_reference(name: str, seq_len: int) -> TensorDataset:
    """Python's language reference, which ships with CPython, in rows of ``seq_len`` tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    return TensorDataset(tokens.unfold(0, seq_len, seq_len))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with Lightning.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--memory-budget", help="such as 3GiB or 80%%")
    args = parser.parse_args()

    L.seed_everything(0)
    trainer = L.Trainer(
        callbacks=[SelectiveRecompute(memory_budget=args.memory_budget)],
        logger=CSVLogger("."),
        devices=1,
        max_steps=args.steps,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    batches = DataLoader(language_reference(args.model, args.seq_len), shuffle=True)
    trainer.fit(FineTune(args.model), batches)
    print(f"The loss and the recompute/ metrics are in {trainer.log_dir}/metrics.csv")


if __name__ == "__main__":
    main()
