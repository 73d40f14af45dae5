"""The ``recomp`` command.

A subcommand is one function in ``_COMMANDS`` that adds a parser and sets ``run`` on it. ``run``
imports what it needs, so that no subcommand pays for another's libraries, and raises
``ConfigError`` on bad input, which ``main`` turns into one line.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NoReturn

from recomp_plugin.config import COSTS, ENGINES, HOST, Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.policies import POLICIES
from recomp_plugin.sizes import parse_size

if TYPE_CHECKING:
    from typing import TypeAlias

    _Subparsers: TypeAlias = "argparse._SubParsersAction[_Parser]"  # noqa: SLF001

# argparse's own status for bad input, and the shell's for a closed pipe and for Ctrl-C.
_BAD_INPUT, _BROKEN_PIPE, _INTERRUPTED = 2, 141, 130
# No bus moves a million GB a second, and none as little as a million bytes.
_MOST_GB_PER_SECOND = 1e6


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report bad usage as one line, without argparse's usage block."""
        raise ConfigError(f"{message.rstrip('.')}. See '{self.prog} --help'.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = _Parser(
        prog="recomp",
        description="Train in less memory, or find out beforehand what fits and at what cost.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in _COMMANDS:
        add_command(commands)
    try:
        arguments = _parse(parser, sys.argv[1:] if argv is None else list(argv))
        arguments.run(arguments)
        sys.stdout.flush()
    except ConfigError as error:
        print(f"recomp: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return _BAD_INPUT
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parse(parser: _Parser, words: list[str]) -> argparse.Namespace:
    """What argparse does with a ``--`` depends on Python's version, so it is never shown one that
    comes before a user's command or within it."""
    if words[:1] != ["run"] or "--" not in words:
        return parser.parse_args(words)
    at = words.index("--")
    arguments = parser.parse_args(words[:at])
    if arguments.command and shutil.which(arguments.command[0]) is None:
        parser.error(f"unrecognized arguments: {' '.join(arguments.command)}")
    arguments.command += words[at + (not arguments.command) :]
    return arguments


def _whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _count(text: str) -> int:
    if not 0 < (count := _whole(text)) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give 1 or more, below 2^31")
    return count


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def _bytes(text: str) -> int | None:
    """Read an absolute size, or return None. A share means nothing without a device."""
    try:
        size = parse_size(text, "size")
        return None if size.is_share else round(size.amount)
    except (ConfigError, OverflowError):
        return None


def _memory(text: str) -> int:
    if (size := _bytes(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size. Give one device's memory, above zero and with a unit "
            "(80GiB, '24 GB', 1.5G) or in bytes (8e10); a percentage has no device to refer to"
        )
    return size


def _tflops(text: str) -> float:
    if not 1e-6 <= (speed := _number(text)) <= 1e6:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a device's speed. Give TFLOPS from 1e-6 to 1e6, such as 50"
        )
    return speed


def _bandwidth(text: str) -> float:
    try:
        is_bare = float(text) < _MOST_GB_PER_SECOND
    except ValueError:
        is_bare = False
    in_bits = re.fullmatch(r"(.*[KMGT])b(?:it)?(?:/s|ps)", text.strip())
    amount = in_bits[1] if in_bits else text.strip().lower().removesuffix("/s")
    size = _bytes(f"{text}GB" if is_bare else amount)
    if size is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a bandwidth. Give GB/s above zero (25) or a size a second (25GB/s)"
        )
    return size // 8 if in_bits else size


def _optimizer(text: str) -> str:
    """Trainers spell 8-bit Adam in several ways."""
    return "adamw8bit" if re.fullmatch(r"adamw?[-_]?(bnb_)?8bit", text.lower()) else text


def _add_output_options(parser: argparse.ArgumentParser, plot_file: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print JSON in place of text")
    group.add_argument(
        "--plot",
        nargs="?",
        const=plot_file,
        metavar="FILE",
        help="draw the frontier and memory through one step, as .png, .svg or .pdf "
        "(default: %(const)s)",
    )


def _add_run(commands: _Subparsers) -> None:
    parser = commands.add_parser(
        "run",
        help="attach the plugin to a training command, with no edit to it",
        usage="%(prog)s [OPTIONS] -- COMMAND...",
        description="Run a training command with the plugin attached, on every rank: a plain "
        "loop, Accelerate, Trainer or Lightning.",
        epilog="example: recomp run --memory-budget 20GiB -- torchrun --nproc-per-node 2 train.py",
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(run=_run_command)
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)

    add = parser.add_argument_group("memory").add_argument
    add(
        "--memory-budget",
        metavar="SIZE",
        help="the most that one device may hold: 20GiB, 80%%, or auto for all that it has free",
    )
    add(
        "--activation-budget",
        metavar="SIZE",
        help="the same without weights, gradients and optimizer state",
    )
    add(
        "--offload",
        nargs="?",
        const=HOST,
        metavar="WHERE",
        help="let activations wait in host memory, or in this folder",
    )
    add("--offload-limit", metavar="SIZE", help="(default: half of what is free there)")
    add(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="--no-exact lets a budget go lower, with gradients equal up to rounding",
    )

    add = parser.add_argument_group("what is recomputed").add_argument
    add("--policy", choices=POLICIES, help=f"(default: {Options.policy})")
    add(
        "--max-rho",
        type=_number,
        metavar="RHO",
        help=f"with no budget, up to this many FLOPs per byte freed (default: {Options.max_rho})",
    )
    add("--cost", choices=COSTS, help=f"what a budget's plan minimises (default: {Options.cost})")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--layers", **names, help="class names or patterns (default: found)")
    add("--replayable", **names, help="packages, functions or operators that are safe to repeat")
    add("--engine", choices=ENGINES, help=f"(default: {Options.engine})")


def _run_command(arguments: argparse.Namespace) -> None:
    from recomp_plugin.launch.command import run

    names = [field.name for field in fields(Options) if field.name in arguments]
    run(arguments.command, {name: getattr(arguments, name) for name in names})


def _add_estimate(commands: _Subparsers) -> None:
    parser = commands.add_parser(
        "estimate",
        help="closed forms for a transformer of a given shape",
        description="Memory and FLOPs of each policy for a GPT-style transformer, per device.",
        epilog="example: recomp estimate --layers 24 --hidden 1024 --heads 16 --seq 1024 --batch 8",
    )
    parser.set_defaults(run=_run_estimate)

    add = parser.add_argument_group("model and batch").add_argument
    add("--layers", type=_whole, required=True, metavar="L", help="number of layers")
    add("--hidden", type=_whole, required=True, metavar="H", help="model width")
    add("--heads", type=_whole, required=True, metavar="A", help="attention heads")
    add("--seq", type=_whole, required=True, metavar="S", help="tokens in a sequence")
    add("--batch", type=_whole, default=1, metavar="B", help="sequences a step (default: 1)")
    add("--dtype", default="bf16", help="bf16, fp16, fp32, fp64 or torch's name (default: bf16)")
    add("--vocab", type=_whole, metavar="V", help="count an embedding and loss head of this size")
    add("--flash", action="store_true", help="attention is fused and saves no s^2 tensor")
    add(
        "--mask-bytes",
        type=_whole,
        default=1,
        metavar="N",
        help="bytes per element of a dropout mask (default: 1, as on CUDA)",
    )
    add("--score-mask-bytes", type=_whole, metavar="N", help="the same for the s^2 mask alone")

    add = parser.add_argument_group("devices").add_argument
    add("--tensor-parallel", type=_whole, default=1, metavar="T", help="devices that share a layer")
    add("--sequence-parallel", action="store_true", help="they also split norms and dropout")
    add("--memory", type=_memory, metavar="SIZE", help="budget of one device, such as 80GiB")
    add(
        "--max-rho",
        type=_number,
        default=Options.max_rho,
        metavar="RHO",
        help="with no --memory, selective drops up to this many FLOPs per byte "
        "(default: %(default)s)",
    )
    add("--tflops", type=_tflops, help="achieved speed of one device, to time recomputing")
    add("--bandwidth", type=_bandwidth, metavar="GB/S", help="to the host, to time offloading")
    _add_output_options(parser, "recomp-estimate.png")


def _run_estimate(arguments: argparse.Namespace) -> None:
    from recomp_plugin.offline.closed_forms import Transformer
    from recomp_plugin.offline.estimate import Estimate
    from recomp_plugin.report import plots

    shape = {field.name: getattr(arguments, field.name) for field in fields(Transformer)}
    estimate = Estimate(
        Transformer(**shape),
        memory_bytes=arguments.memory,
        max_rho=Options(max_rho=arguments.max_rho).max_rho,
        tflops=arguments.tflops,
        bandwidth=arguments.bandwidth,
    )
    # The plot comes first, so that a file which cannot be written leaves only its error.
    if arguments.plot is not None:
        plots.save(arguments.plot, estimate.frontier(), estimate.timeline(), estimate.title)
        print(f"Wrote {arguments.plot}", file=sys.stderr)
    print(json.dumps(estimate.to_dict(), indent=2) if arguments.json else estimate)


def _add_plan(commands: _Subparsers) -> None:
    parser = commands.add_parser(
        "plan",
        help="the real planner on a transformers model, without its weights",
        description="Trace one training step on fake tensors and plan it. Only the model's "
        "config is read.",
        epilog="example: recomp plan openai-community/gpt2 --seq 1024 --batch 8 --memory 8GiB",
    )
    parser.set_defaults(run=_run_plan)

    add = parser.add_argument_group("model and batch").add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config.json")
    add(
        "--seq",
        type=_count,
        metavar="S",
        help="tokens in a sequence (default: the model's most, up to 2048), an image's side, or "
        "samples of audio",
    )
    add("--batch", type=_count, default=1, metavar="B", help="examples a step (default: 1)")
    add("--dtype", help="of the weights: bf16, fp16, fp32 or torch's name (default: the config's)")
    add("--mixed", action="store_true", help="keep fp32 weights and autocast to --dtype")
    add("--attention", choices=("sdpa", "eager"), help="(default: transformers' own choice)")
    add(
        "--optimizer",
        type=_optimizer,
        choices=("adamw", "adamw8bit", "sgd"),
        default="adamw",
        help="(default: %(default)s)",
    )
    add("--lora", type=_count, metavar="RANK", help="train adapters on all linear layers alone")
    add("--quantize", choices=("nf4", "int8"), help="the weights under those adapters")

    add = parser.add_argument_group("devices").add_argument
    add(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="it need not be here (default: %(default)s)",
    )
    add("--shards", type=_count, default=1, metavar="N", help="devices that FSDP2 shards over")

    add = parser.add_argument_group("plan").add_argument
    add("--policy", choices=POLICIES, default=Options.policy, help="(default: %(default)s)")
    add("--memory", type=_memory, metavar="SIZE", help="budget of one device, such as 80GiB")
    add("--activation-budget", type=_memory, metavar="SIZE", help="the same without static state")
    add(
        "--max-rho",
        type=_number,
        default=Options.max_rho,
        metavar="RHO",
        help="with no budget, selective drops up to this many FLOPs per byte "
        "(default: %(default)s)",
    )
    add("--layers", nargs="+", metavar="NAME", help="class names or patterns (default: found)")
    add(
        "--offload",
        nargs="?",
        const="host",
        metavar="WHERE",
        help="let activations wait on the host",
    )
    add("--no-exact", action="store_true", help="let the logits go unmade, as exact=False does")
    add("--spans", action="store_true", help="also print what each layer drops and keeps")
    _add_output_options(parser, "recomp-plan.png")


def _run_plan(arguments: argparse.Namespace) -> None:
    from recomp_plugin.offline.closed_forms import dtype_name

    # Whatever can be refused without torch is refused before the seconds that importing it takes.
    dtype = None if arguments.dtype is None else dtype_name(arguments.dtype)
    if arguments.mixed and dtype not in ("bfloat16", "float16"):
        raise ConfigError("--mixed needs the type to autocast to: add --dtype bf16 or fp16.")
    options = Options(
        policy=arguments.policy,
        memory_budget=arguments.memory and f"{arguments.memory}B",
        activation_budget=arguments.activation_budget and f"{arguments.activation_budget}B",
        max_rho=arguments.max_rho,
        layers=arguments.layers,
        exact=not arguments.no_exact,
        offload=arguments.offload,
    )
    from recomp_plugin.offline.hub import plan_from_config
    from recomp_plugin.report.text import printable

    with redirect_stdout(sys.stderr):
        forecast = plan_from_config(
            arguments.model,
            options,
            seq=arguments.seq,
            batch=arguments.batch,
            dtype=dtype,
            mixed=arguments.mixed,
            attention=arguments.attention,
            optimizer=arguments.optimizer,
            device=arguments.device,
            lora=arguments.lora,
            quantize=arguments.quantize,
            shards=arguments.shards,
        )
    if arguments.plot is not None:
        forecast.plot(arguments.plot)
        print(f"Wrote {arguments.plot}", file=sys.stderr)
    text = f"{forecast}\n\n{forecast.spans()}" if arguments.spans else str(forecast)
    print(printable(json.dumps(forecast.to_dict(), indent=2) if arguments.json else text))


def _add_build(commands: _Subparsers) -> None:
    parser = commands.add_parser(
        "build",
        help="compile the native engine now, as in a container image",
        description="Compile the native engine against the installed torch, unless that has been "
        "done. CXX names the compiler, and TORCH_EXTENSIONS_DIR the cache.",
    )
    parser.set_defaults(run=_run_build)


def _run_build(_: argparse.Namespace) -> None:
    from recomp_plugin.engines import build

    libraries = build.ENGINE, build.COUNTER
    for library, built in [(library, library.start()) for library in libraries]:
        built.result()
        print(f"{library.title} is ready: {library.path}")


_COMMANDS: tuple[Callable[[_Subparsers], None], ...] = (
    _add_run,
    _add_estimate,
    _add_plan,
    _add_build,
)
