"""The variants of one graph at one shape: their memory and their work, by the graph alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from recomp_plugin.compiled.dataflow import Course, Dataflow, Phase, Sizes
from recomp_plugin.compiled.variants import Family, Picks
from recomp_plugin.planning.tiers import dearest, tier_of
from recomp_plugin.planning.trace import Kind


class Sized:
    def __init__(self, family: Family, symbols: Mapping[Any, int]) -> None:
        self.sizes = [part.shapes.at(symbols) for part in family.parts]
        self._flows = [part.flow for part in family.parts]
        self._courses: dict[Picks, list[Course]] = {}
        for picks in family.shares():
            parts = zip(family.parts, family.by_part(picks), self.sizes, strict=True)
            self._courses[picks] = [p.flow.course(p.choice(own), at) for p, own, at in parts]
        self._plain = family.picks(1.0)
        # What the richest variant keeps.
        self.scale = 1 + sum(self._kept_bytes(self._plain))
        products = (
            part.shapes.values[node.makes[0]].dtype
            for part in family.parts
            for node in part.flow.nodes
            if node.kind is Kind.MATMUL
        )
        self.dtype = next(products, torch.float32)
        # By variant, how far above the model each call's forward, and each call's backward, was.
        self.errors: dict[Picks, tuple[list[int], list[int]]] = {}

    def parts(self, picks: Picks) -> Iterator[tuple[Dataflow, Sizes, Course]]:
        return zip(self._flows, self.sizes, self._courses[picks], strict=True)

    def _kept_bytes(self, picks: Picks) -> list[int]:
        """For each part, its inputs aside."""
        return [
            sum(sizes.bytes[value] for value in course.kept if flow.producers[value] >= 0)
            for flow, sizes, course in self.parts(picks)
        ]

    def peaks(self, picks: Picks) -> tuple[int, int]:
        """The most by which forward, and backward, raise the level."""
        kept, courses = self._kept_bytes(picks), self._courses[picks]
        forward = (sum(kept[:at]) + each.forward_peak for at, each in enumerate(courses))
        backward = (each.backward_peak - sum(kept[at + 1 :]) for at, each in enumerate(courses))
        return max(forward, default=0), max(backward, default=0)

    def replays(self, picks: Picks) -> tuple[float, str]:
        """The FLOPs that it adds to the richest variant's, and the dearest tier among them."""
        pairs = zip(self.parts(picks), self._courses[self._plain], strict=True)
        added = [
            (sizes.flops[index], flow.nodes[index].kind)
            for (flow, sizes, course), plain in pairs
            for index in course.replayed - plain.replayed
        ]
        return sum(flops for flops, _ in added), dearest(tier_of(k, False) for _, k in added)

    def work(self, phases: Collection[Phase]) -> tuple[float, float]:
        """The FLOPs of these phases, and the bytes that they move."""
        flops = moved = 0.0
        for flow, sizes in zip(self._flows, self.sizes, strict=True):
            for node, own in zip(flow.nodes, sizes.flops, strict=True):
                if node.phase in phases:
                    written = (value for value in node.makes if flow.is_written(value, phases))
                    flops, moved = flops + own, moved + 2 * sum(sizes.bytes[v] for v in written)
        return flops, moved
