"""CUDA's arithmetic, on a CPU that is counted as a card is. The figures are an H100's."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engines import attach
from support import GPT, MIB, Measured, tokens

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning, devices
from recomp_plugin.budget.headroom import Headroom
from recomp_plugin.devices import Memory, Reading, counter, cuda
from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.counter import open_counter
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.cuda import Cuda
from recomp_plugin.engines.build import COUNTER
from recomp_plugin.parallel.notices import Notices

GIB = 2**30
pytestmark = pytest.mark.usefixtures("engine")


class Card(Cpu):
    """It holds the tensors that have been made since ``plug_in``."""

    margin, prediction_margin, granule = Cuda.margin, Cuda.prediction_margin, Cuda.granule
    fragments, defragment = Cuda.fragments, Cuda.defragment
    capacity, retries, failures = 16 * GIB, 0, 0

    def plug_in(self):
        self.counter = open_counter(self, COUNTER.if_any())

    def read(self):
        return Reading(retries=self.retries, failures=self.failures)

    def marks_trials(self):
        return torch.backends.cudnn.benchmark

    def memory(self):
        return Memory(self.capacity, self.capacity - self.counter.read()[0])


@pytest.fixture
def settings(monkeypatch):
    """What the allocator has been told, the user's own settings first."""
    told = []
    monkeypatch.setattr(cuda, "allocator_settings", lambda: ",".join(told))
    monkeypatch.setattr(cuda, "set_allocator_settings", told.append)
    monkeypatch.setattr(Cuda, "_was_defragmented", False)
    return told


@pytest.fixture
def card(monkeypatch, settings):
    monkeypatch.setitem(devices.DEVICES, "cpu", Card)
    devices.device_for.cache_clear()
    card = devices.device_for(torch.device("cpu"))
    card.plug_in()
    yield card
    card.counter.close()
    devices.device_for.cache_clear()


def on_card():
    """A model whose plain step takes 66 MiB, and that can give them up a little at a time."""
    return GPT(8, 128, fused=True, dropout=0.0), tokens(4, 256)


def predicted(handle):
    return handle.metrics["recompute/predicted_peak_mib"] * MIB


def test_logits_that_the_caller_holds_count_once(card):
    handles = []

    def run():
        model, batch = GPT(width=128, vocabulary=8000), tokens(4, 128)
        handles[:] = [attach(model, memory_budget="8GiB")]
        for _ in range(3):
            with handles[0].step():
                logits = model(batch)
                loss = F.cross_entropy(logits.flatten(0, 1), batch.flatten())
            loss.backward()
            model.zero_grad()

    real = allocator_peak(run)
    assert real <= predicted(handles[0]) <= 1.07 * real  # It was 2,949 MiB for 2,403.


