"""The example scripts, on a tiny local model, and on distilgpt2 itself when slow tests run."""

import csv
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState, GradientState
from marks import slow
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture(params=["tiny", *slow("distilgpt2")])
def run(request, tmp_path, monkeypatch):
    arguments = ["--steps", "3", "--seq-len", "64"]
    if request.param == "tiny":
        words = {word: index for index, word in enumerate(["?", "the", "a", "is", "of", "."])}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=".").save_pretrained(
            tmp_path / "model"
        )
        config = GPT2Config(
            vocab_size=6, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
        arguments += ["--model", "model"]

    def run(script, own=()):
        monkeypatch.setattr(sys, "argv", [script, *(own or arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield run
    # Both hosts keep state for the whole process, which would leak into other tests.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


def test_lightning_example(run, tmp_path):
    run("finetune_lightning.py")
    (metrics,) = tmp_path.glob("lightning_logs/*/metrics.csv")
    rows = list(csv.DictReader(metrics.read_text().splitlines()))
    assert len(rows) == 3
    assert 0 < float(rows[-1]["train/loss"]) < 10
    assert float(rows[-1]["recompute/freed_mib"]) > 0


def test_accelerate_example(run, capsys):
    run("finetune_accelerate.py")
    steps = re.findall(r"step \d: loss ([\d.]+), freed ([\d.]+) MiB", capsys.readouterr().out)
    assert len(steps) == 3
    loss, freed = map(float, steps[-1])
    assert 0 < loss < 10
    assert freed > 0


@pytest.mark.slow
def test_trl_example(run, capsys):
    pytest.importorskip("trl")
    pytest.importorskip("bitsandbytes")
    run("finetune_trl_qlora.py")
    freed = re.findall(r"recompute/freed_mib': '?([\d.e+-]+)", capsys.readouterr().out)
    assert len(freed) == 3 and float(freed[-1]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("run", ["tiny"], indirect=True)
def test_diffusers_example(run, capsys):
    pytest.importorskip("diffusers")
    run("train_diffusers.py", ["--steps", "2", "--side", "16"])
    assert float(re.findall(r"freed ([\d.]+) MiB", capsys.readouterr().out)[-1]) > 0
