"""What runs only on an accelerator, on a CPU that is made to behave like one."""

import pytest
import torch
from support import GPT

from recomp_plugin import ConfigError, attach, devices
from recomp_plugin.devices import CPU, Work
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.roofline import Roofline
from recomp_plugin.engines.build import COUNTER


class Lagging(Cpu):
    """Runs behind the host, and is priced as a GPU is."""

    is_asynchronous = True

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


def test_a_budget_is_refused_by_name_where_the_allocator_cannot_be_read(lagging, monkeypatch):
    monkeypatch.setattr(COUNTER, "if_any", lambda: None)
    with pytest.raises(ConfigError, match="cannot be held on cpu"):
        attach(GPT(), memory_budget="1GB")