def test_optimizer_state_from_before_attaching_counts_once(card):
    handles = []

    def run():
        model, batch = GPT(width=512, fused=True, dropout=0.0), tokens(2, 64)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(4):
            if step == 1:
                handles[:] = [attach(model, memory_budget="8GiB")]
            model(batch, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    real = allocator_peak(run)
    assert real <= predicted(handles[0]) <= 1.07 * real  # It was 1,806 MiB for 1,228.


@pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
def test_tensors_made_later_count_against_memory_and_not_against_activations(card):
    model, batch = on_card()

    def peaks(**budget):
        with attach(model, cost="flops", **budget):
            before = [Measured(model, lambda: model(batch, batch)).peak for _ in range(2)]
            _ballast = torch.empty(12 * MIB, dtype=torch.uint8)
            return before[-1], Measured(model, lambda: model(batch, batch)).peak

    before, after = peaks(activation_budget=30 * MIB)
    assert before == after
    before, after = peaks(memory_budget=60 * MIB)
    assert after <= before - 9 * MIB


def test_blocks_are_counted_larger_than_their_tensors(card, monkeypatch):
    """With 12 layers of width 600, gradients' blocks took a step 21 MiB past its prediction."""
    monkeypatch.setattr(Card, "rounding", Accelerator.rounding)
    model = GPT(12, 600)
    with pytest.raises(BudgetError) as refusal:
        attach(model, memory_budget=2 * sum(parameter.nbytes for parameter in model.parameters()))
    assert 21 * MIB < refusal.value.breakdown["rounding"] < 30 * MIB


@pytest.mark.slow
def test_plans_settle_on_an_allocator_whose_blocks_are_larger_throughout(card, monkeypatch):
    (model, batch), budget, read = on_card(), 50 * MIB, counter._EveryAllocation.read
    with attach(model, activation_budget=budget, cost="flops"):
        Measured(model, lambda: model(batch, batch))
        monkeypatch.setattr(
            counter._EveryAllocation, "read", lambda self: [int(1.15 * n) for n in read(self)]
        )
        peaks = [Measured(model, lambda: model(batch, batch)).peak for _ in range(10)]
    assert max(peaks) * 1.15 <= budget
    assert peaks[-3] == peaks[-2] == peaks[-1] > 0.75 * budget


@pytest.mark.parametrize("is_a_trial", [False, True])
def test_a_librarys_trials_between_steps_are_no_overrun(card, is_a_trial):
    model, batch = on_card()
    flags = torch.backends.cudnn.flags(enabled=True, benchmark=is_a_trial)
    with (
        flags,
        attach(model, memory_budget=200 * MIB),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            Measured(model, lambda: model(batch, batch))
        torch.empty(300 * MIB, dtype=torch.uint8)
        Measured(model, lambda: model(batch, batch))
    assert sum("over the memory_budget of 200.0" in str(w.message) for w in said) == (
        not is_a_trial
    )


def test_with_no_counter_workspace_is_bounded_by_torchs_statistics():
    """Under cudaMallocAsync, which counts nothing as freed, 588 MiB was predicted and 650 real."""

    def workspace(*readings):
        device = SimpleNamespace(torch_device=torch.device("cpu"), read=iter(readings).__next__)
        statistics = open_counter(device, None)
        level, peak = statistics.read()
        return peak - level + statistics.doubt

    assert workspace(Reading(500, 520), Reading(588, 650)) == 62
    assert workspace(Reading(500, 900, 40), Reading(588, 900, 102)) == 62
    assert workspace(Reading(500, 900, 40), Reading(588, 900, 40)) == 0


def test_a_plan_near_the_limit_switches_expandable_segments_on_and_says_so(card, settings):
    headroom, limit = Headroom(Notices()), int(0.9 * 16 * GIB)
    assert not headroom.make_room(card, 8 * GIB, limit, True) and not settings
    with pytest.warns(RecomputeWarning, match="expandable_segments:True.*PYTORCH_CUDA_ALLOC_CONF"):
        assert not headroom.make_room(card, 14 * GIB, limit, True)
    assert settings == ["expandable_segments:True"]
    assert headroom.share == 1


@pytest.mark.parametrize(
    ("own", "is_wider"), [("max_split_size_mb:512", True), ("expandable_segments: True", False)]
)
def test_the_users_own_settings_stand_and_changing_shapes_get_room(card, settings, own, is_wider):
    """With 15.0 GiB allocated and 15.8 reserved, a card of 16 ran out."""
    settings.append(own)
    model, _ = on_card()
    card.capacity = 70 * MIB
    with attach(model, max_rho=0, cost="flops") as handle:
        for length in (256, 256, 248, 240):
            batch = tokens(4, length)
            Measured(model, lambda batch=batch: model(batch, batch))
        share = predicted(handle) / (handle.metrics["recompute/budget_mib"] * MIB)
    assert settings == [own]
    assert share <= 0.75 if is_wider else share > 0.85


def test_the_default_limit_leaves_room_for_what_fixed_shapes_reserve(card, settings):
    """That was 1.08 times what they allocated."""
    settings.append("expandable_segments:True")
    (model, batch), card.capacity = on_card(), 70 * MIB
    with attach(model, max_rho=0, cost="flops"):
        peak = [Measured(model, lambda: model(batch, batch)).peak for _ in range(2)][-1]
    static = 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert 0.8 * card.capacity < peak + static < card.capacity / 1.08


def test_each_retry_leaves_more_room(card, settings):
    settings.append("expandable_segments:True")
    (model, batch), peaks = on_card(), []
    card.capacity = 70 * MIB
    with attach(model, max_rho=0, cost="flops"):
        for card.retries in (0, 0, 3, 3, 4):
            peaks.append(Measured(model, lambda: model(batch, batch)).peak / MIB)
    # The limit is 90% of the card, and each time takes 5% of that.
    assert np.diff(peaks[1:]) == pytest.approx([-3.1, 0, -3.1], abs=1.5)


@pytest.mark.parametrize("where", ["forward", "backward", "the loss"])
def test_a_failure_that_the_user_catches_makes_the_next_plan_leaner(card, where):
    model, batch = GPT(width=128), tokens(4, 128)
    plain = Measured(model, lambda: model(batch, batch))

    def fail(*_):
        raise torch.OutOfMemoryError

    def failing_step():
        with model.head.register_forward_hook(fail if where == "forward" else lambda *_: None):
            loss = model(batch, batch)
        if where == "the loss":
            card.failures += 1
            fail()
        loss.register_hook(fail)
        loss.backward()

    with attach(model):
        before = [Measured(model, lambda: model(batch, batch)) for _ in range(2)][-1]
        with pytest.raises(torch.OutOfMemoryError):
            failing_step()
        after = Measured(model, lambda: model(batch, batch))
    assert after.equals(plain)
    assert after.peak <= 0.82 * before.peak
