"""A forward without gradients keeps to the limit that training keeps to, with plain values."""

import gc
from contextlib import ExitStack, nullcontext

import psutil
import pytest
import torch
import torch.nn.functional as F
from engines import attach
from marks import slow
from support import GPT, tokens
from torch import Tensor, nn

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError
from recomp_plugin._torch.listeners import current, open_tapes

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
WORDS, LENGTH = 2048, 256
BATCH = tokens(2, LENGTH, WORDS)
LOGITS = 4 * BATCH.numel() * WORDS
# By ``exact``, a budget for activations. A plain evaluation takes twice the logits.
BUDGETS = {True: int(1.5 * LOGITS), False: int(0.5 * LOGITS)}
MODES = [torch.no_grad, torch.inference_mode]
LINEAR = F.linear


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert current.projection is None and F.linear is LINEAR and not open_tapes


def gpt(width=16):
    return GPT(2, width=width, heads=1, vocabulary=WORDS, dropout=0, fused=True).eval()


def loss_of(logits):
    return F.cross_entropy(logits[:, :-1].reshape(-1, WORDS).float(), BATCH[:, 1:].flatten())


def tight(model, exact):
    return attach(model, activation_budget=BUDGETS[exact], exact=exact)


def measured(evaluate):
    results = []
    peak = allocator_peak(lambda: results.append(evaluate()))
    return results[0], peak


def assert_like(found, plain, exact):
    torch.testing.assert_close(found, plain, **({"rtol": 0, "atol": 0} if exact else {}))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", ["model", "outside", "block", "block first", "batch first"])
def test_it_fits_wherever_the_loss_is(place, mode, exact):
    model = gpt()

    def evaluate(handle=None):
        with ExitStack() as stack:
            if handle and place.endswith("first"):
                stack.enter_context(handle.step(BATCH if place == "batch first" else None))
            stack.enter_context(mode())
            if handle and place == "block":
                stack.enter_context(handle.step(BATCH))
            return model(BATCH, BATCH) if place == "model" else loss_of(model(BATCH))

    plain, plain_peak = measured(evaluate)
    with tight(model, exact) as handle:
        loss, peak = measured(lambda: evaluate(handle))
    assert_like(loss, plain, exact)
    assert peak <= BUDGETS[exact] < plain_peak


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("exact", [True, *slow(False)])
def test_autocast_keeps_its_values(mode, exact):
    model = gpt()

    def evaluate():
        with mode(), torch.autocast("cpu", torch.bfloat16):
            logits = model(BATCH).float()
            return loss_of(logits), logits.argmax(-1)

    plain, _ = measured(evaluate)
    with tight(model, exact):
        found, peak = measured(evaluate)
    assert_like(found, plain, exact)
    assert peak <= min(LOGITS, BUDGETS[exact])


