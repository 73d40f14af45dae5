"""Whom to tell that a model is about to be attached. Importing this costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from recomp_plugin.config import Options

# Each returns other modules whose weights a budget counts. A CPU's count cannot find older tensors.
attach_listeners: list[Callable[[Any, Options], Sequence[Any]]] = []
