"""Cases for two ranks on torch.distributed alone: DDP, FSDP2 and tensor parallelism.

Each asserts only after its last collective, so that a failure on one rank strands no other.
"""

import io
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from engines import assert_ran, attach
from hosts_allocator import measured
from hosts_models import Net, assert_same, batches, loss_of, weights_of
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from recomp_plugin import BudgetError, ConfigError
from recomp_plugin import attach as attach_unchecked

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
# Its weights outweigh its activations, so that a miscounted buffer shows.
WIDE = {"width": 128, "depth": 3, "vocabulary": 1024}


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[: len(shape)])


def ddp(net, **settings):
    return DistributedDataParallel(net, **settings)


def fsdp(net, inner=(), root=True, on=None, **settings):
    shard = partial(fully_shard, mesh=on or mesh(2), **settings)
    for block in net.blocks:
        for name in inner:
            shard(block.get_submodule(name))
        shard(block)
    return shard(net) if root else net


def tensor_parallel(net, on=None):
    columns = dict.fromkeys(["attention.q", "attention.k", "attention.v", "mlp.0"], ColwiseParallel)
    styles = columns | dict.fromkeys(["attention.out", "mlp.2"], RowwiseParallel)
    for block in net.blocks:
        parallelize_module(block, on or mesh(2), {name: style() for name, style in styles.items()})
    return net


@contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


class Run(NamedTuple):
    weights: dict
    # As gloo counts them on the model's own process group.
    collectives: int
    updates: int
    metrics: dict
    refusal: tuple | None
    plan: object


