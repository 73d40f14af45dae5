"""Price a layer's rebuild program: when its anchors are let go and its rebuilt values come and go.

Invariant: the result names buffers and moments rather than bytes and times, so it serves every
identical layer at every shape.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from recomp_plugin.planning.graph import Choice, Graph, Ints, Use
from recomp_plugin.planning.rebuild import Dependencies, Replay, rebuild_program
from recomp_plugin.planning.trace import Floats

# A moment on a layer's clock, and an offset that orders the replays within it.
Instant = tuple[int, float]


@dataclass(frozen=True)
class Lifetimes:
    # Kept buffers live on from their natural death until a moment.
    held: Ints
    held_until: Ints
    held_offsets: Floats
    # Further allocations, each the size of a buffer. Rows of the other two are starts and ends.
    made: Ints
    moments: Ints
    offsets: Floats


def replays(graph: Graph, choice: Choice) -> list[tuple[int, Replay]]:
    """The calls of the rebuild program that the traced backward runs, each with its moment.

    A replay's ``call`` indexes ``graph.ops``.
    """
    dropped = {value for index in choice for value in graph.ops[index].outputs}
    calls = []
    for op in graph.ops:
        reads = tuple(value for value in op.inputs if value in dropped)
        first_is_dropped = bool(reads) and reads[0] == op.inputs[0]
        makes = tuple(value for value in op.outputs if value in dropped)
        calls.append(Dependencies(reads, makes, first_is_dropped and (op.in_place or op.reusable)))

    moments: dict[int, int | None] = {}
    released = set()
    for moment, event in enumerate(graph.events, len(graph.ops)):
        if event.use is Use.READ:
            moments.setdefault(graph.nodes[event.save], moment)
        elif not moments:
            released.add(event.save)
    requests: dict[int, list[int]] = {node: [] for node in moments}
    for save, (value, node) in enumerate(zip(graph.saves, graph.nodes, strict=True)):
        if value in dropped and value in graph.wanted and save not in released:
            requests.setdefault(node, []).append(value)

    program = rebuild_program(tuple(calls), tuple(map(tuple, requests.values())))
    stages = zip(map(moments.get, requests), program, strict=True)
    return [(moment, replay) for moment, stage in stages if moment is not None for replay in stage]


@lru_cache(maxsize=1024)
def lifetimes(graph: Graph, choice: Choice) -> Lifetimes:
    never: Instant = (len(graph.ops) + len(graph.events), 0.0)
    dropped = [graph.values[value].producer in choice for value in graph.saves]
    graph, choice = graph.without_sharing(choice)
    graph, choice = graph.without_stored_forms(choice)
    releases: dict[int, Instant] = {}
    for moment, event in enumerate(graph.events, len(graph.ops)):
        if event.use is Use.RELEASE or (event.use is Use.DONE and dropped[event.save]):
            releases.setdefault(event.save, (moment, 0.0))
    # Until when each value is needed: by autograd, and by the recipes that read it.
    needed: dict[int, Instant] = {}

    def need(value: int, until: Instant) -> None:
        needed[value] = max(until, needed.get(value, until))

    for save, value in enumerate(graph.saves):
        if value in graph.wanted:
            need(value, releases.get(save, never))

    made: list[tuple[int, Instant, Instant]] = []
    rebuilt: dict[int, Instant] = {}
    retired: dict[int, Instant] = {}
    width = 0.4 / max(1, len(graph.ops))
    for moment, replay in replays(graph, choice):
        op = graph.ops[replay.call]
        start, end = (moment, replay.call * width), (moment, (replay.call + 0.5) * width)
        retired[replay.call] = end
        swapped_state = (op.generator_state,) if op.generator_state >= 0 else ()
        made += [(buffer, start, end) for buffer in op.scratch + swapped_state]
        rebuilt.update(dict.fromkeys(op.outputs, start))
        for value in replay.frees:
            is_reused = replay.overwrites and value == op.inputs[0] and not graph.retained
            made.append(
                (graph.values[value].buffer, rebuilt.pop(value), start if is_reused else end)
            )

    held: list[tuple[int, Instant]] = []
    for index in sorted(choice, reverse=True):
        op = graph.ops[index]
        # A recipe that never runs goes when the last of its results is no longer needed.
        end = retired.get(index) or max(needed.get(v, (index, 0.0)) for v in op.outputs)
        for value in op.inputs:
            need(value, end)
        end = never if graph.retained else end
        if op.generator_state >= 0:
            held.append((op.generator_state, end))
        for source in (graph.values[value] for value in op.inputs):
            if source.overwritten and source.producer not in choice:
                made.append((source.buffer, (index, 0.0), end))  # The recipe's own copy.

    for index, end in needed.items():
        source = graph.values[index]
        if source.producer not in choice and not source.overwritten:
            held.append((source.buffer, never if graph.retained else end))
    for value, start in rebuilt.items():
        made.append((graph.values[value].buffer, start, max(start, needed.get(value, start))))

    holds = np.array([(b, *end) for b, end in held]).reshape(-1, 3).T
    makes = np.array([(b, *start, *end) for b, start, end in made]).reshape(-1, 5).T
    return Lifetimes(
        holds[0].astype(np.intp),
        holds[1].astype(np.intp),
        holds[2],
        makes[0].astype(np.intp),
        makes[[1, 3]].astype(np.intp),
        makes[[2, 4]],
    )
