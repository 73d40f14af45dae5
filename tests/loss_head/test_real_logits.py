"""Deferred logits are a real tensor for every use that is not followed."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from engines import attach
from logit_uses import LEFT_OUT, USES, Small, calls, run
from support import GPT, Measured, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
DEFERRING = {"activation_budget": "3MB"}
WHEN = ["before the loss", "before backward", "after the update"]


@pytest.mark.parametrize("name", USES)
def test_a_use_with_no_operator(name, engine):
    for when in WHEN:
        assert run(USES[name], when, DEFERRING) == run(USES[name], when, None), when


@pytest.mark.slow
@pytest.mark.parametrize("when", WHEN)
def test_every_public_name_of_a_tensor(when):
    names = [name for name in dir(torch.Tensor) if not name.startswith("_")]
    wrong = {
        name
        for name in set(names) - set(LEFT_OUT)
        for call in calls(name)
        if run(call, when, DEFERRING) != run(call, when, None)
    }
    assert len(names) > 500 and not wrong


EXTENSION = """
#include <torch/csrc/utils/pybind.h>
PYBIND11_MODULE(reader, module) {
  module.def("typed", [](at::Tensor t) { return t.data_ptr<float>()[5] += 1; });
  module.def("untyped", [](at::Tensor t) { return ((const float*)t.const_data_ptr())[5]; });
  module.def("unlocked", [](at::Tensor t) { return t.const_data_ptr<float>()[5]; },
             pybind11::call_guard<pybind11::gil_scoped_release>());
}
"""


@pytest.mark.slow
def test_a_cpp_extension_finds_memory(tmp_path):
    home, source = Path(torch.__file__).parent, tmp_path / "reader.cpp"
    source.write_text(EXTENSION)
    command = ["c++", "-std=c++20", "-shared", "-fPIC", source, "-o", tmp_path / "reader.so"]
    command += [f"-I{home / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{home / 'lib'}"]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
    spec = importlib.util.spec_from_file_location("reader", tmp_path / "reader.so")
    reader = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reader)
    for function in (reader.typed, reader.untyped, reader.unlocked):
        for when in WHEN:
            ours, theirs = run(function, when, DEFERRING), run(function, when, None)
            assert ours == theirs and "error" not in ours[0]


def test_with_no_native_engine_foreign_code_gets_an_error_and_no_null_pointer(monkeypatch):
    monkeypatch.setattr("recomp_plugin.engines.build.ENGINE.if_any", lambda: None)
    for name in ("capsule", "address", "data"):
        ours, theirs = (run(USES[name], WHEN[1], options) for options in (DEFERRING, None))
        assert ours[1:] == theirs[1:] and ours[0] in (theirs[0], (False, "error"))


@pytest.mark.parametrize("share", [1.1, 3, 1000])
def test_they_are_ordinary_where_plain_training_fits(share, engine):
    model, kinds = GPT(layers=2, width=16, heads=1, vocabulary=2048), []
    model.head.register_forward_hook(lambda _, __, logits: kinds.append(type(logits)))

    def step(length):
        batch = tokens(2, length, 2048)
        return Measured(model, lambda: model(batch, batch))

    with attach(model, activation_budget=int(share * step(128).peak)):
        for length in (128, 128, 128, 48, 100, 100, 64):
            step(length)
    assert set(kinds[2:]) == {torch.Tensor}


def test_autocasts_copy_of_a_frozen_head_is_not_copied_again():
    model, batch = GPT(layers=2, width=256, heads=1, vocabulary=2048), tokens(2, 64, 2048)
    model.head.requires_grad_(False)
    with attach(model, activation_budget="100MB") as handle, handle.step():
        with torch.autocast("cpu"):
            projection = model(batch).cell.content
        assert not projection.is_lent and projection.held_bytes() == projection.nbytes


WRITES = {
    "data": lambda tensor, alias: tensor.data.mul_(2),
    "old alias": lambda tensor, alias: alias[3, 1].add_(1),
    "numpy": lambda tensor, alias: tensor.detach().numpy().__imul__(2),
    "rebound": lambda tensor, alias: setattr(tensor, "data", alias * 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_held_logits_keep_their_values_when_a_factor_is_written(kind, write):
    def train(options):
        model, found = Small(), []
        if kind == "buffer":
            weight = model.head.weight.detach()
            del model.head.weight
            model.head.register_buffer("weight", weight)
        alias = model.head.weight.data
        with attach(model, **options):
            for when in ("before backward", "after"):
                loss, logits, _ = model(torch.randn(2, 8, 4))
                if when == "before backward":
                    WRITES[write](model.head.weight, alias)
                loss.backward()
                WRITES[write](model.head.weight, alias)
                found += [logits + 0, *(p.grad.clone() for p in model.parameters())]
                del loss, logits
        return found

    assert all(map(torch.equal, train(DEFERRING), train({"policy": "none"})))
