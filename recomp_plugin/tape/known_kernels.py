"""Which custom functions and foreign operators may be called again.

A listed one has been read: it writes none of its inputs, leaves no state that a second call would
change, and talks to no other rank. So Liger's rotary functions are absent, which write q and k, and
so are its losses, which write the logits. So are those of flash-attn 4, which have the names of
version 2's, and may run their caller's code and write a scheduler's counters.
"""

from __future__ import annotations

from collections.abc import Sequence

from recomp_plugin.tape.operators import Operator

_FLASH = """FlashAttnFunc FlashAttnQKVPackedFunc FlashAttnKVPackedFunc FlashAttnVarlenFunc
    FlashAttnVarlenQKVPackedFunc FlashAttnVarlenKVPackedFunc"""
# By the module that defines them, or a package that holds it.
_FUNCTIONS = {
    "bitsandbytes": "MatMul4Bit MatMul8bitLt MatMul8bitFp",
    "deepspeed": "LinearFunctionForZeroStage3",
    "flash_attn.flash_attn_interface": _FLASH,
    # Version 3, which is installed under either name.
    "flash_attn_interface": _FLASH,
    "flash_attn_3.flash_attn_interface": _FLASH,
    "liger_kernel": """LigerRMSNormFunction LigerFusedAddRMSNormFunction LigerLayerNormFunction
        LigerModulatedRMSNormFunction LigerGroupNormFunction LigerDyTFunction LigerSoftmaxFunction
        LigerSiLUMulFunction LigerFusedGateUpSiLUMulFunction LigerGELUMulFunction""",
    "torchao": "LinearNF4 matmul_with_hp_or_float8_args _Round _RoundToFloat8",
    "transformers": """GeLUFunction SqrtBoundDerivative XSoftmax YosoCumulation PhimoeMultiplier
        ReverseSort SymmetricQuantFunction floor_ste round_ste EetqLinearMMFunction
        FP8LinearFunction""",
}
_OPERATORS = {
    "bitsandbytes": """gemm_4bit gemv_4bit dequantize_4bit dequantize_blockwise int8_scaled_mm
        int8_linear_matmul int8_mm_dequant int8_vectorwise_dequant""",
}
# What ``torch.library`` calls the function that it makes for an operator's backward.
_GENERATED = "GeneratedBackwardFor_"


class KnownKernels:
    def __init__(self, vouched: Sequence[str | type] = ()) -> None:
        """``vouched`` is the option ``replayable``."""
        self._classes = {item for item in vouched if isinstance(item, type)}
        self._names = [item.replace("::", ".") for item in vouched if isinstance(item, str)]
        self._names += [
            f"{space}.{n}" for space, names in _OPERATORS.items() for n in names.split()
        ]
        self._answers: dict[object, bool] = {}

    def _is_named(self, path: str) -> bool:
        """A name is a whole path, a package that it lies in, or its last part."""
        last = path.rpartition(".")[2]
        return any(name == last or f"{path}.".startswith(f"{name}.") for name in self._names)

    def has_function(self, function: type) -> bool:
        if function not in self._answers:
            module, name = function.__module__, function.__name__
            if is_generated(function):
                flat = name.removeprefix(_GENERATED)
                starts = (f"{each}.".replace(".", "_") for each in self._names)
                found = any(flat.startswith(s) or f"_{s}default" in flat for s in starts)
            else:
                lists = (_FUNCTIONS.get(home, "") for home in (module, module.partition(".")[0]))
                found = any(name in names.split() for names in lists)
                found = found or function in self._classes or self._is_named(f"{module}.{name}")
            self._answers[function] = found
        return self._answers[function]

    def has_operator(self, op: Operator) -> bool:
        if op not in self._answers:
            path = op.identity.replace("::", ".").rpartition(".")[0]
            self._answers[op] = op.as_pure is not None and self._is_named(path)
        return self._answers[op]

    def facts(self, op: Operator) -> Operator:
        """Those of a foreign operator, as they are for this model."""
        return op.as_pure if op.as_pure is not None and self.has_operator(op) else op


def is_generated(function: type) -> bool:
    return function.__name__.startswith(_GENERATED)
