"""TRL, bitsandbytes, LightningCLI, and the families whose kernels used to be kept."""

import inspect
import subprocess
import sys
from dataclasses import fields

import peft
import pytest
import torch
import transformers
from engines import attach
from hosts_loops import reset_accelerate
from marks import slow
from support import Counted, Measured, checkpointed, tokens

import recomp_plugin
from benchmarks.memory import allocator_peak

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
SIZES = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 2}


def llama(vocabulary=100, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=6, vocab_size=vocabulary, use_cache=False, **SIZES, **settings
    )
    return transformers.LlamaForCausalLM(config)


def as_lean_as_checkpointing(model, layers, loss):
    plain = Measured(model, loss)
    with checkpointed(layers):
        full = Measured(model, loss)
    with attach(model, policy="full"):
        for _ in range(2):
            step = Measured(model, loss)
            assert step.equals(plain) and step.peak <= 1.1 * full.peak


@pytest.mark.parametrize("kind", ["nf4", "int8", *slow("nested nf4")])
def test_quantised_lora(engine, kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path)
    settings = {"load_in_8bit": True}
    if "nf4" in kind:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        settings["bnb_4bit_use_double_quant"] = "nested" in kind
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="cpu", quantization_config=transformers.BitsAndBytesConfig(**settings)
    )
    layers, batch = model.model.layers, tokens(2, 128)
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, adapters).train()
    as_lean_as_checkpointing(model, layers, lambda: model(batch, labels=batch).loss)


def family(name):
    torch.manual_seed(0)
    batch = tokens(2, 128)
    if name == "bloom":
        model = transformers.BloomForCausalLM(
            transformers.BloomConfig(
                vocab_size=100, hidden_size=64, n_layer=6, n_head=2, use_cache=False
            )
        )
        return model, model.transformer.h, lambda: model(batch, labels=batch).loss
    if name == "fnet":
        config = transformers.FNetConfig(
            vocab_size=100, num_hidden_layers=6, hidden_size=64, intermediate_size=256
        )
        model = transformers.FNetForMaskedLM(config)
        return model, model.fnet.encoder.layer, lambda: model(batch, labels=batch).loss
    if name == "mamba2":
        sizes = {"num_heads": 4, "head_dim": 16, "hidden_size": 32, "state_size": 8, "n_groups": 1}
        config = transformers.Mamba2Config(
            vocab_size=100, num_hidden_layers=6, chunk_size=32, use_cache=False, **sizes
        )
        model = transformers.Mamba2ForCausalLM(config)
        return model, model.backbone.layers, lambda: model(batch, labels=batch).loss
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone,
        d_model=64,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        num_queries=20,
        encoder_layers=4,
        decoder_layers=3,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
    )
    model, images = transformers.DeformableDetrModel(config), torch.randn(2, 3, 128, 128)
    layers = [*model.encoder.layers, *model.decoder.layers]
    return model, layers, lambda: model(images).last_hidden_state.sin().mean()


@pytest.mark.parametrize("name", ["bloom", "fnet", "mamba2", "deformable_detr"])
def test_families(engine, name):
    model, layers, loss = family(name)
    as_lean_as_checkpointing(model.train(), layers, loss)


WORDS = [f"w{number}" for number in range(96)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {
        word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", "<s>", *WORDS])
    }
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def text(seed, length):
    return " ".join(WORDS[index] for index in tokens(1, length + seed, 96)[0, :length]) + " "


def with_trl(kind, folder, callbacks):
    """The weights; and each step's peak and matmuls. TRL's settings are its defaults."""
    import datasets
    import trl

    reset_accelerate()
    llama(pad_token_id=0, eos_token_id=1).save_pretrained(folder)
    rows = {
        "SFT": lambda n: {"text": text(n, 100)},
        "DPO": lambda n: {
            "prompt": text(n, 40),
            "chosen": text(n + 9, 30),
            "rejected": text(n + 19, 30),
        },
        "GRPO": lambda n: {"prompt": text(n, 90)},
    }[kind]
    settings, more = {}, {}
    if kind == "GRPO":
        settings = {"max_completion_length": 6}
        more = {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]}
    arguments = getattr(trl, f"{kind}Config")(
        str(folder),
        use_cpu=True,
        max_steps=3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    transformers.set_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(folder),
        args=arguments,
        train_dataset=datasets.Dataset.from_list([rows(n) for n in range(8)]),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
        callbacks=callbacks,
        **more,
    )
    steps, original = [], trainer.training_step

    def measured(*args, **kwargs):
        losses = []
        for parameter in trainer.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        backward, counted = trainer.accelerator.backward, Counted("mm")

        def counting(*args, **kwargs):
            with counted:
                backward(*args, **kwargs)

        trainer.accelerator.backward = counting
        peak = allocator_peak(lambda: losses.append(original(*args, **kwargs)))
        trainer.accelerator.backward = backward
        steps.append((peak, counted.count))
        return losses[0]

    trainer.training_step = measured
    if callbacks is None:
        trainer.args.gradient_checkpointing = False
        trainer.model.gradient_checkpointing_disable()
    trainer.train()
    reset_accelerate()
    return [parameter.detach() for parameter in trainer.model.parameters()], steps


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl(kind, tmp_path):
    pytest.importorskip("trl")
    callback = recomp_plugin.SelectiveRecomputeCallback
    own, steps = with_trl(kind, tmp_path, [])
    peak, products = max(peak for peak, _ in steps), steps[-1][1]
    least = with_trl(kind, tmp_path, None)[1][-1][1]
    weights, steps = with_trl(kind, tmp_path, [callback()])
    assert all(map(torch.equal, weights, own))
    assert steps[-1][1] - least < (products - least) / 2
    weights, steps = with_trl(kind, tmp_path, [callback(activation_budget=int(1.1 * peak))])
    assert all(map(torch.equal, weights, own))
    assert max(peak for peak, _ in steps) <= 1.1 * peak


@pytest.mark.parametrize("name", ["attach", "SelectiveRecompute", "SelectiveRecomputeCallback"])
def test_every_option_is_spelt_out(name):
    parameters = inspect.signature(getattr(recomp_plugin, name)).parameters
    for field in fields(recomp_plugin.Options):
        assert parameters[field.name].default == field.default


def test_lightnings_command_line_takes_the_options():
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    options = {"memory_budget": "20GiB", "layers": ["a.*"], "exact": False, "replayable": "mine"}
    callback = {"class_path": "recomp_plugin.SelectiveRecompute", "init_args": options}
    cli = LightningCLI(BoringModel, args={"trainer": {"callbacks": [callback]}}, run=False)
    assert cli.trainer.callbacks[0].options == recomp_plugin.Options(**options)


@pytest.mark.slow
def test_no_optional_library_is_imported():
    program = """
import sys, torch, recomp_plugin
model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(8, 1, 8) for _ in range(2)))
recomp_plugin.attach(model)
model(torch.ones(2, 2, 8)).sum().backward()
names = "bitsandbytes deepspeed diffusers flash_attn liger_kernel peft torchao transformers trl"
sys.exit(" ".join(set(names.split()) & set(sys.modules)) or 0)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
