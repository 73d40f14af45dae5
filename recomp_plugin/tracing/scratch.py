"""What a pure foreign call allocates and frees again where no allocator is counted."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import Mode
from recomp_plugin._torch.operators import call_cpu_kernel
from recomp_plugin._torch.tensors import has_own_dispatch, tensors_in
from recomp_plugin.devices import Device
from recomp_plugin.tape.storage import is_plain, storage_of


class Scratch(Mode):
    """Follows the operators that the call runs in turn. A compiled kernel's own are not seen."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.peak = self.level = 0
        self._alive: dict[int, weakref.ref[Any]] = {}

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            self.start()
            return call_cpu_kernel(func, args, kwargs)
        finally:
            self.stop()

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        is_inner = func.namespace not in ("aten", "prim", "profiler") and inputs
        result = self.run(func, args, kwargs) if is_inner else func(*args, **kwargs)
        given = set(map(id, map(storage_of, inputs)))
        outputs = tensors_in(result)
        for storage in map(storage_of, outputs):
            if storage is not None and id(storage) not in given and id(storage) not in self._alive:
                key, size = id(storage), storage.nbytes()
                self._alive[key] = weakref.ref(storage, partial(self._free, key, size))
                self.level += size
        is_dense = all(map(is_plain, (*inputs, *outputs)))
        passing = self._device.temporary_bytes(func, args, result) if is_dense else 0
        self.peak = max(self.peak, self.level + passing)
        return result

    def _free(self, key: int, size: int, _: object) -> None:
        del self._alive[key]
        self.level -= size
