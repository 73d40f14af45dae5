"""The command line: choose cases, measure them, and write the JSON, the tables and the plots."""

import argparse
import gc
import os
import platform
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from benchmarks import plot, results, table
from benchmarks.measure import measure
from benchmarks.peers import EAGER, PEERS
from benchmarks.suites import CASES, GPU_SUITES, SUITES, Case
from benchmarks.workloads import size_of

_DOCS = Path(__file__).resolve().parent.parent / "docs"
_STEM = "benchmark-results"
_DIMENSIONS = ("layers", "sequence", "batch")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure step time and peak memory of the plugin and its peers. Each "
        "workload's result replaces the stored one of its name; the others stay.",
    )
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=[], help="default: main and limits")
    add("--workloads", nargs="+", choices=CASES, default=[], metavar="NAME", help="%(choices)s")
    add("--peers", nargs="*", choices=PEERS, metavar="NAME", help="only these of: %(choices)s")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add("--rounds", type=_positive, help="timed rounds (default: 9, and 5 in the gpu suite)")
    add("--engine", choices=("native", "python"), default="native", help="default: %(default)s")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=("cpu", "cuda"), default=device, help="default: cuda if there is one")
    add("--deterministic", action="store_true", help="so that exactness can be judged on CUDA")
    for dimension in _DIMENSIONS:
        add(f"--{dimension}", type=_positive, help="another size, stored under its own name")
    add("--out", type=Path, default=_DOCS, help="the folder for the results (default: docs)")
    add("--report-only", action="store_true", help="measure nothing; redraw from the stored JSON")
    return parser


def _cases(args: argparse.Namespace) -> list[Case]:
    suites = args.suites if args.suites or args.workloads else ["main", "limits"]
    sizes = {key: getattr(args, key) for key in _DIMENSIONS if getattr(args, key)}
    suffix = "".join(f", {key} {value}" for key, value in sizes.items())
    cases = []
    for case in CASES.values():
        if case.suite in suites or case.name in args.workloads:
            peers = case.peers if args.peers is None else dict.fromkeys(args.peers)
            peers = tuple(name for name in peers if name in EAGER or not args.no_compile)
            cases.append(
                replace(
                    case,
                    name=case.name + suffix,
                    peers=peers,
                    rounds=args.rounds or case.rounds,
                    **sizes,
                )
            )
    return cases


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    threads = torch.get_num_threads()
    count = "one thread" if threads == 1 else f"{threads} threads"
    return f"{next(names, platform.machine())}, {count}, torch {torch.__version__}"


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _run(case: Case, device: torch.device, engine: str, command: str) -> results.Result:
    # Results from a GPU stand beside those from the processor.
    tag = "" if device.type == "cpu" or case.suite in GPU_SUITES else f"-{device.type}"
    _log(case.name + tag)
    size = size_of(case.workload, **{key: getattr(case, key) for key in _DIMENSIONS})
    rows = measure(case, device, case.rounds, _log, engine)
    return results.Result(
        case.name + tag,
        case.suite + tag,
        asdict(size),
        _machine(device),
        case.rounds,
        command,
        rows,
    )


def _report(folder: Path) -> None:
    order = {name: index for index, name in enumerate(CASES)}
    stored = results.load(folder / f"{_STEM}.json").values()
    suites: dict[str, list[results.Result]] = {}
    for result in sorted(stored, key=lambda result: order.get(result.name, len(order))):
        suites.setdefault(result.suite, []).append(result)
    plots = {suite: f"benchmark-{suite}.png" for suite in suites}
    for suite, members in suites.items():
        plot.draw(members, folder / plots[suite])
    (folder / f"{_STEM}.md").write_text(table.markdown(suites, plots), encoding="utf-8")


def _command(argv: list[str]) -> str:
    """The command as the report shows it, without a folder that only this machine has."""
    pairs = zip(["", *argv], argv, strict=False)
    kept = [word for last, word in pairs if last != "--out" and not word.startswith("--out")]
    return shlex.join(["python", "-m", "benchmarks", *kept])


def main(argv: list[str]) -> int:
    """Return 1 if the plugin was inexact or passed a budget, and 0 otherwise."""
    parser = _parser()
    args = parser.parse_args(argv)
    path, device, cases = args.out / f"{_STEM}.json", torch.device(args.device), _cases(args)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu.")
    if device.type == "cpu" and any(case.suite in GPU_SUITES for case in cases) and not args.layers:
        parser.error("That suite needs CUDA. To try it on CPU, set --layers and --sequence.")
    try:  # before hours of measuring, not after
        args.out.mkdir(parents=True, exist_ok=True)
        stored = results.load(path)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.report_only:
        if not stored:
            parser.error(f"There are no results in {path}. Run without --report-only first.")
        _report(args.out)
        return 0
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    broken = []
    for case in cases:
        try:
            result = _run(case, device, args.engine, _command(argv))
        except torch.OutOfMemoryError:
            parser.error(f"{case.name} does not fit this device. Lower --layers or --sequence.")
        gc.collect()  # The next model needs this one's memory.
        results.merge(path, result)
        _report(args.out)
        print(table.section(result) + "\n", flush=True)
        broken += result.broken_promises()
    _log("\n".join([*broken, f"Wrote {path.with_suffix('.md')}, with its JSON and plots."]))
    return 1 if broken else 0
