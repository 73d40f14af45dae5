"""Plan a transformers model from its config alone: no weight is downloaded or allocated."""

from __future__ import annotations

import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.offline.plan_model import most_positions, plan_model
from recomp_plugin.offline.setup import Setup
from recomp_plugin.report.forecast import Forecast

_LONGEST_DEFAULT = 2048
_IMAGE_SIDE = 224
_AUDIO_SAMPLES = 160_000
_TRANSCRIPT_TOKENS = 128
# Tasks that have a loss, in the order in which they are tried when the config names no class.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
)
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
# By a pattern for a setting's name, the most that it may be.
_LIMITS = {
    r"(^|_)(n|num|encoder|decoder)_(\w+_)?layers?$": 1000,
    r"^num_labels$": 100_000,
    r"(hidden|intermediate|vocab)_size$|_(embd|heads?|dim|experts)$|^d_": 1 << 24,
}
_SOURCES = "Give a hub name such as openai-community/gpt2, a model's folder or a config.json."


def plan_from_config(
    source: str,
    options: Options,
    *,
    seq: int | None = None,
    batch: int = 1,
    dtype: str | None = None,
    mixed: bool = False,
    attention: str | None = None,
    **setup: Any,
) -> Forecast:
    """Plan ``source``, a hub name, folder or config file.

    ``dtype`` is a name in torch, and ``setup`` goes to ``plan_model``.
    """
    Setup(**setup)
    with _quiet(), _blaming(source):
        config = _load_config(source)
        chosen = getattr(torch, dtype or _saved_dtype(config))
        model, task = _build(config, torch.float32 if mixed else chosen, attention)
        inputs, shape = _example(model, task, seq, batch)
        # Adapters are in single precision, and trainers run them under autocast.
        casts = mixed or (bool(setup.get("lora")) and chosen in (torch.bfloat16, torch.float16))
        autocast = chosen if casts else None
        forecast = plan_model(model, kwargs=inputs, autocast=autocast, **setup, **vars(options))
    count = sum(parameter.numel() for parameter in model.parameters())
    size = f"{count / 1e9:.2f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    precision = f"{'mixed ' * mixed}{str(chosen).removeprefix('torch.')}"
    forecast.title = f"{type(model).__name__}, {size} parameters, {precision}, {shape}"
    if rank := setup.get("lora"):
        forecast.title += f", LoRA of rank {rank} on all linear layers{' under autocast' * casts}"
    if getattr(config, "quantization_config", None) and not setup.get("quantize"):
        forecast.remarks.append("The config's quantisation is ignored. Say --quantize to count it.")
    return forecast


@contextmanager
def _quiet() -> Iterator[None]:
    """Advice on generation and downloads would bury the one line of an error."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    """A setting of the wrong kind can fail anywhere, in transformers or here."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The config of {source!r} is broken: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:240].rstrip(".") or type(error).__name__


