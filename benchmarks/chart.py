"""The rows as an SVG: a panel of bars for each, with whiskers from lowest to highest round."""

from collections.abc import Sequence
from html import escape

from benchmarks.report import callers, number
from benchmarks.results import RowResult

_PANEL, _LABELS, _BARS, _LINE, _HEADING, _MARGIN = 500, 235, 195, 22, 46, 20
_SEMEL, _OTHER, _INK, _FAINT = "#1f6feb", "#aab2bd", "#1f2328", "#59636e"


def svg(rows: Sequence[RowResult]) -> str:
    shapes, top = [], _MARGIN
    for first in range(0, len(rows), 2):
        pair = rows[first : first + 2]
        for column, row in enumerate(pair):
            shapes += _panel(row, _MARGIN + column * _PANEL, top)
        top += _HEADING + _LINE * max(len(row.lines) for row in pair) + _MARGIN
    width = 2 * _MARGIN + _PANEL * min(len(rows), 2)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}"'
            f' viewBox="0 0 {width} {top}" font-family="Helvetica, Arial, sans-serif"'
            ' font-size="12" role="img">',
            "<title>Semel beside its peers</title>",
            f'<rect width="{width}" height="{top}" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(row: RowResult, left: int, top: int) -> list[str]:
    better = "higher" if row.metric == "rate" else "lower"
    shapes = [
        _text(left, top + 14, row.title, 'font-size="14" font-weight="bold"'),
        _text(left, top + 32, f"{row.unit}, {better} is better", colour=_FAINT),
    ]
    scale = _BARS / max(line.spread(row.metric)[1] for line in row.lines)
    zero = left + _LABELS
    for index, line in enumerate(row.lines):
        y = top + _HEADING + index * _LINE
        value = line.medians[row.metric]
        low, high = (zero + scale * end for end in line.spread(row.metric))
        colour = (
            _SEMEL if line.load.setup.system in ("semel", "gateway", "grpc_gateway") else _OTHER
        )
        shapes += [
            _text(zero - 8, y + 12, f"{line.label}, {callers(line)}", 'text-anchor="end"'),
            f'<rect x="{zero}" y="{y}" width="{scale * value:.1f}" height="16" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="{_INK}"/>',
            _text(high + 6, y + 12, number(value)),
        ]
    return shapes


def _text(x: float, y: float, text: str, style: str = "", colour: str = _INK) -> str:
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}" {style}>{escape(text)}</text>'
