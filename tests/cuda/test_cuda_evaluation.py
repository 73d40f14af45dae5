"""Evaluation and the demand for host memory on a GPU, against its allocators."""

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import ON_A_GPU
from engines import attach
from support import GPT, MIB, tokens

from benchmarks.memory import allocator_peak
from recomp_plugin.devices import device_for
from recomp_plugin.offload.links import HostLink

pytestmark = ON_A_GPU
WORDS = 2048


def model_and_batch():
    model = GPT(2, width=16, heads=1, vocabulary=WORDS, dropout=0, fused=True).eval()
    return model, tokens(2, 256, WORDS).cuda()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_moved_after_attach_is_evaluated_with_plain_bits(mode, dtype):
    (model, batch), losses = model_and_batch(), []
    logits = batch.numel() * WORDS * (dtype or torch.float32).itemsize

    def evaluate():
        with mode(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            rows = model(batch).flatten(0, 1)
            losses.append(F.cross_entropy(rows, batch.flatten(), reduction="none"))

    with attach(model, activation_budget=int(1.5 * logits)):
        model.cuda()
        evaluate()  # cuBLAS allocates its workspace once.
        peak = allocator_peak(evaluate, "cuda")
    assert peak <= 1.5 * logits < allocator_peak(evaluate, "cuda")
    assert torch.equal(*losses[1:])


@pytest.mark.parametrize("exact", [True, False])
def test_a_write_that_no_version_counts_does_not_reach_held_logits(exact):
    model, batch = model_and_batch()
    with torch.no_grad():
        plain = model.cuda()(batch)
        with attach(model, activation_budget=int(plain.nbytes * (0.5 + exact)), exact=exact):
            logits = model(batch)
            model.head.weight.data.mul_(2)
            model(batch)
            assert type(logits) is not torch.Tensor and torch.equal(logits, plain)


def test_pinned_memory_is_not_rounded_up_to_a_power_of_two():
    device, size = device_for(torch.device("cuda", 0)), 129 * MIB
    link = HostLink(device, device.copy_stream(), 1 << 30)
    data = torch.empty(size, dtype=torch.uint8, device="cuda")
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    link.wait(link.send(data, link.space.take(size)))
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before < size + 64 * MIB
