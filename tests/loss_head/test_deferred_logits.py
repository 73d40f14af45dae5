"""Logits that are held once, or never made: every route to a loss, and every other use."""

import copy
import gc
import io
import itertools
import pickle
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from support import GPT, Measured, tokens
from torch import nn

from recomp_plugin import BudgetError, RebuildError, attach

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
# Odd, so that rows have every alignment.
VOCABULARY = 4001
BATCH = tokens(3, 171, VOCABULARY)
LOGIT_BYTES = 4 * BATCH.numel() * VOCABULARY


def small_model():
    return GPT(layers=2, width=16, heads=1, vocabulary=VOCABULARY, fused=True, dropout=0)


def cross_entropy(logits, labels=BATCH, **settings):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **settings)


def picked(scores, labels=BATCH):
    return scores.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def preference(log_p):
    return -F.logsigmoid(log_p[0].mean() - log_p[1:].mean())


def in_place(logits):
    logits /= 0.7
    return cross_entropy(logits)


def with_entropy(logits):
    log_p = logits.log_softmax(-1)
    return -picked(log_p).mean() + 0.01 * (log_p.exp() * log_p).sum(-1).mean()


def row_by_row(logits):
    totals = torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
    return preference(torch.gather(logits, dim=-1, index=BATCH.unsqueeze(-1)).squeeze(-1) - totals)


IGNORED = BATCH.masked_fill(BATCH % 3 == 0, -100)
LOSSES = {
    "mean": cross_entropy,
    "ignored": lambda z: cross_entropy(z, IGNORED, reduction="sum") / 7,
    "per token": lambda z: cross_entropy(z, IGNORED, reduction="none").square().mean(),
    "class weights": lambda z: cross_entropy(z, IGNORED, weight=torch.linspace(1, 2, VOCABULARY)),
    "smoothing": lambda z: cross_entropy(z, IGNORED, label_smoothing=0.1),
    "shift": lambda z: cross_entropy(z[..., :-1, :].contiguous(), BATCH[:, 1:]),
    "prefix": lambda z: cross_entropy(z[:, 5:-1], BATCH[:, 6:]),
    "padded vocabulary": lambda z: cross_entropy(z[..., :3990], BATCH % 3990),
    "temperature": lambda z: cross_entropy(z / torch.tensor(0.7)),
    "in place": in_place,
    "soft cap": lambda z: cross_entropy(torch.tanh(z / 3) * 3),
    "constant bias": lambda z: cross_entropy(z + torch.linspace(0, 1, VOCABULARY)),
    "z-loss": lambda z: cross_entropy(z) + 1e-3 * z.logsumexp(-1).square().mean(),
    "accuracy": lambda z: cross_entropy(z) + (z.argmax(-1) == BATCH).float().mean(),
    "log_softmax": lambda z: preference(picked(z[:, :-1].log_softmax(-1), BATCH[:, 1:])),
    "logsumexp": lambda z: preference(picked(z / 0.9) - (z / 0.9).logsumexp(-1)),
    "entropy": with_entropy,
    "reversed": lambda z: cross_entropy(1 - z),
    "softmax": lambda z: picked(z.softmax(-1)).log().mean(),
    "row by row": row_by_row,
}


def run(model, loss, share, steps=2, **options):
    """The plain step, and the steps within ``share`` of the fp32 logits' size."""
    plain, budget = Measured(model, loss), int(share * LOGIT_BYTES)

    def enclosed():
        with handle.step():
            return loss()

    with attach(model, activation_budget=budget, **options) as handle:
        measured = [Measured(model, enclosed) for _ in range(steps)]
    assert max(step.peak for step in measured) <= budget < plain.peak
    return plain, measured, handle.plan.to_dict()


