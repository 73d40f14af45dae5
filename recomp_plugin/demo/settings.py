"""The Hydra config of ``train.py``, checked before anything is built from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError

ATTENTIONS = ("unfused", "fused")


@dataclass(frozen=True)
class ModelSettings:
    """The ``model`` group."""

    layers: int
    hidden: int
    heads: int
    seq_len: int
    attention: str
    dropout: float
    attention_dropout: float | None

    def __post_init__(self) -> None:
        for name in ("layers", "hidden", "heads", "seq_len"):
            _check_count(f"model.{name}", getattr(self, name))
        if self.hidden % self.heads:
            raise ConfigError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. "
                "Make the width a multiple of the number of heads."
            )
        if self.attention not in ATTENTIONS:
            raise ConfigError(
                f"model.attention={self.attention!r} is unknown. "
                f"Use one of: {', '.join(ATTENTIONS)}."
            )
        _check_rate("model.dropout", self.dropout)
        if self.attention_dropout is not None:
            _check_rate("model.attention_dropout", self.attention_dropout)

    @property
    def attention_rate(self) -> float:
        """The dropout rate of the attention weights.

        Fused attention has none unless asked: the CPU kernel cannot drop out, and torch would
        quietly run unfused attention in its place.
        """
        if self.attention_dropout is not None:
            return self.attention_dropout
        return 0.0 if self.attention == "fused" else self.dropout


@dataclass(frozen=True)
class DataSettings:
    """The ``data`` group. The file itself is checked when it is read."""

    path: str | None
    encoding: str | None
    batch_size: int

    def __post_init__(self) -> None:
        _check_count("data.batch_size", self.batch_size)
        # Hydra reads data.path=2024 and data.encoding=1252 as numbers.
        for name in ("path", "encoding"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))


@dataclass(frozen=True)
class OptimizerSettings:
    """The ``optimizer`` node: AdamW's arguments."""

    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        _check_number("optimizer.lr", self.lr, lambda lr: lr > 0, "a number above 0")
        _check_non_negative("optimizer.weight_decay", self.weight_decay)


@dataclass(frozen=True)
class Settings:
    """Everything that a run needs. ``recompute`` is ``None`` after ``~recompute``."""

    seed: int
    output_dir: str
    model: ModelSettings
    data: DataSettings
    optimizer: OptimizerSettings
    trainer: dict[str, Any]
    recompute: Options | None


def check_settings(cfg: DictConfig) -> Settings:
    """Return ``cfg`` as typed settings, or raise a one-line ``ConfigError`` naming the option."""
    try:
        tree: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error
    tree.setdefault("recompute", None)
    _check_keys("", tree, Settings)
    for name, kind in (
        ("model", ModelSettings),
        ("data", DataSettings),
        ("optimizer", OptimizerSettings),
    ):
        _check_keys(f"{name}.", _check_node(name, tree[name]), kind)
        tree[name] = kind(**tree[name])
    _check_number(
        "seed",
        tree["seed"],
        lambda seed: isinstance(seed, int) and 0 <= seed < 2**32,
        f"a whole number from 0 to {2**32 - 1}",
    )
    _check_trainer(_check_node("trainer", tree["trainer"]))
    if tree["recompute"] is not None:
        keywords = _check_node("recompute", tree["recompute"])
        keywords.pop("_target_", None)
        tree["recompute"] = Options.from_keywords(keywords)
    tree["output_dir"] = str(tree["output_dir"])
    return Settings(**tree)


def _check_trainer(trainer: Mapping[str, Any]) -> None:
    """Check what Lightning would accept and then fail on, or never stop on."""
    for name in ("max_steps", "log_every_n_steps", "accumulate_grad_batches"):
        _check_count(f"trainer.{name}", trainer.get(name))
    if trainer.get("gradient_clip_val") is not None:
        _check_non_negative("trainer.gradient_clip_val", trainer["gradient_clip_val"])


def _check_node(name: str, node: object) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise ConfigError(f"{name}={node!r} is not accepted. Set its keys: {name}.KEY=VALUE.")
    return node


def _check_keys(prefix: str, node: Mapping[str, Any], kind: type) -> None:
    accepted = [field.name for field in fields(kind)]
    for key in node:
        if key not in accepted:
            raise ConfigError(
                f"Unknown option '{prefix}{key}'. The options are: {', '.join(accepted)}."
            )
    for key in accepted:
        if key not in node:
            raise ConfigError(f"{prefix}{key} is missing from the config. It cannot be removed.")


def _check_number(option: str, value: Any, valid: Callable[[float], bool], accepted: str) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and valid(value)):
        raise ConfigError(f"{option}={value!r} is not accepted. Give {accepted}.")


def _check_count(option: str, value: Any) -> None:
    _check_number(option, value, lambda n: isinstance(n, int) and n > 0, "a whole number from 1 up")


def _check_rate(option: str, value: Any) -> None:
    _check_number(option, value, lambda p: 0 <= p < 1, "a probability from 0 to just under 1")


def _check_non_negative(option: str, value: Any) -> None:
    _check_number(option, value, lambda x: x >= 0, "a number from 0 up")
