"""DeepSpeed's ZeRO stages: which of their settings can be kept exact, and what they hold."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from recomp_plugin._torch import patches, zero
from recomp_plugin._torch.modules import Named
from recomp_plugin.devices import Device
from recomp_plugin.errors import ConfigError
from recomp_plugin.parallel import agreement, refusals
from recomp_plugin.parallel.strategy import Partition, Strategy
from recomp_plugin.parallel.zero_memory import ZeroMemory, memory_of
from recomp_plugin.parallel.zero_weights import LayerWeights

_OLDEST = 0, 20


def _unsupported_setting(engine: Any) -> str | None:
    """Each changes the weights that backward is given, or where they come from."""
    settings = zero.settings_of(engine)
    used = {
        "zenflow": settings.zenflow,
        "reflow": getattr(settings, "reflow", None),
        "compile.deepcompile": engine.is_deepcompile_enabled(),
    }
    if engine.zero_optimization_partition_weights():
        used |= {
            "offload_param": settings.offload_param and settings.offload_param.device != "none",
            "zero_quantized_weights": settings.zero_quantized_weights,
            "zero_quantized_nontrainable_weights": settings.zero_quantized_nontrainable_weights,
            "zero_hpz_partition_size": settings.zero_hpz_partition_size > 1,
            "stage3_use_all_reduce_for_fetch_params": settings.use_all_reduce_for_fetch_params,
        }
    return next((name for name, is_on in used.items() if is_on), None)


class DeepSpeed(Strategy):
    _engine: Any = None
    _outermost: nn.Module
    _memory: ZeroMemory | None = None
    _weights: LayerWeights | None = None
    # How many backward passes had reached the engine when the ranks last agreed.
    _agreed = 0

    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        self._outermost = outermost
        engine = zero.engine_of(outermost)
        if engine is not None:
            self._check(engine, modules)
        if engine is not self._engine:
            self.close()
            self._engine, self._memory, self._weights = engine, None, None
        if engine is None:
            return False
        accumulates = self._memory is not None and self._memory.accumulates
        self._memory = memory_of(engine, layers)
        if self._memory is not None:
            self._memory.accumulates = accumulates
        if self.options.size("memory_budget") and (what := self._uncounted()) is not None:
            raise ConfigError(
                f"memory_budget cannot count DeepSpeed's buffers {what}. Use activation_budget."
            )
        self.patches = patches.DEEPSPEED
        partitions = engine.zero_optimization_partition_weights()
        # Running a layer's forward again would gather on this rank alone.
        self.allows_checkpoints = not partitions
        if partitions and self._weights is None:
            self._weights = LayerWeights(engine)
        self.after_layer = None if self._weights is None else self._weights.after_layer
        return True

    def _uncounted(self) -> str | None:
        if not self._engine.zero_optimization():
            return "without ZeRO"
        if self._memory is None:
            return f"under its {type(self._engine.optimizer).__name__}"
        offload = zero.settings_of(self._engine).offload_optimizer
        return "with offload_optimizer" if offload and offload.device != "none" else None

    def _check(self, engine: Any, modules: Sequence[nn.Module]) -> None:
        refusals.check_classes([engine])
        if tuple(map(int, re.findall(r"\d+", zero.version())[:2])) < _OLDEST:
            raise ConfigError(
                f"DeepSpeed {zero.version()} is not supported. Use {_OLDEST[0]}.{_OLDEST[1]} or "
                "later."
            )
        if (name := _unsupported_setting(engine)) is not None:
            raise ConfigError(
                f"DeepSpeed's {name} is not supported: recomputation cannot be kept exact under "
                "it. Take it out of the DeepSpeed config."
            )
        if not engine.zero_optimization_partition_weights():
            return
        if self.options.rules.has_segments:
            raise ConfigError(
                "policy='sqrt' is not supported under ZeRO-3, which has freed the earlier layers' "
                "weights when a segment is rebuilt. Use policy='full' or a budget."
            )
        if engine.is_compiled or any(map(zero.is_compiled, modules)):
            raise ConfigError(
                "torch.compile is not supported under ZeRO-3, whose weights are empty when "
                "compiled layers are planned. Leave the model uncompiled, or use ZeRO stage 2."
            )

    def close(self) -> None:
        if self._weights is not None:
            self._weights.close()

    def may_come_later(self) -> bool:
        return zero.is_imported() and (agreement.is_distributed() or "LOCAL_RANK" in os.environ)

    def stamp(self) -> Hashable:
        if self._memory is None:
            return zero.is_imported() and zero.count_hooks(self._outermost)
        own, memory = self._engine.optimizer, self._memory
        memory.accumulates |= any(getattr(own, "all_grad_tensors", {}).values())
        return zero.count_hooks(self._outermost), len(own.optimizer.state), memory.accumulates

    def shards(self) -> dict[int, Tensor]:
        weights = zero.weights_used_by(self._outermost) if self._weights else ()
        return {id(weight): weight.ds_tensor for weight in weights}

    def partition(self, device: Device) -> Partition | None:
        return None if self._memory is None else self._memory.partition(device)

    def lasting_bytes(self, gradient_bytes: int) -> int:
        return 0 if self._memory is None else self._memory.lasting_bytes()

    def step_bytes(self, device: Device) -> int:
        return 0 if self._memory is None else self._memory.step_bytes(device)

    def present_step_bytes(self) -> int:
        return 0 if self._memory is None else self._memory.present_bytes()

    def bytes_after_backward(self) -> int:
        return self.present_step_bytes()

    def process_groups(self) -> Sequence[Any]:
        return [self._engine.seq_data_parallel_group]

    def synchronises_now(self, has_stepped: bool) -> bool:
        """Not in a pass that one rank makes without the engine, which ZeRO-3 cannot do."""
        is_new = zero.BACKWARDS.get(self._engine, 0) != self._agreed
        return is_new or not has_stepped or self._weights is not None

    def note_agreement(self) -> None:
        self._agreed = zero.BACKWARDS.get(self._engine, 0)
