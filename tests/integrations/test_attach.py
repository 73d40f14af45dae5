"""``attach`` under Accelerate and Fabric, in one process."""

import csv
import gc
import pickle

import pytest
import torch
from hosts_loops import ListTracker, loop, prepare, reset_accelerate, with_accelerate, with_fabric
from hosts_models import METRICS, Net, assert_same, assert_untouched, batches, measured
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.strategies import DataParallelStrategy
from torch.optim.optimizer import _global_optimizer_post_hooks

from recomp_plugin import BudgetError, ConfigError, attach

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
EARLY = pytest.mark.parametrize("early", [False, True], ids=["after_prepare", "before_prepare"])


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


@EARLY
@pytest.mark.parametrize(
    "settings", [{}, {"mixed_precision": "bf16"}, {"gradient_accumulation_steps": 2}], ids=str
)
def test_same_weights_from_less_memory(settings, early):
    plain, plain_peak = measured(with_accelerate, **settings)
    weights, peak = measured(with_accelerate, {}, early=early, **settings)
    assert_same(weights, plain)
    assert peak < 0.8 * plain_peak


@EARLY
def test_the_minimum_of_a_refusal_holds_whole_steps(early):
    settings = {"early": early, "gradient_accumulation_steps": 2}
    with pytest.raises(BudgetError) as refusal:
        with_accelerate({"memory_budget": "700KiB"}, **settings)
    minimum = refusal.value.minimum_bytes
    _, peak = measured(with_accelerate, {"memory_budget": minimum}, **settings)
    assert 0.85 * minimum < peak <= minimum


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_trackers_get_one_record_per_update(optimizer):
    tracker = ListTracker()
    *run, handle = prepare({}, False, optimizer, log_with=tracker, gradient_accumulation_steps=2)
    loop(*run, batches(6))
    assert [step for step, _ in tracker.rows] == [0, 1, 2]
    assert all(set(values) == METRICS for _, values in tracker.rows)
    assert tracker.rows[-1][1] == handle.metrics


def test_saved_state_moves_between_runs_with_and_without_it(tmp_path):
    data, tracker = batches(), ListTracker()
    plain = loop(*prepare()[:3], data)
    for first, second in [({}, None), (None, {})]:
        accelerator, *rest, _ = prepare(first)
        loop(accelerator, *rest, data[:2])
        accelerator.save_state(tmp_path, safe_serialization=False)
        assert not any(b"recomp_plugin" in file.read_bytes() for file in tmp_path.iterdir())
        accelerator, *rest, _ = prepare(second, log_with=tracker)
        accelerator.load_state(tmp_path)
        assert_same(loop(accelerator, *rest, data[2:]), plain)
    assert [step for step, _ in tracker.rows] == [2, 3]


@EARLY
def test_remove_keeps_autocast_and_unwrap_model_removes_it(early):
    tokens = batches(1)[0]
    full = Net().eval()(tokens)
    mixed = prepare(mixed_precision="bf16")[1].eval()(tokens)
    assert not torch.equal(full, mixed)

    _, model, _, handle = prepare({}, early, mixed_precision="bf16")
    handle.remove()
    assert_untouched(model)
    assert torch.equal(model.eval()(tokens), mixed)

    accelerator, model, _, handle = prepare({}, early, mixed_precision="bf16")
    with handle:
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
        assert torch.equal(pickle.loads(pickle.dumps(model))(tokens), full)
        logits = model(tokens)
        logits.sum().backward()
    assert torch.equal(logits, full)
    assert handle.metrics["recompute/freed_mib"] > 0


def test_remove_takes_the_optimizer_hook_away():
    gc.collect()
    before = set(_global_optimizer_post_hooks)
    handle = prepare({})[3]
    assert set(_global_optimizer_post_hooks) > before
    handle.remove()
    assert set(_global_optimizer_post_hooks) <= before


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric(tmp_path, capsys, precision):
    logger = CSVLogger(tmp_path)
    plain, plain_peak = measured(with_fabric, precision=precision)
    weights, peak = measured(with_fabric, {}, precision=precision, loggers=logger)
    assert_same(weights, plain)
    assert peak < 0.8 * plain_peak
    assert "3 layers of Block" in capsys.readouterr().out
    logger.save()
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [0, 1, 2, 3]
    assert all(row[name] for row in rows for name in METRICS)


def test_wrong_arguments_are_named():
    model = Net()
    with pytest.raises(ConfigError, match="optimizer="):
        attach(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ConfigError, match="torch optimizer"):
        attach(model, optimizer="adam")
    with pytest.raises(ConfigError, match=r"torch\.nn\.Module"):
        attach("gpt2")
    with pytest.raises(ConfigError, match=r"DataParallel is not.*DistributedDataParallel"):
        attach(torch.nn.DataParallel(model))
    with pytest.raises(ConfigError, match="DataParallelStrategy"):
        attach(model, Fabric(accelerator="cpu", strategy=DataParallelStrategy()))
    assert_untouched(model)
