"""Train a small GPT on real text, with selective recomputation.

    python train.py recompute=selective
    python train.py recompute=selective recompute.memory_budget=2GiB data.path=book.txt
    python train.py --multirun recompute=none,selective,attention,full,sqrt

The options are in conf/ and docs/train.md. Installed, this script is the command `recomp-train`.
"""

import sys

import hydra
import lightning as L
from omegaconf import DictConfig
from torch.utils.data import DataLoader

from recomp_plugin import BudgetError, ConfigError
from recomp_plugin.demo.data import TextWindows
from recomp_plugin.demo.model import LanguageModel
from recomp_plugin.demo.settings import check_settings
from recomp_plugin.demo.summary import Summary
from recomp_plugin.demo.text import load_text
from recomp_plugin.demo.trainer import build_trainer, samples_needed
from recomp_plugin.demo.waiting import WaitForEngine


def train(cfg: DictConfig) -> dict[str, str]:
    # Refuse bad options and unusable text before anything is built.
    settings = check_settings(cfg)
    seq_len, batch_size = settings.model.seq_len, settings.data.batch_size
    text = load_text(settings.data.path, settings.data.encoding, least_bytes=seq_len + 1)

    # This callback is all that recomputation takes: conf/recompute/ holds the arguments of
    # SelectiveRecompute(...). `python train.py ~recompute` trains without it.
    if settings.recompute is None:
        summary = Summary(None, policy=None)
        callbacks: list[L.Callback] = [summary]
    else:
        recompute = hydra.utils.instantiate(cfg.recompute)
        options = settings.recompute
        summary = Summary(recompute, options.policy)
        callbacks = [recompute, summary, WaitForEngine(options)]
    trainer = build_trainer(settings.trainer, settings.output_dir, callbacks)

    # The seed fixes weights, batches and dropout, so every policy gives the same loss to the bit.
    L.seed_everything(settings.seed, verbose=False)
    model = LanguageModel(settings.model, settings.optimizer)
    windows = TextWindows(text, seq_len, samples_needed(trainer, batch_size), settings.seed)

    trainer.fit(model, DataLoader(windows, batch_size))
    return summary.row


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> dict[str, str]:
    try:
        return train(cfg)
    except (ConfigError, BudgetError) as error:
        # These name their cause and remedy; a traceback would only bury them.
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
