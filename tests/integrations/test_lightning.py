import copy
import csv
import pickle

import lightning.pytorch as pl
import pytest
import torch
from hosts_lightning import QUIET, Alternating, BuiltLate, Manual, Module, OldNamespace, fit
from hosts_models import METRICS, assert_same, assert_untouched, batches, measured, weights_of
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.tuner import Tuner

from recomp_plugin import BudgetError, ConfigError, Plan, SelectiveRecompute, attach

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


class Closure(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2, history_size=1)


class FromIterator(Module):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class Skipping(Module):
    def training_step(self, tokens, batch_idx):
        loss = super().training_step(tokens, batch_idx)
        return None if batch_idx == 1 else loss


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Module, {}),
        (Module, {"precision": "bf16-mixed"}),
        (Module, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Module, {"limit_val_batches": 1, "val_check_interval": 2}),
        (OldNamespace, {}),
        (BuiltLate, {}),
        (Manual, {}),
        (Closure, {"limit_train_batches": 2}),
        (FromIterator, {}),
        (Skipping, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
def test_same_weights_from_less_memory(kind, settings):
    plain, plain_peak = measured(fit, kind, **settings)
    callback = SelectiveRecompute()
    weights, peak = measured(fit, kind, [callback], **settings)
    assert_same(weights, plain)
    assert peak < 0.8 * plain_peak
    assert isinstance(callback.plan, Plan)
    assert set(callback.metrics) == METRICS


@pytest.mark.parametrize("kind", [Module, Manual])
def test_metrics_reach_the_logger_at_every_step(tmp_path, kind):
    logger = CSVLogger(tmp_path)
    fit(kind, [SelectiveRecompute()], logger=logger)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["recompute/peak_mib"]]
    assert [int(row["step"]) for row in rows] == [0, 1, 2, 3]
    assert all(row[name] for row in rows for name in METRICS)
    assert all(float(row["recompute/freed_mib"]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("kind", "budget", "settings"),
    [
        (Module, "700KiB", {}),
        (Module, "700KiB", {"accumulate_grad_batches": 2}),
        (Alternating, "1200KiB", {}),
    ],
)
def test_the_minimum_of_a_refusal_holds_whole_steps(kind, budget, settings):
    with pytest.raises(BudgetError) as refusal:
        fit(kind, [SelectiveRecompute(memory_budget=budget)], **settings)
    minimum = refusal.value.minimum_bytes
    _, peak = measured(fit, kind, [SelectiveRecompute(memory_budget=minimum)], **settings)
    assert not refusal.value.lower_bound
    assert 0.85 * minimum < peak <= minimum


def test_checkpoints_move_between_runs_with_and_without_it(tmp_path):
    plain = fit(max_epochs=2)
    for first, second in [([SelectiveRecompute()], []), ([], [SelectiveRecompute()])]:
        trainer, path = pl.Trainer(callbacks=first, **QUIET), tmp_path / "one.ckpt"
        trainer.fit(Module())
        trainer.save_checkpoint(path)
        assert b"recomp_plugin" not in path.read_bytes()
        assert_same(fit(Module, second, path, max_epochs=2), plain)


def test_fit_twice():
    module, callback = Module(), SelectiveRecompute()
    trainer = pl.Trainer(callbacks=[callback], **QUIET)
    trainer.fit(module)
    assert_untouched(module)
    first = callback.plan
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    assert_untouched(module)
    assert callback.plan is not first and callback.metrics["recompute/freed_mib"] > 0

    plain, trainer = Module(), pl.Trainer(**QUIET)
    trainer.fit(plain)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(plain)
    assert_same(weights_of(module), weights_of(plain))


def test_two_callbacks_give_one_notice_and_leave_nothing():
    module = Module()
    trainer = pl.Trainer(callbacks=[SelectiveRecompute(), SelectiveRecompute("full")], **QUIET)
    with pytest.warns(UserWarning, match="already attached"):
        trainer.fit(module)
    assert_untouched(module)
    assert "training_step" not in vars(trainer.strategy)


def test_module_and_callback_copy_in_the_middle_of_a_batch():
    callback, copies = SelectiveRecompute(max_rho=8), []

    class Copier(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            pickled = pickle.dumps(module)
            assert b"recomp_plugin" not in pickled
            copies.extend([pickle.loads(pickled), copy.deepcopy(module)])
            assert pickle.loads(pickle.dumps(callback)).options == callback.options

    assert_same(fit(Module, [callback, Copier()], max_steps=2), fit(max_steps=2))
    assert len(copies) == 4
    for module in copies:
        assert_untouched(module)
        assert module.hparams.depth == 3
        module.net(batches(1)[0]).sum().backward()
        assert module.net.head.weight.grad is not None


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_inside_a_layer_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    module, callback = Module(), SelectiveRecompute()
    trainer = pl.Trainer(callbacks=[callback], **QUIET)
    hook = module.net.blocks[1].mlp.register_forward_hook(fail)
    with pytest.raises((error, SystemExit)):
        trainer.fit(module)
    assert_untouched(module)
    hook.remove()
    pl.Trainer(callbacks=[callback], **QUIET).fit(module)
    assert_same(weights_of(module), fit())


def test_the_tuner_searches_with_recomputation_under_attach(tmp_path):
    module, freed = Module(), {}
    trainer = pl.Trainer(default_root_dir=tmp_path, **QUIET)
    with attach(module) as handle:
        module.on_train_batch_end = lambda outputs, tokens, _: freed.update(
            {len(tokens): handle.metrics["recompute/freed_mib"]}
        )
        Tuner(trainer).scale_batch_size(module, steps_per_trial=2, max_trials=3)
    assert 0 < freed[min(freed)] < freed[max(freed)]
    assert_same(weights_of(module), weights_of(Module()))


def test_setup_is_printed_before_the_measured_plan(capsys):
    fit(Module, [SelectiveRecompute()], max_steps=2)
    output = capsys.readouterr().out
    parts = ["3 layers of Block", "Static state", "Device limit", "Engine:"]
    positions = [output.index(part) for part in parts]
    assert positions == sorted(positions)
    assert output.count("Static state") == output.count("Engine:") == 1
    assert "Provisional" not in output


@pytest.mark.parametrize(
    "options", [{"policy": "most"}, {"max_rho": -1}, {"memory_budget": "20"}, {"budget": "1GiB"}]
)
def test_a_bad_option_fails_at_once(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SelectiveRecompute(**options)


def test_layers_that_match_nothing_fail_before_training():
    trainer = pl.Trainer(callbacks=[SelectiveRecompute(layers="nowhere.*")], **QUIET)
    with pytest.raises(ConfigError, match="matches no module"):
        trainer.fit(Module())
    assert trainer.global_step == 0


def test_the_first_fsdp_is_refused_by_name():
    # The Trainer itself wants a GPU for this strategy, so the hook is called directly.
    class Host:
        strategy = FSDPStrategy()

    with pytest.raises(ConfigError, match=r"FSDPStrategy is not.*ModelParallelStrategy"):
        SelectiveRecompute().setup(Host(), Module(), "fit")
