"""What each operator is: whether it can be replayed, what it writes and what it costs.

Replay is by allow-list. An operator that is not known to give the same bits twice (atomics,
sorts with ties, collectives, what ``known_kernels`` lacks outside ``aten``) is never replayed, and
pins its results.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.operators import aten, bound, find, has_kernel, schema_of
from recomp_plugin._torch.tensors import is_weight, tensors_in
from recomp_plugin.devices import device_for
from recomp_plugin.planning.trace import Kind
from recomp_plugin.tape.storage import covers_storage


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


OWN_NAMESPACE = "recomp_plugin"
_MATMULS = name_set(
    "mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _grouped_mm _int_mm "
    "_scaled_mm _scaled_mm_v2 _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
    "_weight_int8pack_mm _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear "
    "_dyn_quant_matmul_4bit"
)
_CONVOLUTIONS = name_set("convolution _convolution")
# oneDNN's LSTM. Its fourth result is what backward needs, and is only made if that may come.
_RECURRENT = "mkldnn_rnn_layer"
_SOFTMAXES = name_set("_softmax _safe_softmax _log_softmax _masked_softmax")
# In training these update running statistics, arguments 3 and 4, and most schemas do not say so.
_BATCH_NORMS = name_set(
    "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm"
)
# Other operators that take them, such as SyncBatchNorm's, are as silent about writing them.
_STATISTICS = name_set("running_mean running_var")
_READS_STATISTICS = re.compile(r"backward|no_training|no_update|functional")
_NORMS = _BATCH_NORMS | name_set(
    "native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface "
    "_native_batch_norm_legit_no_training batch_norm_elemt"
)
_MASKS = name_set("bernoulli native_dropout")
_RANDOM = _MASKS | name_set(
    "rand rand_like randn randn_like randint randint_like uniform normal exponential"
)
# In place, these never read their target, so they may follow an ``empty``.
_FILLS = name_set("fill zero copy bernoulli uniform normal exponential")
_ACTIVATIONS = name_set(
    "gelu silu mish elu celu softplus glu hardswish hardsigmoid hardtanh leaky_relu threshold "
    "log_sigmoid_forward _prelu_kernel tanh sigmoid exp erf log sin cos"
)
# On a GPU these add or write in an order that varies, unless algorithms are deterministic.
_ORDERED_ON_CPU = name_set("cumsum scatter scatter_add")
_TRANSFORMS = name_set("_fft_c2c _fft_c2r _fft_r2c")
_PLAIN = name_set(
    "_to_copy clone cat stack repeat flip roll tril triu constant_pad_nd where masked_fill "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle "
    "pixel_unshuffle im2col index index_select gather embedding slice_scatter select_scatter "
    "sum mean amax amin var var_mean std linalg_vector_norm logsumexp any all floor_divide "
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d max_pool2d_with_indices upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d upsample_bilinear2d upsample_bicubic2d "
    "zeros ones full arange scalar_tensor eye zeros_like ones_like full_like new_zeros new_ones "
    "new_full fill zero copy grid_sampler_2d grid_sampler_3d cudnn_grid_sampler "
    "affine_grid_generator cudnn_affine_grid_generator max_pool3d_with_indices "
    "_adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d upsample_linear1d "
    "upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d reflection_pad3d replication_pad3d "
    "channel_shuffle col2im rot90 diag_embed diagonal_scatter block_diag masked_scatter index_fill "
    "take _unsafe_index _unsafe_masked_index complex polar prod norm renorm nansum std_mean "
    "argmax argmin count_nonzero bucketize searchsorted isin linspace logspace hann_window "
    "hamming_window addr _cdist_forward _euclidean_dist _trilinear _thnn_fused_gru_cell "
    "aminmax _thnn_fused_lstm_cell mse_loss huber_loss smooth_l1_loss "
    "binary_cross_entropy_with_logits"
)
# Views that their schemas do not mark as such.
_VIEWS = name_set("_unsafe_view unsafe_split unsafe_split_with_sizes _reshape_alias")
# Their in-place twins run the same kernel, so a rebuild may overwrite an input nobody else reads.
_TWINS = name_set("add sub mul div neg relu masked_fill tanh")
# Their schemas tell the truth about writes, though they are outside aten.
_HONEST_NAMESPACES = name_set("aten prim prims profiler _c10d_functional _dtensor fsdp")
_ATTENTION = re.compile(r"attention|attn|flash|fmha|sdpa", re.IGNORECASE)
_PRODUCT = re.compile(r"matmul|linear|gem[mv]|_mm$|^tiles$", re.IGNORECASE)

# FLOPs per element.
_NORM_FLOPS = _ACTIVATION_FLOPS = 8
_SOFTMAX_FLOPS = 5


class Operator:
    """Facts about one operator overload, worked out once."""

    def __init__(self, func: Any, is_pure: bool = False) -> None:
        """``is_pure`` for one outside aten that is known to be."""
        self.func = func
        schema = schema_of(func)
        self.call = bound(func)
        full_name = func.name() if schema is None else schema.name
        namespace, _, self.name = full_name.rpartition("::")
        arguments = [] if schema is None else schema.arguments
        tags = getattr(func, "tags", ())
        base = self.name.removesuffix("_") if namespace == "aten" else ""
        self.base = base

        written = [(i, a.name) for i, a in enumerate(arguments) if _is_written(a)]
        self.replay = _safe_softmax if base == "_safe_softmax" else self.call
        reshapes = torch.Tag.inplace_view in tags and base not in ("resize", "resize_as", "set")
        self.is_view = namespace in ("prim", "profiler") or (
            namespace == "aten" and (func.is_view or base in _VIEWS or reshapes)
        )
        # It changes no byte, but advances the version by which anchors are checked.
        self.reshapes = self.is_view and reshapes
        self.only_views = self.is_view and not reshapes
        self.is_function = namespace == OWN_NAMESPACE
        self.is_pure = is_pure or self.is_function
        self.foreign = namespace not in _HONEST_NAMESPACES and not self.is_pure
        returns = () if schema is None else schema.returns
        is_simple = all(r.alias_info is None and "List" not in str(r.type) for r in returns)
        # Its facts if it should be vouched for; None if that could not make it replayable.
        self.as_pure = None
        if self.foreign and returns and is_simple and not written:
            self.as_pure = Operator(func, is_pure=True)
        # ``custom_op`` advances the versions of what it will write before a mode sees the call.
        self.counts_early = self.foreign and bool(written) and has_kernel(func, "ADInplaceOrView")
        self.collective = namespace == "_c10d_functional" and "wait" not in self.name
        self.batch_norm = base in _BATCH_NORMS and len(arguments) == 8
        declares_writes = bool(written)
        if base and not (written or self.batch_norm or _READS_STATISTICS.search(base)):
            written = [(i, a.name) for i, a in enumerate(arguments) if a.name in _STATISTICS]
        self.in_place = self.name.endswith("_") and [i for i, _ in written] == [0]
        self.fills = self.in_place and base in _FILLS
        self.written_arguments = written
        self.writes = bool(written) or self.foreign or self.batch_norm
        self.transfers = base in ("_to_copy", "copy")
        self.casts = base == "_to_copy"
        self.draws_mask = base in _MASKS
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.convolves, self.recurs = base in _CONVOLUTIONS, base == _RECURRENT
        # Whether some calls can be replayed and others cannot.
        self.ordered_on_cpu = base in _ORDERED_ON_CPU
        self.conditional = self.transfers or self.random or self.ordered_on_cpu
        self.conditional |= base == "_grouped_mm"
        self.dropout_at = next((i for i, a in enumerate(arguments) if a.name == "dropout_p"), -1)
        self.generator_at = next((i for i, a in enumerate(arguments) if a.name == "generator"), -1)

        self.kind = _kind(base, full_name, self.random)
        if self.is_pure and self.kind is Kind.ELEMENTWISE and _PRODUCT.search(self.name):
            self.kind = Kind.MATMUL
        self.multiplies = self.kind in (Kind.MATMUL, Kind.FUSED_ATTENTION)
        # Whether global flags choose its kernel.
        self.heavy = self.multiplies or base in _NORMS or self.is_pure or self.ordered_on_cpu
        self.pin = self._why_pinned(declares_writes)
        overload = "" if schema is None else schema.overload_name
        self.twin = find(f"aten::{base}_", overload) if base in _TWINS and not written else None
        self.call_twin = self.twin and bound(self.twin)
        # Some composites add in place unless a dispatch mode is on, so both forms count as one.
        self.identity = f"{namespace}::{base or self.name}.{overload}"
        # Without a weight, the statistics' dtype still sets a batch norm's precision.
        self.needs_statistics = base == "_native_batch_norm_legit"

    def _why_pinned(self, declares_writes: bool) -> str:
        if not self.base:
            return "" if self.is_pure else "foreign operator"
        known = self.kind is not Kind.ELEMENTWISE or (
            not self.random
            and (
                self.base in _NORMS | _ACTIVATIONS | _PLAIN | _ORDERED_ON_CPU | _TRANSFORMS
                or is_pointwise(self.base)
            )
        )
        if not known or (declares_writes and not self.in_place and not self.batch_norm):
            return "not known to repeat exactly"
        return ""

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that this call may write. A foreign kernel may write all that it is given."""
        if self.batch_norm:
            return tensors_in(args[3:5]) if args[5] else []
        found = self.declared(args, kwargs)
        if self.foreign:
            found += [t for t in tensors_in((args, kwargs)) if not is_weight(t)]
        return found

    def declared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        given = [
            args[i] if i < len(args) else kwargs.get(name) for i, name in self.written_arguments
        ]
        return tensors_in(given)

    def defines(self, index: int, output: Tensor) -> bool:
        """Whether every byte of this output's storage is written, so that two runs compare.

        On CUDA, attention's side results and cuDNN's reserve space hold uninitialised memory.
        """
        if index and (self.batch_norm or self.kind is Kind.FUSED_ATTENTION or self.recurs):
            return False
        return self.in_place or covers_storage(output)

    def call_for_training(self, image: Tensor, weight: Tensor, *rest: Any) -> Any:
        """Run as if a gradient were wanted: without one, ARM convolves by a Winograd kernel."""
        with torch.enable_grad():
            return self.call(image, weight.detach().requires_grad_(), *rest)

    def draws(self, args: Sequence[Any]) -> bool:
        """Whether this call uses a generator; fused attention is tagged so even without dropout."""
        at = self.dropout_at
        return self.random and (at < 0 or (at < len(args) and args[at] > 0))

    def flops(self, args: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor]) -> float:
        if self.is_function and (known := call_of(args[1]).flops) is not None:
            return float(known)
        if not outputs or self.base.startswith(("empty", "new_empty")):
            return 0.0
        out, base = outputs[0], self.base
        if self.is_pure:
            return self._pure_flops(inputs[0] if inputs else out, out)
        if base in _TRANSFORMS:
            return (
                _SOFTMAX_FLOPS
                * out.numel()
                * math.log2(1 + math.prod(out.shape[d] for d in args[1]))
            )
        if base in _MATMULS:
            left = args[1] if "add" in base else args[0]
            return 2.0 * out.numel() * left.shape[-1]
        if base in _CONVOLUTIONS:
            positions = args[0] if args[6] else out
            return 2.0 * positions.numel() * math.prod(args[1].shape[1:])
        if base.startswith(_RECURRENT):
            weights = args[1].numel() + args[2].numel()
            return (2.0 if self.recurs else 4.0) * math.prod(args[0].shape[:-1]) * weights
        if base == "convolution_backward":
            positions = args[1] if args[7] else args[0]
            return 2.0 * positions.numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
        if self.kind is Kind.FUSED_ATTENTION and base:
            backward = "backward" in base
            query, key = args[backward : backward + 2]
            length = key.shape[-2 if "scaled_dot" in base else -3]
            return (10.0 if backward else 4.0) * query.numel() * length
        if self.random:
            return float(out.numel() * device_for(out.device).draw_flops)
        if base in _NORMS:
            return float(_NORM_FLOPS * out.numel())
        if base in _SOFTMAXES or base in _ACTIVATIONS:
            return float(
                out.numel() * (_SOFTMAX_FLOPS if base in _SOFTMAXES else _ACTIVATION_FLOPS)
            )
        gathers = base in ("index", "index_select", "gather", "embedding")
        return float(max(t.numel() for t in (outputs if gathers else [*outputs, *inputs[:1]])))

    def _pure_flops(self, first: Tensor, out: Tensor) -> float:
        """By the conventions of a linear layer, of flash attention, or of an activation."""
        if self.kind is Kind.MATMUL and first.dim():
            return 2.0 * out.numel() * first.shape[-1]
        if self.kind is Kind.FUSED_ATTENTION and out.dim() > 2:
            return 4.0 * out.numel() * out.shape[-3]
        return float(_ACTIVATION_FLOPS * out.numel())


