"""The output projection: a matrix product that is kept in memory, or made again when it is needed.

Invariant: the logits, or unchanged factors to make them from, exist for as long as anything can
ask for them. If that outlasts backward, after which the weights change, the factors are copied.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import after_backward, next_node_number
from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.modes import kernels_only, no_dispatch_modes
from recomp_plugin._torch.settings import SETTINGS, read_settings, restored
from recomp_plugin._torch.tensors import count_holders, is_weight
from recomp_plugin.errors import logits_gone
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.notes import product_workspace
from recomp_plugin.loss_head.rows import Node, Pass, blocks
from recomp_plugin.planning.placement import DEFERRED, NEVER_MADE, PLAIN, RESIDENT, LossHead
from recomp_plugin.tape.borrowed import copied_bytes
from recomp_plugin.tape.storage import fingerprint, layout_of
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Anchor

# Of a factor's storage: the tensor, the view that is multiplied, and the anchor.
_OWN_HOLDERS = 3
# Logits that have been made again for so many reads after their step are being read in a loop.
_MOST_LATE_READS = 8
# Such logits, which stay in memory until the next step begins.
_READ_IN_A_LOOP: weakref.WeakSet[Projection] = weakref.WeakSet()


class Projection(Node):
    """``mm(hidden, weight)`` or ``addmm(bias, hidden, weight)``."""

    def __init__(self, head: Head, func: Any, factors: Sequence[Tensor]) -> None:
        hidden, weight = factors[-2:]
        super().__init__(len(hidden), weight.shape[1], hidden.dtype)
        self.head = head
        self.data: Tensor | None = None
        self.nbytes = self.rows * self.row_bytes
        # Whether something has read all of it, so that it is there under every way.
        self.is_lent = self._has_outlived = False
        # Autograd has made the product's node by now.
        self.node_number = next_node_number() - 1
        self._func = func
        self._anchors = [Anchor(factor, factor.untyped_storage()) for factor in factors]
        self.factor_bytes = sum(factor.nbytes for factor in factors)
        self._late_reads = 0
        self._layouts = layout_of(hidden), layout_of(weight)
        self._settings = SETTINGS[hidden.is_cpu, True]
        self._wanted = read_settings(self._settings)
        self._in_blocks = head.device.multiplies_rows_alike(hidden)
        # Entries in a trace: the logits under either way, and the copies of the factors.
        self._resident: object = None
        self._made: object = None
        self._copies: object = None
        self._borrowed: object = None
        head.projections.add(self)
        head.widths.add(self.columns)
        head.notes.note_rows(self.rows)
        head.notes.passing(self.nbytes + self._workspace(self.rows), PLAIN)
        self.prepare()
        if head.tape is not None:
            self._guard(head.tape, factors)
        if id(weight.untyped_storage()) in GATHERED:  # Sharding may free it before the loss.
            self._copies = head.notes.hold(self.factor_bytes, (), NEVER_MADE)
            if self.data is None:
                self._copy_factors()

    def _guard(self, tape: Tape, factors: Sequence[Tensor]) -> None:
        """Copy the factors that an owner may change, or else keep the logits. Have any write to
        the others noticed before the logits are overwritten."""
        size = sum(map(copied_bytes, filter(tape.borrowed.includes, factors)))
        if size >= self.nbytes:
            self.whole()
            self._anchors = []
            return
        self._borrowed = self.head.notes.hold(size, (), DEFERRED)
        for anchor, factor in zip(self._anchors, factors, strict=True):
            storage = factor.untyped_storage()
            if tape.borrowed.includes(factor):
                anchor.snapshot()
            elif id(storage) not in GATHERED:
                tape.anchors.setdefault(id(storage), []).append(weakref.ref(anchor))
                # A fingerprint waits for a GPU, and only an older alias can write there unseen.
                is_aliased = is_weight(factor) and count_holders(storage) > _OWN_HOLDERS
                if factor.is_cpu or is_aliased or not storage.resizable():
                    anchor.digest = fingerprint(storage)

    @property
    def factors(self) -> list[Tensor]:
        if not self.can_be_remade():
            raise logits_gone()
        return [anchor.tensor for anchor in self._anchors]

    def can_be_remade(self) -> bool:
        return bool(self._anchors) and all(anchor.is_intact() for anchor in self._anchors)

    def held_bytes(self) -> int:
        copies = sum(anchor.tensor.nbytes for anchor in self._anchors if anchor.version is None)
        return copies + self.nbytes * (self.data is not None)

    def prepare(self) -> None:
        """Call before its rows are read."""
        if self._resident is None:
            self._resident = self._note_whole(RESIDENT)
        if self.data is None and self.head.way in RESIDENT:
            self.data = self._multiply()

    def whole(self) -> Tensor:
        self.prepare()
        if self.data is None:
            self.data = self._multiply()
        self._made, self.is_lent = self._made or self._note_whole(NEVER_MADE), True
        return self.data

    def take_back(self) -> None:
        """Whoever was lent the whole has done with it."""
        if self.can_be_remade():
            self.is_lent, self._made = False, None
            if self.head.way is LossHead.NEVER_MADE:
                self.data = None

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        if self.data is not None:
            return self.data[start:stop]
        return self._product(self.factors, slice(start, stop))

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        if is_resident or self.is_lent:
            return 0, 0
        return (stop - start) * self.row_bytes, self._workspace(stop - start)

    def note_pass(self) -> None:
        """Its rows are about to be read, which takes the product again if it is never made."""
        if not self.is_lent:
            flops = 2.0 * self.rows * self._layouts[1].numel()
            self.head.notes.work(NEVER_MADE, flops, self.nbytes, self.dtype)

    def _product(self, factors: list[Tensor], rows: slice) -> Tensor:
        *bias, hidden, weight = factors
        with restored(self._settings, self._wanted):
            product: Tensor = self._func(*bias, hidden[rows], weight)
        return product

    def _multiply(self) -> Tensor:
        factors = self.factors
        if not self._in_blocks:
            return self._product(factors, slice(None))
        result = self._new_matrix()
        for start, stop in blocks(self.rows):
            result[start:stop] = self._product(factors, slice(start, stop))
        return result

    def _workspace(self, rows: int) -> int:
        if not self.head.notes.is_tracing:
            return 0
        hidden, weight = self._layouts
        with no_dispatch_modes():
            return product_workspace(self.head.device, hidden[:rows], weight)

    def _note_whole(self, ways: frozenset[LossHead]) -> Any:
        note = self.head.notes.hold(self.nbytes, (self.rows, self.columns), ways)
        most = max(stop - start for start, stop in blocks(self.rows))
        scratch = self._workspace(most if self._in_blocks else self.rows)
        self.head.notes.passing(scratch + self._in_blocks * most * self.row_bytes, ways)
        return note

    def take_note(self, gradient: Pass) -> object:
        """The entry in a trace for the whole gradient, which is the logits' own if it can be."""
        if not gradient.can_overwrite(self):
            return self.head.notes.hold(self.nbytes, (self.rows, self.columns), RESIDENT)
        note, self._resident = self._resident, None
        return note

    def write_gradient(self, gradient: Pass) -> Tensor:
        """The whole gradient, in the logits' own memory if it can be."""
        if self.data is None or not gradient.can_overwrite(self):
            return gradient.into(self._new_matrix())
        try:
            return gradient.into(self.data)
        finally:
            self.data = None

    def _new_matrix(self) -> Tensor:
        return torch.empty(self.rows, self.columns, dtype=self.dtype, device=self.head.torch_device)

    def give_up(self) -> None:
        """From now on its rows are made when they are needed."""
        if not self.is_lent and self.can_be_remade():
            self.data = None

    def let_go(self) -> bool:
        """Free resident logits, if they can be made again."""
        if self._resident is None or self.is_lent or not self.can_be_remade():
            return False
        self.data = self._resident = None
        return True

    def make_way(self) -> None:
        if self.let_go():
            flops = 2.0 * self.rows * self._layouts[1].numel()
            self.head.notes.work(RESIDENT, flops, self.nbytes, self.dtype)

    def make_again(self) -> None:
        """Its memory has been written over. It is made at once, while the factors are unchanged."""
        self.make_way()
        if self.head.is_open or not self._has_outlived:
            self.prepare()

    def end_late_read(self) -> None:
        """Call after an operator once its step is over, so that the next step does not find it."""
        if self._has_outlived and self.data is not None and self._anchors and not self.is_lent:
            self._late_reads += 1
            if self._late_reads <= _MOST_LATE_READS:
                self.data = None
            else:
                _READ_IN_A_LOOP.add(self)

    def outlive(self) -> None:
        """Its backward has run, and something can still ask for it."""
        if not self.can_be_remade() or (self.data is None and self._has_outlived):
            return
        self._has_outlived = True
        size = self.factor_bytes
        with kernels_only():
            if size >= self.nbytes:
                self.whole()
            if not self.is_lent:
                ways = DEFERRED if self._resident is None else NEVER_MADE
                self._copies = self.head.notes.hold(size, (), ways)
            if self.data is None:
                self._copy_factors()
            else:
                self._anchors = []

    def _copy_factors(self) -> None:
        for anchor in self._anchors:
            anchor.snapshot()


def end_late_reads() -> None:
    """Call before a step begins."""
    while _READ_IN_A_LOOP:
        _READ_IN_A_LOOP.pop().give_up()


def after_node(node: Any, projection: Projection) -> None:
    """Have ``projection`` outlive its backward, once ``node`` has run and freed its gradient."""
    reference = weakref.ref(projection)

    def settle(*_: Any) -> None:
        is_due = bool(hooks)
        while hooks:
            hooks.pop().remove()
        if is_due and (survivor := reference()) is not None:
            survivor.outlive()

    hooks = [child.register_prehook(settle) for child, _ in node.next_functions if child]
    after_backward(settle)
    after_backward(partial(_release_constants, projection.head))


def _release_constants(head: Head) -> None:
    """A teacher's logits have no gradient to overwrite them, and would last into the next step."""
    for projection in list(head.projections):
        if projection.is_constant and projection.factor_bytes < projection.nbytes:
            projection.let_go()
            projection.outlive()
