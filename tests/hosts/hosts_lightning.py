"""Lightning modules for the host tests. None calls its own ``forward``."""

import lightning.pytorch as pl
import pytorch_lightning
import torch
from hosts_models import Net, batches, loss_of, weights_of
from torch.utils.data import DataLoader

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
    "max_epochs": 1,
    "limit_val_batches": 0,
    "use_distributed_sampler": False,
}


class Training:
    def __init__(self, batch_size=2, depth=3):
        super().__init__()
        self.save_hyperparameters()
        self.build()

    def build(self):
        self.net = Net(depth=self.hparams.depth)

    def train_dataloader(self):
        rows = torch.cat(batches(seed=self.global_rank))
        return DataLoader(rows, batch_size=self.hparams.batch_size)

    def val_dataloader(self):
        return DataLoader(batches(1)[0], batch_size=2)

    def on_train_batch_start(self, batch, batch_idx):
        """Checkpoints do not hold the generator's state."""
        torch.manual_seed(100 * self.global_step + 10 * batch_idx + self.global_rank)

    def training_step(self, tokens, batch_idx):
        loss = loss_of(self.net(tokens), tokens)
        self.log("loss", loss, batch_size=len(tokens))
        return loss

    def validation_step(self, tokens, batch_idx):
        self.log("validation", loss_of(self.net(tokens), tokens))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class Module(Training, pl.LightningModule):
    pass


class OldNamespace(Training, pytorch_lightning.LightningModule):
    pass


class BuiltLate(Module):
    def build(self):
        self.net = None

    def configure_model(self):
        if self.net is None:
            super().build()


class Manual(Module):
    """A generator and a critic; the generator's graph outlives the critic's update."""

    def build(self):
        super().build()
        self.critic = Net(depth=2)
        self.automatic_optimization = False

    def training_step(self, tokens, batch_idx):
        own, critic = self.optimizers()
        logits = self.net(tokens)
        with self.toggled_optimizer(critic):
            self.manual_backward(loss_of(self.critic(tokens), logits.argmax(-1)))
            critic.step()
            critic.zero_grad()
        with self.toggled_optimizer(own):
            self.manual_backward((logits - self.critic(tokens)).square().mean(), retain_graph=True)
            self.manual_backward(loss_of(logits, tokens))
            own.step()
            own.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.AdamW(net.parameters(), lr=1e-2) for net in (self.net, self.critic)]


class Alternating(Manual):
    def training_step(self, tokens, batch_idx):
        for net, optimizer in zip((self.net, self.critic), self.optimizers(), strict=True):
            self.manual_backward(net(tokens).square().mean())
            optimizer.step()
            optimizer.zero_grad()


def fit(kind=Module, callbacks=(), ckpt_path=None, **settings):
    module = kind()
    trainer = (pytorch_lightning if kind is OldNamespace else pl).Trainer(
        callbacks=list(callbacks), **QUIET | settings
    )
    trainer.fit(module, ckpt_path=ckpt_path)
    return weights_of(module)
