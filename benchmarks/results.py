"""Measurements as data, and the JSON file in which separate runs accumulate."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

# A peer that saves less than this share of the plain peak is not worth matching.
MIN_SAVING = 0.1


@dataclass
class Row:
    """One contender on one case. If it could not run, `error` says why and the figures are None."""

    name: str
    kind: str  # plain, peer, compiled or plugin
    matches: str | None = None  # the peer whose peak set this budget
    budget_bytes: int | None = None
    peak_bytes: int | None = None
    highest_peak_bytes: int | None = None  # warm-up steps included
    predicted_peak_bytes: int | None = None
    seconds: float | None = None
    median_seconds: float | None = None
    warm_up_seconds: float | None = None
    first_step_seconds: float | None = None  # by the wall clock; if compiled, from an empty cache
    exact: bool | None = None  # loss and gradients, at every checked step; None if not judged
    error: str | None = None
    engine: str | None = None
    logged_overhead_pct: float | None = None  # the median of recompute/overhead_time_pct

    @property
    def over_budget(self) -> bool:
        return self.budget_bytes is not None and (self.highest_peak_bytes or 0) > self.budget_bytes


@dataclass
class Result:
    """One case, with what is needed to repeat it. The first row is plain training."""

    name: str
    suite: str
    size: dict[str, int]
    machine: str
    rounds: int
    command: str
    rows: list[Row]

    def memory(self, row: Row) -> float:
        """The peak, as a ratio to plain training's."""
        return (row.peak_bytes or 0) / (self.rows[0].peak_bytes or 1)

    def time(self, row: Row) -> float:
        """The step time, as a ratio to plain training's."""
        return (row.seconds or 0) / (self.rows[0].seconds or 1)

    def row(self, name: str) -> Row | None:
        """The row of that name, if it ran."""
        return next((row for row in self.rows if row.name == name and not row.error), None)

    def matches(self) -> list[tuple[Row, Row]]:
        """Each peer, with the plugin at that peer's peak."""
        pairs = [(self.row(row.matches), row) for row in self.rows if row.matches and not row.error]
        return [(peer, ours) for peer, ours in pairs if peer is not None]

    def broken_promises(self) -> list[str]:
        """The plugin's rows that were inexact or passed their budget."""
        rows = [row for row in self.rows if row.kind == "plugin"]
        return [f"{self.name}: {row.name} is not exact" for row in rows if row.exact is False] + [
            f"{self.name}: {row.name} passed its budget" for row in rows if row.over_budget
        ]


def overhead_share(results: list[Result]) -> float | None:
    """The plugin's time overheads at the eager peers' peaks, over those peers' own, both summed."""
    pairs = [
        (result.time(peer) - 1, result.time(ours) - 1)
        for result in results
        for peer, ours in result.matches()
        if peer.kind == "peer"
    ]
    theirs = sum(overhead for overhead, _ in pairs)
    return sum(overhead for _, overhead in pairs) / theirs if theirs > 0 else None


def load(path: Path) -> dict[str, Result]:
    """The results stored at `path`, by name; none if there is no such file."""
    if not path.exists():
        return {}
    try:
        return {
            entry["name"]: Result(**entry | {"rows": [Row(**row) for row in entry["rows"]]})
            for entry in json.loads(path.read_text(encoding="utf-8"))
        }
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} does not hold benchmark results ({error}). Delete it, or use another --out."
        ) from error


def merge(path: Path, result: Result) -> None:
    """Store `result` at `path`, in place of any earlier one of its name."""
    results = load(path) | {result.name: result}
    text = json.dumps([asdict(each) for each in results.values()], indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")
