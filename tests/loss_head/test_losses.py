"""Distillation and the other losses that people write, with logits held once or never made."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from losses import ALONE, BATCH, DISTILLATION, LOGIT_BYTES, MASK, VOCABULARY, flat, hinton, kl
from marks import slow
from support import GPT, Measured, checkpointed, tokens
from torch import nn

from recomp_plugin import BudgetError, RebuildError, attach, plan_model

pytestmark = [
    pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning"),
    pytest.mark.filterwarnings("ignore:reduction. 'mean' divides"),
]
QUICK = "batchmean", "stacked mixture", "few rows", "categorical", "slice in place"


def some_quick(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


class Pair:
    """A student, and a teacher of twice its width."""

    def __init__(self, loss, teacher_is="attached", dtype=torch.float32, mode=torch.no_grad):
        self.student, self.teacher = (
            GPT(layers=2, width=width, heads=1, vocabulary=VOCABULARY, fused=True, dropout=0)
            for width in (16, 32)
        )
        self.student.to(dtype)
        self.teacher.to(dtype).requires_grad_(False)
        self._loss, self._teacher_is, self._mode = loss, teacher_is, mode

    def loss(self):
        if self._teacher_is == "absent":
            return self._loss(self.student(BATCH))
        logits = self.student(BATCH) if self._teacher_is == "last" else None
        with self._mode():
            targets = self.teacher(BATCH)
        return self._loss(self.student(BATCH) if logits is None else logits, targets)

    def plain(self):
        return Measured(self.student, self.loss)

    def within(self, share, steps=2, **options):
        """Steps within ``share`` of one set of fp32 logits."""
        models = [self.student, self.teacher] if self._teacher_is == "attached" else self.student

        def enclosed():
            with handle.step():
                return self.loss()

        with attach(models, activation_budget=int(share * LOGIT_BYTES), **options) as handle:
            measured = [Measured(self.student, enclosed) for _ in range(steps)]
        assert max(step.peak for step in measured) <= share * LOGIT_BYTES
        return measured


def is_near(step, plain, tolerance=1e-5):
    pairs = zip(step.state[:-1], plain.state[:-1], strict=True)
    is_close = all((ours - theirs).norm() <= tolerance * theirs.norm() for ours, theirs in pairs)
    return is_close and step.loss == pytest.approx(plain.loss, rel=tolerance)


def pair_for(name, **settings):
    if name in ALONE:
        return Pair(ALONE[name], "absent", **settings), 1.5
    return Pair(DISTILLATION[name], **settings), 3 if name == "stacked mixture" else 2.7


@pytest.mark.parametrize("name", some_quick([*DISTILLATION, *ALONE]))
def test_each_set_of_logits_is_held_once_with_the_same_bits(name):
    pair, share = pair_for(name)
    plain = pair.plain()
    assert plain.peak > share * LOGIT_BYTES
    assert all(step.equals(plain) for step in pair.within(share))


@pytest.mark.parametrize("name", some_quick([*DISTILLATION, *ALONE]))
def test_no_logits_are_made(name):
    pair, _ = pair_for(name)
    share = {"stacked mixture": 1.05, "margin": 1.2}.get(name, 0.7)
    plain = pair.plain()
    assert all(is_near(step, plain) for step in pair.within(share, exact=False))


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("name", ["hinton", "soft targets", "stacked mixture", "masked rows"])
def test_half_precision_keeps_its_bits(name, autocast):
    pair = Pair(DISTILLATION[name], dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        plain, steps = pair.plain(), pair.within(2.5 if autocast else 1.55)
    assert all(step.equals(plain) for step in steps)


@pytest.mark.parametrize(
    ("teacher_is", "mode"),
    [("first", torch.no_grad), ("last", torch.no_grad), ("first", torch.inference_mode)],
)
def test_a_teacher_need_not_be_attached(teacher_is, mode):
    pair = Pair(kl, teacher_is, mode=mode)
    plain = pair.plain()
    assert all(step.equals(plain) for step in pair.within(2.5))
    assert all(is_near(step, plain) for step in pair.within(0.5, exact=False))
    assert F.linear is torch._C._nn.linear


def test_a_teacher_may_pad_its_vocabulary():
    pair = Pair(lambda s, t: kl(s, t[..., :VOCABULARY]), "first")
    pair.teacher.head = nn.Linear(32, VOCABULARY + 24)
    plain = pair.plain()
    assert all(step.equals(plain) for step in pair.within(2.5))


@pytest.mark.slow
def test_an_attached_teacher_may_run_outside_the_step():
    pair, seen = Pair(kl), []
    plain = pair.plain()

    def loss():
        with torch.no_grad():
            targets = pair.teacher(BATCH)
        seen.append(type(targets))
        with handle.step():
            return kl(pair.student(BATCH), targets)

    with attach([pair.student, pair.teacher], memory_budget=6 * LOGIT_BYTES) as handle:
        steps = [Measured(pair.student, loss) for _ in range(2)]
    assert seen[0] is not torch.Tensor
    assert all(step.equals(plain) and step.peak < 6 * LOGIT_BYTES < plain.peak for step in steps)


def test_a_teacher_that_came_before_the_plan_makes_way():
    pair = Pair(DISTILLATION["stacked mixture"])
    plain = pair.plain()
    assert all(is_near(step, plain) for step in pair.within(1.4, exact=False))


@pytest.mark.parametrize("share", [2.6, *slow(5, 10)])
def test_exact_false_changes_no_bit_where_both_sets_fit(share):
    pair = Pair(hinton)
    plain = pair.plain()
    assert all(step.equals(plain) for step in pair.within(share, exact=False))


def test_targets_that_were_made_earlier_are_not_copied():
    targets = torch.rand(*BATCH.shape, VOCABULARY).softmax(-1)
    pair = Pair(lambda s: F.cross_entropy(flat(s), flat(targets)), "absent")
    plain = pair.plain()
    assert all(step.equals(plain) for step in pair.within(1.3))
    assert all(is_near(step, plain) for step in pair.within(0.4, exact=False))


def rewritten(write):
    """Autograd does not save what is added, so its owner may change it before backward."""

    def loss(s):
        bias = torch.linspace(0, 9, s.numel()).view(s.shape).sin()
        return_to = write(bias)
        total = s + bias
        return_to()
        return F.cross_entropy(flat(total), BATCH.flatten())

    return loss


def mask_rewritten(s):
    mask, weights = MASK.clone(), torch.ones(*MASK.shape, 1)
    kept = (s.detach() * weights).masked_fill(mask[..., None], 0)
    mask.zero_(), weights.zero_()
    return F.cross_entropy(flat(s + kept), BATCH.flatten())


def twice(s):
    loss = kl(s, s.detach() * 2)
    loss.backward(retain_graph=True)
    return loss


def penalised(s):
    loss = kl(s[MASK], s.detach()[MASK] * 2)
    return loss + torch.autograd.grad(loss, s, create_graph=True)[0].square().sum()


def overlapping(s):
    s = s * 1
    s[:, 1:] += s[:, :-1].detach().clone()
    s[0] = s[1]
    return F.cross_entropy(flat(s), BATCH.flatten())


def learned_bias(s):
    bias = torch.zeros(s.shape, requires_grad=True)
    bias.register_hook(lambda gradient: kinds.append(type(gradient)))
    return (s + bias).log_softmax(-1).sum()


kinds = []
AWKWARD = {
    "written": rewritten(lambda bias: bias.zero_),
    "written through data": rewritten(lambda bias: bias.data.zero_),
    "written through numpy": rewritten(lambda bias: functools.partial(bias.numpy().fill, 0)),
    "mask written": mask_rewritten,
    "twice": twice,
    "penalty": penalised,
    "overlapping": overlapping,
    "learned bias": learned_bias,
    "learned temperature": lambda s: kl(s / s[0, 0, 0].exp(), s.detach().flip(0)),
    "rows out of order": lambda s: s[[2, 0, 0]].log_softmax(-1).mean(),
    "no rows": lambda s: s[MASK & ~MASK].log_softmax(-1).sum() + s.mean(),
    "sum of the logits": lambda s: s.sum(-1).square().mean() + s.sum((0, 1)).square().mean(),
    "odd width": lambda s: torch.logaddexp(s[..., :2001], s[..., 5:2006] * 3).sigmoid().sum(),
    "largest": lambda s: s.log_softmax(-1).max() + s.softmax(-1).amax(-1).sum(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_losses_train_as_in_plain_training(name):
    seen = []
    pair = Pair(lambda s: seen.append(type(s)) or AWKWARD[name](s), "absent")
    plain = pair.plain()
    assert pair.within(100, steps=1)[0].equals(plain)
    assert seen[0] is torch.Tensor is not seen[1] and set(kinds) <= {torch.Tensor}


def test_a_teacher_may_be_updated_before_backward():
    def loss(s, t):
        value = kl(s, t)
        pair.teacher.head.weight.mul_(0.5)
        return value

    pair = Pair(loss)
    state = copy.deepcopy(pair.teacher.state_dict())
    plain = pair.plain()
    pair.teacher.load_state_dict(state)
    assert pair.within(2.5, steps=1)[0].equals(plain)


def test_a_refusal_names_what_was_not_followed():
    pair = Pair(lambda s, t: F.smooth_l1_loss(s, t))
    with pytest.raises(BudgetError, match="made whole for smooth_l1_loss"):
        pair.within(1, exact=False)


class Distilled(nn.Module):
    def __init__(self, pair):
        super().__init__()
        self.student, self.teacher = pair.student, pair.teacher

    def forward(self, batch):
        with torch.no_grad():
            targets = self.teacher(batch)
        return kl(self.student(batch)[batch > 300], targets[batch > 300])


@pytest.mark.slow
@pytest.mark.parametrize(("exact", "share"), [(True, 2.5), (False, 0.5)])
def test_a_dry_run_foretells_the_peak(exact, share):
    model = Distilled(Pair(kl))
    options = {"activation_budget": int(share * LOGIT_BYTES), "exact": exact}
    forecast = plan_model(model, BATCH, **options)
    with attach(model, **options):
        peak = [Measured(model, lambda: model(BATCH)).peak for _ in range(2)][-1]
    assert forecast.fits and peak <= share * LOGIT_BYTES
    assert forecast.activation_peak_bytes == pytest.approx(peak, abs=0.1 * LOGIT_BYTES)


def llama(width):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=2, use_cache=False, **sizes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batchmean", "soft targets", "by hand", "jensen-shannon"])
def test_a_real_vocabulary_fits_a_half_and_a_quarter_of_checkpointings_peak(name):
    torch.manual_seed(0)
    student, teacher, batch = llama(32), llama(64).requires_grad_(False), tokens(2, 256, 32000)

    def loss(scope=contextlib.nullcontext):
        with scope():
            with torch.no_grad():
                targets = teacher(batch).logits
            return DISTILLATION[name](student(batch).logits, targets)

    with checkpointed(student.model.layers):
        full = Measured(student, loss)
    for share, exact in (0.5, True), (0.25, False):
        with attach(student, activation_budget=int(share * full.peak), exact=exact) as handle:
            steps = [Measured(student, lambda: loss(handle.step)) for _ in range(2)]
        assert max(step.peak for step in steps) <= share * full.peak
        assert all(step.equals(full) if exact else is_near(step, full) for step in steps)


def test_a_buffer_of_targets_can_be_reused_but_not_behind_a_product_that_is_held():
    model, buffer = GPT(2, width=16, heads=1, vocabulary=2048, fused=True), torch.empty(0)
    with attach(model, activation_budget="7MiB") as handle:
        for length in (200, 220):
            buffer.resize_(2, length, 2048).uniform_()
            with handle.step():
                product = buffer * model(tokens(2, length, 2048)).log_softmax(-1)
                loss = product.sum(-1).mean()
            loss.backward()
        assert torch.equal(product.sum(-1).mean(), loss)
        buffer.zero_()
        with pytest.raises(RebuildError, match="multiply by a clone"):
            product.sum(-1)
