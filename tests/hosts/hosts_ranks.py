"""Run named cases on every rank of one launch, and write down how each ended.

Usage: torchrun --nproc-per-node 2 hosts_ranks.py FOLDER ENGINE MODULE.CASE...
"""

import gc
import importlib
import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import engines
import torch.distributed as dist
from hosts_allocator import count_every_thread
from prices import fix_prices

from recomp_plugin import RecomputeWarning


def main(folder, engine, *names):
    count_every_thread()
    fix_prices()
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    os.chdir(folder)
    for name in names:
        module, case = name.split(".")
        run, failure = getattr(importlib.import_module(module), case), ""
        # Every measurement collects garbage, which need not go through the libraries each time.
        gc.collect()
        gc.freeze()
        try:
            with warnings.catch_warnings(), engines.using(engine):
                warnings.simplefilter("error", RecomputeWarning)
                run()
        except Exception:
            failure = traceback.format_exc()
        Path(f"{name}.{dist.get_rank()}.json").write_text(json.dumps(failure))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
