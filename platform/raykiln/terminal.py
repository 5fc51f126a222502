"""Output and options that every command shares, a kind's own commands too."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TextIO

import typer
from rich.cells import cell_len, set_cell_size

CLUSTER_VARIABLE = "RAYKILN_CLUSTER"
LOCAL_VERBS = ("up", "down", "kinds", "init", "schema", "cluster", "node")
"""They take no --cluster."""

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value; all else goes to standard error.")]
RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's id, a unique prefix of it, its name, its folder, or its id or page in MLflow."
    ),
]
StorageOption = Annotated[
    str | None,
    typer.Option(
        "--storage",
        metavar="DIR",
        help="Where runs are kept: a folder or s3://BUCKET/PREFIX. Default: RAYKILN_STORAGE.",
    ),
]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_diverted: list[TextIO] = []


@contextlib.contextmanager
def diverting_prints() -> Iterator[None]:
    """In this block, what a user's code prints goes to standard error, and so stays out of the command's answer."""
    _diverted.append(answer_stream())
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _diverted.pop()


def answer_stream() -> TextIO:
    return _diverted[-1] if _diverted else sys.stdout


def printable(text: str) -> str:
    """`text` without the characters that would command a terminal."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def say(text: str = "") -> None:
    """Print a part of the command's answer."""
    print(printable(text), file=answer_stream(), flush=True)


def note(text: str = "") -> None:
    """Print progress or advice, which stays out of a pipe."""
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    stream = answer_stream()
    print(json.dumps(_finite(value), indent=2 if stream.isatty() else None), file=stream, flush=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(value: Any) -> str:
    """A value as people like to read it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.5g}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {show(item)}" for key, item in value.items())
    if isinstance(value, list) and len(value) > 3 and isinstance(value[0], dict):
        return f"{len(value):,} rows, listed in the run's JSON"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value[:12]))}{', ...' * (len(value) > 12)}]"
    return "-" if value is None else str(value)


def show_spread(mean: float | None, spread: float | None) -> str:
    return show(mean) if spread is None else f"{show(mean)} ± {spread:.2g}"


def show_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def columns(rows: Iterable[Iterable[str]], indent: str = "") -> str:
    """Rows of cells as aligned plain text. A wide character, as in Chinese, takes two places."""
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return "\n".join((indent + "  ".join(map(set_cell_size, row, widths))).rstrip() for row in table)


def command(*words: str, cluster: str | None = None) -> str:
    """A Raykiln command as the user can paste it, also when the program is not on their PATH."""
    on_path = shutil.which("raykiln") or not sys.argv[0].endswith("raykiln")
    cluster = cluster or os.environ.get(CLUSTER_VARIABLE)
    chosen = ["--cluster", cluster] if cluster and words[0] not in LOCAL_VERBS else []
    return shlex.join(["raykiln" if on_path else sys.argv[0], *words, *chosen])
