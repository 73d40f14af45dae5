"""Cases for two ranks under DeepSpeed. Each asserts only after its last collective."""

from functools import partial

import hosts_tile_cases
import pytest
import torch
import torch.distributed as dist
from engines import assert_ran, attach, using
from hosts_allocator import measured
from hosts_deepspeed import (
    config,
    count_collectives,
    finish,
    initialize,
    isolated,
    library,
    train,
    with_accelerate,
    with_lightning,
    with_trainer,
)
from hosts_host_cases import callbacks_for, check
from hosts_loops import ListTracker
from hosts_models import Block, Net, assert_same, batches, loss_of
from hosts_torch_cases import WIDE, on_every_rank, uneven
from torch import nn

from recomp_plugin import ConfigError, RebuildError, SelectiveRecompute, SelectiveRecomputeCallback

ON_HOST = {"device": "cpu", "pin_memory": False}
wide = partial(Net, **WIDE)


def check_exact(settings, policies=("full",), share=0.8, **how):
    plain, plain_peak = measured(train, settings, **how)
    runs = [measured(train, settings, {"policy": policy}, **how) for policy in policies]
    for run, peak in runs:
        assert_same(run.weights, plain.weights)
        assert run.updates == plain.updates > 0
        assert peak < share * plain_peak
        assert_ran(run.plan)
    return plain, [run for run, _ in runs]