def _load_config(source: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ConfigError(
            "recomp plan reads configs with transformers. Install it: pip install transformers"
        ) from error
    path = Path(source).expanduser()
    is_local = bool(source) and path.exists()
    if is_local:
        file = path / "config.json" if path.is_dir() else path
        settings = _read_file(file)
        _check_limits(settings, source)
    elif source[:1] in "/.~" or source.endswith(".json") or source.count("/") > 1:
        raise ConfigError(f"{source!r} does not exist. {_SOURCES}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            if is_local:  # transformers reads neither a byte-order mark nor UTF-16.
                Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(
                folder if is_local else source, trust_remote_code=False
            )
    except Exception as error:
        if isinstance(error, ValueError) and "does not recognize this architecture" in str(error):
            raise ConfigError(
                f"The model_type of {source!r} is unknown to transformers, which says: "
                f"{' '.join(str(error).split())} Or build the model in Python, and call "
                "recomp_plugin.plan_model."
            ) from error
        if is_local or not isinstance(error, OSError):
            raise ConfigError(f"The config of {source!r} is broken: {_cause(error)}.") from error
        raise ConfigError(
            f"{source!r} is no file or folder, and the hub gave no config for it: the model is "
            f"unknown, gated or out of reach. {_SOURCES}"
        ) from error
    for name in _SIZES:
        size = getattr(config.get_text_config(), name, None)
        if isinstance(size, int) and size < 1:
            raise ConfigError(f"The config of {source!r} has {name}={size}. It must be 1 or more.")
    return config


def _saved_dtype(config: Any) -> str:
    """transformers 4.56 renamed the setting, and files of either age reach either version."""
    settings = config.to_dict()
    return settings.get("dtype") or settings.get("torch_dtype") or "float32"


def _check_limits(settings: Any, source: str, name: str = "") -> None:
    """Before transformers reads the config, since it makes lists as long as these numbers."""
    if isinstance(settings, dict) and (not name or name.endswith("_config")):
        for key, item in settings.items():
            _check_limits(item, source, key)
    if name in _SIZES and isinstance(settings, str):  # transformers 4 would not name the setting.
        raise ConfigError(f"The config of {source!r} has {name}={settings!r}. It must be a number.")
    most = next((most for pattern, most in _LIMITS.items() if re.search(pattern, name)), None)
    if most is not None and isinstance(settings, int) and settings > most:
        raise ConfigError(
            f"The config of {source!r} has {name}={settings}, and recomp plan takes {most} at "
            "most. Use recomp estimate for a larger model."
        )


def _read_file(file: Path) -> Any:
    try:
        settings = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {str(file)!r}: {error.strerror}. {_SOURCES}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{str(file)!r} is not valid JSON: {_cause(error)}.") from error
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise ConfigError(f"{str(file)!r} has no model_type. Name one, such as 'llama'.")
    return settings


def _build(config: Any, dtype: torch.dtype, attention: str | None) -> tuple[nn.Module, str]:
    """The model on the meta device, and the task that it is trained for."""
    import transformers
    from transformers.models.auto import modeling_auto

    classes = {}
    for task in _TASKS:
        name = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(config.model_type)
        classes.update(dict.fromkeys([name] if isinstance(name, str) else name or (), task))
    named = [name for name in config.architectures or () if name in classes]
    for part in (config, config.get_text_config()):
        part.use_cache = False  # Training has no use for a KV cache, which would pin K and V.
    for token in ("decoder_start_token_id", "pad_token_id"):
        if getattr(config, token, None) is None:  # Some losses insist; no shape depends on it.
            setattr(config, token, 0)
    keyword = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"
    settings = {keyword: dtype} | ({"attn_implementation": attention} if attention else {})
    name = next(iter(named or classes), None)
    try:
        with torch.device("meta"):
            if name is None:
                return transformers.AutoModel.from_config(config, **settings).train(), ""
            model = getattr(transformers, name)._from_config(config, **settings)  # noqa: SLF001
            return model.train(), classes[name]
    except Exception as error:
        raise ConfigError(
            f"A {config.model_type} model cannot be built from this config: {_cause(error)}."
        ) from error


def _example(model: Any, task: str, seq: int | None, batch: int) -> tuple[dict[str, Tensor], str]:
    """One full batch with no padding, and its shape in words."""
    config, main = model.config, model.main_input_name

    def tokens(*shape: int) -> Tensor:
        return torch.ones(batch, *shape, dtype=torch.long)

    def floats(*shape: int) -> Tensor:
        return torch.empty(batch, *shape, dtype=model.dtype, device="meta")

    if main == "input_ids":
        text = config.get_text_config()
        most = getattr(text, "max_position_embeddings", None)
        length = seq or min(most or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
        if length > most_positions(model) == most:
            raise ConfigError(f"--seq {length} is too long: this model has {most} positions.")
        # Beyond this the tokens alone would take gigabytes.
        ids = tokens(length) if batch * length < 1 << 24 else floats(length).long()
        inputs, shape = {main: ids}, f"{length} tokens"
    elif main == "pixel_values":
        side = seq or getattr(config, "image_size", None) or _IMAGE_SIDE
        sides = (side, side) if isinstance(side, int) else side
        inputs = {main: floats(getattr(config, "num_channels", 3), *sides)}
        shape = f"{sides[0]}x{sides[1]} pixels"
    elif main == "input_values":
        inputs, shape = {main: floats(seq or _AUDIO_SAMPLES)}, f"{seq or _AUDIO_SAMPLES} samples"
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: floats(config.num_mel_bins, 2 * config.max_source_positions)}
        shape = f"{seq or _TRANSCRIPT_TOKENS} tokens of transcript"
    else:
        raise ConfigError(
            f"recomp plan cannot make up {main} for {type(model).__name__}. Build an example "
            "input in Python and call recomp_plugin.plan_model."
        )
    if task in ("IMAGE_CLASSIFICATION", "SEQUENCE_CLASSIFICATION"):
        inputs["labels"] = tokens() if config.num_labels > 1 else floats()
    elif task:
        is_text = main == "input_ids"
        inputs["labels"] = inputs[main] if is_text else tokens(seq or _TRANSCRIPT_TOKENS)
    return inputs, f"batch {batch} of {shape}"
