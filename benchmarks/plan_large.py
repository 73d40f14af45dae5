"""Time `recomp plan` on a 70-billion-parameter Llama, in a process of its own, imports included.

Run `python -m benchmarks.plan_large`. Further arguments go to `recomp plan`.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        command = [sys.executable, "-m", "recomp_plugin", "plan", folder, "--seq", "4096", "--json"]
        start = time.perf_counter()
        run = subprocess.run([*command, *sys.argv[1:]], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - start
    plan, usage = json.loads(run.stdout), resource.getrusage(resource.RUSAGE_CHILDREN)
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(plan["model"])
    print(f"activation peak: {plan['activation_peak_bytes'] / 2**30:.1f} GiB")
    print(f"largest batch: {plan['largest_batch'] or 'no budget given'}")
    print(f"planned in {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU time)")
    print(f"most memory resident: {resident / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
