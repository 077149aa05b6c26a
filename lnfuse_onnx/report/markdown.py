"""Markdown for a CI job summary."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from . import record, wording
from .record import Report

# Markup, and what GitHub would turn into a link, a mention or an emoji.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def render(report: Report) -> str:
    return "\n".join(line for model in record.models(report) for line in _section(model))


def _text(value: object) -> str:
    return _SPECIAL.sub(r"\\\g<0>", html.escape(wording.printable(value), quote=False))


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    if lines := [f"| {' | '.join(map(_text, row))} |" for row in rows]:
        yield from (f"| {' | '.join(heads)} |", "|" + "---|" * len(heads), *lines, "")


def _section(report: Report) -> Iterator[str]:
    yield from (f"## lnfuse: {_text(wording.title(report))}", "")
    if "error" in report:
        yield from (f"**Stopped:** {_text(report['error'])}", "")
    if "sites" not in report:
        return
    yield from (f"**{wording.headline(report)}.**", "")
    yield from _table(("What", "Result"), (line[:2] for line in wording.overview(report)))
    fused = record.grouped(record.fused(report))
    yield from _table(
        ("Sites", "Rule", "Operator", "Where"),
        ((len(g), g[0]["rule"], g[0]["op"], wording.places(g)) for g in fused),
    )
    skipped = record.grouped(site for site in report["sites"] if site["status"] == "skipped")
    yield from _table(
        ("Left", "Code", "Where", "Why", "What to do"),
        (
            (len(g), g[0]["code"], wording.places(g), g[0]["reason"], g[0]["remedy"])
            for g in skipped
        ),
    )
