"""Price a layer that is checkpointed as a whole, as the model itself had asked.

It keeps its inputs alone, whatever its kernels are. When backward first reads what it saved, all of
its forward runs again.
"""

from __future__ import annotations

import numpy as np

from recomp_plugin.planning.graph import Layer
from recomp_plugin.planning.trace import NEVER, Floats, Origin, Trace, TracedCall

# A call is worth checkpointing if it pins more than this share of its inputs' bytes.
_MOST_PINNED = 0.1
# The replay has to fit between two operators.
_REPLAY_TIME = 0.4

Row = tuple[int, float, float]


def allocations(trace: Trace, layer: Layer, deaths: Floats) -> tuple[list[Row], list[Row]]:
    """Buffers with a start and an end: those that it keeps for longer, and those that it makes.

    A start after its end takes away a pinned buffer, which ``deaths`` has under every other choice.
    """
    call = layer.call
    back, releases = call.first_read(), [save.released for save in call.saves]
    last = max(releases, default=call.end)
    released: dict[int, float] = {}
    for save in call.saves:
        index = trace.versions[save.version].buffer
        released[index] = max(min(save.used, save.released), released.get(index, 0.0))
    held: list[Row] = []
    made: list[Row] = []
    if call.random_state >= 0:  # Otherwise the checkpoint is only priced, for comparison.
        made.append((call.random_state, call.start, last))
        made += [(call.random_state, back, back + _REPLAY_TIME)] * (back < NEVER)
    scale = _REPLAY_TIME / (call.end - call.start + 1)
    for index in sorted({*layer.buffers.tolist(), *call.arguments}):
        buffer = trace.buffers[index]
        if buffer.origin is not Origin.STEP:
            continue
        if buffer.born < call.start:
            held += [(index, deaths[index], last)] * bool(deaths[index] < last)
            continue
        if buffer.died < call.end and buffer.died < deaths[index]:
            made.append((index, min(deaths[index], trace.end), buffer.died))
        if back < NEVER:
            start = back + (buffer.born - call.start) * scale
            end = back + (min(buffer.died, call.end) - call.start) * scale
            made.append((index, start, max(end, released.get(index, 0.0))))
    return held, made


def pins_much(trace: Trace, call: TracedCall, outputs: set[int]) -> bool:
    """Whether a call that has just returned would keep much more than its inputs at the leanest.

    ``outputs`` are the buffers that it has returned.
    """
    makers = {version: op for op in call.operations for version in op.outputs}
    wanted, seen, pinned = [save.version for save in call.saves], set(), set()
    while wanted:
        if (number := wanted.pop()) not in seen:
            seen.add(number)
            version, op = trace.versions[number], makers.get(number)
            if op is not None and not op.pin:
                wanted += op.inputs
            elif call.start < trace.buffers[version.buffer].born < NEVER:
                pinned.add(version.buffer)
    sizes = np.array([trace.buffers[index].size for index in pinned - outputs])
    return bool(sizes.sum() > _MOST_PINNED * sum(trace.buffers[i].size for i in call.inputs))
