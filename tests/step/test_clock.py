"""The overhead on a device that runs behind its host, from times that the test sets."""

from types import SimpleNamespace

import pytest

from recomp_plugin.step import clock
from recomp_plugin.step.clock import Clock, Phase


class Queue:
    """A device whose marks are the times at which it gets to them."""

    is_asynchronous = True
    host = done = 0.0

    def run(self, host, device):
        self.done = max(max(self.done, self.host) + device, self.host + host)
        self.host += host

    def is_idle(self):
        return self.done <= self.host

    def mark(self):
        return max(self.done, self.host)

    def has_reached(self, mark):
        return mark <= self.host

    def seconds_between(self, start, end):
        return end - start


@pytest.mark.parametrize(
    ("host", "device", "overhead"),
    [
        # For each phase, plain training's seconds and those that the plugin adds.
        ([(1, 2), (1, 0), (1, 2)], [(10, 0), (5, 0), (20, 3)], 3),
        ([(10, 2), (5, 0), (20, 4)], [(1, 0), (1, 0), (2, 9)], 6),
        # The device waits for the host in forward, and the host for the device in backward.
        ([(10, 2), (1, 0), (5, 4)], [(5, 0), (4, 0), (20, 3)], 5),
        # A long loss head lets the host catch up.
        ([(4, 1), (1, 0), (8, 6)], [(5, 0), (30, 0), (6, 1)], 1),
    ],
)
def test_only_the_time_that_nothing_hides_is_overhead(host, device, overhead, monkeypatch):
    queue = Queue()
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: queue.host))
    watch = Clock(queue)
    watch.start()
    for phase, (on_host, on_device) in enumerate(zip(host, device, strict=True)):
        watch.split(phase)
        queue.run(sum(on_host), sum(on_device))
    phases = [Phase(h[1], d[1], d[0]) for h, d in zip(host, device, strict=True)]
    assert watch.stop(phases, is_traced=False) == (queue.done, overhead)
