"""The callback for the Hugging Face Trainer."""

import pytest
import torch.nn.functional as F
from hosts_loops import gpt2_trainer, reset_accelerate, with_trainer
from hosts_models import METRICS, assert_same, assert_untouched, measured
from transformers import Trainer, TrainerCallback

from recomp_plugin import (
    BudgetError,
    ConfigError,
    Plan,
    SelectiveRecompute,
    SelectiveRecomputeCallback,
)

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bf16": True},
        {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2},
    ],
    ids="-".join,
)
def test_same_weights_from_less_memory(tmp_path, arguments):
    callback = SelectiveRecomputeCallback()
    plain, plain_peak = measured(with_trainer, tmp_path, **arguments)
    weights, peak = measured(with_trainer, tmp_path, [callback], **arguments)
    assert_same(weights, plain)
    assert peak < 0.8 * plain_peak
    assert isinstance(callback.plan, Plan)


def test_metrics_reach_the_history_and_earlier_callbacks(tmp_path):
    callback, seen = SelectiveRecomputeCallback(), []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            seen.append(dict(logs))

    trainer = gpt2_trainer(tmp_path, [Reporter(), callback])
    attributes = set(vars(trainer))
    trainer.train()
    for rows in (seen, trainer.state.log_history):
        assert [set(row) >= METRICS for row in rows] == [True] * 4 + [False]
        assert callback.metrics.items() <= rows[3].items()
    assert_untouched(trainer.model)
    assert not {"log", "compute_loss", "training_step"} & (set(vars(trainer)) - attributes)


def test_metrics_reach_tensorboard(tmp_path):
    with_trainer(tmp_path, [SelectiveRecomputeCallback()], report_to=["tensorboard"])
    events = b"".join(file.read_bytes() for file in tmp_path.rglob("events.*"))
    assert [events.count(f"train/{name}".encode()) for name in METRICS] == [4] * len(METRICS)


def test_a_loss_in_compute_loss_is_part_of_the_step(tmp_path):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"]).logits.repeat(1, 1, 64)
            return F.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())

    def run(**options):
        return with_trainer(tmp_path, [SelectiveRecomputeCallback(**options)], trainer=OwnLoss)

    with pytest.raises(BudgetError) as refusal:
        run(memory_budget="1MiB")
    minimum = refusal.value.minimum_bytes
    weights, peak = measured(run, memory_budget=minimum)
    assert_same(weights, with_trainer(tmp_path, trainer=OwnLoss))
    # A plain loss holds three tensors of the logits' size.
    assert peak <= minimum < 3 * (2 * 64 * 4096 * 4)


def test_checkpoints_move_between_runs_with_and_without_it(tmp_path):
    plain = with_trainer(tmp_path)
    for first, second in [([SelectiveRecomputeCallback], []), ([], [SelectiveRecomputeCallback])]:
        with_trainer(tmp_path, first, save_strategy="steps", save_steps=2)
        assert_same(with_trainer(tmp_path, second, tmp_path / "checkpoint-2"), plain)


def test_a_failed_run_leaves_nothing_behind(tmp_path):
    trainer = gpt2_trainer(tmp_path, [SelectiveRecomputeCallback()])
    hook = trainer.model.transformer.h[1].mlp.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert_untouched(trainer.model)
    hook.remove()
    trainer.train()
    assert trainer.state.log_history[-2]["recompute/freed_mib"] > 0


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ConfigError, match="SelectiveRecomputeCallback"):
        gpt2_trainer(tmp_path, [SelectiveRecompute()])
    with pytest.raises(ConfigError, match="policy"):
        SelectiveRecomputeCallback("most")
    with pytest.raises(ConfigError, match="attach"):
        SelectiveRecomputeCallback().on_train_begin(None, None, None)


@pytest.mark.slow
def test_a_trainer_that_compiles_the_model_itself(tmp_path):
    arguments = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}
    callback = SelectiveRecomputeCallback(policy="full")
    plain = with_trainer(tmp_path, **arguments)
    assert_same(with_trainer(tmp_path, [callback], **arguments), plain)
    assert callback.plan.engine == "compiler" and callback.metrics["recompute/freed_mib"] > 0
