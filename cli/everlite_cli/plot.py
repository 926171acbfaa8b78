"""Draws loss against position, as an SVG picture."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

# The picture, and the edges of the plot within it, in pixels.
_WIDTH = 760
_HEIGHT = 360
_LEFT = 60
_RIGHT = 735
_TOP = 45
_BOTTOM = 310

_COLOURS = ["#1d6fd1", "#d9480f", "#2b8a3e"]
_POINTS = 48  # on each line


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    rough = max(high - low, 1e-3) / 5
    power = 10 ** np.floor(np.log10(rough))
    step = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= rough)
    return [step * n for n in range(int(np.floor(low / step)), int(np.floor(high / step)) + 2)]


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{escape(text)}</text>'


def loss_by_position(positions: Sequence[int], series: Mapping[str, Sequence[float]]) -> str:
    """Each series has a loss for each position. Neighbouring positions are averaged."""
    bins = np.array_split(np.argsort(positions, kind="stable"), min(_POINTS, len(positions)))
    xs = [np.mean(np.take(positions, part)) for part in bins]
    lines = {name: [np.mean(np.take(losses, part)) for part in bins] for name, losses in series.items()}
    across = _ticks(min(positions), max(positions))
    up = _ticks(min(map(min, lines.values())), max(map(max, lines.values())))

    def at(x: float, y: float) -> tuple[float, float]:
        column = np.interp(x, [across[0], across[-1]], [_LEFT, _RIGHT])
        row = np.interp(y, [up[0], up[-1]], [_BOTTOM, _TOP])
        return column, row

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for value in up:
        y = at(0, value)[1]
        parts.append(f'<path d="M{_LEFT} {y:.0f}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y + 4, f"{value:g}", "end"))
    parts += [_text(at(value, 0)[0], _BOTTOM + 18, f"{value:,.10g}") for value in across]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, "Position, in tokens"))
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 18, "Mean loss, in nats", extra='transform="rotate(-90)"'))
    for index, ((name, ys), colour) in enumerate(zip(lines.items(), _COLOURS, strict=False)):
        points = " ".join("{:.1f},{:.1f}".format(*at(x, y)) for x, y in zip(xs, ys, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        label = f"{name}: perplexity {np.exp(np.mean(series[name])):.2f}"
        parts.append(_text(_LEFT, 16 + 16 * index, label, "start", f'fill="{colour}"'))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
