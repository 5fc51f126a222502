"""What a kind adds to its runs' reports. All text is shown as it is: none of it is HTML or Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Chart:
    """Lines or dots. It is drawn without Matplotlib."""

    title: str
    series: Mapping[str, Iterable[Sequence[float]]]
    """By label, the points: (x, y), or (x, y, low, high) for a band."""
    _: KW_ONLY
    x: str = ""
    y: str = ""
    log_x: bool = False
    log_y: bool = False
    dots: Sequence[str] = ()
    """The labels of the series whose points are not joined."""
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    title: str
    image: Any
    """The bytes of a PNG file, or a Matplotlib figure."""
    caption: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, Any]]
    """Each by column."""
    caption: str = ""


@dataclass(frozen=True)
class Excerpt:
    """Text that is shown with its line breaks, as a model's answer should be."""

    title: str
    text: str
    caption: str = ""


Part = Chart | Picture | Table | Excerpt


@dataclass(frozen=True)
class Report:
    """The page also has the result, its baselines, the run's warnings, and the journal's curves, pictures and texts."""

    summary: str = ""
    """A sentence or two on what the result means."""
    parts: Sequence[Part] = ()
    warnings: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    """What the result rests on, and the data cannot confirm."""
    better: Mapping[str, Literal["min", "max"]] = field(default_factory=dict)
    """Which way a result is better, where the kind's objective and `metrics` do not say."""
    references: Sequence[str] = ()
    """Baselines that are no rivals, such as the uncompressed model. They are shown, and get no verdict."""
    headlines: Sequence[str] = ()
    """Up to four results to show large, in place of those that rank runs."""
    together: Sequence[str] = ()
    """Prefixes whose metrics share one chart: `sharpness` for `sharpness/<block>`."""
    undrawn: Sequence[str] = ()
    """Prefixes whose metrics get no chart."""
