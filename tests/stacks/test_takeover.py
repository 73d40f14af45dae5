"""A model's own checkpointing is taken over, and whatever it fitted still fits."""

import copy
import warnings

import pytest
import torch
import transformers
from engines import attach
from support import GPT, Measured, count_in_step, tokens
from test_kernels import PURE, setup
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


def llama(reentrant=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=6, vocab_size=100, **sizes)
    model, batch = transformers.LlamaForCausalLM(config).train(), tokens(2, 128)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, lambda: model(batch, labels=batch).loss


def wrapped():
    model, batch = GPT(layers=6), tokens()
    model.blocks = torch.nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    return model, lambda: model(batch, batch)


def diffusion(kind):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    x, step = torch.randn(2, 4, 32, 32), torch.tensor([3, 5])
    if kind == "dit":
        model = diffusers.DiTTransformer2DModel(2, 16, num_layers=6, sample_size=32)
        given = {"class_labels": step}
    else:
        model = diffusers.UNet2DConditionModel(
            block_out_channels=(16, 32),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            norm_num_groups=4,
        )
        given = {"encoder_hidden_states": torch.randn(2, 8, 16)}
    model.train().enable_gradient_checkpointing()
    return model, lambda: model(x, step, **given).sample.square().mean()


MODELS = {
    "transformers": llama,
    "reentrant": lambda: llama(reentrant=True),
    "wrapper": wrapped,
    "dit": lambda: diffusion("dit"),
    "unet": lambda: diffusion("unet"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_taken_over_and_put_back(engine, name, capsys):
    model, loss = MODELS[name]()
    own, products = Measured(model, loss), count_in_step(loss, "mm", "convolution")
    with attach(model, activation_budget=20 * own.peak):
        assert all(Measured(model, loss).equals(own) for _ in range(2))
        assert count_in_step(loss, "mm", "convolution") < 0.85 * products
    assert capsys.readouterr().out.count("takes over the model's own checkpointing") == 1
    with attach(model, activation_budget=int(1.1 * own.peak)):
        for _ in range(2):
            step = Measured(model, loss)
            assert step.equals(own) and step.peak <= 1.1 * own.peak
    assert count_in_step(loss, "mm", "convolution") == products


def test_switching_it_on_again_or_copying_the_model_changes_nothing():
    model, loss = llama()
    products = count_in_step(loss, "mm")
    with attach(model, activation_budget="1GB"):
        loss().backward()
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable()
        assert count_in_step(loss, "mm") < 0.85 * products
        twin, batch = copy.deepcopy(model), tokens(2, 128)
    assert count_in_step(lambda: twin(batch, labels=batch).loss, "mm") == products
    assert count_in_step(loss, "mm") == products


@pytest.mark.parametrize("share", [1.1, 3])
def test_a_layer_with_an_unknown_kernel_can_stay_checkpointed(engine, share):
    model, loss = setup(PURE["class"][0])
    for index, block in enumerate(model):
        model[index] = checkpoint_wrapper(block)
    own = Measured(model, loss)
    with (
        warnings.catch_warnings(),
        attach(model, activation_budget=int(share * own.peak)) as handle,
    ):
        warnings.filterwarnings("ignore", "What these kernels")
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(own) and step.peak <= share * own.peak
    spans = [s for s in handle.plan.to_dict()["spans"] if "own checkpointing" in s["reason"]]
    assert 0 < sum(len(span["layers"]) for span in spans) < (13 if share < 2 else 11)


def test_layers_in_a_checkpointed_stage_can_stay_checkpointed(engine):
    model, loss = setup(PURE["class"][0])
    blocks = list(model)
    del model[:]
    for stage in (blocks[:2], blocks[2:5], blocks[5:]):
        model.append(checkpoint_wrapper(torch.nn.Sequential(*stage)))
    own = Measured(model, loss)
    with warnings.catch_warnings(), attach(model, activation_budget=own.peak):
        warnings.filterwarnings("ignore", "What these kernels")
        for _ in range(2):
            step = Measured(model, loss)
            assert step.equals(own) and step.peak <= own.peak


def test_a_layer_with_state_runs_once(engine):
    def gradients(is_wrapped):
        torch.manual_seed(0)
        normed = torch.nn.utils.parametrizations.spectral_norm
        blocks = [
            torch.nn.Sequential(normed(torch.nn.Linear(8, 8)), torch.nn.Tanh()) for _ in "abc"
        ]
        model = torch.nn.Sequential(*(map(checkpoint_wrapper, blocks) if is_wrapped else blocks))
        with attach(model, policy="full" if is_wrapped else "none"):
            for _ in range(2):
                model(torch.randn(64, 8)).sum().backward()
        return [*(p.grad for p in model.parameters()), *model.buffers()]

    assert all(map(torch.equal, gradients(True), gradients(False)))


def test_backward_can_come_after_remove():
    model, loss = llama()
    own = Measured(model, loss)

    def removed():
        with attach(model):
            return loss()

    assert Measured(model, removed).equals(own)


class WithKeywords(transformers.PreTrainedModel):
    supports_gradient_checkpointing = True

    def __init__(self, call):
        super().__init__(transformers.PretrainedConfig())
        self.blocks, self.call, self.gradient_checkpointing = GPT().blocks, call, False

    def forward(self, x):
        for block in self.blocks:
            x = self.call(self._gradient_checkpointing_func, block, x)
        return x.square().mean()


def lower_precision():
    return torch.autocast("cpu"), torch.autocast("cpu")


def selective():
    return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


OWN = {"use_reentrant": False, "preserve_rng_state": True, "determinism_check": "none"}
CALLS = {
    "options": lambda run, block, x: run(block, x, **OWN, debug=False, early_stop=False),
    "by keyword": lambda run, block, x: run(function=block, x=x),
    "selective": lambda run, block, x: run(block, x, context_fn=selective),
    "a context that counts": lambda run, block, x: run(block, x, context_fn=lower_precision),
}


@pytest.mark.parametrize("name", CALLS)
def test_all_that_checkpoint_takes_is_accepted(engine, name):
    model, x = WithKeywords(CALLS[name]), torch.randn(2, 32, 64)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plain = Measured(model, lambda: model(x))
    with attach(model, max_rho=4):
        assert all(Measured(model, lambda: model(x)).equals(plain) for _ in range(3))
        assert count_in_step(lambda: model(x), "addmm") == 4 * len(model.blocks)
