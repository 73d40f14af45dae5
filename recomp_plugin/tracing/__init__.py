"""The learning step: watch one whole step, real or on fake tensors, and write down its trace."""
