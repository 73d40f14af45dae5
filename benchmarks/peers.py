"""The tools that the plugin is compared with. Each is installed on a workload, in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from benchmarks.workloads import Workload

aten = torch.ops.aten

# Batched products are left out: in unfused attention their result is the s² tensor.
_MATMULS = {aten.mm.default, aten.addmm.default, aten.convolution.default}
_FUSED_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}


def _checkpoint(workload: Workload, every: int = 1, **options: Any) -> None:
    for layer in workload.layers[::every]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, **options)


def _selective_contexts(every: int | None) -> Any:
    """Save fused attention, and one matmul in `every`. Called for each forward of a layer."""
    seen = {False: 0, True: 0}  # the forward and its replay count separately

    def policy(context: Any, func: OpOverload, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        save = func in _FUSED_ATTENTION
        if every and func in _MATMULS:
            save = seen[context.is_recompute] % every == 0
            seen[context.is_recompute] += 1
        return CheckpointPolicy.MUST_SAVE if save else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _compile(workload: Workload, budget: float) -> None:
    # A backend of its own: under a shared one, Dynamo would reuse another budget's graph.
    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx

        with config.patch(activation_memory_budget=float(budget)):
            return compile_fx(graph, inputs)

    # Layer by layer, as torchtitan does: one graph for the whole model holds every weight's
    # gradient at once and peaks higher. Past Dynamo's limit, layers would silently run eagerly.
    torch._dynamo.config.recompile_limit = 64
    for layer in workload.layers:
        layer.compile(backend=backend, dynamic=False)


EAGER: dict[str, Callable[[Workload], None]] = {
    "full": _checkpoint,
    "every-2": partial(_checkpoint, every=2),
    "sac-matmul": partial(_checkpoint, context_fn=partial(_selective_contexts, 1)),
    "sac-half": partial(_checkpoint, context_fn=partial(_selective_contexts, 2)),
    "sac-attention": partial(_checkpoint, context_fn=partial(_selective_contexts, None)),
}
COMPILED: dict[str, Callable[[Workload], None]] = {
    f"compile-{budget}": partial(_compile, budget=budget) for budget in (0.5, 0.2, 0.1, 0)
}
PEERS = EAGER | COMPILED
