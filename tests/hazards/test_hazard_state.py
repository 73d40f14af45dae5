"""State that must advance once: buffers, generators, counters, hooks and caches."""

import pytest
import torch
from hazard_kit import HIDDEN, LENGTH, WIDTH, Block, Stack, batch, check, mean_square
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations


def through_member(block, hidden):
    return block.member(hidden)


def through_images(block, hidden):
    return block.member(hidden.view(4, 8, 16, 16)).reshape(hidden.shape)


def conv_norm(**flags):
    return nn.Sequential(
        nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, **flags), nn.ReLU(inplace=True)
    )


def in_bf16(model, step, **flags):
    with torch.autocast("cpu", torch.bfloat16, **flags):
        return mean_square(model, step)


@pytest.mark.parametrize(
    "member",
    [
        conv_norm,
        lambda: conv_norm(momentum=None),
        lambda: conv_norm().eval(),
        lambda: conv_norm().to(memory_format=torch.channels_last),
        lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
        lambda: nn.Sequential(nn.LazyConv2d(8, 1), nn.LazyBatchNorm2d()),
    ],
    ids=["batch", "cumulative", "frozen", "channels last", "instance", "lazy"],
)
def test_running_statistics_advance_once(member):
    check(lambda: Stack(through_images, member=member))


def test_batch_norm_without_weights_under_autocast():
    """Only its running statistics tell the kernel to keep float32 moments."""
    check(
        lambda: Stack(through_images, member=lambda: conv_norm(affine=False)),
        loss=in_bf16,
        frees=4096,
    )


@pytest.mark.parametrize(
    "normalise",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm],
    ids=["weight", "spectral", "spectral hook"],
)
def test_normalised_weights_over_two_forwards(normalise):
    check(
        lambda: Stack(through_member, member=lambda: normalise(nn.Linear(HIDDEN, HIDDEN))),
        loss=lambda model, step: mean_square(model, step) + mean_square(model, step + 9),
    )


def test_quantisation_observers_advance_once():
    from torch.ao.quantization import FakeQuantize

    check(lambda: Stack(through_member, member=FakeQuantize))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    def recur(block, hidden):
        states, _ = block.member(hidden[:, :3])
        return hidden * states[:, -1:]

    check(lambda: Stack(recur, member=lambda: kind(HIDDEN, HIDDEN, batch_first=True)))


def test_python_side_effects_and_hooks_fire_once():
    def make():
        model = Stack(lambda block, hidden: model.events.append(0) or hidden)
        model.events = []
        for block in model.blocks:
            for module in (block, block.up):
                module.register_forward_pre_hook(lambda *_: model.events.append(1))
                module.register_forward_hook(lambda *_: model.events.append(2))
                module.register_full_backward_hook(lambda *_: model.events.append(3))
        return model

    check(make, observe=lambda model: {"events": torch.tensor(model.events)})


def test_tensors_that_a_layer_stores_stay_as_they_were():
    def store(block, hidden):
        block.stored = hidden.detach()
        return hidden * 2

    check(
        lambda: Stack(store),
        observe=lambda model: {f"stored {i}": b.stored for i, b in enumerate(model.blocks)},
    )


def test_tensor_hooks_and_retained_gradients():
    def hook(block, hidden):
        block.hidden = hidden.tanh()
        block.hidden.retain_grad()
        hidden.register_hook(lambda gradient: gradient * 0.5)
        return block.hidden

    check(lambda: Stack(hook), observe=lambda model: {"kept": model.blocks[0].hidden.grad})


RANDOM = {
    "dropout": lambda _, h: F.dropout(F.dropout(h, 0.3), 0.1, inplace=True),
    "channel and alpha": lambda _, h: F.alpha_dropout(F.dropout1d(h, 0.3), 0.2, True),
    "native dropout": lambda _, h: (
        torch.native_dropout(h[:, :31, :63], 0.3, True)[0].sum() / 1e4 + h
    ),
    "stochastic depth": lambda _, h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.7).div_(0.7),
    "noise": lambda _, h: h * torch.randn_like(h) + h * torch.empty_like(h).uniform_(),
    "gumbel": lambda _, h: h * F.gumbel_softmax(h, hard=True),
    "rrelu": lambda _, h: F.rrelu(h, training=True),
    "permutation": lambda _, h: h[:, torch.randperm(LENGTH)],
    "own generator": lambda b, h: h * torch.rand(h.shape, generator=b.generator),
    "reseeded": lambda b, h: h * torch.rand(h.shape, generator=b.generator.manual_seed(b.step)),
}  # fmt: skip


