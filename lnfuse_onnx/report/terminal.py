"""The summary that the command prints."""

from __future__ import annotations

from collections.abc import Iterator

import click

from . import record, wording
from .record import Report
from .wording import Line, printable

_COLOURS = {"good": "green", "doubt": "yellow", "bad": "red"}


def render(report: Report, colour: bool = False) -> str:
    # A model that stopped before it had sites has only an error, which goes to standard error.
    examined = [model for model in record.models(report) if "sites" in model]
    return "\n".join(_model(model, colour) for model in examined)


def _model(report: Report, colour: bool) -> str:
    heading = printable(f"{wording.title(report)}: {wording.headline(report)}")
    rows = [click.style(heading, bold=True) if colour else heading]
    for line in (*_sites(report), *wording.overview(report, all_names=False)):
        label = f"{line.label:<12}"
        if colour and line.tone:
            label = click.style(label, fg=_COLOURS[line.tone])
        rows.append(f"  {label} {printable(line.text)}")
    return "\n".join(rows) + "\n"


def _sites(report: Report) -> Iterator[Line]:
    label = "fused" if report.get("output") else "can fuse"
    for group in record.grouped(record.fused(report)):
        first = group[0]
        what = f"{len(group):,} x {first['rule']} -> {first['op']}"
        calls = sum(site["calls"] for site in group)
        if calls > len(group):
            what += f" ({calls:,} calls)"
        yield Line(label, f"{what}  at {wording.places(group)}", "good")
    for group in record.grouped(record.skipped(report)):
        first = group[0]
        yield Line("left", f"{len(group):,} x {first['code']}  at {wording.places(group)}", "doubt")
        yield Line("", f"  {first['reason']}.")
        yield Line("", f"  {first['remedy']}.")
