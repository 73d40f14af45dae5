"""The CPU's kernels allocate inside a call. This models how much, without a profiler."""
