"""The record of a run: plain data, which is also the JSON report. See docs/reports.md."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..base.codes import BY_REQUEST

SCHEMA_VERSION = 1
SITE_INPUT = -1
"""In a drawing, where nodes are known by their index, this stands for the input of the site."""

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
    """What looks like a norm and stays decomposed, other than at the user's request."""
    return [site for site in skipped(report) if site["code"] not in BY_REQUEST]


def site_checks(report: Report) -> list[Report]:
    """The check of each site that has one."""
    return [site["verification"] for site in report["sites"] if "verification" in site]


def grouped(sites: Iterable[Report]) -> list[list[Report]]:
    """Sites that differ only in where they are. The first of a group can speak for it."""
    groups: dict[object, list[Report]] = {}
    for site in sites:
        reason_without_names = re.sub("'[^']*'?", "", site.get("reason", ""))
        outcome = (site.get("rule"), site.get("op"), site.get("code"), site.get("accepted"))
        groups.setdefault((outcome, reason_without_names), []).append(site)
    return list(groups.values())
