"""The two kinds of picture in the HTML report."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

from .record import Report
from .wording import printable

_ROW, _BOX, _GAP, _CHARACTER = 42, 24, 22, 7.4
_LONGEST_LABEL = 36


def text(value: object) -> str:
    return html.escape(printable(value))


def graph(nodes: Sequence[Report], stopped_at: int | None = None, kind: str = "") -> str:
    """Nodes in rows by their depth, under the input x. Long edges bow around the rows between."""
    depths = {-1: 0}
    for index, node in enumerate(nodes):
        depths[index] = 1 + max((depths.get(source, 0) for source in node["inputs"]), default=0)
    labels = {-1: "x"} | {i: printable(n["op"])[:_LONGEST_LABEL] for i, n in enumerate(nodes)}
    widths = {index: 20 + _CHARACTER * len(label) for index, label in labels.items()}
    rows: dict[int, list[int]] = {}
    for index, depth in depths.items():
        rows.setdefault(depth, []).append(index)
    spans = {depth: sum(widths[i] + _GAP for i in row) - _GAP for depth, row in rows.items()}
    width, height = max(spans.values()) + 150, (max(rows) + 1) * _ROW - _ROW + _BOX + 8
    centres = {}
    for depth, row in rows.items():
        left = (width - spans[depth]) / 2
        for index in row:
            centres[index] = (left + widths[index] / 2, depth * _ROW + 4)
            left += widths[index] + _GAP
    parts, side = [], 1
    for index, node in enumerate(nodes):
        for source in node["inputs"]:
            (x1, y1), (x2, y2) = centres[source], centres[index]
            passed = [spans[depth] for depth in range(depths[source] + 1, depths[index])]
            if not passed:
                parts.append(f'<path d="M{x1:.0f} {y1 + _BOX}L{x2:.0f} {y2}"/>')
                continue
            side = -side if x1 + x2 == width else math.copysign(1, x1 + x2 - width)  # type: ignore[assignment]
            bow = width / 2 + side * (max(passed) / 2 + 50 + min(40, 6 * len(passed)))
            x1, x2 = x1 + side * widths[source] / 2, x2 + side * widths[index] / 2
            y1, y2 = y1 + _BOX // 2, y2 + _BOX // 2
            parts.append(f'<path d="M{x1:.0f} {y1}C{bow:.0f} {y1} {bow:.0f} {y2} {x2:.0f} {y2}"/>')
    for index, (x, y) in centres.items():
        role = "input" if index < 0 else "stop" if index == stopped_at else kind
        box = f'x="{x - widths[index] / 2:.0f}" y="{y}" width="{widths[index]:.0f}" height="{_BOX}"'
        label = f'<text x="{x:.0f}" y="{y + 16}">{html.escape(labels[index])}</text>'
        parts.append(f'<g class="node {role}"><rect {box} rx="5"/>{label}</g>')
    return _svg(width, height, f"{len(nodes)} nodes", parts)


def errors(sites: Sequence[Report]) -> str:
    """Each site's worst error beside its limit, on a logarithmic scale."""
    checks = [site["verification"] for site in sites]
    values = [check[key] for check in checks for key in ("error", "limit") if check.get(key)]
    low = math.floor(math.log10(min(values, default=1e-8)) - 0.2)
    high = math.ceil(math.log10(max(values, default=1e-4)) + 0.2)
    width, height, left, top, bottom = 860, 250, 56, 12, 210

    def level(value: float) -> float:
        return bottom - (bottom - top) * ((math.log10(value) if value else low) - low) / (
            high - low
        )

    parts = []
    for power in range(low, high + 1, 1 + (high - low) // 9):
        y = level(10.0**power)
        parts.append(f'<path class="grid" d="M{left} {y:.0f}H{width}"/>')
        parts.append(f'<text class="tick" x="{left - 8}" y="{y + 4:.0f}">1e{power}</text>')
    step = (width - left) / len(sites)
    for index, (site, check) in enumerate(zip(sites, checks, strict=True)):
        x, half = left + step * (index + 0.5), min(step / 2, 24)
        if limit := check.get("limit"):
            parts.append(
                f'<path class="limit" d="M{x - half:.1f} {level(limit):.1f}h{2 * half:.1f}"/>'
            )
        error = check.get("error")
        y = top if error is None else level(error)
        tip = text(f"{site['location']}: error {'inf' if error is None else f'{error:.1e}'}")
        circle = f'cx="{x:.1f}" cy="{y:.1f}" r="{4 if step > 8 else 2}"'
        parts.append(f'<circle class="{check["status"]}" {circle}><title>{tip}</title></circle>')
    caption = "sites in the order of the graph: the dot is the error, the bar its limit"
    parts.append(f'<text x="{(left + width) / 2:.0f}" y="{height - 12}">{caption}</text>')
    return _svg(width, height, caption, parts)


def _svg(width: float, height: float, label: str, parts: list[str]) -> str:
    size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg role="img" aria-label="{label}" {size}>{"".join(parts)}</svg>'
