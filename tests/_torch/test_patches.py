"""Torch is patched only as the table says, and is left as it was found."""

import ast
import gc
from pathlib import Path

import pytest
import torch
from hazard_kit import Stack, mean_square, torch_state
from torch.optim.optimizer import _global_optimizer_post_hooks

from recomp_plugin import attach
from recomp_plugin._torch import composites, patches

ROOT = Path(__file__).parents[2]


def whole_state():
    kernels = [torch._C._dispatch_dump(f"aten::{name}") for name in composites.NOTICE_A_MODE]
    return torch_state(), kernels, len(_global_optimizer_post_hooks)


def noticing(_, hidden):
    """Keeps the overrides of composite operators in place between steps."""
    return hidden / torch.linalg.svdvals(hidden[0, :4, :4].detach()).mean()


@pytest.mark.parametrize("odd", [None, noticing])
def test_torch_is_as_it_was_found_after_remove(odd, engine):
    gc.collect()
    model = Stack(odd)
    mean_square(model, 0).backward()
    before = whole_state()
    handle = attach(model, engine=engine, activation_budget="1GB" if odd else None)
    for step in range(3):
        mean_square(model, step).backward()
    outstanding = mean_square(model, 0)
    assert whole_state() != before
    handle.remove()
    assert whole_state() == before
    outstanding.backward()
    assert whole_state() == before


def test_a_patch_that_somebody_makes_meanwhile_stays(monkeypatch):
    model, calls = Stack(), []
    monkeypatch.setattr(torch.Tensor, "numpy", torch.Tensor.numpy)
    with attach(model):
        loss = mean_square(model, 0)
        beneath = torch.Tensor.numpy

        def theirs(tensor):
            calls.append(tensor)
            return beneath(tensor)

        torch.Tensor.numpy = theirs
        loss.backward()
        mean_square(model, 1).backward()
    assert torch.Tensor.numpy is theirs
    assert torch.ones(2).numpy().tolist() == [1, 1] and len(calls) == 1


def test_the_docs_show_the_table():
    page = (ROOT / "docs" / "patches.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| `")]
    assert rows == [
        f"| {', '.join(f'`{name}`' for name in group.names)} | {group.lifetime} | {group.reason} |"
        for group in patches.TABLE
    ]
    groups = [item for item in vars(patches).values() if isinstance(item, patches.PatchGroup)]
    assert set(groups) == set(patches.TABLE)


def test_no_other_package_imports_a_private_part_of_torch():
    """Ruff's SLF001 does the same for attributes."""
    imported = []
    for path in (ROOT / "recomp_plugin").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())) if "_torch" not in path.parts else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                home = getattr(node, "module", None)
                imported += [f"{home}.{each.name}" if home else each.name for each in node.names]
    from_torch = [name for name in imported if name.startswith("torch.")]
    assert from_torch and not [name for name in from_torch if "._" in name]