@pytest.mark.parametrize("name", RANDOM)
def test_random_operators(name):
    check(
        lambda: Stack(RANDOM[name], generator=lambda: torch.Generator().manual_seed(1)),
        observe=lambda model: {"own generator": model.blocks[0].generator.get_state()},
    )


class Adapted(Block):
    """LoRA as peft writes it, with two adapters."""

    def __init__(self, odd):
        super().__init__(odd)
        self.requires_grad_(False)
        self.adapters = nn.ModuleDict(
            {n: nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, HIDDEN)) for n in "ab"}
        )
        self.active, self.strength = "a", 2.0

    def forward(self, x):
        normed = self.norm(x)
        hidden = self.up(normed)
        hidden += self.adapters[self.active](normed) * self.strength
        return x + self.down(F.gelu(F.gelu(F.gelu(hidden))))


def frozen_with_adapters():
    model = Stack(block=Adapted)
    model.stem.requires_grad_(False)
    return model.eval()


def test_frozen_inputs_in_eval_mode():
    check(frozen_with_adapters)


def test_each_adapter_gets_its_own_gradient():
    def both(model, step):
        total = 0
        for name, strength in (("a", 2.0), ("b", 0.5)):
            for block in model.blocks:
                block.active, block.strength = name, strength
            total = total + mean_square(model, step)
        return total

    check(frozen_with_adapters, loss=both)


def test_eval_mode_set_before_backward():
    def finish(model, loss):
        model.eval()
        loss.backward()
        model.train()

    member = lambda: nn.Sequential(conv_norm(), nn.Dropout(0.2))  # noqa: E731
    check(lambda: Stack(through_images, member=member), finish=finish)


AMBIENT = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "threads": (torch.get_num_threads, torch.set_num_threads, 2),
    "mkldnn": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
    "denormals": (lambda: False, torch.set_flush_denormal, True),
    "autocast": (
        lambda: torch.is_autocast_enabled("cpu"),
        lambda on: torch.set_autocast_enabled("cpu", on),
        True,
    ),
}


@pytest.mark.parametrize("name", AMBIENT)
def test_ambient_settings_changed_before_backward(name):
    read, write, value = AMBIENT[name]

    def sensitive(block, hidden):
        tiny = hidden.detach() * 1e-39 * 1e38
        return through_images(block, hidden) * torch.rand(HIDDEN) + tiny

    def finish(model, loss):
        before = read()
        write(value)
        try:
            loss.backward()
        finally:
            write(before)

    check(lambda: Stack(sensitive, member=lambda: nn.Conv2d(8, 8, 3, padding=1)), finish=finish)


@pytest.mark.parametrize("cache", [True, False])
def test_blocks_share_a_linear_under_autocast(cache):
    def make():
        model = Stack()
        model.blocks[1].up = model.blocks[0].up
        return model

    check(make, loss=lambda model, step: in_bf16(model, step, cache_enabled=cache), frees=4096)


def test_autocast_switched_inside_a_layer():
    def switch(block, hidden):
        with torch.autocast("cpu", torch.bfloat16):
            return block.member(hidden).float()

    check(lambda: Stack(switch, member=lambda: nn.Linear(HIDDEN, HIDDEN)))


def test_llama_with_a_cache_and_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=3,
        num_attention_heads=2, num_key_value_heads=2,
    )  # fmt: skip
    caches = []

    def loss(model, step):
        tokens = batch(step).argmax(-1)
        mask = torch.arange(LENGTH) < torch.tensor([[32], [20], [9], [31]])
        output = model(tokens, mask.long(), labels=tokens, use_cache=True)
        # The caller keeps the cache, as long as the loss lives.
        output.loss.cache = output.past_key_values
        caches.append(output.past_key_values.get_seq_length())
        return output.loss

    runs = check(lambda: transformers.LlamaForCausalLM(config), ("none", "full"), loss=loss)
    assert set(caches) == {LENGTH}
    freed = runs["none"].held - runs["full"].held
    assert runs["full"].plan.to_dict()["freed_bytes"] == pytest.approx(freed, rel=0.05)
