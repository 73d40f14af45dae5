"""Print by how many bytes two steps of a deep, thin model raise the process's resident size.

Usage: resident_size.py [BUDGET FOLDER [kill]]. With no arguments, under full checkpointing.
"""

import os
import re
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil
from support import GPT, checkpointed, tokens

from recomp_plugin import attach


def main(budget=None, folder=None, kill=False):
    model = GPT(layers=64, width=32, heads=2, fused=True, dropout=0)
    context = nullcontext() if budget else checkpointed(model.blocks)
    if budget:
        attach(model, activation_budget=budget, offload=folder, engine="native")
    with context:
        small, batch = tokens(2, 8), tokens(128, 64)
        model(small, small).backward()
        before = psutil.Process().memory_info().rss
        for _ in range(2):
            loss = model(batch, batch)
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
    # ru_maxrss would start at the size of the process that launched this one.
    most = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(int(most[1]) * 1024 - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
