"""Start the benchmark in a process that is fit for timing."""

import os
import sys

# By default glibc hands large blocks back to the system, and page faults swamp the differences
# between contenders. It reads these settings at start-up only, hence the new process.
_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 34),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}

if __name__ == "__main__":
    if any(key not in os.environ for key in _SETTINGS):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], _SETTINGS | os.environ)

    from benchmarks.cli import main

    sys.exit(main(sys.argv[1:]))
