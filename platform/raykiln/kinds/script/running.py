"""One attempt of a script: start its ranks, follow them to their end, and keep what they leave."""

import logging
import math
import time
from collections import deque
from typing import Any

from raykiln.errors import Stopped, WorkerLost
from raykiln.kinds.script import endings
from raykiln.kinds.script.metrics import Metrics
from raykiln.kinds.script.node import LEFT_BEHIND, Node
from raykiln.kinds.script.nodes import Nodes, nodes_of
from raykiln.kinds.script.rank import News
from raykiln.kinds.script.saving import FolderSaver
from raykiln.kinds.script.settings import ScriptJob
from raykiln.runs.attempt import Attempt
from raykiln.runs.journal import Progress
from raykiln.spec.values import seconds
from raykiln.storage.outages import polling

logger = logging.getLogger(__name__)

_POLL_SECONDS, _BUCKET_SECONDS = 0.1, 2.0
_CAUSE_SECONDS = 2.0
"""The rank that was the cause may be slower to exit than one that it took down."""
_AFTER_FAILURE_SECONDS = 5.0
"""A rank whose peer has failed can seldom save anything."""


def run(attempt: Attempt[ScriptJob]) -> dict[str, Any]:
    try:
        return _run(attempt)
    except WorkerLost:
        if (request := attempt.folder.stop_request()) and request.now:  # The driver has ended the workers for that.
            raise Stopped from None
        raise


def _run(attempt: Attempt[ScriptJob]) -> dict[str, Any]:
    with attempt.journal() as journal, nodes_of(attempt) as nodes:
        metrics, master = Metrics(attempt, journal), nodes.each(Node.prepare)[0]
        restored = all(nodes.each(Node.restore))
        if not restored:
            logger.info("The script's checkpoint folder is as the last attempt left it, which may be past that step.")
        saver = FolderSaver(attempt, nodes, journal, lambda: metrics.step, restored)
        nodes.each(Node.start, master)
        journal.set_progress(Progress(metrics.step, attempt.job.steps))
        with saver.in_the_background():
            ending = _Ranks(attempt, nodes, metrics).follow()
        saver.finish()
        if left := sorted({name for names in nodes.each(Node.save_left_behind) for name in names}):
            logger.warning(
                "The script wrote beside its code, such as %s. Those files are in %s. They are no artifacts, and a "
                "resume does not get them back: write to RAYKILN_OUTPUT_DIR or RAYKILN_CHECKPOINT_DIR for that.",
                left[0],
                attempt.folder.store / LEFT_BEHIND,
            )
        if ending:
            raise ending
        metrics.show(final=True)
        return metrics.result()


class _Ranks:
    def __init__(self, attempt: Attempt[ScriptJob], nodes: Nodes, metrics: Metrics) -> None:
        self._attempt, self._nodes, self._metrics = attempt, nodes, metrics
        self._tails = {rank: deque[str](maxlen=endings.LAST_LINES) for rank in range(attempt.placement.workers)}
        self._codes: dict[int, int] = {}
        self._ending: Exception | None = None
        self._failed_at, self._asked_at = math.inf, -math.inf
        self._knows_mlflow_run = attempt.local

    def follow(self) -> Exception | None:
        """Returns once all have ended: with nothing if they succeeded, and else with what the attempt must raise."""
        while True:
            for news in (each for node in self._nodes.each(Node.news) for each in node):
                self._note(news)
            is_over = len(self._codes) == len(self._tails)
            self._metrics.show(final=is_over)
            if any(self._codes.values()) and (is_over or time.monotonic() - self._failed_at >= _CAUSE_SECONDS):
                self._end(endings.explain(self._codes, self._tails), _AFTER_FAILURE_SECONDS)
            if is_over:
                return self._ending
            if time.monotonic() - self._asked_at >= _BUCKET_SECONDS * self._attempt.folder.store.remote:
                self._read_run_folder()
            time.sleep(_POLL_SECONDS)

    def _note(self, news: News) -> None:
        prefix = f"[rank {news.rank}] " * (len(self._tails) > 1)
        for line in news.lines:
            logger.info("%s%s", prefix, line)
        self._tails[news.rank] += filter(None, news.lines)
        self._metrics.add(news.rank, news.records)
        if news.code is not None:
            self._codes[news.rank] = news.code
        if news.code:
            self._failed_at = min(self._failed_at, time.monotonic())
        if news.frozen_seconds >= (limit := self._attempt.job.hang_seconds()[0]):
            self._end(WorkerLost(f"rank {news.rank} was frozen for {limit:g} s"), 0)

    def _read_run_folder(self) -> None:
        self._asked_at, folder = time.monotonic(), self._attempt.folder
        if self._failed_at == math.inf and self._attempt.stop_requested():
            at_once = (request := folder.stop_request()) is not None and request.now
            self._end(Stopped(), 0 if at_once else math.inf)
        if not self._knows_mlflow_run:
            with polling():
                if (state := folder.mirror_state()).run_id:
                    self._nodes.each(Node.name_mlflow_run, state.run_id, state.experiment_id)
                    self._knows_mlflow_run = True

    def _end(self, ending: Exception, within: float) -> None:
        """The first reason counts, as the ranks may answer SIGTERM in any way."""
        if self._ending is None or within == 0:
            self._ending = self._ending or ending
            self._nodes.each(Node.end_within, min(within, seconds(self._attempt.job.stop_timeout)))
