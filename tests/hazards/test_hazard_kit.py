"""The comparison that every other test here relies on must be able to fail."""

import pytest
import torch
from hazard_kit import HIDDEN_BYTES, Stack, assert_same, check, torch_state, train
from torch.utils.checkpoint import checkpoint


def test_an_ordinary_model_passes():
    check(Stack, ("selective", "attention", "full", "sqrt", "budget", "none"), frees=0)
    check(Stack)


def test_one_bit_of_one_late_gradient_is_noticed():
    def flip_a_bit(model, loss):
        loss.backward()
        if model.step == 3:
            model.stem.bias.grad.view(torch.int32)[-1] ^= 1

    with pytest.raises(AssertionError, match=r"stem\.bias\.grad at step 3"):
        assert_same(train(Stack, finish=flip_a_bit), train(Stack))


def test_checkpointing_that_draws_again_is_noticed():
    def dropout(_, hidden):
        return torch.dropout(hidden, 0.5, True)

    def careless(block, hidden):
        return checkpoint(dropout, block, hidden, use_reentrant=False, preserve_rng_state=False)

    with pytest.raises(AssertionError, match="differs from plain"):
        assert_same(train(lambda: Stack(careless)), train(lambda: Stack(dropout)))


def test_freeing_too_little_is_noticed():
    with pytest.raises(AssertionError, match="freed"):
        check(Stack, ("attention",), frees=HIDDEN_BYTES)


def test_a_mode_or_patch_left_behind_is_noticed(monkeypatch):
    before = torch_state()
    with torch.autograd.graph.save_on_cpu():
        assert torch_state() != before
    monkeypatch.setattr(torch.Tensor, "numpy", lambda _: None)
    assert torch_state() != before
