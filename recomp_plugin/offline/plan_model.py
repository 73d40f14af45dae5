"""``plan_model``: will a step fit, and what will it cost, asked before any step has run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.config import HOST, Options
from recomp_plugin.devices.imagined import CONTEXT_BYTES
from recomp_plugin.errors import ConfigError
from recomp_plugin.loss_head.watch import LossWatch
from recomp_plugin.model.layers import find_layers, vocabulary_of
from recomp_plugin.model.takeover import bypass_checkpointing
from recomp_plugin.offline.adapters import NF4, QuantisedMatMul, with_adapters
from recomp_plugin.offline.scaling import Scaling, length_of, resized
from recomp_plugin.offline.setup import ADAMW, ADAMW_8BIT, Setup
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.trace import Trace
from recomp_plugin.report.forecast import Footprint, Forecast, LargestBatch
from recomp_plugin.tiles.need import allows_tiles, with_tiles
from recomp_plugin.tracing.dry_run import dry_run

_USUAL_RANK = 16
_SHARD_COUNTS = 2, 4, 8, 16, 32, 64
_SHORTEST_TRACED = 64


def plan_model(
    model: nn.Module,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Optimizer | str | None = None,
    autocast: torch.dtype | None = None,
    device: str | int | torch.device | None = None,
    lora: int | None = None,
    quantize: str | None = None,
    shards: int = 1,
    **options: Any,
) -> Forecast:
    """Plan one training step of ``model(*args, **kwargs)`` on fake tensors.

    The model and the inputs may be on any device, ``meta`` included, and are left as they are.

    Args:
        model: Traced in the mode that it is in, so call ``train()`` first.
        args: Example inputs. Their first dimension is taken to be the batch, and the second of
            the first matrix of integers to be the sequence.
        kwargs: Example inputs that go by keyword.
        loss: Turns the output into the loss. By default, the model's own or its outputs' sum.
        optimizer: Whose state counts against ``memory_budget``; or ``"adamw"``, the default,
            ``"adamw8bit"`` or ``"sgd"``.
        autocast: The type of mixed precision, if any.
        device: ``"cpu"`` or ``"cuda"``, which need not be here. By default, the model's. For
            ``"cuda"``, ``memory_budget`` is the card's memory, and a part of it is left free.
        lora: Freeze the model, and train adapters of this rank on its layers' linear layers.
        quantize: ``"nf4"`` or ``"int8"``, for the weights under those adapters.
        shards: The devices over which FSDP2 shards the static state.
        **options: See ``Options``. A budget that cannot be met is reported, not raised.
    """
    settings = Options.from_keywords(options)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("The model has lazy parameters. Run one forward, then plan it.")
    if not isinstance(kwargs, Mapping | None):
        raise ConfigError(f"kwargs= takes the inputs by name, not a {type(kwargs).__name__}.")
    if not isinstance(autocast, torch.dtype | None):
        raise ConfigError(f"autocast={autocast!r} is not a dtype. Give one, as in torch.bfloat16.")
    inputs = args, dict(kwargs or {})
    if not tensors_in(inputs):
        raise ConfigError("plan_model needs example inputs: tensors, by position or in kwargs=.")
    if device is None:
        device = "cuda" if any(parameter.is_cuda for parameter in model.parameters()) else "cpu"
    kind = "cuda" if type(device) is int else str(device).partition(":")[0]
    setup = Setup(kind, lora, quantize, shards, ADAMW if optimizer is None else optimizer)
    return _Question(model, inputs, loss, autocast, settings).answer(setup)


class _Question:
    """One model and batch, which may be planned under several set-ups."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        loss: Callable[[Any], Tensor] | None,
        autocast: torch.dtype | None,
        options: Options,
    ) -> None:
        self._model, self._inputs, self._loss = model, inputs, loss
        self._autocast, self._options = autocast, options
        self._batch = next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 1)
        self._length = length_of(inputs)
        self._models: dict[Any, tuple[nn.Module, Named]] = {}
        self._traces: dict[Any, Trace] = {}

    def answer(self, setup: Setup) -> Forecast:
        options, footprint = self._options, self._footprint(setup)
        forecast = Forecast(self._decide(setup, options), footprint)
        forecast.title = f"{type(self._model).__name__}, batch {self._batch}"
        if setup.lora and _has_stacked_weights(self._built(setup)[1]):
            forecast.remarks.append(
                "Weights that are stacked, as fused experts' are, get no adapters and are not "
                "quantised."
            )
        if not options.has_budget:
            return forecast
        try:
            forecast.largest_batches = self._largest(partial(self._largest_batches, setup))
            if self._length is not None:
                forecast.largest_sequences = self._largest(partial(self._longest, setup))
        except ConfigError as error:
            forecast.remarks.append(f"Other sizes could not be traced. {error}")
        longest = forecast.largest_sequences.get(options.policy)
        if longest and longest.batch and footprint.reserve and allows_tiles(options):
            forecast.remarks.append(_without_reserve(longest.batch, footprint, self._model))
        if not forecast.fits:
            forecast.remedies = list(self._remedies(setup, forecast))
        return forecast

    def _decide(self, setup: Setup, options: Options, quickly: bool = False) -> Prediction:
        """With tiles if it does not fit without, and they lower its peak."""
        footprint, found = self._footprint(setup), []
        for tiles in (False, True)[: 1 + allows_tiles(options)]:
            planner = Planner(self._trace(setup, tiles), options)
            found.append(planner.decide(planner.costs, footprint.limits(), quickly))
            if footprint.holds(found[-1]):
                return found[-1]
        return min(found, key=footprint.peak)

    def _largest(self, find: Callable[[bool], dict[str, LargestBatch]]) -> dict[str, LargestBatch]:
        found = find(False)
        policies = [name for name in found if allows_tiles(self._options.under(name))]
        tiled = find(True) if policies else {}
        return found | {n: tiled[n] for n in policies if tiled[n].batch > found[n].batch}

    def _built(self, setup: Setup) -> tuple[nn.Module, Named]:
        key = setup.lora, setup.quantize
        if key not in self._models:
            model = self._model
            layers = find_layers(model, self._options.selectors) or [("", model)]
            if setup.lora:
                model = with_adapters(model, layers, setup.lora, setup.quantize)
            self._models[key] = model, [(name, model.get_submodule(name)) for name, _ in layers]
        return self._models[key]

    def _footprint(self, setup: Setup) -> Footprint:
        return setup.footprint(*self._built(setup), self._options)

    def _trace(
        self, setup: Setup, tiles: bool, batch: int | None = None, length: int | None = None
    ) -> Trace:
        key = setup.lora, setup.quantize, tiles, batch or self._batch, length or self._length
        if key not in self._traces:
            inputs = resized(self._inputs, 0, self._batch, batch or self._batch)
            if length and self._length:
                inputs = resized(inputs, 1, self._length, length)
            run = partial(self._dry_run, setup, inputs)
            self._traces[key] = with_tiles(run)[0] if tiles else run(None)
        return self._traces[key]

    def _dry_run(self, setup: Setup, inputs: Any, tiling: Any) -> Trace:
        (model, layers), watch = self._built(setup), LossWatch(LossHead.RESIDENT)
        watch.vocabulary = vocabulary_of(model, layers)
        return dry_run(
            model,
            layers,
            inputs[0],
            inputs[1],
            self._forward,
            autocast=self._autocast,
            loss=watch,
            device=setup.imagined,
            replayable=(*self._options.vouched, QuantisedMatMul),
            tiling=tiling,
        )

    def _forward(self, twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        bypass_checkpointing(twin)
        output = twin(*args, **kwargs)
        return output if self._loss is None else self._loss(output)

    def _largest_batches(self, setup: Setup, tiles: bool) -> dict[str, LargestBatch]:
        low = max(2, self._batch)
        scaling = Scaling(lambda size: self._trace(setup, tiles, batch=size), (low, 2 * low))
        return scaling.largest(self._options, self._footprint(setup))

    def _sequences(self, setup: Setup, tiles: bool, near: int) -> Scaling:
        most = most_positions(self._model)
        longest = min(max(near, _SHORTEST_TRACED), most)
        points = [longest - step * max(1, longest // 4) for step in range(3)]
        return Scaling(lambda size: self._trace(setup, tiles, length=size), points, most)

    def _longest(self, setup: Setup, tiles: bool) -> dict[str, LargestBatch]:
        """A longer sequence may run other operators, as it does once it passes a sliding window."""
        assert self._length is not None
        footprint, scaling = self._footprint(setup), self._sequences(setup, tiles, self._length)
        found = scaling.largest(self._options, footprint)
        furthest = max(each.batch for each in found.values())
        if furthest > self._length and not scaling.holds_at(furthest):
            again = self._sequences(setup, tiles, furthest).largest(self._options, footprint)
            found |= {name: again[name] for name in found if found[name].batch > self._length}
        return found

    def _fits(self, setup: Setup, options: Options) -> bool:
        footprint = self._footprint(setup)
        if footprint.is_full:
            return False
        leanest = options.under("full") if options.rules.searches else options
        return footprint.holds(self._decide(setup, leanest, quickly=True))

    def _remedies(self, setup: Setup, forecast: Forecast) -> Iterator[str]:
        """Changes that would each make it fit. Two go together only if neither does alone."""
        options = self._options
        if not options.rules.can_drop_everything and self._fits(setup, options.under("full")):
            yield "--policy selective"
        for found, words in (
            (forecast.largest_batches, "a batch of {}"),
            (forecast.largest_sequences, "{} tokens"),
        ):
            if options.policy in found and found[options.policy].batch:
                yield words.format(found[options.policy].batch)
        if options.policy in ("selective", "full"):
            away = replace(options, offload=options.offload or HOST)
            changes = {"--offload": away, "--no-exact": replace(options, exact=False)}
            alone = [flag for flag, changed in changes.items() if self._fits(setup, changed)]
            yield from alone
            if not alone and self._fits(setup, replace(away, exact=False)):
                yield "--offload with --no-exact"
        if setup.optimizer == ADAMW and self._fits(replace(setup, optimizer=ADAMW_8BIT), options):
            yield f"--optimizer {ADAMW_8BIT}"
        yield from self._adapters(setup)
        counts = (count for count in _SHARD_COUNTS if count > setup.shards)
        if count := next((n for n in counts if self._fits(replace(setup, shards=n), options)), 0):
            yield f"--shards {count}"

    def _adapters(self, setup: Setup) -> Iterator[str]:
        rank = setup.lora or _USUAL_RANK
        flag = "" if setup.lora else f"--lora {rank} "
        for words, kind in ((flag.strip(), setup.quantize), (f"{flag}--quantize {NF4}", NF4)):
            try:
                changed = replace(setup, lora=rank, quantize=kind)
                if changed != setup and self._fits(changed, self._options):
                    yield words
                    return
            except ConfigError:  # This model, or its optimizer, takes no adapters.
                return


def _without_reserve(tokens: int, footprint: Footprint, model: nn.Module) -> str:
    """Such a run has expandable segments, and so may need none of what is left for them."""
    assert footprint.memory_budget is not None
    room = footprint.memory_budget - CONTEXT_BYTES - footprint.static_bytes
    most = min(tokens * room / (footprint.usable - footprint.static_bytes), most_positions(model))
    return (
        f"With nothing left for fragmentation, the longest is at most {most:.0f} tokens. A run "
        "between that and the table's length warns, and may exhaust the card."
    )


def _has_stacked_weights(layers: Named) -> bool:
    holders = (m for _, layer in layers for m in layer.modules() if not hasattr(m, "kernel_size"))
    return any(p.dim() == 3 and len(p) > 1 for m in holders for p in m.parameters(recurse=False))


def most_positions(model: nn.Module) -> int:
    """How long a sequence a table of learnt positions allows."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    most = getattr(text, "max_position_embeddings", None) or 0
    tables = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    is_learnt = tables & {most, most + 2} - {getattr(text, "vocab_size", None)}
    return most if most and is_learnt else 1 << 24
