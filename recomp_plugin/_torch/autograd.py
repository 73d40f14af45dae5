"""The autograd engine: its nodes, its passes, and its stack of saved-tensor hooks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

# Nodes are numbered as a thread makes them, and backward runs them from the highest down.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
raw_saved_tensors: Callable[[Any], Any] = attrgetter("_raw_saved_tensors")
saved_input_of: Callable[[Any], Tensor] = attrgetter("_saved_self")
node_class_of: Callable[[Any], type] = attrgetter("_backward_cls")
# The number of the running backward pass, or -1.
current_pass: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Any] = _C._current_autograd_node
pass_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph

# The Python function that a pass runs beneath, on the thread that asked for it.
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__

innermost_hooks = _C._autograd._top_saved_tensors_default_hooks
push_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_hooks = _C._autograd._pop_saved_tensors_default_hooks


def takes_context(function: Any) -> bool:
    """Whether a custom function's ``forward`` does, rather than its ``setup_context``."""
    return function.setup_context is torch.autograd.Function.setup_context


def graph_is_retained() -> bool:
    """Whether saved tensors will be read again by a later pass, with no new graph holding them."""
    return pass_keeps_graph() and not torch.is_grad_enabled()


def is_last_read(caller: FrameType | None) -> bool:
    """Whether one of torch's own nodes is reading a saved tensor, in a pass that then frees it.

    Such a node reads each once. ``caller`` is the frame that an unpack hook was called from.
    """
    if (caller is not None and caller.f_code is not ENGINE_CODE) or pass_keeps_graph():
        return False
    node = running_node()
    return node is not None and "CppNode" not in node.name()


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running pass ends, if one is running."""
    if current_pass() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def unpatched_backward(root: Tensor, leaves: Sequence[Tensor]) -> None:
    """``root.backward(inputs=leaves)``, unknown to any step that is open."""
    torch.autograd.graph._engine_run_backward(
        (root,),
        (torch.ones_like(root),),
        False,
        False,
        tuple(leaves),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def unpatched_grad(
    roots: Sequence[tuple[Tensor, Tensor]], targets: Sequence[Tensor], builds_graph: bool
) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad`` from outputs with their gradients, unknown to any open step."""
    outputs, gradients = zip(*roots, strict=True)
    return torch.autograd.graph._engine_run_backward(
        outputs,
        gradients,
        builds_graph,
        builds_graph,
        tuple(targets),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def function_of(node: Any) -> Any:
    """The custom function that made ``node``; None for one of torch's own nodes."""
    return getattr(node, "_forward_cls", None)


@dataclass(frozen=True)
class BackwardPass:
    """One outermost call of ``backward`` or ``grad``."""

    roots: Sequence[Any]
    keeps_graph: bool
    # A pass that only builds a graph, as for a gradient penalty, leaves its step open.
    is_last: bool
    # Whether it runs only as far as some given tensors.
    has_targets: bool = False

    def nodes(self) -> Iterator[Any]:
        """The autograd nodes, nearest to the loss first."""
        starts = (
            getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in self.roots
        )
        seen = dict.fromkeys(node for node in starts if node is not None)
        queue = deque(seen)
        while queue:
            node = queue.popleft()
            yield node
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen[child] = None
                    queue.append(child)
