"""Marks for single values of a test's parameters."""

import pytest


def slow(*values):
    """These values run with ``-m slow`` only."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
