"""Training scripts that know nothing of the plugin: ``launch_scripts.py NAME...``.

Each prints one line of JSON, with a digest of its weights and the allocator's peak over all of it.
"""

import copy
import hashlib
import json
import sys
import tempfile

import torch
import torch.nn.functional as F
from hosts_allocator import count_every_thread, measured
from support import GPT, Block, tokens
from torch import nn

STEPS = 3
BATCH = tokens(4, 128)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def loop(wrap=lambda model: model):
    model = GPT()
    wrapped, optimizer = wrap(model), torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        wrapped.eval()(BATCH[:1])
    wrapped.train()
    for _ in range(STEPS):
        update(optimizer, wrapped(BATCH, BATCH))
    return model


def ddp():
    torch.distributed.init_process_group("gloo")
    model = loop(nn.parallel.DistributedDataParallel)
    torch.distributed.destroy_process_group()
    return model


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), GPT()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(model(BATCH, BATCH))
            optimizer.step()
            optimizer.zero_grad()
    return model


def trainer(callbacks=()):
    from transformers import Trainer, TrainingArguments

    class Scored(GPT):
        def forward(self, tokens, labels):
            return (super().forward(tokens, labels),)

    model, rows = Scored(), [{"tokens": row, "labels": row} for row in BATCH]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(folder, max_steps=STEPS, eval_on_start=True, **settings)
        run = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:1])
        for callback in callbacks:
            run.add_callback(callback)
        run.train()
    return model


def lightning(callbacks=()):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = GPT()

        def training_step(self, batch):
            return self.net(batch, batch)

        def configure_callbacks(self):
            return list(callbacks)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    run = pl.Trainer(accelerator="cpu", max_steps=STEPS, **dict.fromkeys(off, False))
    run.fit(module := Module(), torch.utils.data.DataLoader([BATCH] * STEPS, batch_size=None))
    return module


class Teacher(GPT):
    pass


class Average(nn.Module):
    def __init__(self, online):
        super().__init__()
        self.online, self.average = online, copy.deepcopy(online)


def distillation():
    """The teacher is not even frozen, and the average holds the student."""
    teacher, student = Teacher(layers=2), GPT()
    average, optimizer = Average(student), torch.optim.AdamW(student.parameters())
    for _ in range(STEPS):
        with torch.no_grad():
            target = teacher(BATCH)
        update(optimizer, F.mse_loss(student(BATCH), target))
        for mean, own in zip(average.average.parameters(), student.parameters(), strict=True):
            mean.detach().lerp_(own.detach(), 0.1)
    return average


class Critic(nn.Sequential):
    pass


def gan():
    maker, critic = GPT(layers=2), Critic(*(Block(64, 4, 0.1, False) for _ in range(2)))
    first, second = (torch.optim.Adam(model.parameters()) for model in (maker, critic))
    for _ in range(STEPS):
        critic.requires_grad_(False)
        update(first, critic(maker(BATCH)).square().mean())
        critic.requires_grad_(True)
        with torch.no_grad():
            made = maker(BATCH)
        update(second, -critic(made).square().mean())
    return nn.ModuleList([maker, critic])


def by_hand():
    """No optimizer, and a model that is never called as a module."""
    model = GPT()
    for _ in range(STEPS):
        model.forward(BATCH, BATCH).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
    return model


def own_attach():
    from recomp_plugin import attach

    return loop(lambda model: (attach(model, policy="attention"), model)[1])


def own_trainer_callback():
    from recomp_plugin import SelectiveRecomputeCallback

    return trainer([SelectiveRecomputeCallback("attention")])


def own_lightning_callback():
    from recomp_plugin import SelectiveRecompute

    return lightning([SelectiveRecompute("attention")])


def digest_of(name):
    weights = (parameter.detach().numpy().tobytes() for parameter in globals()[name]().parameters())
    return hashlib.sha256(b"".join(weights)).hexdigest()


if __name__ == "__main__":
    count_every_thread()
    for name in sys.argv[1:]:
        sys.stderr.write(f"=== {name}\n")
        digest, peak = measured(digest_of, name)
        result = {"name": name, "digest": digest, "peak": peak}
        sys.stdout.write(f"{json.dumps(result)}\n")
