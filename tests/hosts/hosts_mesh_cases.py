"""Cases for four ranks, in which a model's own process groups are not the whole world."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from engines import attach
from hosts_models import Net, assert_same, batches, loss_of, weights_of
from hosts_torch_cases import check_budget, ddp, fsdp, mesh, on_every_rank, tensor_parallel, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

BUDGET = {"activation_budget": "1500KiB"}


def by_pair(first, second):
    """One value for ranks 0 and 1, and another for ranks 2 and 3."""
    return second if dist.get_rank() // 2 else first


def check_apart(spread):
    """The pairs take different numbers of steps, and only the second has a batch too large."""
    lengths = by_pair([64] * 2, [64] * 4)
    plain, run = (train(spread, options, lengths=lengths) for options in (None, BUDGET))
    last = 256 if dist.get_rank() == 3 else 64
    refused = train(spread, BUDGET, lengths=[64, 64, last])
    assert_same(run.weights, plain.weights)
    assert run.metrics["recompute/freed_mib"] > 0
    assert refused.updates == by_pair(3, 2)
    assert by_pair(True, False) or refused.refusal[2].startswith("On rank 3:")


def fsdp_on_a_sub_mesh():
    check_apart(partial(fsdp, on=mesh(2, 2)["tensor"]))


def ddp_on_subgroups_with_ranks_in_different_numbers_of_groups():
    dist.new_group([0, 3])
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    check_apart(partial(ddp, process_group=by_pair(*pairs)))


def no_process_group_is_made():
    spread = partial(fsdp, on=mesh(2, 2))
    before = dist.get_pg_count()
    assert train(spread, BUDGET).updates == 3
    assert dist.get_pg_count() == before


def check_one_refuses_for_all(spread, large):
    lengths = [16, 16, 256 if dist.get_rank() in large else 16]
    run = train(spread, {"activation_budget": "600KiB"}, lengths=lengths)
    assert on_every_rank(run.refusal and run.refusal[0]) == [run.refusal[0]] * 4
    assert run.updates == 2


def hsdp_refuses_on_every_rank():
    check_one_refuses_for_all(partial(fsdp, on=mesh(2, 2)), [3])


def tensor_parallel_under_fsdp_refuses_on_every_rank():
    def spread(net):
        return fsdp(tensor_parallel(net, mesh(2, 2)["tensor"]), on=mesh(2, 2)["data"])

    check_one_refuses_for_all(spread, [2, 3])


def hsdp_budget_under_accumulation():
    """Deep and with short batches, so that what every group holds outweighs all else."""

    def spread(net):
        model = fsdp(net, on=mesh(2, 2))
        model.set_requires_gradient_sync = lambda _: None
        return model

    check_budget(spread, size={"width": 96, "depth": 12}, lengths=[8] * 4, accumulate=2)


def check_pipeline(schedule):
    stages, replicas = mesh(2, 2)["data"], mesh(2, 2)["tensor"]
    index = stages.get_local_rank()

    def run(options):
        net = Net(depth=4)
        blocks = net.blocks[2 * index : 2 * index + 2]
        ends = [*blocks, nn.Linear(32, 64)] if index else [net.embedding, *blocks]
        part = nn.Sequential(*ends)
        for module in (*blocks, part):
            fully_shard(module, mesh=replicas)
        optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
        stage = PipelineStage(part, index, 2, torch.device("cpu"), group=stages.get_group())
        pipeline = schedule(stage, 4, loss_fn=loss_of)
        with attach(part, **options) if options else nullcontext() as handle:
            for step in range(3):
                tokens = torch.cat(batches(4, 64, 10 * step + replicas.get_local_rank()))
                pipeline.step(target=tokens) if index else pipeline.step(tokens)
                optimizer.step()
                optimizer.zero_grad()
        return weights_of(part), handle

    (plain, _), (weights, handle) = run(None), run({"activation_budget": "2MiB"})
    assert_same(weights, plain)
    # Under 1F1B the last stage holds one micro-batch at a time, which fits as it is.
    assert handle.metrics["recompute/freed_mib"] > 0 or (index and schedule is Schedule1F1B)


def fsdp_in_a_gpipe_schedule():
    check_pipeline(ScheduleGPipe)


def fsdp_in_a_1f1b_schedule():
    check_pipeline(Schedule1F1B)


CASES = [
    name
    for name in list(globals())
    if name.startswith(("ddp_", "fsdp_", "hsdp_", "no_", "tensor_parallel_"))
]
