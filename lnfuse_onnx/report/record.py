"""The record of a run: plain data, which is also the JSON report. See docs/reports.md."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..base.codes import BY_REQUEST

SCHEMA_VERSION = 1
SITE_INPUT = -1
"""The index that stands for the input of the site, among those of the nodes in a drawing."""

Report = dict[str, Any]


def models(report: Report) -> list[Report]:
    """The records of single models in a report on one or on several."""
    return list(report.get("models", [report]))


def fused(report: Report) -> list[Report]:
    return [site for site in report.get("sites", ()) if site["status"] == "fused"]


def with_fusions(report: Report) -> list[Report]:
    """The models that have something to fuse, which is what --check objects to."""
    return [model for model in models(report) if fused(model)]


def skipped(report: Report) -> list[Report]:
    return [site for site in report.get("sites", ()) if site["status"] == "skipped"]


def left(report: Report) -> list[Report]:
    """The sites that look like a norm and stay decomposed, other than at the user's request."""
    return [site for site in skipped(report) if site["code"] not in BY_REQUEST]


def grouped(sites: Iterable[Report], *keys: str) -> list[list[Report]]:
    """Group the sites that have the same outcome, and the same value for each of `keys`."""
    groups: dict[object, list[Report]] = {}
    for site in sites:
        reason_without_names = re.sub("'[^']*'?", "", site.get("reason", ""))
        outcome = tuple(site.get(key) for key in ("rule", "op", "code", "accepted", *keys))
        groups.setdefault((outcome, reason_without_names), []).append(site)
    return list(groups.values())
