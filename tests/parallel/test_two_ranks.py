"""Two real gloo processes on loopback. One launch runs an engine's selected cases."""

import pickle
from pathlib import Path

import hosts_host_cases
import hosts_long_cases
import hosts_tile_cases
import hosts_torch_cases
import pytest
from hosts_launch import LOOPBACK, assert_passed, free_port, launcher
from hosts_lightning import Module, fit
from hosts_models import assert_same

from recomp_plugin import SelectiveRecompute

CASES = [
    f"{module.__name__}.{name}"
    for module in (hosts_torch_cases, hosts_host_cases, hosts_long_cases, hosts_tile_cases)
    for name in module.CASES
]

QUICK = (
    "ddp_with_tied_weights ddp_budget ddp_refuses_on_every_rank fsdp_by_layer fsdp_budget "
    "fsdp_mixed_precision tensor_parallel_layers lightning_ddp accelerate_ddp trainer_ddp "
    "long_accelerate_fsdp"
)


def selection(engine, case):
    is_quick = engine == "native" and case.partition(".")[2] in QUICK.split()
    # Under xdist's --dist loadgroup, one worker takes all of a group and so launches once.
    marks = [pytest.mark.xdist_group(f"two_{engine}_ranks"), *[pytest.mark.slow] * (not is_quick)]
    return pytest.param(engine, case, marks=marks)


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    return launcher(request, tmp_path_factory, 2, CASES, ["hosts_host_cases.lightning_ddp"])


@pytest.mark.parametrize(
    ("engine_name", "case"),
    [
        selection(engine, case)
        for engine in ("native", "python")
        for case in CASES
        if engine == "native" or ".compiled_" not in case  # No engine runs in a compiled layer.
    ],
)
def test_on_both_ranks(launch, engine_name, case):
    assert_passed(launch(engine_name), case, 2)


class Reporting(Module):
    def on_train_epoch_end(self):
        freed = self.trainer.callback_metrics["recompute/freed_mib"]
        Path(self.trainer.default_root_dir, f"freed.{self.global_rank}").write_text(f"{freed:f}")


@pytest.mark.slow
@pytest.mark.xdist_group("two_native_ranks")
def test_ddp_spawn_ends_where_plain_ddp_does(launch, tmp_path, monkeypatch):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    for name, value in (LOOPBACK | address).items():
        monkeypatch.setenv(name, value)
    weights = fit(
        Reporting,
        [SelectiveRecompute(memory_budget="2MiB")],
        strategy="ddp_spawn",
        devices=2,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
    )
    assert_same(weights, pickle.loads((launch("native") / "plain_ddp.pickle").read_bytes()))
    assert all(float((tmp_path / f"freed.{rank}").read_text()) > 0.5 for rank in range(2))
