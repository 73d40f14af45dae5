"""Which custom functions and foreign operators may be called again.

A listed one has been read: it writes none of its inputs, leaves no state that a second call would
change, and talks to no other rank. So Liger's rotary functions are absent, which write q and k, and
so are its losses, which write the logits. So are those of flash-attn 4, which have the names of
version 2's, and may run their caller's code and write a scheduler's counters.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from recomp_plugin.tape.operators import Operator

_FLASH = """FlashAttnFunc FlashAttnQKVPackedFunc FlashAttnKVPackedFunc FlashAttnVarlenFunc
    FlashAttnVarlenQKVPackedFunc FlashAttnVarlenKVPackedFunc"""
# By the module that defines them.
_FUNCTIONS = {
    "bitsandbytes.autograd._functions": "MatMul4Bit MatMul8bitLt MatMul8bitFp",
    "deepspeed.runtime.zero.linear": "LinearFunctionForZeroStage3",
    "flash_attn.flash_attn_interface": _FLASH,
    # Version 3, which is installed under either name.
    "flash_attn_interface": _FLASH,
    "flash_attn_3.flash_attn_interface": _FLASH,
    "liger_kernel.ops.dyt": "LigerDyTFunction",
    "liger_kernel.ops.fused_add_rms_norm": "LigerFusedAddRMSNormFunction",
    "liger_kernel.ops.geglu": "LigerGELUMulFunction",
    "liger_kernel.ops.group_norm": "LigerGroupNormFunction",
    "liger_kernel.ops.layer_norm": "LigerLayerNormFunction",
    "liger_kernel.ops.modulated_rms_norm": "LigerModulatedRMSNormFunction",
    "liger_kernel.ops.rms_norm": "LigerRMSNormFunction",
    "liger_kernel.ops.softmax": "LigerSoftmaxFunction",
    "liger_kernel.ops.swiglu": "LigerSiLUMulFunction LigerFusedGateUpSiLUMulFunction",
    "torchao.dtypes.nf4tensor": "LinearNF4",
    "torchao.float8.float8_linear": "matmul_with_hp_or_float8_args",
    "torchao.quantization.quant_primitives": "_Round _RoundToFloat8",
    "torchao.quantization.quantize_.workflows.nf4.nf4_tensor": "LinearNF4",
    "transformers.integrations.eetq": "EetqLinearMMFunction",
    "transformers.integrations.finegrained_fp8": "FP8LinearFunction",
    "transformers.models.bloom.modeling_bloom": "GeLUFunction",
    "transformers.models.ibert.quant_modules": "SymmetricQuantFunction floor_ste round_ste",
    "transformers.models.phimoe.modeling_phimoe": "PhimoeMultiplier",
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma": "SqrtBoundDerivative",
    "transformers.models.reformer.modeling_reformer": "ReverseSort",
    "transformers.models.sew_d.modeling_sew_d": "XSoftmax",
    "transformers.models.yoso.modeling_yoso": "YosoCumulation",
}
# By their namespace, which is their package's name.
_OPERATORS = {
    "bitsandbytes": """gemm_4bit gemv_4bit dequantize_4bit dequantize_blockwise int8_scaled_mm
        int8_linear_matmul int8_mm_dequant int8_vectorwise_dequant""",
}
# For each package, its distribution and the versions that have been read.
_VERSIONS = {
    "bitsandbytes": ("bitsandbytes", ">=0.46,<0.52"),
    "deepspeed": ("deepspeed", ">=0.18,<0.21"),
    "flash_attn": ("flash-attn", ">=2.6,<2.9"),
    "flash_attn_interface": ("flash-attn-3", "==3.0.*"),
    "flash_attn_3": ("flash-attn-3", "==3.0.*"),
    "liger_kernel": ("liger-kernel", ">=0.6,<0.9"),
    "torchao": ("torchao", ">=0.15,<0.19"),
    "transformers": ("transformers", ">=5.17,<5.28"),
}
# What ``torch.library`` calls the function that it makes for an operator's backward.
_GENERATED = "GeneratedBackwardFor_"


class KnownKernels:
    def __init__(self, vouched: Sequence[str | type] = ()) -> None:
        """``vouched`` is the option ``replayable``."""
        self._classes = {item for item in vouched if isinstance(item, type)}
        self._names = [item.replace("::", ".") for item in vouched if isinstance(item, str)]
        self._names += [
            f"{space}.{name}"
            for space, names in _OPERATORS.items()
            if _was_read(space)
            for name in names.split()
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
                is_listed = name in _FUNCTIONS.get(module, "").split()
                found = is_listed and _was_read(module.partition(".")[0])
                found = found or is_own(function)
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


def _was_read(package: str) -> bool:
    """Code that gives no version, such as a copy within a project, goes by its name alone."""
    distribution, versions = _VERSIONS[package]
    try:
        version = getattr(sys.modules.get(package), "__version__", None)
        return SpecifierSet(versions).contains(version or metadata.version(distribution), True)
    except metadata.PackageNotFoundError:
        return True
    except InvalidVersion:
        return False


def is_own(function: type) -> bool:
    """Whether it runs tiles. Its backward writes nothing that it has saved."""
    return function.__module__.startswith("recomp_plugin.tiles.")


def is_generated(function: type) -> bool:
    return function.__name__.startswith(_GENERATED)
