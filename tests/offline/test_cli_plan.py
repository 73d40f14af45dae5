"""`recomp plan`, from a config on disk to its text, JSON and plot."""

import json

import pytest
import torch
import transformers
from pytest import approx

from benchmarks.memory import allocator_peak
from recomp_plugin import attach
from recomp_plugin.cli import main
from recomp_plugin.policies import POLICIES

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 128,
}
LLAMA = SMALL | {"model_type": "llama", "num_key_value_heads": 2}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 128}


@pytest.fixture
def plan(tmp_path, capsys):
    """Run the command on a folder with `config`; return its status, output and errors."""

    def run(config, *arguments, source=tmp_path):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        capsys.readouterr()
        status = main(["plan", str(source), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("config", "dtype", "policy"),
    [(LLAMA, "float32", "selective"), (LLAMA, "bfloat16", "none"), (GPT2, "float32", "attention")],
)
def test_it_predicts_the_allocators_peak(plan, tmp_path, config, dtype, policy):
    shape = "--seq", 192, "--batch", 2, "--dtype", dtype
    _, output, _ = plan(config, *shape, "--policy", policy, "--json")
    settings = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype))
    tokens = torch.randint(128, (2, 192))

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()

    with attach(model.train(), policy=policy):
        step()
        measured = allocator_peak(step)
    assert json.loads(output)["activation_peak_bytes"] == approx(measured, rel=0.05)


def test_the_report_and_the_plot(plan, tmp_path):
    picture = tmp_path / "plan.svg"
    arguments = "--seq", 256, "--batch", 2, "--memory", "16MiB", "--plot", picture
    status, output, _ = plan(GPT2, *arguments, source=tmp_path / "config.json")
    assert status == 0 and max(map(len, output.splitlines())) <= 80
    assert "attention scores" in output and "It fits" in " ".join(output.split())
    table = output.partition("largest batch that fits")[2].splitlines()[3:8]
    assert [row.split()[0] for row in table] == list(POLICIES)
    assert "attention tier" in picture.read_text() and "budget" in picture.read_text()


@pytest.mark.slow
def test_the_largest_batch_is_the_last_that_fits(plan):
    def result(batch):
        arguments = "--seq", 64, "--batch", batch, "--memory", "8MiB", "--policy", "none", "--json"
        return json.loads(plan(LLAMA, *arguments)[1])

    largest = result(1)["largest_batch"]["none"]
    assert largest > 4 and result(largest)["fits"] and not result(largest + 1)["fits"]


def test_static_state_beyond_the_budget_is_an_answer_and_no_error(plan):
    huge = LLAMA | {"hidden_size": 32768, "intermediate_size": 131072, "num_attention_heads": 256}
    status, output, _ = plan(huge, "--memory", "80GiB")
    assert status == 0 and "Recomputation cannot help" in " ".join(output.split())


@pytest.mark.parametrize(
    "config",
    [
        SMALL | {"model_type": "mixtral", "num_key_value_heads": 2},
        SMALL | {"model_type": "bert"},
        SMALL | {"model_type": "vit", "image_size": 64},
        {"model_type": "t5", "num_layers": 2, "d_model": 64, "d_ff": 64, "vocab_size": 128},
        SMALL | {"model_type": "wav2vec2", "conv_dim": [16] * 7, "layerdrop": 0.0},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_families(plan, config):
    status, output, errors = plan(config, "--policy", "full", "--json")
    assert status == 0, errors
    result = json.loads(output)
    assert len(result["layers"]) >= 2 and result["freed_bytes"] > 0


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("{", [], "not valid JSON"),
        ("[]", [], "no model_type"),
        ({"model_type": "nonesuch"}, [], "unknown to transformers"),
        ({"model_type": "nonesuch"}, [], "pip install --upgrade transformers"),
        (LLAMA, ["--quantize", "nf4"], "--lora"),
        (LLAMA, ["--lora", 0], "--lora"),
        (LLAMA, ["--device", "tpu"], "cuda"),
        (LLAMA | {"num_hidden_layers": 0}, [], "num_hidden_layers=0"),
        (LLAMA | {"hidden_size": "wide"}, [], "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**6}, [], "1000 at most"),
        (LLAMA | {"max_position_embeddings": -5}, [], "-5"),
        (LLAMA | {"text_config": 3}, [], "is broken"),
        (LLAMA | {"architectures": 3}, [], "is broken"),
        (LLAMA | {"num_labels": 10**8}, [], "100000 at most"),
        (GPT2 | {"n_embd": 10**30}, [], "at most"),
        pytest.param("[" * 100_000, [], "not valid JSON", id="deep"),
        (GPT2 | {"n_head": 5}, [], "divisible"),
        (GPT2, ["--seq", 2000], "1024 positions"),
        (LLAMA, ["--seq", 0], "--seq"),
        (LLAMA, ["--dtype", "int8"], "not a training dtype"),
        (LLAMA, ["--mixed"], "--dtype bf16"),
        (LLAMA, ["--policy", "most"], "selective"),
        (LLAMA, ["--memory", "80%"], "not a size"),
        (LLAMA, ["--layers", "Nothing"], "matches no module"),
        (LLAMA, ["--seq", 8, "--plot", "plan.txt"], ".png"),
    ],
)
def test_bad_input_gets_one_line(plan, config, arguments, message):
    status, output, errors = plan(config, *arguments)
    assert status == 2 and not output and len(errors.splitlines()) == 1 and message in errors


def test_a_missing_folder_is_not_looked_up_on_the_hub(plan, tmp_path):
    status, _, errors = plan(LLAMA, source=tmp_path / "missing")
    assert status == 2 and "does not exist" in errors


@pytest.mark.slow
def test_a_hub_name(plan):
    status, output, _ = plan(LLAMA, "--json", source="distilbert/distilgpt2")
    assert status == 0 and len(json.loads(output)["layers"]) == 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(plan, tmp_path, encoding):
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert plan(LLAMA, "--seq", 32, source=saved) == plan(LLAMA, "--seq", 32)
