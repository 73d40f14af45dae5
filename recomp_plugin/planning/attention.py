"""Find unfused attention by what the operators do, whatever the module is called.

The span starts at a matmul of two activations, runs through operators that keep its size, one of
which normalises, and ends before the matmul that consumes the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from recomp_plugin.planning.trace import Kind

Step = tuple[Kind, str, tuple[int, ...], tuple[int, ...]]

_HEAVY = (Kind.MATMUL, Kind.FUSED_ATTENTION)
# Attention that is written out by hand, or that has no softmax.
_NORMALISERS = ("exp", "exp_", "sigmoid", "relu")


def find_attention(
    ops: Sequence[Step], elements: Sequence[int], static: Sequence[bool]
) -> tuple[frozenset[int], frozenset[int]]:
    """Return the operators of all attention spans, and their values of the scores' size."""
    from_weights = list(static)
    readers, producers = defaultdict(list), {}
    for index, (_, _, inputs, outputs) in enumerate(ops):
        for value in inputs:
            readers[value].append(index)
        for value in outputs:
            producers[value] = index
            from_weights[value] = all(from_weights[source] for source in inputs)

    def mixes_activations(index: int) -> bool:
        kind, _, inputs, _ = ops[index]
        return (
            kind is Kind.MATMUL
            and len(inputs) > 1
            and not any(from_weights[v] for v in inputs[-2:])
        )

    span: set[int] = set()
    scores: set[int] = set()
    for start in filter(mixes_activations, range(len(ops))):
        size = elements[ops[start][3][0]] if ops[start][3] else 0
        members, values, closed = {start}, set(ops[start][3]), False
        stack = list(values)
        while stack:
            for reader in readers[stack.pop()]:
                closed |= mixes_activations(reader)
                if ops[reader][0] not in _HEAVY and reader not in members:
                    members.add(reader)
                    large = [v for v in ops[reader][3] if 2 * elements[v] > size]
                    values.update(large)
                    stack += large
        if closed and any(ops[i][0] is Kind.SOFTMAX or ops[i][1] in _NORMALISERS for i in members):
            span |= members
            scores |= values

    # Masks and biases that are made on the spot belong to the span too.
    def is_made_here(value: int) -> bool:
        return value in producers and ops[producers[value]][0] not in _HEAVY and from_weights[value]

    stack = [value for index in span if ops[index][0] not in _HEAVY for value in ops[index][2]]
    least = min((elements[value] for value in scores), default=0)
    while stack:
        value = stack.pop()
        index = producers.get(value, -1)
        is_large = index >= 0 and ops[index][0] not in _HEAVY and elements[value] >= least
        if index not in span and (is_large or is_made_here(value)):
            span.add(index)
            scores.update(v for v in ops[index][3] if elements[v] >= least)
            stack += ops[index][2]
    return frozenset(span), frozenset(scores)