def worst_error(step, plain):
    pairs = zip(step.state[:-1], plain.state[:-1], strict=True)
    return max(
        float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)) for ours, theirs in pairs
    )


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_held_once_with_the_same_bits(name):
    model = small_model()

    def loss():
        logits = model(BATCH)
        return LOSSES[name](logits * 1.5 if name == "in place" else logits)

    plain, steps, plan = run(model, loss, 1.5)
    assert all(step.equals(plain) for step in steps)
    assert plan["loss_head"] == "resident" and plan["loss_in_blocks"]
    assert plan["activation_peak_bytes"] == pytest.approx(steps[-1].peak, rel=0.05)
    assert plan["plain_activation_peak_bytes"] == pytest.approx(plain.peak, rel=0.05)


@pytest.mark.parametrize("name", ["ignored", "prefix", "soft cap", "log_softmax", "logsumexp"])
def test_the_logits_are_never_made(name):
    model = small_model()
    plain, steps, plan = run(model, lambda: LOSSES[name](model(BATCH)), 0.55, exact=False)
    assert plan["loss_head"] == "never_made"
    assert max(worst_error(step, plain) for step in steps) < 1e-5


def test_with_room_for_two_copies_no_softmax_is_taken_twice():
    model = small_model()
    plain, steps, plan = run(model, lambda: model(BATCH, BATCH), 2.4)
    assert all(step.equals(plain) for step in steps)
    assert plan["loss_head"] == "blocks" and not plan["replayed_flops"]
    assert plan["activation_peak_bytes"] == pytest.approx(steps[-1].peak, rel=0.02)


@pytest.mark.parametrize("share", [1.5, 2.5])
def test_exact_false_changes_no_bit_where_it_is_not_needed(share):
    model = small_model()
    plain, steps, _ = run(model, lambda: model(BATCH, BATCH), share, exact=False)
    assert all(step.equals(plain) for step in steps)


class TiedByHand(nn.Module):
    def __init__(self, embedding, product):
        super().__init__()
        self.embedding, self.product = [embedding], product

    def forward(self, x):
        return self.product(x, self.embedding[0].weight)


def with_head(kind):
    model = small_model()
    if kind == "frozen":
        model.head.requires_grad_(False)
    elif kind == "lora alone":
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["head"]), model)
    elif kind == "lora":
        settings = {"r": 4, "lora_dropout": 0.1, "init_lora_weights": False}
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["head", "up"], **settings), model
        )
    elif kind == "tied":
        model.head = TiedByHand(model.embed, lambda x, weight: F.linear(x, weight))
    elif kind == "matmul":
        model.head = TiedByHand(model.embed, lambda x, weight: x @ weight.T)
    return model


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("kind", ["frozen", "lora", "lora alone", "tied", "matmul"])
def test_every_kind_of_head(kind, autocast):
    model = with_head(kind)

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return model(BATCH, BATCH)

    products = (2 if "lora" in kind else 1) / (2 if autocast else 1)
    plain, steps, _ = run(model, loss, products + 0.4)
    assert all(step.equals(plain) for step in steps)
    if not autocast:
        plain, steps, _ = run(model, loss, 0.5, exact=False)
        assert max(worst_error(step, plain) for step in steps) < 1e-5


def test_the_casts_of_cudas_autocast_are_followed():
    """There the softmax runs in the logits' own type, and the cast comes after it."""
    model = small_model().bfloat16()

    def loss():
        return F.nll_loss(model(BATCH).flatten(0, 1).log_softmax(1).float(), BATCH.flatten())

    plain, steps, _ = run(model, loss, 0.8)
    assert all(step.equals(plain) for step in steps)


