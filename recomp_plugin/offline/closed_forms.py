"""Bytes and FLOPs of a GPT-style transformer's training step, from its shape alone.

The layer is that of Korthikanti et al. (arXiv 2205.05198): pre-norm attention and a GELU MLP of
width 4h, with three dropouts. In 16 bits it saves 34sbh + 5as²b bytes. The segments of ``sqrt``
follow Chen et al. (2016). Every figure is for one device.

Invariant: each saved tensor but the layer's input is in exactly one span, and a rebuilt value is
shared by its readers, so both the bytes and the FLOPs of spans add up.

Left out: norm and softmax statistics, backward temporaries inside a layer, kernel workspace and
communication. A live layer is charged for all its rebuilt tensors at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from recomp_plugin.errors import ConfigError

ELEMENTWISE, ATTENTION, MATMUL = "elementwise", "attention", "matmul"

_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
}

# Nominal FLOPs per element. Dropout costs two: one to draw the mask and one to apply it.
_NORM, _GELU, _SOFTMAX, _DRAW, _APPLY = 8, 8, 5, 1, 1
# Log-probabilities, their gradient and the logits' gradient meet in cross-entropy's backward.
_LOSS_TENSORS = 3
# Far beyond any model. They keep every product within a float and the timeline short.
_MOST_LAYERS, _MOST_OF_ANY_SIZE = 100_000, 2**31


def dtype_name(text: str) -> str:
    """Return torch's name for ``bf16``, ``torch.float16``, ``half`` and the like."""
    name = str(text).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _ELEMENT_BYTES:
        accepted = ", ".join([*_ELEMENT_BYTES, *_DTYPE_ALIASES])
        raise ConfigError(f"dtype={text!r} is not a training dtype. Use one of: {accepted}.")
    return name


@dataclass(frozen=True)
class Activation:
    """One kind of tensor in a layer, and the FLOPs of the operator that makes it."""

    name: str
    bytes: int
    flops: int
    saved: bool = True

    @property
    def rho(self) -> float:
        """FLOPs per byte, when the operator's inputs are at hand."""
        return self.flops / self.bytes


@dataclass(frozen=True)
class FormulaSpan:
    """Values that are dropped together. One that autograd never saved costs but frees nothing."""

    name: str
    tier: str
    values: tuple[Activation, ...]
    replays_fused_attention: bool = False

    @property
    def bytes(self) -> int:
        return sum(value.bytes for value in self.values if value.saved)

    @property
    def flops(self) -> int:
        return sum(value.flops for value in self.values)

    @property
    def rho(self) -> float:
        return self.flops / self.bytes


@dataclass(frozen=True)
class StaticState:
    """What Adam training holds whatever the batch."""

    parameters: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.gradients_bytes + self.optimizer_bytes


