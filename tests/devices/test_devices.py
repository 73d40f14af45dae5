"""What runs only on an accelerator, on a CPU that is made to behave like one."""

import pytest
import torch
from support import GPT, Measured, tokens

from recomp_plugin import ConfigError, attach, devices
from recomp_plugin.devices import CPU, Work
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.roofline import Roofline


class Lagging(Cpu):
    """Runs behind the host, and is priced as a GPU is."""

    is_asynchronous = True
    has_caught_up = False

    def has_reached(self, mark):
        return self.has_caught_up

    def price(self, work, spare_bytes):
        return Roofline().price(self, work, spare_bytes)


@pytest.fixture
def lagging(monkeypatch):
    monkeypatch.setitem(devices.DEVICES, "cpu", Lagging)
    devices.device_for.cache_clear()
    yield devices.device_for(torch.device("cpu"))
    devices.device_for.cache_clear()


def test_a_call_is_priced_by_its_bytes_or_its_flops_and_never_by_the_hosts_time():
    work = [
        Work(10**6, 0, None, 1.0),
        Work(2 * 10**6, 10**12, None, 0.0),
        Work(10**6, 1, torch.float32, 0.0),
        Work(1, 10**12, torch.float32, 0.0),
        Work(10**6, 2 * 10**12, torch.float32, 0.0),
    ]
    small, large, thin, deep, deeper = Roofline().price(CPU, work, 1 << 16)
    assert (large, thin, deeper) == pytest.approx((2 * small, small, 2 * deep))


def test_the_hosts_time_counts_only_while_the_device_waits_for_it(lagging):
    model, batch = GPT(), tokens()
    plain = Measured(model, lambda: model(batch, batch))
    with attach(model, activation_budget=plain.peak // 2) as handle:

        def added_seconds():
            step = Measured(model, lambda: model(batch, batch))
            assert step.equals(plain) and step.peak <= plain.peak // 2
            share = handle.metrics["recompute/overhead_time_pct"] / 100
            return handle.metrics["recompute/step_ms"] / 1e3 * share / (1 + share)

        added_seconds()
        on_device = added_seconds(), handle.plan.prediction.replayed_seconds
        lagging.has_caught_up = True
        assert on_device[0] == pytest.approx(on_device[1])
        assert added_seconds() > on_device[1] > 0


def test_a_budget_is_refused_by_name_where_the_allocator_cannot_be_read(lagging):
    lagging.counts_allocations = False
    with pytest.raises(ConfigError, match="cannot be held on cpu"):
        attach(GPT(), memory_budget="1GB")
