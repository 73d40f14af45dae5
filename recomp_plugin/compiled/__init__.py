"""Plan and tag layers that run under ``torch.compile``."""