@dataclass(frozen=True)
class Transformer:
    """A model and its batch. Bad values raise ``ConfigError``.

    Attributes:
        vocab: Size of the tied embedding and loss head, or None to leave both out.
        flash: Attention runs in a fused kernel, which saves no s² tensor.
        mask_bytes: Width of a dropout mask's element: 1 on CUDA, the element size on CPU.
        score_mask_bytes: The same for the s² mask alone, where it differs.
    """

    layers: int
    hidden: int
    heads: int
    seq: int
    batch: int = 1
    dtype: str = "bfloat16"
    vocab: int | None = None
    flash: bool = False
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    mask_bytes: int = 1
    score_mask_bytes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.score_mask_bytes is None:
            object.__setattr__(self, "score_mask_bytes", self.mask_bytes)
        limits = {"layers": _MOST_LAYERS, "mask_bytes": 8, "score_mask_bytes": 8}
        sizes = ["hidden", "heads", "seq", "batch", "tensor_parallel"]
        for name in [*limits, *sizes, *([] if self.vocab is None else ["vocab"])]:
            value, most = getattr(self, name), limits.get(name, _MOST_OF_ANY_SIZE)
            if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
                raise ConfigError(
                    f"{name}={value!r} is not accepted. Give a whole number from 1 to {most:,}."
                )
        self._must_divide("heads", "hidden", "All heads have the same width")
        self._must_divide("tensor_parallel", "heads", "Each device takes whole heads")
        if self.sequence_parallel:
            self._must_divide("tensor_parallel", "seq", "Sequence parallelism splits it evenly")

    def _must_divide(self, part: str, whole: str, why: str) -> None:
        count, total = getattr(self, part), getattr(self, whole)
        if total % count:
            low = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
            nearest = min([*low, *(total // n for n in low)], key=lambda n: abs(n - count))
            raise ConfigError(
                f"{part}={count} does not divide {whole}={total}. "
                f"{why}: use a divisor, such as {part}={nearest}."
            )

    @property
    def element_bytes(self) -> int:
        return _ELEMENT_BYTES[self.dtype]

    @property
    def _sbh(self) -> int:
        return self.seq * self.batch * self.hidden

    @property
    def _inner(self) -> int:
        """Elements of an [s, b, h] tensor inside the attention block or the MLP."""
        return self._sbh // self.tensor_parallel

    @property
    def _outer(self) -> int:
        """Elements of one on the residual stream, which only sequence parallelism splits."""
        return self._inner if self.sequence_parallel else self._sbh

    @property
    def layer_input(self) -> Activation:
        """The anchor that no span drops: the result of the last layer's down-projection."""
        flops = 8 * self.hidden * self._inner
        return Activation("layer input", self.element_bytes * self._outer, flops)

    @property
    def checkpoint_bytes(self) -> int:
        """A layer input as ``full`` and ``sqrt`` keep it: whole on each device, as in the paper."""
        return self.element_bytes * self._sbh

    @cached_property
    def attention_span(self) -> FormulaSpan | None:
        """From Q and K to the dropped-out probabilities. Their product with V is not replayed."""
        if self.flash:
            return None
        count = self.heads * self.seq**2 * self.batch // self.tensor_parallel
        size, mask = self.element_bytes * count, (self.score_mask_bytes or 1) * count
        values = (
            Activation("QK^T scores", size, 2 * (self.hidden // self.heads) * count, saved=False),
            Activation("softmax output", size, _SOFTMAX * count),
            Activation("score dropout mask", mask, _DRAW * count),
            Activation("score dropout output", size, _APPLY * count),
        )
        return FormulaSpan("attention span", ATTENTION, values)

    @cached_property
    def spans(self) -> tuple[FormulaSpan, ...]:
        """A layer's spans in the order they are dropped: by ρ, with a fused kernel last."""
        e, h, inner, outer = self.element_bytes, self.hidden, self._inner, self._outer

        def span(name: str, tier: str, size: int, flops: int, fused: bool = False) -> FormulaSpan:
            return FormulaSpan(name, tier, (Activation(name, size, flops),), fused)

        # A fused kernel cannot run its second matmul without its first.
        context_flops = (4 if self.flash else 2) * self.seq * inner
        masks = 2 * self.mask_bytes * outer
        spans = [
            span("residual dropout masks", ELEMENTWISE, masks, 2 * _DRAW * outer),
            span("GELU output", ELEMENTWISE, 4 * e * inner, 4 * _GELU * inner),
            span("norm outputs", ELEMENTWISE, 2 * e * outer, 2 * _NORM * outer),
            span("MLP up-projection", MATMUL, 4 * e * inner, 8 * h * inner),
            span("Q, K and V", MATMUL, 3 * e * inner, 6 * h * inner),
            span("residual after attention", MATMUL, e * outer, 2 * h * inner),
            span("attention output", MATMUL, e * inner, context_flops, self.flash),
        ]
        if self.attention_span is not None:
            spans.append(self.attention_span)
        return tuple(sorted(spans, key=lambda span: (span.replays_fused_attention, span.rho)))

    @property
    def layer_bytes(self) -> int:
        """What one layer saves in plain training."""
        return self.layer_input.bytes + sum(span.bytes for span in self.spans)

    @property
    def quadratic_bytes(self) -> int:
        """The part of ``layer_bytes`` that grows with s²."""
        return 0 if self.attention_span is None else self.attention_span.bytes

    @property
    def layer_flops(self) -> int:
        """The matmuls of one layer's forward: 24sbh² + 4s²bh."""
        return (24 * self.hidden + 4 * self.seq) * self._inner

    @property
    def head_flops(self) -> int:
        return 2 * (self.vocab or 0) * self._inner

    @property
    def head_bytes(self) -> int:
        """The loss head at its worst moment, with the final norm's input and output."""
        if self.vocab is None:
            return 0
        logits = self.seq * self.batch * math.ceil(self.vocab / self.tensor_parallel)
        # The loss is taken in at least 32 bits, whatever the model's dtype.
        return _LOSS_TENSORS * max(4, self.element_bytes) * logits + 2 * self.layer_input.bytes

    @property
    def step_flops(self) -> int:
        """A plain step: a forward, and a backward of twice its cost."""
        return 3 * (self.layers * self.layer_flops + self.head_flops)

    @property
    def static_state(self) -> StaticState:
        h, e = self.hidden, self.element_bytes
        parameters = self.layers * (12 * h * h + 13 * h)
        if self.vocab is not None:
            parameters += self.vocab * h + 2 * h
        share = -(-parameters // self.tensor_parallel)
        # Two moments; 16-bit weights add a master copy, and all three are then in 32 bits.
        optimizer = 12 if e == 2 else 2 * e
        return StaticState(parameters, e * share, e * share, optimizer * share)


@dataclass(frozen=True)
class Outcome:
    """What a policy costs in one step.

    Attributes:
        kept_bytes: Held by all layers when forward ends, loss head aside.
        peak_bytes: The activations' peak, with the live layer or the loss head.
        extra_flops: Spent on rebuilding.
        dropped: For each span's name, how many layers drop it, counted from the first.
            Empty for the policies that replay whole layers.
    """

    kept_bytes: int
    peak_bytes: int
    extra_flops: int
    dropped: Mapping[str, int] = field(default_factory=dict)


def drop(model: Transformer, dropped: Mapping[str, int]) -> Outcome:
    """Price dropping each named span from the given number of leading layers."""
    counts = [(span, dropped.get(span.name, 0)) for span in model.spans]
    kept = model.layers * model.layer_bytes - sum(span.bytes * n for span, n in counts)
    # Backward peaks in the last layer, on top of what all the others keep.
    rebuilt = sum(span.bytes for span, n in counts if n == model.layers)
    flops = sum(span.flops * n for span, n in counts)
    named = {span.name: n for span, n in counts if n}
    return Outcome(kept, kept + max(rebuilt, model.head_bytes), flops, named)


def plain(model: Transformer) -> Outcome:
    """The ``none`` policy."""
    return drop(model, {})


def attention(model: Transformer) -> Outcome:
    """The ``attention`` policy; it has nothing to drop under a fused kernel."""
    return drop(model, {span.name: model.layers for span in model.spans if span.tier == ATTENTION})


def selective(model: Transformer, max_rho: float) -> Outcome:
    """The ``selective`` policy with no budget: the attention span and all up to ``max_rho``."""
    chosen = [
        span
        for span in model.spans
        if span.tier == ATTENTION or (span.rho <= max_rho and not span.replays_fused_attention)
    ]
    return drop(model, {span.name: model.layers for span in chosen})


def sweep(model: Transformer) -> Iterator[tuple[FormulaSpan, Outcome]]:
    """Drop span after span from every layer where that lowers the peak: the frontier."""
    dropped: dict[str, int] = {}
    rebuilt = 0
    for span in model.spans:
        # The last layer is rebuilt at once, so dropping there only makes room for the loss head.
        dropped[span.name] = model.layers if rebuilt < model.head_bytes else model.layers - 1
        rebuilt += span.bytes
        if dropped[span.name]:
            yield span, drop(model, dropped)


def fit(model: Transformer, activation_bytes: int) -> Outcome:
    """The ``selective`` policy under a budget, or its leanest plan if none fits.

    Spans go in ρ order, a layer at a time. That is optimal at the points of ``sweep``. Between
    them the choice is a knapsack, and this can overshoot by one span of one layer.
    """
    before = plain(model)
    for span, after in sweep(model):
        excess = before.peak_bytes - activation_bytes
        if excess <= 0:
            break
        if after.peak_bytes <= activation_bytes:
            return drop(model, {**before.dropped, span.name: -(-excess // span.bytes)})
        before = after
    return before


def segmented(model: Transformer, segments: int) -> Outcome:
    """Keep the inputs of near-equal segments, the longer ones first.

    Backward replays a segment once for its layers' inputs, then each layer on its own. A replay is
    a whole forward, so a live layer holds its output beside what it saves.
    """
    inputs = segments + model.layers // segments - 1
    kept = segments * model.checkpoint_bytes
    peak = max(inputs * model.checkpoint_bytes + model.layer_bytes, kept + model.head_bytes)
    return Outcome(kept, peak, (2 * model.layers - segments) * model.layer_flops)


def full(model: Transformer) -> Outcome:
    """The ``full`` policy: every layer is a segment."""
    return segmented(model, model.layers)


def best_segments(layers: int) -> int:
    """The number of segments that holds the fewest inputs at once; of equals, the nearest to √L."""
    candidates = range(1, min(layers, 2 * math.isqrt(layers) + 2) + 1)
    return min(candidates, key=lambda k: (k + layers // k, abs(k - math.sqrt(layers))))


def whole_segment_peak(model: Transformer, segments: int) -> int:
    """The peak if a segment is rebuilt in one go, as the textbook's k + L/k has it."""
    length, longer = divmod(model.layers, segments)
    # The worst is the last segment, or the last of those that are one layer longer.
    moments = [(segments, length), *([(longer, length + 1)] if longer else [])]
    live = max(kept * model.checkpoint_bytes + n * model.layer_bytes for kept, n in moments)
    return max(live, segments * model.checkpoint_bytes + model.head_bytes)


def timeline(model: Transformer, dropped: Mapping[str, int]) -> list[tuple[int, int]]:
    """Return (FLOPs done, activation bytes) through a step that ``drop`` prices."""
    points = [(0, 0)]

    def advance(flops: int, change: int) -> None:
        points.append((points[-1][0] + flops, points[-1][1] + change))

    per_layer = [
        [span for span in model.spans if index < dropped.get(span.name, 0)]
        for index in range(model.layers)
    ]
    whole = model.layer_bytes
    for spans in per_layer:
        advance(model.layer_flops, whole - sum(span.bytes for span in spans))
    advance(model.head_flops, model.head_bytes)
    advance(2 * model.head_flops, -model.head_bytes)
    for spans in reversed(per_layer):
        advance(sum(span.flops for span in spans), sum(span.bytes for span in spans))
        advance(2 * model.layer_flops, -whole)
    return points


def recompute_seconds(flops: int, tflops: float) -> float:
    return flops / (tflops * 1e12)


def offload_seconds(size: int, bytes_per_second: float) -> float:
    """Time to send ``size`` bytes to the host and back, with no overlap."""
    return 2 * size / bytes_per_second
