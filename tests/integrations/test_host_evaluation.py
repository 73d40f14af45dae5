"""The hosts' evaluations keep to the budget: before training, during it and after it."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from hosts_lightning import QUIET
from hosts_loops import reset_accelerate
from hosts_models import assert_untouched
from marks import slow
from support import GPT, tokens
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from benchmarks.memory import allocator_peak
from recomp_plugin import SelectiveRecompute, SelectiveRecomputeCallback

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
WORDS, LENGTH = 2048, 512
ROWS = tokens(2, LENGTH, WORDS)
LOGITS = 4 * LENGTH * WORDS


def assert_like(found, plain, exact):
    assert found == (plain if exact else pytest.approx(plain, rel=1e-3))


class Module(pl.LightningModule):
    """It has no ``forward``, and its projection and loss are outside every wrapped module."""

    def __init__(self):
        super().__init__()
        self.body = GPT(2, width=16, heads=1, vocabulary=WORDS, dropout=0, fused=True)
        self.head, self.body.head = self.body.head, nn.Identity()
        self.peaks, self.values = [], []

    def loss(self, batch):
        logits = self.head(self.body(batch))
        hits = (logits.argmax(-1) == batch).float().mean()
        return F.cross_entropy(logits.flatten(0, 1), batch.flatten()), hits

    def training_step(self, batch):
        return self.loss(batch)[0]

    def validation_step(self, batch):
        found = []
        self.peaks.append(allocator_peak(lambda: found.extend(self.loss(batch))))
        self.log("loss", found[0])
        self.values += map(float, found)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("precision", ["32-true", *slow("bf16-mixed")])
@pytest.mark.parametrize(("exact", "share"), [(True, 1.7), (False, 0.7)])
def test_lightning(exact, share, precision):
    budget = int(share * LOGITS)

    def run(*callbacks):
        module, data = Module(), DataLoader(ROWS)
        settings = QUIET | {"limit_val_batches": 1, "precision": precision}
        trainer = pl.Trainer(callbacks=list(callbacks), **settings)
        trainer.validate(module, data, verbose=False)
        trainer.fit(module, data, data)
        trainer.test(module, data, verbose=False)
        assert_untouched(module)
        return module

    callback = SelectiveRecompute(memory_budget=budget, exact=exact)
    plain, module = run(), run(callback)
    # One batch alone, one in the sanity check, one after the epoch, and two in the test.
    assert len(module.peaks) == 5 and callback.metrics
    assert_like(module.values, plain.values, exact)
    weights = sum(parameter.nbytes for parameter in module.parameters())
    assert weights + max(module.peaks) <= budget < min(plain.peaks)


class MeasuredTrainer(Trainer):
    def prediction_step(self, *args, **kwargs):
        found, step = [], super().prediction_step
        self.peaks.append(allocator_peak(lambda: found.append(step(*args, **kwargs))))
        return found[0]


def trainer_for(folder, callbacks, **arguments):
    reset_accelerate()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes))
    settings = TrainingArguments(
        str(folder),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        max_steps=2,
        optim="sgd",
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **arguments,
    )
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = MeasuredTrainer(
        model, settings, train_dataset=rows, eval_dataset=rows, callbacks=callbacks
    )
    trainer.peaks = []
    return trainer


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


@pytest.mark.parametrize(
    ("exact", "share", "bf16"),
    [
        (True, 1.7, False),
        (False, 0.7, True),
        pytest.param(True, 1.2, True, marks=pytest.mark.slow),
        pytest.param(False, 0.7, False, marks=pytest.mark.slow),
    ],
)
def test_trainer(tmp_path, exact, share, bf16):
    budget = int(share * LOGITS)

    def run(*callbacks):
        trainer = trainer_for(tmp_path, list(callbacks), bf16=bf16, eval_strategy="epoch")
        losses = [trainer.evaluate()["eval_loss"]]
        trainer.train()
        losses += [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
        losses.append(trainer.evaluate()["eval_loss"])
        assert_untouched(trainer.model)
        return trainer, losses

    plain, plain_losses = run()
    trainer, losses = run(SelectiveRecomputeCallback(memory_budget=budget, exact=exact))
    assert len(trainer.peaks) == 6
    assert_like(losses, plain_losses, exact)
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    assert weights + max(trainer.peaks) <= budget < min(plain.peaks)


def test_the_trainer_predicts_plain_logits(tmp_path):
    def predict(*callbacks):
        trainer = trainer_for(tmp_path, list(callbacks), bf16=True)
        return trainer.predict(trainer.eval_dataset).predictions

    found = predict(SelectiveRecomputeCallback(activation_budget=LOGITS))
    assert (found == predict()).all()


def test_a_callback_that_was_removed_does_nothing(tmp_path):
    trainer = trainer_for(tmp_path, [SelectiveRecomputeCallback(activation_budget=LOGITS)])
    trainer.remove_callback(SelectiveRecomputeCallback)
    trainer.evaluate()
    assert min(trainer.peaks) > 2 * LOGITS
