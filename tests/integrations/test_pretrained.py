"""Pretrained models give the same loss curve, to the bit, in every host."""

import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from hosts_lightning import QUIET
from hosts_loops import reset_accelerate
from torch.utils.data import DataLoader

from recomp_plugin import SelectiveRecompute, SelectiveRecomputeCallback, attach

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")]

STEPS, RATE = 3, 1e-4
TEXT = (
    "Backward needs what forward made, but a tensor that is cheap to make again need not be kept."
)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    torch.manual_seed(0)
    if "SmolLM" in name:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids[:16])
    return model.train(), [{"input_ids": tokens, "labels": tokens}] * STEPS


def optimizer_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, fused=True)


def lightning(model, rows, plugin, folder):
    losses, callback = [], SelectiveRecompute()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, batch_idx):
            loss = self.model(**batch).loss
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return optimizer_for(self.model)

    pl.Trainer(callbacks=[callback] * plugin, **QUIET).fit(Module(), DataLoader(rows))
    return losses, callback.metrics


def accelerate(model, rows, plugin, folder):
    losses, accelerator = [], Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), DataLoader(rows))
    handle = attach(model, accelerator) if plugin else None
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    accelerator.free_memory()
    return losses, handle.metrics if handle else {}


def trainer(model, rows, plugin, folder):
    losses, callback = [], SelectiveRecomputeCallback()
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        learning_rate=RATE,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model.register_forward_hook(lambda module, args, output: losses.append(output.loss.item()))
    transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[callback] * plugin
    ).train()
    return losses, callback.metrics


@pytest.mark.parametrize("host", [lightning, accelerate, trainer])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_loss_curve_is_bit_identical(tmp_path, name, host):
    plain, _ = host(*load(name), False, tmp_path)
    losses, metrics = host(*load(name), True, tmp_path)
    assert losses == plain
    assert len(set(losses)) == STEPS
    assert metrics["recompute/freed_mib"] > 1
