"""Cases for two ranks under Lightning, Fabric, Accelerate and the Hugging Face Trainer."""

import pickle
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import engines
import pytest
import torch.distributed as dist
from hosts_allocator import measured
from hosts_lightning import Alternating, BuiltLate, Module, fit
from hosts_loops import ListTracker, with_accelerate, with_fabric, with_trainer
from hosts_models import assert_same
from hosts_torch_cases import fsdp, on_every_rank, tensor_parallel
from lightning.pytorch.strategies import ModelParallelStrategy

from recomp_plugin import BudgetError, SelectiveRecompute, SelectiveRecomputeCallback

# The batches that a host loads ahead are no part of the step.
PREFETCHED = 8192


class Sharded(BuiltLate):
    def configure_model(self):
        super().configure_model()
        fsdp(self.net, on=self.device_mesh["data_parallel"])


class Split(BuiltLate):
    def configure_model(self):
        super().configure_model()
        tensor_parallel(self.net, self.device_mesh["tensor_parallel"])

    @property
    def global_rank(self):
        """Both ranks take the same data and the same dropout masks."""
        return 0


@contextmanager
def callbacks_for(kind, options):
    callbacks = [] if options is None else [kind(engine=engines.current(), **options)]
    yield callbacks
    assert all(callback.plan.engine == engines.current() for callback in callbacks)


def lightning(kind, strategy, options=None, **settings):
    with callbacks_for(SelectiveRecompute, options) as callbacks:
        return fit(kind, callbacks, strategy=strategy(), devices=2, **settings)


def check(run, budget="800KiB"):
    """Exact and leaner by default; refused on every rank, and then held to the minimum."""
    plain, plain_peak = measured(run, None)
    weights, peak = measured(run, {})
    if budget:
        with pytest.raises(BudgetError) as refusal:
            run({"memory_budget": budget})
        minimum = refusal.value.minimum_bytes
        lean, lean_peak = measured(run, {"memory_budget": minimum})
        assert on_every_rank(minimum) == [minimum] * 2
        assert not refusal.value.lower_bound and lean_peak <= minimum + PREFETCHED
        assert_same(lean, plain)
    assert_same(weights, plain)
    assert peak < 0.85 * plain_peak
    return plain


def lightning_ddp():
    plain = check(partial(lightning, Module, lambda: "ddp", accumulate_grad_batches=2), "900KiB")
    if dist.get_rank() == 0:
        Path("plain_ddp.pickle").write_bytes(pickle.dumps(plain))


def lightning_ddp_manual_optimization():
    check(partial(lightning, Alternating, lambda: "ddp_find_unused_parameters_true"), "1500KiB")


def lightning_model_parallel_fsdp():
    check(partial(lightning, Sharded, partial(ModelParallelStrategy, 2, 1)))


def lightning_model_parallel_tensor():
    check(partial(lightning, Split, partial(ModelParallelStrategy, 1, 2)), "500KiB")


def fabric_ddp():
    check(partial(with_fabric, strategy="ddp", devices=2), "900KiB")


def accelerate_ddp():
    settings = {"gradient_accumulation_steps": 2, "mixed_precision": "bf16", "lengths": (64, 80)}
    check(partial(with_accelerate, **settings), "900KiB")


def accelerate_ddp_attached_before_prepare():
    check(partial(with_accelerate, early=True, gradient_accumulation_steps=2), "900KiB")


def accelerate_tracks_on_the_main_process():
    tracker = ListTracker()
    with_accelerate({}, log_with=tracker)
    assert len(tracker.rows) == 4 * (dist.get_rank() == 0)


def trainer_ddp():
    def run(options):
        with callbacks_for(SelectiveRecomputeCallback, options) as callbacks:
            return with_trainer(
                "trainer", callbacks, gradient_accumulation_steps=2, ddp_backend="gloo"
            )

    check(run, "1MiB")


CASES = [
    name
    for name in list(globals())
    if name.startswith(("lightning_", "fabric_", "accelerate_", "trainer_"))
]
