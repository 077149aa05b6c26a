"""One self-contained HTML page, with no script."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources

from . import record, svg, wording
from .record import Report
from .svg import text

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lnfuse report</title>"""


def render(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(part for model in record.models(report) for part in _model(model))
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    footer = f"<footer>{text(versions)}</footer>"
    return f"{_HEAD}\n<style>\n{style}</style></head>\n<body>\n{body}\n{footer}\n</body></html>\n"


def _model(report: Report) -> Iterator[str]:
    yield f"<h1>{text(wording.title(report))}</h1>"
    if "error" in report:
        yield f'<p class="bad">Stopped: {text(report["error"])}</p>'
    if "sites" not in report:
        return
    yield f'<p class="headline">{wording.headline(report)}</p><table>'
    for label, line, tone in wording.overview(report):
        yield f'<tr><th>{label}</th><td class="{tone}">{text(line)}</td></tr>'
    yield "</table>"
    if checked := [site for site in report["sites"] if "error" in site.get("verification", ())]:
        yield f"<h2>Error of each site</h2><figure>{svg.errors(checked)}</figure>"
    for status, heading in (("skipped", "Left decomposed"), ("fused", "Fused")):
        by_spelling: dict[int, list[Report]] = {}
        for site in report["sites"]:
            if site["status"] == status:
                by_spelling.setdefault(site["spelling"], []).append(site)
        if by_spelling:
            yield f"<h2>{heading}</h2>"
        for spelling, sites in by_spelling.items():
            for group in record.grouped(sites):
                yield from _spelling(report["spellings"][spelling], group)


def _spelling(spelling: Report, sites: list[Report]) -> Iterator[str]:
    site = sites[0]
    what = site.get("code") or f"{site['rule']} → {site['op']}"
    yield f"<section><h3>{len(sites):,} × {text(what)}</h3>"
    if "code" in site:
        yield f"<p>{text(site['reason'])}.</p><p>{text(site['remedy'])}.</p>"
    stopped = spelling["stopped_at"]
    caption = "before" if spelling["after"] else "as it stays"
    caption += "" if stopped is None else "; the red node stops the fusion"
    yield f'<div class="pair"><figure><figcaption>{caption}</figcaption>'
    yield f"{svg.graph(spelling['before'], stopped)}</figure>"
    if spelling["after"]:
        yield "<figure><figcaption>after</figcaption>"
        yield f"{svg.graph(spelling['after'], kind='new')}</figure>"
    yield f"</div><details><summary>{text(wording.places(sites))}</summary><ul>"
    yield from (f"<li>{text(site['location'])}</li>" for site in sites)
    yield "</ul></details></section>"
