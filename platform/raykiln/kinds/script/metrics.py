"""Bring what the ranks log into the journal, the progress and the result."""

import json
import logging
import math
import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from raykiln.kinds.script.settings import ScriptJob
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Entry, Journal, JournalReader, Progress
from raykiln.spec.secrets import mask, shareable

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 10.0
"""For a lower rank to log the same name, before a higher rank's values count."""
_SHOWN = 3


class Metrics:
    def __init__(self, attempt: Attempt[ScriptJob], journal: Journal) -> None:
        self._job, self._journal = attempt.job, journal
        self.step = attempt.checkpoint.step if attempt.checkpoint else 0
        self._latest: dict[str, tuple[int, float]] = {}
        for entry in JournalReader(attempt.folder.metrics).new_entries():
            self._latest |= {name: (entry.step, value) for name, value in entry.metrics.items()}
        self._earlier = {name: step for name, (step, _) in self._latest.items()}
        self._steps: dict[tuple[int, str], int] = {}
        self._lowest_ranks: dict[str, int] = {}
        self._waiting: deque[tuple[float, int, Entry]] = deque()
        self._first: tuple[float, int] | None = None
        self._has_news = False

    def add(self, rank: int, records: Iterable[bytes]) -> None:
        for line in records:
            try:
                entries = self._entries(rank, json.loads(line))
            except (ValueError, TypeError, KeyError, AttributeError):
                logger.warning("Rank %d wrote a line to its metrics file that is no record: %.80r", rank, line)
                continue
            for entry in entries:
                for name in (*entry.metrics, *entry.params, *entry.tags):
                    self._lowest_ranks[name] = min(rank, self._lowest_ranks.get(name, rank))
                if rank == 0:
                    self._write(rank, entry)
                elif any(self._lowest_ranks[name] == rank for name in (*entry.metrics, *entry.params, *entry.tags)):
                    self._waiting.append((time.monotonic() + _WAIT_SECONDS, rank, entry))

    def show(self, *, final: bool = False) -> None:
        while self._waiting and (final or self._waiting[0][0] <= time.monotonic()):
            self._write(*self._waiting.popleft()[1:])
        if self._has_news:
            self._has_news = False
            self._journal.set_progress(self._progress())

    def result(self) -> dict[str, float | None]:
        """The value of each name that was logged last. `baselines` is the one result that is never a number."""
        values = {name.replace("/", "_"): value for name, (_, value) in self._latest.items() if name != "baselines"}
        if objective := self._job.objective:
            if objective.metric in self._latest:  # It comes first, and wins over a name that is spelled alike.
                own = {objective.metric.replace("/", "_"): self._latest[objective.metric][1]}
                values = own | values | own
            else:
                logger.warning("The script never logged its objective, %s.", objective.metric)
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    def _entries(self, rank: int, record: dict[str, Any]) -> list[Entry]:
        by_step: dict[int, dict[str, float]] = {}
        for name, value in record.get("metrics", {}).items():
            counted = self._steps.get((rank, name), self._earlier.get(name, 0)) + 1
            step = self._steps[rank, name] = counted if record.get("step") is None else int(record["step"])
            by_step.setdefault(step, {})[name] = float(value)
        at = float(record.get("time") or time.time())
        entries = [Entry(step, at, metrics) for step, metrics in by_step.items()]
        params, tags = self._masked(record.get("params", {})), self._masked(record.get("tags", {}))
        return entries + [Entry(self.step, at, params=params, tags=tags)] * bool(params or tags)

    def _masked(self, texts: dict[str, str]) -> dict[str, str]:
        """Scripts log all their arguments, or their whole environment."""
        secrets = list(filter(None, map(os.environ.get, self._job.secret_names())))
        return shareable({name: mask(text, secrets) for name, text in texts.items()})

    def _write(self, rank: int, entry: Entry) -> None:
        def own(values: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if self._lowest_ranks[name] == rank}

        metrics, params, tags = own(entry.metrics), own(entry.params), own(entry.tags)
        if metrics or params or tags:
            self._journal.add(Entry(entry.step, entry.time, metrics, params=params, tags=tags))
        if metrics:
            self._latest |= {name: (entry.step, value) for name, value in metrics.items()}
            # One name may count epochs while another counts batches.
            self.step = max(self.step, entry.step) if self._first else entry.step
            self._first, self._has_news = self._first or (time.monotonic(), entry.step), True

    def _progress(self) -> Progress:
        assert self._first is not None
        (since, first_step), total = self._first, self._job.steps and max(self._job.steps, self.step)
        left = None
        if total and self.step > first_step:
            left = (total - self.step) * (time.monotonic() - since) / (self.step - first_step)
        objective = self._job.objective and self._job.objective.metric
        names = sorted(self._latest, key=lambda name: (name != objective, "loss" not in name))[:_SHOWN]
        shown = {name: value for name in names if math.isfinite(value := self._latest[name][1])}
        return Progress(self.step, total, left, shown)
