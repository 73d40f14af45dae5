"""Training under real DeepSpeed on gloo: alone, and in Accelerate, the Trainer and Lightning."""

import copy
import os
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from engines import attach
from hosts_lightning import QUIET, Module
from hosts_loops import gpt2_trainer, reset_accelerate
from hosts_models import Net, batches, loss_of
from hosts_torch_cases import Run
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from recomp_plugin import BudgetError

# DeepSpeed's defaults would keep all of a tiny model gathered, beside a bucket of 2 GB.
SMALL = {
    "reduce_bucket_size": 20_000,
    "stage3_param_persistence_threshold": 200,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 2_000,
    "stage3_max_live_parameters": 4_000,
}


@cache
def library():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its shared-memory collectives take minutes to compile. Without them it uses gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo")
    return deepspeed


def config(stage, accumulate=1, bf16=False, base=SMALL, **zero):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": bf16},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **base, **zero},
    }


@contextmanager
def isolated():
    """ZeRO-3 replaces ``F.linear`` for good, and the hosts leave settings in the environment."""
    library()
    with patch.object(F, "linear", F.linear), patch.dict(os.environ):
        yield


def finish(engine):
    """This rank's share of the weights, outside torch's allocator."""
    shares = {name: getattr(p, "ds_tensor", p) for name, p in engine.module.named_parameters()}
    weights = {name: p.detach().view(torch.uint8).numpy().tobytes() for name, p in shares.items()}
    engine.destroy()
    return weights


def initialize(net, settings, optimizer=None):
    optimizer = optimizer or adam(net)
    return library().initialize(model=net, optimizer=optimizer, config=copy.deepcopy(settings))[0]


def adam(net):
    return torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=1e-2)


def count_collectives(engine):
    groups = {dist.group.WORLD, engine.seq_data_parallel_group}
    return sum(group._get_sequence_number_for_group() for group in groups)


def plain_step(engine, tokens):
    engine.backward(loss_of(engine(tokens), tokens))


@isolated()
def train(settings, options=None, *, build=Net, step=plain_step, lengths=(64,) * 3, to="engine"):
    """Attach ``to`` the "engine", to the "model", or "early": before ``initialize``."""
    rank, net = dist.get_rank(), build()
    optimizer, handle, refusal = adam(net), None, None
    if options is not None and to == "early":
        handle = attach(net, optimizer=optimizer, **options)
    engine = initialize(net, settings, optimizer)
    torch.manual_seed(rank)
    before = count_collectives(engine)
    try:
        if options is not None and to == "engine":
            handle = attach(engine, optimizer=engine.optimizer, **options)
        elif options is not None and to == "model":
            handle = attach(net, **options)
        for index, length in enumerate(lengths):
            (tokens,) = batches(1, length, 100 * rank + index)
            with handle.step(tokens) if handle else nullcontext():
                step(engine, tokens)
            engine.step()
    except BudgetError as error:
        refusal = error.minimum_bytes, error.lower_bound, str(error)
    finally:
        if handle:
            handle.remove()
    collectives = count_collectives(engine) - before
    metrics, plan = (handle.metrics, handle.plan) if handle else ({}, None)
    return Run(finish(engine), collectives, engine.global_steps, metrics, refusal, plan)


@isolated()
def with_accelerate(settings, options=None, early=False, **arguments):
    reset_accelerate()
    # Left to itself, Accelerate only starts DeepSpeed's ranks on an accelerator.
    PartialState(cpu=True)
    plugin = DeepSpeedPlugin(hf_ds_config=copy.deepcopy(settings), zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin, **arguments)
    accelerator.init_trackers("run")
    net, handle = Net(), None
    if options is not None and early:
        handle = attach(net, accelerator, **options)
    engine, optimizer = accelerator.prepare(net, adam(net))
    if options is not None and not early:
        handle = attach(engine, accelerator, **options)
    torch.manual_seed(dist.get_rank())
    try:
        for tokens in batches(seed=dist.get_rank()):
            with accelerator.accumulate(engine):
                accelerator.backward(loss_of(engine(tokens), tokens))
                optimizer.step()
    finally:
        if handle:
            handle.remove()
    assert engine.zero_optimization_stage() == settings["zero_optimization"]["stage"]
    return finish(engine)


@isolated()
def with_trainer(settings, callbacks=(), **arguments):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    accumulate = settings["gradient_accumulation_steps"]
    try:
        trainer = gpt2_trainer(
            "trainer",
            callbacks,
            deepspeed=copy.deepcopy(settings),
            ddp_backend="gloo",
            gradient_accumulation_steps=accumulate,
            max_steps=4 // accumulate,
            **arguments,
        )
        trainer.train()
    finally:
        unset_hf_deepspeed_config()
    assert trainer.model_wrapped.zero_optimization_stage() == settings["zero_optimization"]["stage"]
    return finish(trainer.model_wrapped)


class OnCpu(DeepSpeedStrategy):
    """Lightning's own, less its checks that the devices are GPUs, and with a numbered device."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()


@isolated()
def with_lightning(settings, callbacks=()):
    settings = copy.deepcopy(settings)
    accumulate = settings.pop("gradient_accumulation_steps")
    trainer = Trainer(
        callbacks=list(callbacks),
        strategy=OnCpu(config=settings),
        devices=2,
        accumulate_grad_batches=accumulate,
        **QUIET,
    )
    trainer.fit(Module())
    return finish(trainer.strategy.model)
