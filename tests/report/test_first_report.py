"""The first report and refusals, against measured runs; and ``memory_budget="auto"``."""

import re

import pytest
import torch
from support import GPT, MIB, Measured, checkpointed, count_in_step, tokens

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, ConfigError, Options, attach, plan_model


def figure(text, words):
    return float(re.search(rf"([\d.]+) MiB {words}", text)[1]) * MIB


@pytest.mark.parametrize(
    "settings", [{}, {"fused": True, "dropout": 0.0, "vocabulary": 2000}], ids=str
)
def test_three_lines_give_measured_peaks_and_the_cost(settings, capsys):
    model, batch = GPT(**settings), tokens()

    def loss():
        return model(batch, batch)

    plain = Measured(model, loss).peak
    with checkpointed(model.blocks):
        least = [Measured(model, loss).peak for _ in range(2)][-1]
    with attach(model) as handle:
        capsys.readouterr()
        peak = [Measured(model, loss).peak for _ in range(2)][-1]
    now, otherwise, cost, table, *rest = capsys.readouterr().out.splitlines()
    assert figure(now, "of activations") == pytest.approx(peak, rel=0.05)
    assert figure(otherwise, "in plain training") == pytest.approx(plain, rel=0.05)
    assert figure(otherwise, "with checkpointing") == pytest.approx(least, rel=0.05)
    given = handle.plan.to_dict()["checkpointing_activation_peak_bytes"]
    assert given == pytest.approx(least, rel=0.05)
    own, checkpointing = map(int, re.findall(r"(\d+)%", cost))
    assert own < checkpointing < 50 and "freed" in table
    assert not re.search("span|anchor|leanest|pinned|ρ", "\n".join([now, otherwise, table, *rest]))
    assert sum('memory_budget="auto"' in line for line in rest) == 1


def test_the_peak_in_all_is_the_allocators(capsys):
    def train(**options):
        model, batch = GPT(width=128), tokens()
        optimizer = torch.optim.AdamW(model.parameters())
        with attach(model, optimizer=optimizer, **options):
            for _ in range(3):
                model(batch, batch).backward()
                optimizer.step()
                optimizer.zero_grad()

    plain, peak = allocator_peak(lambda: train(policy="none")), allocator_peak(train)
    now, before, _ = re.findall(r"([\d.]+) MiB in all", capsys.readouterr().out)[-3:]
    assert [float(now) * MIB, float(before) * MIB] == pytest.approx([peak, plain], rel=0.05)


def test_auto_replays_nothing_with_room_to_spare(capsys):
    model, batch = GPT(), tokens()

    def loss():
        return model(batch, batch)

    plain, operators = Measured(model, loss), count_in_step(loss, "")
    with attach(model, memory_budget="auto") as handle:
        assert all(Measured(model, loss).equals(plain) for _ in range(2))
        assert count_in_step(loss, "") == operators
        assert handle.metrics["recompute/overhead_flops_pct"] == 0
    assert "would recompute" not in capsys.readouterr().out
    assert plan_model(model, batch, batch, memory_budget="auto").to_dict()["replayed_flops"] == 0


def test_only_memory_budget_takes_auto():
    assert Options(memory_budget=" Auto") == Options(memory_budget="auto")
    with pytest.raises(ConfigError, match=r"activation_budget='auto'.*memory_budget='auto' takes"):
        Options(activation_budget="auto")


def refusal(examples, model=None, **options):
    model, batch = model or GPT(), tokens(examples)
    with pytest.raises(BudgetError) as raised, attach(model, **options):
        model(batch, batch).backward()
    return str(raised.value)


def test_the_batch_that_a_refusal_names_fits():
    smaller = int(re.search(r"(\d+) in place of 8", refusal(8, activation_budget="4MiB"))[1])
    model, batch = GPT(), tokens(smaller)
    with attach(model, activation_budget="4MiB"):
        assert 2 * MIB < Measured(model, lambda: model(batch, batch)).peak <= 4 * MIB


def test_a_refusal_leaves_out_what_cannot_help():
    message = refusal(1, activation_budget="500KiB")
    assert "batch" not in message and "of this length" in message
    frozen = GPT(width=128).requires_grad_(False)
    frozen.head.requires_grad_(True)
    message = refusal(8, frozen, memory_budget="1MiB")
    assert "lower precision" in message and not re.search("LoRA|less state|batch", message)
