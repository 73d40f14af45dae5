"""Batches of next-byte prediction, cut from one text."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

VOCABULARY = 256  # a token is a byte of UTF-8, so any language trains without a tokenizer


class TextWindows(Dataset[tuple[Tensor, Tensor]]):
    """``count`` windows at random places in ``text``, each with its targets one byte ahead.

    A window depends on the seed and its index alone, so it draws nothing from the generator that
    dropout uses, and a longer run begins with the batches of a shorter one.
    """

    def __init__(self, text: bytes, seq_len: int, count: int, seed: int) -> None:
        self.text = text
        self.seq_len = seq_len
        self.count = count
        self.seed = seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not 0 <= index < self.count:
            raise IndexError(index)
        start = np.random.default_rng((self.seed, index)).integers(len(self.text) - self.seq_len)
        window = torch.tensor(list(self.text[start : start + self.seq_len + 1]))
        return window[:-1], window[1:]
