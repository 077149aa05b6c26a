"""One self-contained HTML page, with no script."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources

from . import diagram, plot, record, wording
from .record import Report
from .svg import escaped

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lnfuse report</title>"""


def render(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(part for model in record.models(report) for part in _model(model))
    if "models" in report:
        body += f"\n<h1>{wording.total(report)}</h1>"
    body += _table(wording.run_overview(report))
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    footer = f"<footer>{escaped(versions)}</footer>"
    return f"{_HEAD}\n<style>\n{style}</style></head>\n<body>\n{body}\n{footer}\n</body></html>\n"


def _model(report: Report) -> Iterator[str]:
    yield f"<h1>{escaped(wording.title(report))}</h1>"
    if "error" in report:
        yield f'<p class="bad">Stopped: {escaped(report["error"])}</p>'
    if "sites" not in report:
        return
    yield f'<p class="headline">{wording.headline(report)}</p>'
    yield _table(wording.overview(report))
    if peaks := report.get("float16", {}).get("peaks"):
        yield f"<h2>Peaks against float16</h2><figure>{plot.draw_peaks(peaks)}</figure>"
    measured = [site for site in report["sites"] if "error" in site.get("verification", {})]
    if measured:
        yield f"<h2>Error of each site</h2><figure>{plot.draw_errors(measured)}</figure>"
    yield from _sites("Left decomposed", record.skipped(report), report["spellings"])
    yield from _sites("Fused", record.fused(report), report["spellings"])


def _table(lines: Iterator[wording.Line]) -> str:
    rows = [
        f'<tr><th>{line.label}</th><td class="{line.tone}">{escaped(line.text)}</td></tr>\n'
        for line in lines
    ]
    return f"<table>\n{''.join(rows)}</table>" if rows else ""


def _sites(heading: str, sites: list[Report], spellings: list[Report]) -> Iterator[str]:
    """A section for each group of sites that are spelt alike and had the same outcome."""
    if sites:
        yield f"<h2>{heading}</h2>"
    for group in record.grouped(sites, "spelling"):
        yield from _section(group, spellings[group[0]["spelling"]])


def _section(group: list[Report], spelling: Report) -> Iterator[str]:
    first = group[0]
    outcome = wording.code(first) if "code" in first else f"{first['rule']} → {first['op']}"
    yield f"<section><h3>{len(group):,} × {escaped(outcome)}</h3>"
    if "code" in first:
        yield f"<p>{escaped(first['reason'])}.</p><p>{escaped(first['remedy'])}.</p>"

    caption = "before" if spelling["after"] else "as it stays"
    if spelling["stopped_at"] is not None:
        caption += "; the red node stops the fusion"
    yield f'<div class="pair"><figure><figcaption>{caption}</figcaption>'
    yield f"{diagram.draw(spelling['before'], spelling['stopped_at'])}</figure>"
    if spelling["after"]:
        yield "<figure><figcaption>after</figcaption>"
        yield f"{diagram.draw(spelling['after'], css_class='new')}</figure>"

    yield f"</div><details><summary>{escaped(wording.where(group))}</summary><ul>"
    for site in group:
        yield f"<li>{escaped(site['location'])}</li>"
    yield "</ul></details></section>"
