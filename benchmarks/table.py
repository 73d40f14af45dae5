"""Results as Markdown."""

from collections.abc import Mapping, Sequence

from tabulate import tabulate

from benchmarks.results import MIN_SAVING, Result, Row, overhead_share

# The least time of nine rounds still moves by this much on a shared processor.
_NOISE = 0.04

_LEGEND = f"""\
# Benchmark results

Written by `python -m benchmarks`. A step is one forward and backward. *Peak* is the most that the
allocator holds beyond weights and gradient buffers, and *time* is the least of interleaved rounds.
"0.25 at 1.26×" gives both as ratios to plain training. "plugin at X" has X's peak plus 2% as its
`activation_budget`; peers that save under {MIN_SAVING:.0%} are not matched. The *overhead share* is
the plugin's added time at those budgets over the eager peers' added time. *Exact* says whether loss
and gradients equal plain training's to the bit; it is not judged where plain runs differ, or on the
simulated GPU at real sizes. *Warm-up* is the first two steps, with learning or
compiling. *Logged* is the median of the plugin's own `overhead_time_pct` over the timed steps."""


def markdown(suites: Mapping[str, Sequence[Result]], plots: Mapping[str, str]) -> str:
    """One section for each suite: its plot, a summary, then a table for each case."""
    parts = [_LEGEND]
    for suite, results in suites.items():
        parts += [f"## Suite: {suite}", f"![Step time against peak memory]({plots[suite]})"]
        parts.append(_summary(results))
        if len(results) > 1 and (share := overhead_share(list(results))) is not None:
            parts.append(f"Overhead share over the suite: {share:.2f}.")
        parts += [section(result) for result in results]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return str(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


def _summary(results: Sequence[Result]) -> str:
    def cell(result: Result, name: str) -> str:
        row = result.row(name)
        if row is None:
            return "–"
        if row.kind == "plain":
            return f"{_megabytes(row.peak_bytes)} MB, {_milliseconds(row.seconds)} ms"
        return f"{result.memory(row):.2f} at {result.time(row):.2f}×"

    names = dict.fromkeys(row.name for result in results for row in result.rows)
    rows = [[name, *(cell(result, name) for result in results)] for name in names]
    shares = [overhead_share([result]) for result in results]
    rows.append(["overhead share", *("–" if each is None else f"{each:.2f}" for each in shares)])
    return _table(rows, ["", *(result.name for result in results)])


def section(result: Result) -> str:
    """One case in full, with the peers that won and the contenders that did not run."""
    size = ", ".join(f"{key} {value:,}" for key, value in result.size.items())
    headers = [
        "",
        "Peak MB",
        "Budget MB",
        "Peak",
        "Step ms",
        "Time",
        "Logged",
        "Warm-up s",
        "Exact",
    ]
    notes = [
        f"- {peer.name} is faster: {result.time(peer):.2f}× against {result.time(ours):.2f}×."
        for peer, ours in result.matches()
        if result.time(ours) > (1 + _NOISE) * result.time(peer)
    ]
    if (full := result.row("full")) is not None and result.time(full) > 1:
        notes += [
            f"- {row.name} adds {(result.time(row) - 1) / (result.time(full) - 1):.2f} of the time "
            "that full adds."
            for row in result.rows
            if row.name.startswith(("plugin, max_rho", "plugin, policy")) and not row.error
        ]
    if result.suite == "compiled":
        firsts = (
            f"{row.name} {row.first_step_seconds:.0f}" for row in result.rows if not row.error
        )
        notes.append(f"- Seconds to the first step, from an empty cache: {'; '.join(firsts)}.")
    notes += [f"- {row.name} did not run. {row.error}" for row in result.rows if row.error]
    notes += [f"- {promise}." for promise in result.broken_promises()]
    engines = "".join({f" Engine: {row.engine}." for row in result.rows if row.engine})
    parts = [
        f"### {result.name}",
        f"{result.machine}. {size.capitalize()}; rounds {result.rounds}.{engines} "
        f"`{result.command}`",
        _table([_cells(result, row) for row in result.rows if not row.error], headers),
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, parts))


def _cells(result: Result, row: Row) -> list[str]:
    return [
        row.name,
        _megabytes(row.peak_bytes),
        _megabytes(row.budget_bytes),
        f"{result.memory(row):.2f}",
        _milliseconds(row.seconds),
        f"{result.time(row):.2f}×",
        "" if row.logged_overhead_pct is None else f"{row.logged_overhead_pct:.0f}%",
        f"{row.warm_up_seconds or 0:.1f}",
        {True: "yes", False: "no", None: "not judged"}[row.exact],
    ]


def _megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.{3 if count < 1e6 else 1}f}"


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.1f}"
