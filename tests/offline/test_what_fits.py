"""What fits on a GPU, answered without one: against an H100's peaks, and real runs on the CPU."""

import json

import peft
import pytest
import torch
import transformers
from pytest import approx
from support import GPT, Measured, tokens
from test_cli_plan import GPT2, LLAMA, plan  # noqa: F401 (a fixture)
from torch import nn

from recomp_plugin import ConfigError, attach, plan_model
from recomp_plugin._torch.operators import find, has_kernel
from recomp_plugin.cli import main
from recomp_plugin.tracing.as_cuda import IN_SINGLE

GIB = 2**30
_LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
LLAMA_1B = _LLAMA | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
LLAMA_8B = _LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336}
QWEN = {
    "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936,
    "tie_word_embeddings": True,
}  # fmt: skip
MEDIUM = {"model_type": "gpt2", "n_layer": 24, "n_embd": 1024, "n_head": 16}
# `max_memory_allocated` beyond weights and gradients, in GiB: plain, and under torch's checkpoint.
# From an H100 80GB with torch 2.11.
H100 = [
    pytest.param(LLAMA_1B, "--seq 4096 --batch 2", 25.13, 12.37, id="llama-1b"),
    pytest.param(QWEN, "--seq 1024 --batch 4 --mixed", 16.87, 7.72, id="qwen-0.6b"),
    pytest.param(
        MEDIUM, "--seq 1024 --batch 8 --mixed --attention eager", 42.44, 5.53, id="gpt2-medium"
    ),
    pytest.param(LLAMA_8B, "--seq 4096", 30.51, 7.00, id="llama-8b"),
    pytest.param(LLAMA_8B, "--seq 4096 --lora 16", 32.49, 0.21 * 32.49, id="lora"),
]


@pytest.fixture
def ask(plan):  # noqa: F811
    def run(config, flags):
        status, output, errors = plan(config, *flags.split())
        assert status == 0, errors
        return json.loads(output) if "--json" in flags else output

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("config", "flags", "plain", "checkpointed"), H100)
def test_an_h100s_peaks(ask, config, flags, plain, checkpointed):
    result = ask(config, f"{flags} --dtype bf16 --device cuda --policy full --json")
    assert 0.97 <= result["plain_activation_peak_bytes"] / GIB / plain <= 1.07
    assert 0.97 <= result["activation_peak_bytes"] / GIB / checkpointed <= 1.07


def test_the_list_of_casts_is_torchs():
    for name in IN_SINGLE.split():
        overloads = getattr(torch.ops.aten, name).overloads()
        funcs = [find(f"aten::{name}", overload) for overload in overloads]
        registered = set(torch._C._dispatch_get_all_op_names())
        assert any(f.name() in registered and has_kernel(f, "AutocastCUDA") for f in funcs), name


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_attention_with_dropout_is_fused_on_cuda(autocast):
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True) for _ in range(2))
    )

    def peak(length, device):
        x = torch.empty(2, length, 64, device="meta")
        options = {"policy": "none", "autocast": autocast, "device": device}
        return plan_model(model, x, **options).activation_peak_bytes

    assert peak(2048, "cuda") == approx(2 * peak(1024, "cuda"), rel=0.05)
    assert peak(2048, "cpu") > 10 * peak(2048, "cuda")


def test_a_forward_that_names_its_device():
    class Named(GPT):
        def forward(self, batch):
            ones = torch.ones(1, device="cuda:0", dtype=torch.long)
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(batch.cuda() * ones.to("cuda").to(0), batch)

    batch = tokens()
    named = plan_model(Named(), batch, device="cuda")
    usual = plan_model(GPT(), batch, batch, device="cuda", autocast=torch.bfloat16)
    assert named.activation_peak_bytes == approx(usual.activation_peak_bytes, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["full", "none"])
@pytest.mark.parametrize("kind", ["lora", "lora in bf16", "nf4", "int8"])
def test_adapters_against_real_runs(ask, tmp_path, kind, policy):
    config = LLAMA | {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 384}
    dtype = torch.bfloat16 if "bf16" in kind else torch.float32
    flags = f"--seq 256 --batch 2 --lora 8 --dtype {str(dtype)[6:]} --policy {policy} --json"
    result = ask(config, flags + f" --quantize {kind}" * ("lora" not in kind))
    settings = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    if "lora" not in kind:
        pytest.importorskip("bitsandbytes")
        model.save_pretrained(tmp_path / "saved")
        bits = (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
            if kind == "nf4"
            else {"load_in_8bit": True}
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved",
            device_map="cpu",
            quantization_config=transformers.BitsAndBytesConfig(**bits),
        )
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    batch = tokens(2, 256)

    def loss():
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            return model(batch, labels=batch).loss

    with attach(model, policy=policy):
        peak = [Measured(model, loss).peak for _ in range(2)][-1]
    assert result["activation_peak_bytes"] == approx(peak, rel=0.05)
    stored = sum(
        tensor.nbytes for tensor in model.state_dict().values() if hasattr(tensor, "nbytes")
    )
    assert result["static_bytes"]["weights"] == approx(stored, rel=0.05)
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert result["static_bytes"]["gradients"] == trained


