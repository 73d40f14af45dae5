"""Tiles on two ranks, of which only the one with the longer sequence needs them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from engines import attach
from hosts_models import weights_of
from hosts_torch_cases import ddp, mesh, on_every_rank
from torch.distributed.fsdp import fully_shard

from recomp_plugin import BudgetError


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=64, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).train()


def loss_of(model, index):
    length = (70, 1000)[dist.get_rank()]
    ids = torch.randint(64, (1, length), generator=torch.Generator().manual_seed(index))
    return model(input_ids=ids, labels=ids).loss


def check(train, share):
    """``train`` takes options, and returns weights, a plan and a count of collectives."""
    minimums = []
    for exact in (True, False):
        with pytest.raises(BudgetError) as refusal:
            train({"activation_budget": 2048, "exact": exact})
        minimums.append(refusal.value.minimum_bytes)
    plain, _, _ = train(None)
    weights, plan, collectives = train({"activation_budget": minimums[1], "exact": False})
    _, _, without_tiles = train({"activation_budget": minimums[0]})
    assert on_every_rank(bool(plan.tiles)) == [False, True]
    assert minimums[1] < share * minimums[0], minimums
    assert collectives == without_tiles, (collectives, without_tiles)
    for name in plain:
        ours, theirs = (np.frombuffer(each[name], np.float32) for each in (weights, plain))
        assert np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs)


def with_torch(wrap):
    def train(options):
        net = llama()
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=1)
        before = dist.group.WORLD._get_sequence_number_for_group()
        with attach(model, **options or {"policy": "none"}) as handle:
            for index in range(3):
                loss_of(model, index).backward()
                optimizer.step()
                optimizer.zero_grad()
        collectives = dist.group.WORLD._get_sequence_number_for_group() - before
        return weights_of(net), handle.plan, collectives

    return train


def sharded(net):
    for module in (*net.model.layers, net):
        fully_shard(module, mesh=mesh(2))
    return net


def tiles_under_ddp():
    check(with_torch(ddp), 0.65)


def tiles_under_fsdp():
    check(with_torch(sharded), 0.65)


CASES = [name for name in list(globals()) if name.startswith("tiles_")]