def check_budget(settings, slack=1.3, **how):
    """Refused at first on every rank, then within the minimum and within a looser budget."""
    plain, plain_peak = measured(train, settings, **how)
    static = train(settings, {"memory_budget": "1KiB"}, **how).refusal
    refused = train(settings, {"memory_budget": static[0] + 1024}, **how)
    minimum = refused.refusal[0]
    budgets = minimum, max(minimum, (minimum + max(on_every_rank(plain_peak))) // 2)
    runs = [measured(train, settings, {"memory_budget": budget}, **how) for budget in budgets]
    fullest = max(on_every_rank(runs[0][1]))
    assert on_every_rank(minimum) == [minimum] * 2
    assert static[1] and not refused.refusal[1] and refused.updates == 0
    for budget, (run, peak) in zip(budgets, runs, strict=True):
        assert run.refusal is None
        assert_same(run.weights, plain.weights)
        assert peak <= budget
    assert minimum < slack * fullest


def zero_0():
    check_exact(config(0))


def zero_1():
    plain, runs = check_exact(config(1), ("selective", "sqrt"))
    assert all(run.collectives == plain.collectives > 0 for run in runs)


def zero_2():
    plain, runs = check_exact(config(2), ("selective", "full"))
    assert all(run.collectives == plain.collectives > 0 for run in runs)


def zero_3():
    _, (selective, full) = check_exact(config(3), ("selective", "full"))
    assert selective.collectives == full.collectives > 0


def with_tiles(stage, **zero):
    @isolated()
    def run(options):
        net = hosts_tile_cases.llama()
        settings = config(stage, **zero) | {"zero_allow_untested_optimizer": True}
        engine = initialize(net, settings, torch.optim.SGD(net.parameters(), lr=1))
        before = count_collectives(engine)
        with attach(engine, **options or {"policy": "none"}) as handle:
            for index in range(3):
                engine.backward(hosts_tile_cases.loss_of(engine, index))
                engine.step()
        collectives = count_collectives(engine) - before
        return finish(engine), handle.plan, collectives

    return run


def zero_2_with_tiles_on_one_rank():
    hosts_tile_cases.check(with_tiles(2), 0.65)


def zero_3_with_tiles_on_one_rank():
    hosts_tile_cases.check(with_tiles(3), 0.99)


def zero_3_with_mlps_in_tiles():
    hosts_tile_cases.check(with_tiles(3, leaf_module={"classes": ["LlamaMLP"]}), 0.65)


def zero_3_with_torchs_own_linear():
    check_exact(config(3, memory_efficient_linear=False))


def zero_3_with_default_prefetching():
    check_exact(
        config(3, base={"reduce_bucket_size": 20_000}, stage3_param_persistence_threshold=0)
    )


def zero_3_with_another_plan_on_each_rank():
    options = {"policy": uneven("full", "none")}
    assert_same(train(config(3), options).weights, train(config(3)).weights)


def zero_3_built_in_partitions():
    def build():
        with library().zero.Init(config_dict_or_path=config(3)):
            return Net()

    check_exact(config(3), build=build, to="early")


def zero_3_with_frozen_weights():
    def build():
        net = Net()
        for block in net.blocks:
            block.mlp.requires_grad_(False)
        return net

    check_exact(config(3), build=build)


def zero_3_with_one_layer_called_again():
    def build():
        net = Net()
        net.blocks[1] = net.blocks[0]
        return net

    check_exact(config(3), build=build)


def zero_3_with_a_large_vocabulary():
    """With torch's own linear, the logits are deferred past the release of the head's weight."""
    build = partial(Net, vocabulary=8192)
    check_budget(config(3, memory_efficient_linear=False), build=build, lengths=[96] * 2)
    # ZeRO-3's own is left alone, also when the model is attached while its weights are whole.
    options, how = {"activation_budget": "9MiB"}, {"build": build, "lengths": [64] * 2}
    run = train(config(3), options, to="early", **how)
    assert_same(run.weights, train(config(3), **how).weights)


class Routed(Block):
    """Leaves a loss behind, which it computes after its output."""

    def forward(self, x):
        output = super().forward(x)
        self.loss = self.mlp(self.second(x)).square().mean()
        return output


def zero_3_with_a_loss_that_a_layer_does_not_return():
    def build():
        net = Net()
        net.blocks = nn.ModuleList(Routed(32) for _ in net.blocks)
        return net

    def step(engine, tokens):
        loss = loss_of(engine(tokens), tokens)
        engine.backward(loss + sum(vars(block).pop("loss") for block in engine.module.blocks))

    check_exact(config(3), build=build, step=step)


def zero_3_with_backward_after_remove():
    def step(engine, tokens):
        with attach(engine, policy="full"):
            engine.backward(loss_of(engine(tokens), tokens))
            loss = loss_of(engine(tokens), tokens)
        engine.backward(loss)

    def plain(engine, tokens):
        for _ in range(2):
            engine.backward(loss_of(engine(tokens), tokens))

    runs = [train(config(3), step=each, lengths=[64] * 2) for each in (step, plain)]
    assert_same(runs[0].weights, runs[1].weights)


@isolated()
def zero_3_attached_to_a_part_of_the_engines_model():
    net = Net()
    engine = initialize(nn.Sequential(net), config(3))
    with pytest.raises(ConfigError, match="ZeRO-3"):
        attach(net, policy="sqrt")
    with attach(net) as handle:
        static = handle.plan.to_dict()["static_bytes"]
    finish(engine)
    whole = sum(parameter.nbytes for parameter in Net().parameters())
    assert static["weights"] == static["gradients"] == whole // 2
    assert static["optimizer"] == pytest.approx(whole, rel=0.01)


@isolated()
def zero_3_notices_an_update_before_backward():
    engine = initialize(Net(), config(3))
    first, second = batches(2)
    with attach(engine, policy="full"):
        stale = loss_of(engine(first), first)
        engine.backward(loss_of(engine(second), second))
        engine.step()
        with pytest.raises(RebuildError, match="has updated its weights"):
            engine.backward(stale)
    finish(engine)


def zero_3_on_the_python_engine():
    """The engines differ only in how they let go of gathered weights."""
    with using("python"):
        check_exact(config(3))
        zero_3_with_torchs_own_linear()


def zero_2_with_an_offloaded_optimizer():
    check_exact(config(2, offload_optimizer=ON_HOST))


def zero_1_budget():
    check_budget(config(1, accumulate=2), build=wide, lengths=[64] * 4)


def zero_2_budget():
    check_budget(config(2), build=wide)


def zero_2_budget_in_bf16_with_overlap():
    check_budget(
        config(2, accumulate=2, bf16=True, overlap_comm=True), build=wide, lengths=[64] * 4
    )


def zero_2_budget_without_contiguous_gradients():
    settings = config(2, accumulate=2, contiguous_gradients=False, reduce_bucket_size=200_000)
    check_budget(settings, build=wide, lengths=[64] * 4)


def zero_budget_where_the_update_is_the_peak():
    check_budget(config(1, bf16=True), build=wide, lengths=[8] * 2)


def zero_3_budget():
    check_budget(config(3), build=wide)


def zero_3_budget_with_uneven_shapes():
    check_budget(config(3, accumulate=2), lengths=uneven([32, 48, 64, 16], [96, 16, 80, 96]))


def zero_is_the_same_attached_before_or_after():
    """The budget is below what the model needs before it is partitioned."""
    budget = 3.9 * sum(parameter.nbytes for parameter in wide().parameters())
    options, how = {"memory_budget": int(budget)}, {"build": wide, "lengths": [128]}
    runs = [train(config(3), options, to=to, **how) for to in ("early", "model", "engine")]
    minimums = [run.refusal[0] for run in runs]
    assert not any(run.refusal[1] for run in runs)
    assert max(minimums) < 1.02 * min(minimums)


def zero_refusals_in_either_order():
    refused = [
        ("policy='sqrt'.*ZeRO-3", config(3), {"policy": "sqrt"}),
        ("offload_param", config(3, offload_param=ON_HOST), {}),
        ("all_reduce_for_fetch", config(3, stage3_use_all_reduce_for_fetch_params=True), {}),
        ("zero_hpz_partition_size", config(3, zero_hpz_partition_size=2), {}),
        ("without ZeRO", config(0), {"memory_budget": "1GiB"}),
        ("offload_optimizer", config(2, offload_optimizer=ON_HOST), {"memory_budget": "1GiB"}),
    ]
    for message, settings, options in refused:
        for to in ("early", "model", "engine"):
            with pytest.raises(ConfigError, match=message):
                train(settings, options, to=to)
    with pytest.raises(ConfigError, match=r"torch\.compile.*ZeRO-3"):
        train(config(3), {}, build=lambda: torch.compile(Net(), backend="eager"))
    pipeline = library().PipelineModule([Block(32), Block(32)], num_stages=1)
    with pytest.raises(ConfigError, match="PipelineModule is not supported"):
        attach(pipeline)
    with pytest.raises(ConfigError, match="PipelineEngine is not supported"):
        attach(initialize(pipeline, config(1)))


def with_callback(train, kind, settings, options):
    with callbacks_for(kind, options) as callbacks:
        return train(settings, callbacks)


def accelerate_zero_1():
    check(partial(with_accelerate, config(1), early=True), "1200KiB")


def accelerate_zero_2():
    check(partial(with_accelerate, config(2, accumulate=2)), "1200KiB")


def accelerate_zero_3():
    check(partial(with_accelerate, config(3, accumulate=2), early=True), "1200KiB")


def accelerate_counts_deepspeeds_updates():
    tracker = ListTracker()
    with_accelerate(config(2, accumulate=2), {}, log_with=tracker)
    assert {step for step, _ in tracker.rows} == ({0, 1} if dist.get_rank() == 0 else set())


def check_trainer(settings):
    check(partial(with_callback, with_trainer, SelectiveRecomputeCallback, settings), "1200KiB")


def trainer_zero_1():
    check_trainer(config(1))


def trainer_zero_2():
    check_trainer(config(2))


def trainer_zero_3():
    check_trainer(config(3, accumulate=2))


def trainer_zero_3_with_its_own_checkpointing():
    run = partial(with_trainer, gradient_checkpointing=True)
    with callbacks_for(SelectiveRecomputeCallback, {"policy": "full"}) as callbacks:
        weights = run(config(3), callbacks)
    assert_same(weights, run(config(3)))
    assert_ran(callbacks[0].plan)


def check_lightning(settings):
    check(partial(with_callback, with_lightning, SelectiveRecompute, settings), "1200KiB")


def lightning_zero_1():
    check_lightning(config(1))


def lightning_zero_2():
    check_lightning(config(2, accumulate=2))


def lightning_zero_3():
    check_lightning(config(3))


CASES = [
    name
    for name in list(globals())
    if name.startswith(("zero_", "accelerate_", "trainer_", "lightning_"))
]