def test_8_bit_adams_state(ask):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    config = LLAMA | {"hidden_size": 256, "intermediate_size": 512}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    model(tokens(1, 4)).logits.sum().backward()
    optimizer.step()
    tensors = {
        t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
    }
    result = ask(config, "--seq 8 --optimizer adamw_8bit --json")
    assert result["static_bytes"]["optimizer"] == approx(sum(t.nbytes for t in tensors), rel=0.02)


def test_shards_divide_static_state_and_add_buffers(ask):
    one, four = (ask(LLAMA, f"--seq 8 --shards {n} --json")["static_bytes"] for n in (1, 4))
    assert four.pop("communication buffers") > 0
    assert four == {name: approx(size / 4, abs=1) for name, size in one.items()}


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--attention eager", "--policy none", "--offload --no-exact"])
def test_the_longest_sequence_fits_and_a_longer_one_does_not(ask, flags):
    config = LLAMA | {"num_hidden_layers": 4, "vocab_size": 4000}
    flags += " --activation-budget 64MiB --device cuda --json"
    result = ask(config, f"--seq 512 {flags}")
    longest = result["largest_sequence"][result["policy"]]
    assert list(result["largest_sequence"]) == list(result["largest_batch"]) and longest > 512
    assert ask(config, f"--seq {int(0.98 * longest)} {flags}")["fits"]
    assert not ask(config, f"--seq {int(1.05 * longest)} {flags}")["fits"]


@pytest.mark.slow
def test_the_longest_sequence_past_a_sliding_window(ask):
    config = LLAMA | {"model_type": "mistral", "sliding_window": 512}
    flags = "--device cuda --dtype bf16 --memory 1GiB --json"
    longest = ask(config, f"--seq 256 {flags}")["largest_sequence"]["selective"]
    fits = [ask(config, f"--seq {int(share * longest)} {flags}")["fits"] for share in (0.98, 1.1)]
    assert fits == [True, False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_is_left_out(reentrant):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, use_cache=False))
    plain = plan_model(model.train(), tokens()).to_dict()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    function = model.model.layers[0]._gradient_checkpointing_func
    assert plan_model(model, tokens()).to_dict()["replayed_flops"] == plain["replayed_flops"] > 0
    assert model.model.layers[0]._gradient_checkpointing_func is function


@pytest.mark.slow
def test_remedies_keep_the_policy(ask):
    flags = "--seq 512 --batch 4 --policy none --memory 18MiB --json"
    remedies = [each for each in ask(LLAMA, flags)["remedies"] if each.startswith("--")]
    assert remedies and all(ask(LLAMA, f"{flags} {remedy}")["fits"] for remedy in remedies)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"model_type": "t5", "num_layers": 2, "decoder_start_token_id": 0}, "--quantize nf4"),
        ({"model_type": "mamba2", "num_hidden_layers": 2}, ""),
    ],
)
def test_adapters_on_models_that_read_their_linear_layers(ask, config, flags):
    static = ask(config, f"--seq 16 --lora 8 {flags} --json")["static_bytes"]
    assert 0 < static["gradients"] < static["weights"] / 10


def test_learnt_positions_bound_the_sequence(ask):
    assert set(ask(GPT2, "--seq 64 --memory 8GiB --json")["largest_sequence"].values()) == {1024}


@pytest.mark.slow
def test_each_remedy_fits(ask):
    config = LLAMA | {
        "num_hidden_layers": 4,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "vocab_size": 16_000,
    }
    flags = "--seq 2048 --batch 2 --memory 815MiB --json"
    remedies = ask(config, flags)["remedies"]
    assert {remedy.split()[0] for remedy in remedies} >= {
        "a",
        "--no-exact",
        "--optimizer",
        "--lora",
    }
    for remedy in remedies:
        remedy = remedy.replace("a batch of", "--batch").replace(" with", "")
        remedy = f"--seq {remedy.split()[0]}" if "tokens" in remedy else remedy
        assert ask(config, f"{flags} {remedy}")["fits"], remedy


def test_the_report_is_one_screen_with_the_verdict_first(ask, capsys):
    flags = "--seq 256 --lora 4 --quantize nf4 --dtype bf16 --device cuda --memory 1GiB"
    text = ask(LLAMA, flags)
    assert text.startswith("It fits") and len(text.splitlines()) <= 36 and "q_proj" not in text
    words = " ".join(text.split())
    assert "16 bytes per trained parameter" in words and "left for the CUDA context" in words
    assert "mlp.down_proj" in ask(LLAMA, f"{flags} --spans")
    main(["estimate", "--layers", "2", "--hidden", "64", "--heads", "2", "--seq", "8"])
    assert "Assumed: 16 bytes per parameter" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "tpu"}, "cpu, cuda"),
        ({"lora": 0.5}, "whole number"),
        ({"shards": 0}, "shards=0"),
        ({"kwargs": 3}, "by name"),
        ({"autocast": "bf16"}, "torch.bfloat16"),
    ],
)
def test_bad_input_in_python(given, message):
    with pytest.raises(ConfigError, match=message):
        plan_model(GPT(), tokens(), **given)


def test_adapters_leave_the_model_as_it_is():
    model, batch = GPT(), tokens()
    before = dict(model.named_parameters())
    assert plan_model(model, batch, batch, lora=2, quantize="int8").to_dict()["freed_bytes"] > 0
    assert dict(model.named_parameters()).keys() == before.keys()
    assert all(parameter.requires_grad and not parameter.is_meta for parameter in before.values())
