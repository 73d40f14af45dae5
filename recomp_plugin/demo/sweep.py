"""End a sweep of ``train.py`` with one table of its runs."""

from __future__ import annotations

from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from tabulate import tabulate


class SweepTable(Callback):
    """Each run returns its row."""

    def __init__(self) -> None:
        self._rows: list[dict[str, str]] = []
        self._overrides: list[list[str]] = []

    def on_job_end(self, config: Any, job_return: JobReturn, **_: Any) -> None:
        if job_return.status is JobStatus.COMPLETED and job_return.return_value:
            self._rows.append(job_return.return_value)
            self._overrides.append(list(job_return.overrides or ()))

    def on_multirun_end(self, config: Any, **_: Any) -> None:
        if not self._rows:
            return
        common = set.intersection(*map(set, self._overrides))
        names = [" ".join(item for item in own if item not in common) for own in self._overrides]
        rows = [{"Run": name or "-"} | row for name, row in zip(names, self._rows, strict=True)]
        print(f"\nSweep of {len(rows)} run{'s' * (len(rows) != 1)}")
        print(tabulate(rows, "keys", disable_numparse=True), flush=True)
