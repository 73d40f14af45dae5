"""A metric that is read from the logits stays within the budget, wherever the loop takes it."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from losses import BATCH, LOGIT_BYTES, MASK, VOCABULARY, flat, kl, picked
from support import GPT
from torch.distributions import Categorical

from benchmarks.memory import allocator_peak
from recomp_plugin import attach

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


METRICS = {
    "accuracy": lambda z: (z[:, :-1].contiguous().argmax(-1) == BATCH[:, 1:]).sum(),
    "masked accuracy": lambda z: z[MASK].max(-1).indices.sum(),
    "top-k": lambda z: z.topk(5).indices.sum(),
    "rank": lambda z: (z > picked(z)[..., None]).sum(),
    "entropy": lambda z: entropy(z.detach()).mean(),
    "categorical": lambda z: Categorical(logits=z).entropy().mean(),
    "in chunks": lambda z: torch.cat([entropy(rows) for rows in flat(z).split(12)]).mean(),
    "statistics": lambda z: z.mean() + z.abs().max() + z.isfinite().all(),
}
MOMENTS = "before the loss", "before backward", "after backward", "after the update"
MODES = torch.no_grad, contextlib.nullcontext, torch.inference_mode


def model_of(width):
    return GPT(layers=2, width=width, heads=1, vocabulary=VOCABULARY, fused=True, dropout=0)


def train(metric, moment, mode, share=None, exact=True):
    """Each step's metric, from a loop whose peak is ``share`` of the logits over its state."""
    model, found = model_of(16), []
    optimizer = torch.optim.AdamW(model.parameters())
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def read(logits, now):
        with mode():
            found.extend([metric(logits).item()] if now == moment else [])

    def loop(scope):
        for _ in range(3):
            with scope():
                logits = model(BATCH)
                read(logits, "before the loss")
                loss = F.cross_entropy(flat(logits), BATCH.flatten())
            read(logits, "before backward")
            loss.backward()
            read(logits, "after backward")
            optimizer.step()
            optimizer.zero_grad()
            read(logits, "after the update")

    if share is None:
        loop(contextlib.nullcontext)
        return found
    budget = int(4 * weights + share * LOGIT_BYTES)
    with attach(model, memory_budget=budget, exact=exact) as handle:
        assert weights + allocator_peak(lambda: loop(handle.step), BATCH.device) <= budget
    return found


def cases():
    for row, name in enumerate(METRICS):
        for column, moment in enumerate(MOMENTS):
            is_quick = (row + 2) % 4 == column and row not in (3, 5, 6)
            mode, marks = MODES[(row + column) % 3], () if is_quick else pytest.mark.slow
            yield pytest.param(name, moment, mode, marks=marks, id=f"{name}, {moment}")


@pytest.mark.parametrize(("name", "moment", "mode"), list(cases()))
def test_a_metric_needs_no_logits(name, moment, mode):
    given = METRICS[name], moment, mode
    expected = train(*given)
    assert train(*given, share=1.5) == expected
    assert train(*given, share=0.5, exact=False) == pytest.approx(expected, rel=1e-5)


def test_a_teachers_logits_that_are_held_do_not_last_into_the_next_step():
    student, teacher = model_of(16), model_of(32).requires_grad_(False)
    expected, agreed = teacher(BATCH).argmax(-1), []
    weights = sum(p.nbytes for model in (student, student, teacher) for p in model.parameters())
    budget = int(weights + 2.7 * LOGIT_BYTES)

    def loop():
        for _ in range(3):
            with handle.step():
                logits = student(BATCH)
                targets = teacher(BATCH)
                loss = kl(logits, targets)
            loss.backward()
            agreed.append(torch.equal(targets.argmax(-1), expected))

    with attach([student, teacher], memory_budget=budget) as handle:
        assert allocator_peak(loop, BATCH.device) <= 2.7 * LOGIT_BYTES
    assert agreed == [True] * 3


def test_the_recipe_in_the_docs_trains_as_plain_training_does(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "losses.md").read_text()
    recipe = page.split("```python")[1].split("```")[0]

    def run(budget):
        student, teacher = model_of(16), model_of(32)
        for model in student, teacher:
            model.register_forward_hook(lambda *given: SimpleNamespace(logits=given[2]))
        names = {"student": student, "teacher": teacher, "batches": [(BATCH, MASK)] * 3}
        names["budget"] = budget
        peak = allocator_peak(lambda: exec(recipe, names), BATCH.device)
        return peak, (names["loss"].item(), names["agreement"].item())

    peak, found = run(LOGIT_BYTES)
    plain = contextlib.nullcontext(SimpleNamespace(step=contextlib.nullcontext))
    monkeypatch.setattr("recomp_plugin.attach", lambda *_, **__: plain)
    plain_peak, expected = run(None)
    assert peak < LOGIT_BYTES < plain_peak / 5 and found == pytest.approx(expected, rel=1e-4)
