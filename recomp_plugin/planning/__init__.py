"""Decide what to drop. Nothing here imports torch."""