@pytest.mark.parametrize("exact", [True, False])
def test_the_smallest_budget_for_training_holds_a_loop_that_keeps_its_last_logits(exact):
    model, losses = gpt(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def train():
        model(BATCH, BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run():
        for _ in range(2):
            train()
            with torch.no_grad():
                for _ in range(2):
                    logits = model(BATCH)
                    losses.append(loss_of(logits))
            del logits

    with attach(model, memory_budget=3 * weights, exact=exact), pytest.raises(BudgetError) as error:
        train()
    budget, error = error.value.minimum_bytes, None
    optimizer.zero_grad()
    gc.collect()
    with attach(model, memory_budget=budget, exact=exact):
        assert weights + allocator_peak(run) <= budget < weights + 2 * LOGITS
    with torch.no_grad():
        assert_like(losses[-1], loss_of(model(BATCH)), exact)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", ["optimizer", "data", "load", "another forward"])
def test_logits_can_be_read_after_the_weights_have_changed(change, mode, exact):
    model = gpt()
    with mode():
        plain = model(BATCH)
    with tight(model, exact):
        with mode():
            logits = model(BATCH)
        assert type(logits) is not Tensor
        if change == "optimizer":
            model.head.weight.grad = torch.ones_like(model.head.weight)
            torch.optim.SGD(model.parameters(), lr=1).step()
        elif change == "load":
            model.load_state_dict({name: 2 * t for name, t in model.state_dict().items()})
        else:
            model.head.weight.data[1000, 3] += 1
        if change == "another forward":
            with mode():
                model(BATCH)
        assert torch.equal(logits, plain)


@pytest.mark.parametrize("mode", MODES)
def test_reads_and_writes_give_plain_values(mode):
    model = gpt()

    def use():
        with mode():
            total, logits = torch.zeros(2, LENGTH, WORDS), model(BATCH)
            last, best = logits[:, -1].double(), logits.argmax(-1)
            logits /= 2
            flipped = logits.transpose(0, 1).reshape(-1, WORDS)
            total += logits
            logits[0, 0] = 0
            return last + 0, best, flipped, total, logits.topk(3).values, logits.numpy()

    plain = use()
    with tight(model, exact=True):
        assert_like(use(), plain, exact=True)


def test_pieces_that_are_collected_do_not_keep_their_logits():
    model, pieces = gpt(), []

    def collect():
        with torch.no_grad():
            pieces.extend(model(BATCH)[:, -1].clone() for _ in range(24))

    with tight(model, exact=True):
        assert allocator_peak(collect) <= BUDGETS[True]
    with torch.no_grad():
        assert torch.equal(pieces[0], model(BATCH)[:, -1])


def test_logits_can_be_part_of_a_later_graph():
    model = gpt()

    def calibrate():
        temperature = nn.Parameter(torch.tensor(2.0))
        with torch.no_grad():
            logits = model(BATCH)
        loss_of(logits / temperature).backward()
        return temperature.grad

    plain = calibrate()
    with tight(model, exact=True):
        assert torch.equal(calibrate(), plain)


def test_a_head_outside_the_model_needs_a_block():
    model = gpt()
    head, model.head = model.head, nn.Identity()
    with torch.no_grad():
        plain = loss_of(head(model(BATCH)))
        with tight(model, exact=True) as handle, handle.step():
            loss, peak = measured(lambda: loss_of(head(model(BATCH))))
    assert torch.equal(loss, plain) and peak <= BUDGETS[True]


@pytest.mark.parametrize(
    "options", [{}, {"memory_budget": "1GB"}, {"activation_budget": "1GB", "exact": False}]
)
@pytest.mark.parametrize("mode", MODES)
def test_with_room_nothing_is_deferred_or_patched(mode, options):
    model, seen = gpt(), []
    model.head.register_forward_hook(lambda *_: seen.append(F.linear))
    with attach(model, **options), mode():
        assert type(model(BATCH)) is Tensor
    assert seen == [LINEAR]


def test_the_device_is_a_limit_too(monkeypatch):
    model = gpt()
    memory = psutil.virtual_memory()._replace(available=2 * LOGITS)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with attach(model), torch.no_grad():
        assert allocator_peak(lambda: model(BATCH, BATCH)) <= BUDGETS[True]


class Generating(GPT):
    def forward(self, tokens, past_key_values=None):
        return super().forward(tokens)

    def generate(self, tokens):
        return self(tokens)


def test_generation_and_policy_none_are_left_alone():
    model = Generating(2, width=16, heads=1, vocabulary=WORDS, fused=True)
    with torch.no_grad():
        with tight(model, exact=False):
            assert type(model(BATCH)) is not Tensor
            assert type(model.generate(BATCH)) is type(model(BATCH, past_key_values=[])) is Tensor
        with attach(model, activation_budget=LOGITS, policy="none"):
            assert type(model(BATCH)) is Tensor


@pytest.mark.parametrize("enclosed", [False, True])
def test_an_evaluation_that_fails_leaves_nothing(enclosed):
    model = gpt()
    with tight(model, exact=True) as handle, torch.no_grad():
        with pytest.raises(IndexError), handle.step() if enclosed else nullcontext():
            model(BATCH, BATCH + WORDS)
        assert current.projection is None and F.linear is LINEAR
        assert allocator_peak(lambda: model(BATCH, BATCH)) <= BUDGETS[True]


def test_a_loss_that_needed_more_in_training_is_given_that_room():
    model = gpt()

    def loss():
        chain = [model(BATCH)]
        for _ in range(5):
            chain.append(chain[-1].tanh())
        return loss_of(chain[-1])

    with attach(model, activation_budget=5 * LOGITS) as handle:
        with handle.step():
            loss().backward()
        with torch.no_grad():
            assert allocator_peak(loss) <= 5 * LOGITS


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_teacher_that_is_not_attached_may_run_first(mode, exact):
    model, teacher, budget = gpt(), gpt(24), BUDGETS[exact] + exact * LOGITS

    def evaluate(block):
        with mode(), block():
            targets = teacher(BATCH).softmax(-1)
            return (targets * model(BATCH).log_softmax(-1)).sum(-1).mean()

    plain, plain_peak = measured(lambda: evaluate(nullcontext))
    with attach(model, activation_budget=budget, exact=exact) as handle:
        found, peak = measured(lambda: evaluate(handle.step))
    assert peak <= budget < plain_peak
    assert_like(found, plain, exact)
