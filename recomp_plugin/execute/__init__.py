"""Run a plan: the Python, native and compiled executors, and the loss head."""
