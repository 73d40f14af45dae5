"""The table of every patch that the package makes to torch, each for an event that has no hook.

``docs/patches.md`` shows this table, and a test holds the two together.
"""

from __future__ import annotations

from functools import partial

from recomp_plugin._torch import (
    checkpoints,
    composites,
    ddp,
    fsdp,
    functions,
    partitioner,
    stand_ins,
    zero,
)
from recomp_plugin._torch.patching import Attributes, PatchGroup

FORWARD = "During a forward"
STEP = "From a step's forward to the end of its backward"
ATTACHED = "Until `remove()`, and only in distributed training"
TRACING = "During a learning step; until `remove()` for a model that needs them"

_TENSOR, _FUNCTION = "torch:Tensor", "torch.autograd.function"
_CHECKPOINT = "torch.utils.checkpoint"

BACKWARD_ENTRY = PatchGroup(
    Attributes(("torch.autograd", "_engine_run_backward", stand_ins.backward_entry)),
    STEP,
    "To learn when backward starts and ends. Tensor hooks fire after the loss's backward, which "
    "is often the peak",
)
ALIASES = PatchGroup(
    Attributes(
        (_TENSOR, "data", stand_ins.data),
        (_TENSOR, "numpy", stand_ins.exporting),
        (_TENSOR, "__dlpack__", stand_ins.exporting),
        ("torch", "to_dlpack", stand_ins.exporting),
        ("torch.utils.dlpack", "to_dlpack", stand_ins.exporting),
    ),
    f"{STEP}, and for as long as deferred logits are held",
    "These give aliases whose writes no version counter shows",
)
POINTERS = PatchGroup(
    Attributes(
        (_TENSOR, "data_ptr", stand_ins.exposing),
        ("torch:UntypedStorage", "data_ptr", stand_ins.exposing),
        (_TENSOR, "apply_", stand_ins.exposing),
        (_TENSOR, "map_", stand_ins.exposing),
    ),
    FORWARD,
    "Through these, code that the dispatcher cannot see may write a tensor",
)
CUSTOM_FUNCTIONS = PatchGroup(
    Attributes((f"{_FUNCTION}:_SingleLevelFunction", "apply", functions.apply))
    if functions.APPLY_IS_PYTHON
    else Attributes(
        (f"{_FUNCTION}:BackwardCFunction", "__init__", functions.context_init),
        (f"{_FUNCTION}:FunctionCtx", "save_for_backward", functions.save_for_backward),
    ),
    FORWARD,
    "A custom function may write all that it is given, so its tensors are kept",
    ["torch.autograd.Function.apply"],
)
HOOK_SWITCHES = PatchGroup(
    Attributes(
        *(
            ("torch._C:_autograd", name, partial(stand_ins.toggling_hooks, paused=paused))
            for name, paused in (
                ("_saved_tensors_hooks_disable", True),
                ("_saved_tensors_hooks_enable", False),
            )
        )
    ),
    FORWARD,
    "`torch.func.grad` inside a layer refuses to run under saved-tensor hooks",
)
CROSS_ENTROPY = PatchGroup(
    # ``F.cross_entropy`` looks this name up on every call, however it was imported.
    Attributes(("torch._C:_nn", "cross_entropy_loss", stand_ins.cross_entropy)),
    FORWARD,
    "To take the loss's backward in blocks. Only in a step that may need that",
)
PROJECTIONS = PatchGroup(
    Attributes(
        ("torch.nn.functional", "linear", stand_ins.projection),
        ("torch", "matmul", stand_ins.projection),
        (_TENSOR, "matmul", stand_ins.projection),
        (_TENSOR, "__matmul__", stand_ins.projection),
    ),
    "During a forward, outside the layers",
    "To defer the logits. Only in a step that may need that, or before it for a teacher",
)
AUTOCAST_DEVICE = PatchGroup(
    Attributes(("torch:autocast", "__init__", stand_ins.autocast_init)),
    "During a dry run",
    "Its tensors are on the CPU, so a forward's own autocast block for CUDA must apply there",
)
CHECKPOINTS = PatchGroup(
    Attributes(
        (_CHECKPOINT, checkpoints.CALLED_GENERATOR, checkpoints.non_reentrant),
        (f"{_CHECKPOINT}:CheckpointFunction", "apply", checkpoints.reentrant),
    ),
    "Until `remove()`, and during a dry run",
    "To take over a model's own calls of `checkpoint`, which looks these up however it was "
    "imported. Calls that have nothing to do with the model run as before",
    [f"{_CHECKPOINT}.{name}" for name in (checkpoints.GENERATOR, "CheckpointFunction.apply")],
)
COMPOSITE_OVERRIDES = PatchGroup(
    composites.CompositeOverrides(),
    TRACING,
    "These round differently under a dispatch mode, so the Python engine steps aside for them",
    [f"aten::{name}" for name in composites.NOTICE_A_MODE],
)
BACKEND_CALL = PatchGroup(
    Attributes(
        ("torch._dynamo.output_graph:OutputGraph", "call_user_compiler", partitioner.backend_call)
    ),
    "Until `remove()`, and only once a layer is compiled",
    "To find the graphs that hold layers, and to tie each to what it saves",
)
PARTITIONER = PatchGroup(
    Attributes(
        (partitioner.MODULE, "_extract_fwd_bwd_modules", partitioner.split),
        (
            "torch._dynamo.backends.distributed",
            "bucket_has_external_output",
            partitioner.bucket_end,
        ),
    ),
    "While such a graph is compiled",
    "To choose what it saves, under any backend that has a partitioner, and to keep DDP from "
    "cutting it within a layer",
)
DDP_FORWARD = PatchGroup(
    Attributes(
        (
            "torch.nn.parallel:DistributedDataParallel",
            "_pre_forward",
            partial(stand_ins.untraced, after=ddp.note_forward),
        )
    ),
    ATTACHED,
    "To find a wrapper around the model, and to keep its buckets out of traces",
)
FSDP_GROUPS = PatchGroup(
    Attributes(
        (
            fsdp.GROUP_CLASS,
            "wait_for_unshard",
            partial(stand_ins.untraced, after=fsdp.note_gathered),
        ),
        *(
            (fsdp.GROUP_CLASS, name, stand_ins.untraced)
            for name in ("unshard", "reshard", "post_backward")
        ),
    ),
    ATTACHED,
    "To keep FSDP2's gathered weights and buffers out of traces",
)
DEEPSPEED = PatchGroup(
    Attributes(
        (
            zero.ENGINE_CLASS,
            "_backward_prologue",
            partial(stand_ins.untraced, after=zero.note_backward),
        ),
        (zero.INIT_CLASS, "_all_gather", zero.unseen),
        *(
            (zero.HOOKS_CLASS, f"{when}_sub_module_{direction}_function", zero.unseen)
            for direction in ("forward", "backward")
            for when in ("pre", "post")
        ),
    ),
    "Until `remove()`, and only under DeepSpeed",
    "To know which passes every rank takes, and to keep ZeRO-3's gathers out of traces",
)

TABLE = (
    POINTERS,
    CUSTOM_FUNCTIONS,
    HOOK_SWITCHES,
    CROSS_ENTROPY,
    PROJECTIONS,
    AUTOCAST_DEVICE,
    BACKWARD_ENTRY,
    ALIASES,
    CHECKPOINTS,
    COMPOSITE_OVERRIDES,
    BACKEND_CALL,
    PARTITIONER,
    DDP_FORWARD,
    FSDP_GROUPS,
    DEEPSPEED,
)
