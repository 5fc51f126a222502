"""Turn what a program prints for a terminal into the lines of a log."""

import re
import time

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_INNER_BAR = re.compile(r"\n{1,9}(\r[^\n\r]*?)(?:\x1b\[A)+")
"""A bar below another goes down a line, is drawn, and goes up again."""
_PERHAPS_INNER_BAR = re.compile(r"\r[^\r\n]+(\n{1,9}(?:\r[^\r\n]*)?)")
_LONGEST_LINE = 1 << 16
_BAR_SECONDS = 10.0


class Lines:
    """A line that is drawn again and again, as tqdm's bar is, is given every few seconds and when it ends."""

    def __init__(self) -> None:
        self._open, self._held, self._given_at = "", "", time.monotonic()

    def feed(self, text: str) -> list[str]:
        text, self._held = _INNER_BAR.sub(r"\1\r\033[K", self._open + self._held + text), ""
        start = text.rfind("\r", 0, max(0, text.rfind("\n")))
        if start >= 0 and (found := _PERHAPS_INNER_BAR.fullmatch(text, start)):
            text, self._held = text[: found.start(1)], found[1]
        *ended, self._open = text.split("\n")
        *drawn, last = self._open.split("\r")
        if newest := next(filter(_as_shown, reversed(drawn)), ""):
            is_due = time.monotonic() - self._given_at >= _BAR_SECONDS
            ended += [newest] * is_due
            self._open = last if is_due and last else f"{newest}\r{last}"
        if len(self._open) > _LONGEST_LINE:
            ended, self._open = [*ended, self._open], ""
        if ended:
            self._given_at = time.monotonic()
        return [_as_shown(line) for line in ended]

    def rest(self) -> list[str]:
        return list(filter(None, map(_as_shown, (self._open + self._held).split("\n"))))


def _as_shown(line: str) -> str:
    drawn = (_ESCAPES.sub("", each).rstrip() for each in reversed(line.split("\r")))
    return next(filter(None, drawn), "")