def train(
    spread,
    options=None,
    *,
    size=None,
    lengths=(64,) * 3,
    forwards=1,
    accumulate=1,
    early=False,
    same_data=False,
    attach=attach,
):
    seed = 0 if same_data else dist.get_rank()
    net = Net(**size or {})
    handle = attach(net, **options) if options is not None and early else None
    model = spread(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(seed)
    before, updates, refusal = dist.group.WORLD._get_sequence_number_for_group(), 0, None
    try:
        if options is not None and not early:
            handle = attach(model, optimizer=optimizer, **options)
        for index, length in enumerate(lengths, 1):
            data = batches(forwards, length, 100 * seed + index)
            with no_sync(model) if index % accumulate else nullcontext():
                with handle.step(data) if handle and forwards > 1 else nullcontext():
                    loss = sum(loss_of(model(tokens), tokens) for tokens in data)
                loss.backward()
                del loss
            if not index % accumulate:
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
    except BudgetError as error:
        refusal = error.minimum_bytes, error.lower_bound, str(error)
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    if handle:
        handle.remove()
    metrics, plan = (handle.metrics, handle.plan) if handle else ({}, None)
    return Run(weights_of(net), collectives, updates, metrics, refusal, plan)


def check_exact(spread, policies=("selective", "full"), share=0.8, left_to_python=None, **how):
    plain, plain_peak = measured(train, spread, **how)
    runs = [measured(train, spread, {"policy": policy}, **how) for policy in policies]
    for run, peak in runs:
        assert_same(run.weights, plain.weights)
        assert run.collectives == plain.collectives > 0
        assert peak < share * plain_peak
        assert_ran(run.plan, left_to_python)


def on_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_budget(spread, slack=1.3, **how):
    """Refused at first on every rank, then within the minimum and within a looser budget."""
    plain, plain_peak = measured(train, spread, **how)
    static = train(spread, {"memory_budget": "1KiB"}, **how).refusal
    refused = train(spread, {"memory_budget": static[0] + 1024}, **how)
    minimum = refused.refusal[0]
    budgets = minimum, max(minimum, (minimum + max(on_every_rank(plain_peak))) // 2)
    runs = [measured(train, spread, {"memory_budget": budget}, **how) for budget in budgets]
    fullest = max(on_every_rank(runs[0][1]))
    assert on_every_rank(minimum) == [minimum] * dist.get_world_size()
    assert static[1] and not refused.refusal[1] and refused.updates == 0
    for budget, (run, peak) in zip(budgets, runs, strict=True):
        assert run.refusal is None
        assert_same(run.weights, plain.weights)
        assert peak <= budget
    assert minimum < slack * fullest


def uneven(*lengths):
    return lengths[dist.get_rank()]


def ddp_with_tied_weights():
    check_exact(ddp, ("selective", "full", "sqrt"))


def ddp_two_forwards():
    check_exact(ddp, forwards=2)


def ddp_unused_parameters():
    def spread(net):
        net.spare = nn.Parameter(torch.ones(4))
        net.blocks[1].spare = nn.Parameter(torch.ones(4))
        return ddp(net, find_unused_parameters=True)

    check_exact(spread)


def ddp_static_graph():
    check_exact(partial(ddp, static_graph=True))


def ddp_reduces_once_per_update():
    reductions = []

    def hook(_, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(None, bucket)

    def spread(net):
        model = ddp(net)
        model.register_comm_hook(None, hook)
        return model

    how = {"lengths": [64] * 4, "accumulate": 2, "forwards": 2}
    run = train(spread, {"policy": "full"}, **how)
    seen = list(reductions)
    assert_same(run.weights, train(spread, **how).weights)
    assert seen == [0, 0]


def ddp_budget():
    check_budget(ddp, size=WIDE)


def ddp_budget_with_bucket_views():
    check_budget(partial(ddp, gradient_as_bucket_view=True), lengths=[96] * 3)


def ddp_budget_with_no_sync_and_uneven_shapes():
    check_budget(ddp, lengths=uneven([32, 48, 16, 64], [96, 16, 80, 96]), accumulate=2)


def check_late_refusal(spread, **how):
    """Only rank 1's third batch is too large."""
    lengths = uneven([16] * 4, [16, 16, 128, 16])
    run = train(spread, {"activation_budget": "400KiB"}, lengths=lengths, **how)
    minimum, _, message = run.refusal
    retry = train(spread, {"activation_budget": minimum}, lengths=lengths, **how)
    assert on_every_rank(minimum) == [minimum] * dist.get_world_size()
    assert run.updates == 2 and message.startswith("On rank 1:")
    assert retry.refusal is None and retry.updates == 4


def ddp_refuses_on_every_rank():
    check_late_refusal(ddp)


def ddp_wrapped_after_attach_refuses_on_every_rank():
    check_late_refusal(ddp, early=True)


def ddp_join_with_fewer_batches_on_one_rank():
    def run(budget):
        model = ddp(Net())
        with attach(model, activation_budget=budget) if budget else nullcontext(), model.join():
            for tokens in batches(uneven(2, 3)):
                loss_of(model(tokens), tokens).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert all(map(torch.equal, run("1500KiB"), run(None)))


def ddp_does_not_wait_for_a_pass_on_one_rank():
    def run(budget):
        model = ddp(Net().eval())
        with attach(model, activation_budget=budget) if budget else nullcontext():
            for tokens in batches(2):
                loss_of(model(tokens), tokens).backward()
                if dist.get_rank() == 0:
                    loss = loss_of(model.module(tokens), tokens)
                    torch.autograd.grad(loss, model.module.head.weight)
        return [parameter.grad for parameter in model.parameters()]

    assert all(map(torch.equal, run("1500KiB"), run(None)))


def ddp_counts_its_own_share_of_a_sharded_optimizer():
    model = ddp(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with attach(model, optimizer=optimizer) as handle:
        static = handle.plan.to_dict()["static_bytes"]
    assert static["optimizer"] == pytest.approx(static["weights"], rel=0.1)


def only_rank_zero_prints():
    with redirect_stdout(io.StringIO()) as output:
        train(ddp, {})
    assert bool(output.getvalue()) == (dist.get_rank() == 0)


def fsdp_by_layer():
    check_exact(fsdp)


def fsdp_mixed_precision():
    check_exact(partial(fsdp, mp_policy=BF16))


def fsdp_two_forwards():
    check_exact(fsdp, forwards=2)


def fsdp_groups_inside_layers():
    check_exact(partial(fsdp, inner=["attention", "mlp"]))


def fsdp_groups_inside_attention():
    """The attention span is then outside every layer, and only the MLP's tensors are freed."""
    check_exact(partial(fsdp, inner=["attention.q", "attention.out"]), ["full"], share=0.97)


def fsdp_sharded_after_attach():
    check_exact(fsdp, ["full"], early=True)


def fsdp_budget():
    check_budget(fsdp, size=WIDE)


def fsdp_budget_with_uneven_shapes():
    check_budget(fsdp, lengths=uneven([32, 48, 64], [96, 16, 80]))


def fsdp_budget_in_mixed_precision():
    check_budget(partial(fsdp, mp_policy=BF16), size=WIDE)


def fsdp_budget_with_deferred_reduction():
    check_budget(fsdp, size=WIDE, lengths=[64] * 4, accumulate=2)


def fsdp_budget_without_resharding():
    check_budget(partial(fsdp, reshard_after_forward=False), size=WIDE)


def fsdp_budget_with_groups_inside_layers():
    check_budget(partial(fsdp, inner=["attention", "mlp"]), size=WIDE)


def fsdp_budget_with_two_forwards():
    check_budget(fsdp, size=WIDE, forwards=2)


def fsdp_counts_its_own_shard():
    whole = sum(parameter.nbytes for parameter in Net().parameters())
    model = fsdp(Net())
    with attach(model, optimizer=torch.optim.AdamW(model.parameters())) as handle:
        static = handle.plan.to_dict()["static_bytes"]
    assert static["weights"] == static["gradients"] == whole // 2
    assert static["optimizer"] == pytest.approx(whole, rel=0.01)


def fsdp_refuses_on_every_rank():
    check_late_refusal(fsdp)


def tensor_parallel_layers():
    check_exact(tensor_parallel, same_data=True, left_to_python="subclass")


def tensor_parallel_budget():
    check_budget(tensor_parallel, size=WIDE, same_data=True)


def tensor_parallel_under_fsdp_budget():
    def spread(net):
        return fsdp(tensor_parallel(net, mesh(2, 1)["tensor"]), on=mesh(2, 1)["data"])

    check_budget(spread, size=WIDE)


def refusals_by_name():
    with pytest.raises(ConfigError, match=r"policy='sqrt'.*FSDP2"):
        attach(fsdp(Net()), policy="sqrt")
    old = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
    with pytest.raises(ConfigError, match=r"FullyShardedDataParallel is not.*fully_shard"):
        attach(old)
    with pytest.raises(ConfigError, match=r"inside layer 'blocks\.0' after attach"):
        train(partial(fsdp, inner=["mlp"]), {}, early=True)


def compiled_layers(net):
    for block in net.blocks:
        block.compile(backend="aot_eager")
    return net


def check_compiled(spread):
    """Layers of over a MiB each, so that the compiler would cut them at DDP's buckets."""
    torch.compiler.reset()
    how = {"size": {"width": 160, "depth": 3}, "lengths": (128,) * 2, "attach": attach_unchecked}
    plain, plain_peak = measured(train, spread, **how)
    budget = int(0.85 * min(on_every_rank(plain_peak)))
    run, peak = measured(train, spread, {"memory_budget": budget}, **how)
    torch.compiler.reset()
    assert run.refusal is None and peak <= budget and run.plan.engine == "compiler"
    assert_same(run.weights, plain.weights)


def compiled_under_ddp():
    check_compiled(lambda net: torch.compile(ddp(net, bucket_cap_mb=1), backend="aot_eager"))


def compiled_under_fsdp():
    check_compiled(lambda net: fsdp(compiled_layers(net)))


CASES = [
    name
    for name in list(globals())
    if name.startswith(
        ("ddp_", "fsdp_", "tensor_parallel_", "only_", "refusals_", "compiled_under")
    )
]
