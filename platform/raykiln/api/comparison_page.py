"""A comparison as one HTML page. All of the user's text is escaped HTML, and none of it enters a chart."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from raykiln.checks.objective import Curve

_MOST_POINTS = 1000
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Raykiln: runs compared</title>
<style>
body { font: 14px system-ui, sans-serif; margin: 2rem; color: #222; background: white }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .35rem .7rem; border-bottom: 1px solid #ddd }
td { white-space: nowrap }
.key { display: inline-block; width: 1.6rem; border-top: 3px solid; vertical-align: middle }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(24rem, 1fr)); gap: 1rem; margin-top: 2rem }
figure { margin: 0 }
figcaption { font-weight: 600 }
img { width: 100% }
</style>
<h1>Runs compared</h1>
<p>Only what differs is shown. Runs that differ only in their seed share a row and a curve:
their mean, ± the standard deviation.</p>
"""


def render(
    table: Sequence[Sequence[str]], notes: Sequence[str], curves: Sequence[Mapping[str, Curve]], first: str | None
) -> str:
    styles = [
        (to_hex(colormaps["tab10"](index % 10)), ("solid", "dashed", "dotted")[index // 10 % 3])
        for index in range(len(curves))
    ]
    rows = [f"<tr><th></th>{''.join(f'<th>{escape(cell)}</th>' for cell in table[0])}</tr>"]
    for (colour, dashes), row in zip(styles, table[1:], strict=True):
        key = f'<span class="key" style="border-top-color: {colour}; border-top-style: {dashes}"></span>'
        rows.append(f"<tr><td>{key}</td>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>")
    names = {name for each in curves for name, curve in each.items() if len(curve) > 1}
    figures = [
        f'<figure><figcaption>{escape(name)}</figcaption><img alt="{escape(name)} by step" '
        f'src="data:image/svg+xml;base64,{_chart([each.get(name, ()) for each in curves], styles)}"></figure>'
        for name in sorted(names, key=lambda name: (name != first, "loss" not in name, name))
    ]
    below = [f"<p><strong>{escape(note)}</strong></p>" for note in notes]
    body = "\n".join(['<div class="table"><table>', *rows, "</table></div>", *below, '<div class="charts">', *figures])
    return f"{_HEAD}{body}\n</div>\n</html>\n"


def _chart(curves: Sequence[Curve], styles: Sequence[tuple[str, str]]) -> str:
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    for curve, (colour, dashes) in zip(curves, styles, strict=True):
        if shown := curve[::-1][:: 1 + len(curve) // _MOST_POINTS]:
            axes.plot(*zip(*shown, strict=True), color=colour, linestyle=dashes, marker="." if len(shown) < 30 else "")
    axes.set_xlabel("step")
    axes.grid(alpha=0.3)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()