def call_of(token: Tensor) -> Any:
    """What an operator in this package's namespace runs. See ``pure_calls``."""
    return vars(token.untyped_storage())["call"]


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The operator's own bits, without its three further passes and their temporaries."""
    result = torch.softmax(scores, dim, dtype)
    # A row that is masked throughout comes out as NaN. Only a CPU can look without waiting.
    if result.numel() and (not result.is_cpu or result.narrow(dim, 0, 1).isnan().any()):
        result.masked_fill_(scores.amax(dim, keepdim=True).isneginf(), 0)
    return result


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


@cache
def is_pointwise(base: str) -> bool:
    packet = getattr(aten, base, None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )


def _kind(base: str, full_name: str, random: bool) -> Kind:
    if base in _MATMULS or base in _CONVOLUTIONS or base == _RECURRENT:
        return Kind.MATMUL
    if _ATTENTION.search(full_name):
        return Kind.FUSED_ATTENTION
    if base in _SOFTMAXES:
        return Kind.SOFTMAX
    return Kind.RANDOM if random and base in _RANDOM else Kind.ELEMENTWISE


# Keyed by id, since an overload's own hash runs Python. Each entry keeps its overload alive.
OPERATORS: dict[int, Operator] = {}


def operator(func: Any) -> Operator:
    if id(func) not in OPERATORS:
        OPERATORS[id(func)] = Operator(func)
    return OPERATORS[id(func)]
