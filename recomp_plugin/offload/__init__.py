"""Offload: what layers keep waits for backward in host memory or in a file."""