def test_two_forwards_share_a_backward():
    model = small_model()

    def loss():
        return sum(picked(model(x).log_softmax(-1), x).mean() for x in (BATCH, BATCH.flip(0)))

    plain, steps, _ = run(model, loss, 2.6)
    assert all(step.equals(plain) for step in steps)
    plain, steps, _ = run(model, loss, 1.45, exact=False)
    assert max(worst_error(step, plain) for step in steps) < 1e-5


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_a_reference_pass_without_gradients_is_deferred_too(first):
    model = small_model()

    def log_p(trains):
        with torch.set_grad_enabled(trains):
            return picked(model(BATCH)[:, :-1].log_softmax(-1), BATCH[:, 1:])

    def loss():
        return preference(log_p(not first) * 2 - log_p(first))

    plain, steps, _ = run(model, loss, 1.45 if first else 2.45, steps=3)
    assert all(step.equals(plain) for step in steps)
    for share in (0.55, 1.4):
        plain, steps, _ = run(model, loss, share, steps=3, exact=False)
        assert max(worst_error(step, plain) for step in steps) < 1e-5


def test_an_occasional_read_for_a_log_stays_within_the_budget():
    model, calls = small_model(), itertools.count()

    def loss():
        logits = model(BATCH)
        value = cross_entropy(logits)
        if next(calls) == 3:
            logits.detach().mean()
        return value

    plain, steps, _ = run(model, loss, 1.4, steps=5)
    assert all(step.equals(plain) for step in steps)


def test_a_refusal_names_the_operator_that_needed_the_whole():
    model = small_model()
    with pytest.raises(BudgetError, match="made whole for _log_softmax"):
        run(model, lambda: OTHER_LOSSES["classes first"](model(BATCH)), 1.5)


