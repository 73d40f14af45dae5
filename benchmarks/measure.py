"""Measure one case: peak memory, exactness and step time of every contender.

A step is one forward and backward, with gradient buffers already allocated. Contenders are twins of
one model, so they read the same weights at the same addresses. They are timed in turn, round after
round, and the least time counts: other work on the machine can only add to it.
"""

import gc
import io
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.utils import fresh_cache

import recomp_plugin
from benchmarks.memory import allocator_peak
from benchmarks.peers import COMPILED, PEERS
from benchmarks.results import MIN_SAVING, Row
from benchmarks.suites import Case
from benchmarks.workloads import Workload, build

# The plugin learns in its first step, and makes its programs in the second.
_WARM_UP_STEPS = 2
_BUDGET_MARGIN = 1.02
# Steps much shorter than this are repeated within a round.
_ROUND_SECONDS = 0.2
_OVERHEAD = "recompute/overhead_time_pct"


@dataclass
class _Contender:
    row: Row
    workload: Workload
    handle: recomp_plugin.Handle | None = None


class _Bench:
    """The contenders of one case, and the plain run that they are checked against."""

    def __init__(
        self, base: Workload, device: torch.device, engine: str, log: Callable[[str], None]
    ) -> None:
        self.base, self.device, self.engine, self.log = base, device, engine, log
        self.rows: list[Row] = []
        self.running: list[_Contender] = []
        self.reference: list[torch.Tensor] = []
        self.handles = ExitStack()
        self.is_compiled = False

    def twin(self) -> Workload:
        workload = self.base.twin()
        for layer in workload.layers if self.is_compiled else ():
            layer.compile()
        return workload

    def add_plain(self) -> Row:
        row, workload = Row("plain", "plain"), self.twin()
        self._admit(row, workload)
        return row

    def add_peer(self, name: str) -> Row:
        row, workload = Row(name, "compiled" if name in COMPILED else "peer"), self.base.twin()
        PEERS[name](workload)
        # A machine without a C++ compiler can still run the rest.
        self._admit(row, workload, torch.OutOfMemoryError, torch._dynamo.exc.BackendCompilerFailed)
        return row

    def add_plugin(self, name: str, matches: str | None = None, **options: Any) -> None:
        row = Row(name, "plugin", matches=matches, budget_bytes=options.get("activation_budget"))
        workload = self.twin()
        with redirect_stdout(io.StringIO()):  # every handle prints its plan
            handle = self.handles.enter_context(
                recomp_plugin.attach(workload.model, engine=self.engine, **options)
            )
            self._admit(row, workload, torch.OutOfMemoryError, recomp_plugin.BudgetError)
        if row.error is None:
            self.running[-1].handle, row.engine = handle, handle.plan.engine
            row.predicted_peak_bytes = handle.plan.activation_peak_bytes

    def add_lowest(self) -> None:
        workload = self.twin()
        with (
            redirect_stdout(io.StringIO()),
            recomp_plugin.attach(workload.model, activation_budget=1 << 20),
        ):
            try:
                workload.step()
                return
            except recomp_plugin.BudgetError as error:
                minimum = error.minimum_bytes
        self.add_plugin("plugin, lowest budget", activation_budget=minimum)

    def _admit(self, row: Row, workload: Workload, *failures: type[Exception]) -> None:
        """Warm up, checking every step, then measure the peak of one more."""
        self.log(f"  {row.name}")
        self.rows.append(row)
        start, began = time.perf_counter(), time.monotonic()
        try:
            with fresh_cache() if self.is_compiled else nullcontext():
                steps = [self._checked_step(workload)]
                row.first_step_seconds = time.monotonic() - began
                steps += [self._checked_step(workload) for _ in range(_WARM_UP_STEPS - 1)]
                row.warm_up_seconds = time.perf_counter() - start
                steps.append(self._checked_step(workload))
        except failures as error:
            row.error = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return
        row.peak_bytes = steps[-1][0]
        row.highest_peak_bytes = max(peak for peak, _ in steps)
        row.exact = all(exact for _, exact in steps)
        self.running.append(_Contender(row, workload))

    def _checked_step(self, workload: Workload) -> tuple[int, bool]:
        self._reset()
        losses: list[torch.Tensor] = []
        peak = allocator_peak(lambda: losses.append(workload.step()), self.device)
        outcome = self._outcome(losses[0])
        self.reference = self.reference or [bits.clone() for bits in outcome]
        pairs = zip(outcome, self.reference, strict=True)
        return peak, all(torch.equal(ours, plain) for ours, plain in pairs)

    def _reset(self) -> None:
        self.base.zero_gradients()
        torch.manual_seed(0)

    def _outcome(self, loss: torch.Tensor) -> list[torch.Tensor]:
        gradients = (p.grad for p in self.base.model.parameters() if p.grad is not None)
        return list(map(_bits, (loss, *gradients)))

    def time(self, rounds: int) -> None:
        repeats = math.ceil(_ROUND_SECONDS / self._timed_step(self.running[0].workload))
        samples: dict[str, list[float]] = {each.row.name: [] for each in self.running}
        logged: dict[str, list[float]] = {name: [] for name in samples}
        # Collections stay on, as in training, but need not walk the other contenders' objects.
        gc.collect()
        gc.freeze()
        try:
            for index in range(rounds):
                self.log(f"  round {index + 1} of {rounds}")
                # The order turns, so that a disturbance with a period hits each in turn.
                turn = index % len(self.running)
                for each in self.running[turn:] + self.running[:turn]:
                    for _ in range(repeats):
                        samples[each.row.name].append(self._timed_step(each.workload))
                        if each.handle is not None:
                            logged[each.row.name].append(each.handle.metrics[_OVERHEAD])
        finally:
            gc.unfreeze()
        for each in self.running:
            each.row.seconds = min(samples[each.row.name])
            each.row.median_seconds = statistics.median(samples[each.row.name])
            if each.handle is not None:
                each.row.logged_overhead_pct = statistics.median(logged[each.row.name])

    def _timed_step(self, workload: Workload) -> float:
        self._reset()
        start = self._clock()
        workload.step()
        return self._clock() - start

    def _clock(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU has no room for a second set of gradients, so there it is a checksum of the bits."""
    flat = tensor.reshape(-1)
    if tensor.is_cpu:
        return flat.view(torch.uint8)
    return flat.view(torch.int16).sum(dtype=torch.int64)


def measure(
    case: Case,
    device: torch.device,
    rounds: int,
    log: Callable[[str], None] = lambda line: None,
    engine: str = "native",
) -> list[Row]:
    """One row for plain training, each peer, and each setting of the plugin, in that order."""
    base = build(
        case.workload, layers=case.layers, sequence=case.sequence, batch=case.batch, device=device
    )
    base.zero_gradients()
    bench = _Bench(base, device, engine, log)
    bench.is_compiled = case.is_compiled
    if case.is_compiled and (simulator := sys.modules.get("simgpu")) is not None:
        simulator.time_compiled_kernels()
    if case.is_compiled:  # Or the first contender would pay for starting the compiler.
        torch.compile(torch.sin)(torch.ones(8, device=device, requires_grad=True)).sum().backward()
    with bench.handles:
        plain = bench.add_plain()
        assert plain.peak_bytes is not None
        peaks = {name: bench.add_peer(name).peak_bytes for name in case.peers}
        bench.add_plugin("plugin")
        if case.idle:
            bench.add_plugin("plugin, nothing to drop", activation_budget=2 * plain.peak_bytes)
        if case.max_rho is not None:
            bench.add_plugin(f"plugin, max_rho={case.max_rho:g}", max_rho=case.max_rho)
        if case.full_policy:
            bench.add_plugin("plugin, policy=full", policy="full")
        for name, peak in peaks.items():
            if peak is not None and peak <= (1 - MIN_SAVING) * plain.peak_bytes:
                budget = int(_BUDGET_MARGIN * peak)
                bench.add_plugin(f"plugin at {name}", matches=name, activation_budget=budget)
        if case.below_full is not None and (full := peaks.get("full")) is not None:
            budget = int(case.below_full * full)
            bench.add_plugin(f"plugin at {case.below_full:g} × full", activation_budget=budget)
        if case.is_compiled:
            bench.add_lowest()
        bench.time(rounds)
    if any(name in COMPILED for name in case.peers):
        torch.compiler.reset()  # or the next case would run into Dynamo's limit on recompiling
    # There is nothing to be equal to if two plain runs differ, or a simulator leaves values out.
    # Compiled variants differ by rounding.
    lacks_values = device.type == "cuda" and os.environ.get("SIM_VALUES") == "small"
    if not plain.exact or lacks_values or case.is_compiled:
        for row in bench.rows:
            row.exact = None
    return bench.rows
