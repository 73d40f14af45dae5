"""Whom to tell that a model is about to be attached. Importing this costs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recomp_plugin.config import Options

attach_listeners: list[Callable[[Any, Options], None]] = []
