"""Install a group of patches while anybody holds it.

Invariant: once the last holder lets go, torch is as it was found, and a patch that somebody else
has made meanwhile is still in place.
"""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

_MISSING = object()


class Patch(Protocol):
    """Both calls may be repeated, as they are after an interrupt."""

    def install(self) -> None: ...

    def uninstall(self) -> None: ...


class Attributes:
    """Stand-ins for attributes, each given as its owner's path, its name and a builder.

    Owners are looked up at the first ``install``, since importing FSDP takes seconds.
    """

    def __init__(self, *sites: tuple[str, str, Callable[[Any], Any]]) -> None:
        self.sites = sites
        self._owners: list[Any] = []
        # For each site: pairs of a stand-in, and what its owner had there before.
        self._built: list[list[tuple[Any, Any]]] = [[] for _ in sites]

    def install(self) -> None:
        self._owners = self._owners or [pkgutil.resolve_name(path) for path, _, _ in self.sites]
        for owner, (_, name, build), built in zip(
            self._owners, self.sites, self._built, strict=True
        ):
            present = vars(owner).get(name, _MISSING)
            for stand_in, before in built:
                if present is stand_in or present is before:
                    break
            else:
                stand_in = build(getattr(owner, name))
                built.append((stand_in, present))
            setattr(owner, name, stand_in)

    def uninstall(self) -> None:
        """A stand-in under somebody else's patch stays there, and has nobody left to tell."""
        for owner, (_, name, _), built in zip(self._owners, self.sites, self._built, strict=False):
            present = vars(owner).get(name)
            for stand_in, before in built:
                if present is stand_in and before is _MISSING:
                    delattr(owner, name)
                elif present is stand_in:
                    setattr(owner, name, before)


class PatchGroup:
    """Patches with one lifetime and one reason."""

    def __init__(
        self, patch: Attributes | Patch, lifetime: str, reason: str, names: Sequence[str] = ()
    ) -> None:
        self.lifetime = lifetime
        self.reason = reason
        sites = patch.sites if isinstance(patch, Attributes) else ()
        self.names = names or [f"{path.replace(':', '.')}.{name}" for path, name, _ in sites]
        self._patch = patch
        self._holders: set[object] = set()
        # Reentrant because a finaliser may release while the same thread holds.
        self._lock = threading.RLock()

    def hold(self, holder: object) -> None:
        """Holding twice is holding once."""
        with self._lock:
            is_first = not self._holders
            try:
                self._holders.add(holder)
                if is_first:
                    self._patch.install()
            except BaseException:  # The next holder must not find it half installed.
                self.release(holder)
                raise

    def is_held_by(self, holder: object) -> bool:
        return holder in self._holders

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                if len(self._holders) == 1:
                    self._patch.uninstall()
                self._holders.discard(holder)
