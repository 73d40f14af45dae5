"""Training loops under Accelerate, Fabric and the Hugging Face Trainer."""

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker
from engines import attach
from hosts_models import Net, batches, loss_of, weights_of
from lightning.fabric import Fabric


class ListTracker(GeneralTracker):
    name = "list"
    requires_logging_directory = False

    def __init__(self):
        super().__init__()
        self.rows = []

    @property
    def tracker(self):
        return self.rows

    def log(self, values, step=None, **_):
        self.rows.append((step, values))


def reset_accelerate():
    """Accelerate keeps its settings for the life of the process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepare(options=None, early=False, optimizer=torch.optim.AdamW, **settings):
    reset_accelerate()
    accelerator = Accelerator(cpu=True, **settings)
    accelerator.init_trackers("run")
    model = Net()
    optimizer = optimizer(model.parameters(), lr=1e-2)
    handle = attach(model, accelerator, **options) if options is not None and early else None
    model, optimizer = accelerator.prepare(model, optimizer)
    if options is not None and not early:
        handle = attach(model, accelerator, **options)
    torch.manual_seed(accelerator.process_index)
    return accelerator, model, optimizer, handle


def loop(accelerator, model, optimizer, data):
    for tokens in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model(tokens), tokens))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(accelerator.unwrap_model(model))


def with_accelerate(options=None, lengths=(64, 64), **settings):
    accelerator, model, optimizer, _ = prepare(options, **settings)
    rank = accelerator.process_index
    return loop(accelerator, model, optimizer, batches(4, lengths[rank], rank))


def with_fabric(options=None, **settings):
    fabric = Fabric(accelerator="cpu", **settings)
    fabric.launch()
    model = Net()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    handle = None if options is None else attach(model, fabric, optimizer=optimizer, **options)
    torch.manual_seed(fabric.global_rank)
    for tokens in batches(seed=fabric.global_rank):
        fabric.backward(loss_of(model(tokens), tokens))
        optimizer.step()
        optimizer.zero_grad()
    if handle is not None:
        handle.remove()
    return weights_of(model)


def gpt2_trainer(folder, callbacks=(), trainer=None, **arguments):
    import transformers

    reset_accelerate()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=3, n_embd=32, n_head=4, n_positions=64, vocab_size=64, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # The Trainer drops the column that the signature of forward does not name.
    rows = [
        {"input_ids": row, "labels": row, "source": "a"} for row in torch.cat(batches(8)).tolist()
    ]
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return (trainer or transformers.Trainer)(
        model,
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=rows,
        eval_dataset=rows[:2],
        callbacks=list(callbacks),
    )


def with_trainer(folder, callbacks=(), resume=None, **arguments):
    trainer = gpt2_trainer(folder, callbacks, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return weights_of(trainer.model)
