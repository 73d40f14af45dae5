"""The deferred loss head and offload under each host, with accumulation and changing shapes.

The cases run on two ranks; ``check`` also serves one.
"""

import tempfile
from functools import partial
from unittest.mock import patch

import engines
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from disks import disk_of
from hosts_allocator import measured
from hosts_lightning import QUIET
from hosts_loops import reset_accelerate
from hosts_models import assert_same, weights_of
from hosts_torch_cases import mesh
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader

from recomp_plugin import BudgetError, SelectiveRecompute, SelectiveRecomputeCallback
from recomp_plugin.step.reporter import Reporter

OFFLOADED = "recompute/offloaded_mib"
VOCABULARY, LENGTHS = 2000, (384, 200, 300, 384)
# What a host loads ahead, and its own small tensors.
BESIDE = 32_768


def llama(tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        vocab_size=VOCABULARY,
        use_cache=False,
        tie_word_embeddings=tied,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config).train()


def shard(model, on):
    """A head that is a group of its own has freed its weight by the time of the loss."""
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=on)


def shard_in_prepare(accelerator, **settings):
    """Accelerate picks FSDP only on GPUs; from that choice on, its code runs on CPU as well."""
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **settings
    )


def data():
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    rows = [torch.randint(VOCABULARY, (2, n), generator=generator) for n in LENGTHS]
    return [{"input_ids": row, "labels": row} for row in rows]


class Module(pl.LightningModule):
    def __init__(self, sharded):
        super().__init__()
        self.model, self.sharded = llama(tied=not sharded), sharded

    def configure_model(self):
        if self.sharded:
            shard(self.model, self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def with_lightning(options, sharded=False, **settings):
    callbacks = [SelectiveRecompute(engine=engines.current(), **options)] if options else []
    module = Module(sharded)
    if dist.is_initialized():
        settings |= {"devices": 2, "strategy": ModelParallelStrategy(2, 1) if sharded else "ddp"}
    trainer = pl.Trainer(callbacks=callbacks, accumulate_grad_batches=2, **QUIET | settings)
    trainer.fit(module, DataLoader(data(), batch_size=None))
    return weights_of(module), callbacks and callbacks[0].metrics


def with_accelerate(options, sharded=False, early=False, fsdp=None, **settings):
    reset_accelerate()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **settings)
    net = model = llama(tied=not sharded)
    if sharded:
        shard(net, mesh(2))
    if fsdp is not None:
        shard_in_prepare(accelerator, **fsdp)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    handle = engines.attach(net, accelerator, **options) if options and early else None
    if sharded:
        optimizer = accelerator.prepare(optimizer)
    else:
        model, optimizer = accelerator.prepare(net, optimizer)
    handle = engines.attach(model, accelerator, **options) if options and not early else handle
    assert isinstance(net, FSDPModule) == (sharded or fsdp is not None)
    try:
        for batch in data():
            with accelerator.accumulate(model):
                output = model(**batch)
                accelerator.backward(output.loss)
                optimizer.step()
                optimizer.zero_grad()
    finally:
        if handle:
            handle.remove()
    return weights_of(net), handle and handle.metrics


def with_trainer(options, fsdp=None, **settings):
    reset_accelerate()
    callbacks = [SelectiveRecomputeCallback(engine=engines.current(), **options)] if options else []
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **settings,
    )
    batches = data()[:1] * 2 + data()
    trainer = transformers.Trainer(
        llama(), arguments, lambda rows: rows[0], batches, callbacks=callbacks
    )
    if fsdp is not None:
        shard_in_prepare(trainer.accelerator, **fsdp)
        trainer.is_fsdp_enabled = True
    trainer.get_train_dataloader = lambda: DataLoader(batches, batch_size=None)
    trainer.train()
    assert isinstance(trainer.model.model.layers[0], FSDPModule) == (fsdp is not None)
    return weights_of(trainer.model), callbacks and callbacks[0].metrics


def check(run, tolerance=1e-5):
    """Held to the minimum: with the same bits, and then lower still with nearly the same."""
    (plain, _), plain_peak = measured(run, None)
    for exact, share in ((True, 0.5), (False, 0.3)):
        # One stall makes copies this small look slow, and then a plan may offload nothing.
        with tempfile.TemporaryDirectory() as folder, disk_of(1e9):
            options = {"offload": folder, "exact": exact}
            with pytest.raises(BudgetError) as refusal:
                run(options | {"memory_budget": "1500KiB"})
            minimum = refusal.value.minimum_bytes
            del refusal
            with patch.object(Reporter, "log", autospec=True, side_effect=Reporter.log) as log:
                (weights, metrics), peak = measured(run, options | {"memory_budget": minimum})
            offloaded = [call.args[1][OFFLOADED] for call in log.call_args_list]
            log.reset_mock()
        assert peak <= minimum + BESIDE and minimum < share * plain_peak, (
            peak,
            minimum,
            plain_peak,
        )
        # A minimum leaves room for a strategy's later tensors, and for a step without tiles. That
        # is more than these layers offload, so only here is the last step sure to need it.
        assert (metrics[OFFLOADED] if exact and not dist.is_initialized() else max(offloaded)) > 0
        if exact:
            assert_same(weights, plain)
        for name in plain:
            ours, theirs = (np.frombuffer(each[name], np.float32) for each in (weights, plain))
            assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def long_lightning_ddp():
    check(with_lightning)


def long_lightning_fsdp():
    check(partial(with_lightning, sharded=True))


def long_accelerate_ddp():
    check(with_accelerate)


def long_accelerate_fsdp():
    check(partial(with_accelerate, sharded=True))


def long_accelerate_shards_after_attach():
    check(partial(with_accelerate, early=True, fsdp={}))


def long_trainer_fsdp_in_bf16():
    fsdp = {"mixed_precision_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)}
    check(partial(with_trainer, ddp_backend="gloo", bf16=True, fsdp=fsdp), tolerance=1e-2)


def long_trainer_fsdp_with_its_checkpointing():
    check(partial(with_trainer, ddp_backend="gloo", fsdp={"activation_checkpointing": True}))


def long_trainer_ddp():
    check(partial(with_trainer, ddp_backend="gloo"))


CASES = [name for name in list(globals()) if name.startswith("long_")]
