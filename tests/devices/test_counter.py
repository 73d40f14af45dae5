"""The count of the CPU's allocator, against the profiler's."""

import multiprocessing
import threading

import pytest
import torch
import torch.nn.functional as F
from support import MIB

from benchmarks.memory import allocator_peak
from recomp_plugin.devices import CPU
from recomp_plugin.devices.counter import open_counter
from recomp_plugin.engines.build import COUNTER
from recomp_plugin.tape.storage import address_of


@pytest.fixture
def counter():
    counter = open_counter(CPU, COUNTER.if_any())
    yield counter
    counter.close()


def block(size=MIB):
    return torch.empty(size, dtype=torch.uint8)


def test_a_kernels_workspace_counts_to_the_byte(counter):
    images, weight = torch.randn(4, 16, 64, 64), torch.randn(32, 16, 3, 3)
    before, results = counter.read()[0], []
    peak = allocator_peak(lambda: results.append(F.conv2d(images, weight)))
    level, counted = counter.read()
    assert counted - before == peak > level - before == results[0].nbytes
    assert counter.read() == (level, level)


def test_other_threads_count(counter):
    thread = threading.Thread(target=block)
    thread.start()
    thread.join()
    assert counter.read() == (0, MIB)


def test_each_counter_has_its_own_beginning_and_peak(counter):
    older = block()
    other = open_counter(CPU, COUNTER.if_any())
    block(2 * MIB)
    assert counter.read() == (MIB, 3 * MIB)
    del older
    assert other.read() == (0, 2 * MIB)
    other.close()
    assert counter.read() == (0, MIB)


def test_an_older_storage_counts_once_it_is_adopted_and_until_it_is_freed():
    older, foreign = block(), torch.frombuffer(bytearray(MIB), dtype=torch.uint8)
    counter = open_counter(CPU, COUNTER.if_any())
    counter.adopt(map(address_of, (older, older, foreign)))
    assert counter.read()[0] == MIB
    del older, foreign
    assert counter.read()[0] == 0
    counter.close()


def test_slots_are_used_again():
    assert all(open_counter(CPU, COUNTER.if_any()).is_exact for _ in range(200))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_another_thread_allocates_can_allocate(counter):
    stop = threading.Event()

    def allocate():
        while not stop.is_set():
            torch.ones(64).repeat(4).cumsum(0).sort()

    thread = threading.Thread(target=allocate)
    thread.start()
    try:
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=block, daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        stop.set()
        thread.join()
