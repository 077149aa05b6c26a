"""Markdown for a CI job summary."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator, Sequence

from . import record, wording
from .record import Report

# Markup, and what GitHub would turn into a link, a mention or an emoji.
_SPECIAL = re.compile(
    r"""
      [\\`*\[\]|~$\#@]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | :(?=\S)                     # as in https://host and :smile:
    | (?<=www)\.
    """,
    re.VERBOSE,
)


def render(report: Report) -> str:
    lines = [line for model in record.models(report) for line in _model(model)]
    if "models" in report:
        lines.append(f"## {wording.total(report)}\n")
    lines += _table(("What", "Result"), [line[:2] for line in wording.run_overview(report)])
    return "\n".join(lines)


def _model(report: Report) -> Iterator[str]:
    yield f"## lnfuse: {_escaped(wording.title(report))}\n"
    if "error" in report:
        yield f"**Stopped:** {_escaped(report['error'])}\n"
    if "sites" not in report:
        return
    yield f"**{wording.headline(report)}.**\n"
    yield from _table(("What", "Result"), [line[:2] for line in wording.overview(report)])

    fused = []
    for group in record.grouped(record.fused(report)):
        first = group[0]
        fused.append((len(group), first["rule"], first["op"], wording.where(group)))
    yield from _table(("Sites", "Rule", "Operator", "Where"), fused)

    skipped = []
    for group in record.grouped(record.skipped(report)):
        first, where = group[0], wording.where(group)
        skipped.append((len(group), wording.code(first), where, first["reason"], first["remedy"]))
    yield from _table(("Left", "Code", "Where", "Why", "What to do"), skipped)


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if not rows:
        return
    yield f"| {' | '.join(headings)} |"
    yield "|" + "---|" * len(headings)
    for row in rows:
        yield f"| {' | '.join(map(_escaped, row))} |"
    yield ""


def _escaped(value: object) -> str:
    """A value as text that Markdown shows as it is."""
    text = html.escape(wording.printable(value), quote=False)
    return _SPECIAL.sub(r"\\\g<0>", text)
