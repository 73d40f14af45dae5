"""The files under conf/, the checks on them, and the model and data that they describe."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from recomp_plugin import ConfigError, Options
from recomp_plugin.demo.data import TextWindows
from recomp_plugin.demo.model import GPT
from recomp_plugin.demo.settings import check_settings
from recomp_plugin.policies import POLICIES

CONF = Path(__file__).resolve().parents[2] / "conf"
TINY = ("model.layers=2", "model.hidden=16", "model.heads=2", "model.seq_len=24")


def composed(*overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", ["output_dir=unused", *overrides])


def settings(*overrides):
    return check_settings(composed(*overrides))


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_gives_every_option_at_its_default(policy):
    keys = OmegaConf.to_container(composed(f"recompute={policy}").recompute)
    assert keys.pop("_target_") == "recomp_plugin.SelectiveRecompute"
    assert keys == asdict(Options(policy=policy))
    assert settings(f"recompute={policy}", "recompute.max_rho=8").recompute.max_rho == 8


def test_the_policies_are_the_only_choices_that_help_lists():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        assert sorted(loader.list_groups("")) == ["data", "hydra", "model", "recompute", "trainer"]
        assert loader.list_groups("recompute") == []
        assert loader.get_group_options("recompute") == sorted(POLICIES)


@pytest.mark.parametrize(
    ("typed", "expected"), [("2GiB", 2 * 2**30), ("20 gb", 20e9), ("2e10", 2e10), ("80%", 800)]
)
def test_budgets_survive_hydras_grammar(typed, expected):
    options = settings(f"recompute.memory_budget={typed}").recompute
    assert options.size("memory_budget").resolve(1000) == expected


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("example_12_layers", (12, 768, 12, 2048, 1)),
        ("example_24_layers", (24, 1024, 16, 1024, 8)),
    ],
)
def test_worked_examples(name, shape):
    found = settings(f"model={name}")
    model = found.model
    assert (model.layers, model.hidden, model.heads, model.seq_len, found.data.batch_size) == shape
    assert found.trainer["precision"] == "bf16-mixed"
    assert settings(f"model={name}", "data.batch_size=3").data.batch_size == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recompute.policy=fast", "policy='fast' is unknown.*selective, attention"),
        ("recompute.max_rho=-1", "max_rho=-1 .*non-negative"),
        ("recompute.memory_budget=20", "memory_budget=20 is ambiguous"),
        ("+recompute.budget=2GiB", "Unknown option 'budget'.*memory_budget"),
        ("model.heads=3", "model.heads=3 does not divide model.hidden=128"),
        ("model.layers=0", "model.layers=0 .*from 1 up"),
        ("model.seq_len=1.5", "model.seq_len=1.5 .*whole number"),
        ("model.attention=flash", "model.attention='flash' .*unfused, fused"),
        ("model.dropout=1", "model.dropout=1 .*probability"),
        ("+model.width=3", "Unknown option 'model.width'.*hidden"),
        ("~model.heads", "model.heads is missing"),
        ("data.batch_size=true", "data.batch_size=True"),
        ("data.path=${nowhere}", "data.path: .*nowhere"),
        ("optimizer.lr=fast", "optimizer.lr='fast' .*above 0"),
        ("optimizer=adam", "optimizer='adam' .*optimizer.KEY=VALUE"),
        ("seed=-1", "seed=-1 .*from 0"),
        ("trainer.max_steps=-1", "trainer.max_steps=-1 .*from 1 up"),
        ("trainer.log_every_n_steps=0", "trainer.log_every_n_steps=0"),
    ],
)
def test_a_bad_option_is_named_in_one_line(override, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        settings(override)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("attention", "square"), [("unfused", True), ("fused", False)])
def test_the_attention_switch_decides_whether_square_tensors_are_saved(attention, square):
    model = GPT(settings(*TINY, f"model.attention={attention}").model)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        model(torch.zeros(1, 24, dtype=torch.long))
    assert any(shape[-2:] == (24, 24) for shape in saved) == square


def test_both_attentions_compute_the_same_causal_function():
    unfused = GPT(settings(*TINY).model).eval()
    fused = GPT(settings(*TINY, "model.attention=fused").model).eval()
    fused.load_state_dict(unfused.state_dict())
    tokens = torch.arange(48).view(2, 24)
    torch.testing.assert_close(fused(tokens), unfused(tokens))
    torch.testing.assert_close(unfused(tokens[:, :10]), unfused(tokens)[:, :10])


def test_windows_predict_the_next_byte_and_follow_the_seed():
    def starts(seed):
        return [int(tokens[0]) for tokens, _ in TextWindows(bytes(range(200)), 8, 20, seed)]

    tokens, targets = TextWindows(bytes(range(9)), seq_len=8, count=1, seed=0)[0]
    assert (tokens.tolist(), targets.tolist()) == (list(range(8)), list(range(1, 9)))
    assert starts(0) == starts(0) != starts(1)
