"""The record of a run: plain data, which is also the JSON report. See docs/reports.md."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..base.codes import BY_REQUEST

SCHEMA_VERSION = 1

Report = dict[str, Any]


def models(report: Report) -> list[Report]:
    """The records of single models in a report on one or on several."""
    return list(report.get("models", [report]))


def fused(report: Report) -> list[Report]:
    return [site for site in report.get("sites", ()) if site["status"] == "fused"]


def left(report: Report) -> list[Report]:
    """What looks like a norm and stays decomposed, other than at the user's request."""
    skipped = (site for site in report.get("sites", ()) if site["status"] == "skipped")
    return [site for site in skipped if site["code"] not in BY_REQUEST]


def grouped(sites: Iterable[Report]) -> list[list[Report]]:
    """Sites that differ only in where they are."""
    groups: dict[object, list[Report]] = {}
    for site in sites:
        key = (site.get("rule"), site.get("op"), site.get("code"))
        # The reason is part of what is said, so it must agree too, but for the names in it.
        said = "".join(site.get("reason", "").split("'")[::2])
        groups.setdefault((key, said), []).append(site)
    return list(groups.values())
