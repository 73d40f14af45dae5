"""A tensor that plain training would not have saved stays its owner's."""

import pytest
import torch
from engines import attach
from owners import check_seed
from support import Measured
from torch import nn

from benchmarks.memory import allocator_held


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(20))
def test_whatever_an_owner_does(seed):
    check_seed(seed)


class Masked(nn.Linear):
    def forward(self, x, table):
        return x + (super().forward(x)[:, None] + table).tanh().sin().mean(1)


class Deep(nn.ModuleList):
    def forward(self, x, table):
        for layer in self:
            x = layer(x, table)
        return x.mean()


def test_the_layers_of_a_pass_share_one_copy_and_it_is_planned_for():
    model, x = Deep(Masked(64, 64) for _ in range(8)), torch.randn(4, 64)
    table = torch.randn(4, 1024, 64)
    plain = Measured(model, lambda: model(x, table))
    with attach(model, policy="full") as handle:
        steps = [Measured(model, lambda: model(x, table)) for _ in range(3)]
        assert table.nbytes <= allocator_held(lambda: model(x, table)) < 1.2 * table.nbytes
    assert all(step.equals(plain) for step in steps)
    assert handle.plan.activation_peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)


@pytest.mark.parametrize("route", ["none", "data", "old alias", "capsule"])
def test_an_input_that_autograd_saves_is_only_copied_once_it_has_an_alias(route):
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)) for _ in range(2)))

    def loss():
        x = torch.randn(256, 64)
        alias = x.data if route == "old alias" else None
        value = model(x).square().mean()
        if route != "none":
            alias = x.data if route == "data" else alias
            alias = torch.from_dlpack(torch.to_dlpack(x)) if alias is None else alias
            alias[-1, -2] += 1
        return value

    plain, x = Measured(model, loss), torch.randn(256, 64)
    with attach(model, policy="full"):
        assert all(Measured(model, loss).equals(plain) for _ in range(3))
        assert allocator_held(lambda: model(x).mean()) < 1.1 * x.nbytes


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("table", torch.rand(256, 64))

    def forward(self, x):
        return (super().forward(x) * self.table).sin()


@pytest.mark.parametrize("route", ["was read", "array", "old array", "old alias", "NumPy's own"])
def test_a_buffer_that_autograd_saves_is_only_copied_while_it_has_an_alias(route):
    def gradients(**options):
        torch.manual_seed(0)
        model, x, found = nn.Sequential(Scaled(), Scaled(), Scaled()), torch.randn(256, 64), []
        with attach(model, **options):
            for _ in range(4):
                table, alias = model[1].table, None
                if route == "NumPy's own":
                    model[1].table = torch.from_numpy(alias := table.numpy().copy())
                elif route != "array":
                    alias = table.data if route == "old alias" else table.numpy()
                alias = None if route == "was read" else alias
                loss = model(x).mean()
                alias = table.numpy() if route == "array" else alias
                if alias is not None:
                    alias[-1, -2] += 1
                found += torch.autograd.grad(loss, [*model.parameters()])
                del alias
            return found, allocator_held(lambda: model(x).mean()) / x.nbytes

    (ours, held), (plain, _) = gradients(policy="full"), gradients(policy="none")
    assert all(map(torch.equal, ours, plain))
    assert held < 2.1 or route not in ("was read", "array")


class Lookup(nn.Linear):
    def __init__(self, dtype, rows):
        super().__init__(64, 64)
        self.register_buffer("table", torch.ones(rows, 64, dtype=dtype))

    def forward(self, x):
        return super().forward(x) * self.table.sum(0, dtype=torch.float32) @ self.table[:64].float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_neither_a_large_table_nor_a_quantised_weight_is_copied(dtype):
    model, x = nn.Sequential(*(Lookup(dtype, 1 << 14) for _ in range(3))), torch.randn(4, 64)
    with attach(model, policy="full"):
        for _ in range(3):
            assert allocator_held(lambda: model(x)) < model[0].table.nbytes / 8
            model(x).mean().backward()
