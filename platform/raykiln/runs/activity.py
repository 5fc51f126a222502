"""Say what a long preflight is doing. The driver shows it as the run's reason for waiting."""

import logging
import time

logger = logging.getLogger("raykiln.activity")

_REPORT_SECONDS = 5.0


class Activity:
    def __init__(self, doing: str, total: int | None = None) -> None:
        """Amounts are in characters or bytes."""
        self._doing, self._total, self._done, self._reported_at = doing, total, 0, time.monotonic()
        logger.info("%s", doing)

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            share = f" of {self._total / 1e6:,.0f}" if self._total else ""
            logger.info("%s: %s%s MB", self._doing, f"{self._done / 1e6:,.0f}", share)