def test_logits_with_no_backward_of_their_own_outlast_an_update():
    model = small_model()
    expected = model(BATCH).detach()
    with attach(model, activation_budget=LOGIT_BYTES // 2, exact=False) as handle, handle.step():
        held = model(BATCH)
        cross_entropy(held)
        model(BATCH, BATCH).backward()
    model.head.weight.data[1001] += 1
    assert torch.equal(held, expected)


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def under_inference_mode(logits):
    with torch.inference_mode():
        return logits[:, 3].reshape(-1) * 2


def written(logits):
    alias = logits.detach().clone()
    alias[0, :, 1] = 5
    alias.unsqueeze_(0)
    return alias


READS = {
    "clone": lambda z: z.detach().clone(),
    "piece": lambda z: z.detach()[:, -1].double(),
    "topk": lambda z: z.topk(3).values,
    "mean": lambda z: z.mean(),
    "transposed": lambda z: z.transpose(1, 2).softmax(1),
    "mask": lambda z: z[BATCH > 100],
    "numpy": lambda z: torch.from_numpy(z.detach().numpy().copy()),
    "list": lambda z: torch.tensor(z[0, :2].tolist()),
    "item": lambda z: torch.tensor(z[1, 2, 3].item()),
    "data": lambda z: z.data + 1,
    "bits": lambda z: z.detach().view(torch.int32) + 0,
    "dlpack": lambda z: torch.from_dlpack(z.detach()).clone(),
    "saved": saved_and_loaded,
    "pickled": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "copied": lambda z: copy.deepcopy(z.detach()),
    "printed": lambda z: torch.tensor(list(f"{z.detach()} {z[0, 0, 0]:.3f}".encode())),
    "inference mode": under_inference_mode,
    "written": written,
}


def read_at(when, read, options):
    model = small_model()
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1), []
    with attach(model, **options) as handle:
        with handle.step():
            logits = model(BATCH) / 2
            found += [read(logits)] if when == "before the loss" else []
            loss = cross_entropy(logits)
        found += [read(logits)] if when == "before backward" else []
        loss.backward()
        optimizer.step()
    found += [read(logits)] if when == "after the update" else []
    return [*found, logits, *model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before the loss", "before backward", "after the update"])
def test_any_read_gives_the_forwards_values(when):
    for name, read in READS.items():
        plain = read_at(when, read, {"policy": "none"})
        ours = read_at(when, read, {"activation_budget": "1GB"})
        assert type(ours[1]) is not torch.Tensor, "the logits were not deferred"
        assert all(map(torch.equal, ours, plain)), name


def hooked(logits):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return cross_entropy(logits)


def overwritten(logits):
    logits = logits + 0
    logits[..., 0] = -1e4
    logits[:, :4].mul_(2)
    return cross_entropy(logits)


def changed_afterwards(logits):
    scale = torch.full((VOCABULARY,), 2.0)
    shifted = logits + scale
    loss = cross_entropy(shifted)
    scale.zero_()
    with torch.no_grad():
        shifted.zero_()
    return loss


def rebound(logits):
    other = torch.zeros(logits.shape)
    other.data = (logits + 1).detach()
    logits.data = logits.data * 2
    first = cross_entropy(logits)
    logits.data = other
    return first + cross_entropy(logits)


def penalised(logits):
    loss = cross_entropy(logits)
    (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + slope.square().sum()


def twice(logits):
    loss = cross_entropy(logits)
    loss.backward(retain_graph=True)
    return loss


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.data_ptr()
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


OTHER_LOSSES = {
    "hook": hooked,
    "overwritten": overwritten,
    "changed afterwards": changed_afterwards,
    "rebound": rebound,
    "penalty": penalised,
    "twice": twice,
    "classes first": lambda z: F.cross_entropy(z.transpose(1, 2), BATCH),
    "soft targets": lambda z: F.cross_entropy(z[0], torch.ones(171, VOCABULARY) / VOCABULARY),
    "distilled": lambda z: cross_entropy(z) + F.mse_loss(z, torch.ones(z.shape)),
    "sequence first": lambda z: cross_entropy(z.transpose(0, 1), BATCH.T),
    "custom function": lambda z: cross_entropy(Doubled.apply(z)),
    "checkpoint": lambda z: torch.utils.checkpoint.checkpoint(
        cross_entropy, z, use_reentrant=False
    ),
    "compiled": lambda z: torch.compile(cross_entropy, backend="aot_eager", fullgraph=True)(z),
}


@pytest.mark.filterwarnings("ignore:.*steps aside")
@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_any_other_use_trains_as_it_does_in_plain_training(name):
    model, kinds = small_model(), []

    def loss():
        with handle.step():
            logits = model(BATCH)
            kinds.append(type(logits))
            return OTHER_LOSSES[name](logits)

    with attach(model, policy="none") as handle:
        plain = Measured(model, loss)
    with attach(model, activation_budget="1GB") as handle:
        assert Measured(model, loss).equals(plain)
    assert kinds[0] is torch.Tensor is not kinds[1]


@pytest.mark.parametrize("exact", [True, False])
def test_held_logits_cost_nothing_and_outlast_an_update_that_counts_no_version(exact):
    model, held = small_model(), []

    def loss():
        held[:] = [model(BATCH)]
        return cross_entropy(held[0])

    expected = model(BATCH).detach()
    run(model, loss, 1.5 if exact else 0.55, exact=exact)
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert torch.equal(held[0], expected)


def test_a_read_that_comes_too_late_names_the_remedy():
    model = small_model()
    with attach(model, activation_budget=LOGIT_BYTES // 2, exact=False) as handle:
        with handle.step():
            logits = model(BATCH)
            cross_entropy(logits)
        with torch.no_grad():
            model.head.weight.add_(1)
        with pytest.raises(RebuildError, match="Read them before that change, or leave exact=True"):
            logits.sum()


def test_a_wrong_label_gets_torchs_own_error():
    model = small_model()
    with attach(model, activation_budget="1GB"), pytest.raises(IndexError, match="out of bounds"):
        model(BATCH, BATCH + VOCABULARY)
    assert F.linear is torch._C._nn.linear


def test_nothing_outlives_its_step():
    model = small_model()
    gc.disable()
    try:
        with attach(model, activation_budget="1GB") as handle, handle.step():
            logits = model(BATCH)
            source = weakref.ref(logits.cell.content)
            cross_entropy(logits).backward()
            del logits
            assert source() is None
    finally:
        gc.enable()
