"""The summary that the command prints."""

from __future__ import annotations

from collections.abc import Iterator

import click

from . import record, wording
from .record import Report
from .wording import Line, printable

_COLOURS = {"good": "green", "doubt": "yellow", "bad": "red"}


def render(report: Report, colour: bool = False) -> str:
    blocks = []
    for model in record.models(report):
        if "error" in model and "sites" not in model:
            continue  # that goes to standard error
        heading = printable(f"{wording.title(model)}: {wording.headline(model)}")
        rows = [click.style(heading, bold=True) if colour else heading]
        for label, text, tone in _lines(model):
            padded = f"{label:<12}"
            shown = click.style(padded, fg=_COLOURS[tone]) if colour and tone else padded
            rows.append(f"  {shown} {printable(text)}")
        blocks.append("\n".join(rows) + "\n")
    return "\n".join(blocks)


def _lines(report: Report) -> Iterator[Line]:
    for sites in record.grouped(record.fused(report)):
        site, calls = sites[0], sum(site["calls"] for site in sites)
        called = f" ({calls:,} calls)" if calls > len(sites) else ""
        what = f"{len(sites):,} x {site['rule']} -> {site['op']}{called}"
        yield Line(
            "fused" if report.get("output") else "can fuse",
            f"{what}  at {wording.places(sites)}",
            "good",
        )
    for sites in record.grouped(s for s in report["sites"] if s["status"] == "skipped"):
        site = sites[0]
        yield Line("left", f"{len(sites):,} x {site['code']}  at {wording.places(sites)}", "doubt")
        yield Line("", f"  {site['reason']}.")
        yield Line("", f"  {site['remedy']}.")
    yield from wording.overview(report)
