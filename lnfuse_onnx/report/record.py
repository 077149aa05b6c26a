"""The record of a run: plain data, which is also the JSON report. See docs/reports.md."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..codes import BY_REQUEST, REMEDIES

if TYPE_CHECKING:
    from ..graph.graph import Node
    from ..sites import Site
    from ..verify.checks import Verification
    from ..verify.outcome import Outcome

SCHEMA_VERSION = 1

Report = dict[str, Any]


def findings(sites: Sequence[Site], verification: Verification) -> Report:
    """The part of the record that tells of the sites and their checks."""
    spellings: dict[str, Report] = {}
    entries = []
    for site in sites:
        drawing = _drawing(site)
        spelling = spellings.setdefault(repr(drawing), {"id": len(spellings), **drawing})
        entry = _site(site) | {"spelling": spelling["id"]}
        if site.boundary:
            entry["reached"] = site in verification.reached
        if outcome := verification.each.get(site):
            entry["verification"] = _outcome(outcome)
        entries.append(entry)
    record = {
        "sites": entries,
        "spellings": list(spellings.values()),
        "verification": {
            "sites": _outcome(verification.sites),
            "model": _outcome(verification.model),
            "load": _outcome(verification.load),
        },
        "warnings": [
            *verification.sites.warnings,
            *verification.model.warnings,
            *verification.load.warnings,
        ],
    }
    return record | ({"bench": verification.bench} if verification.bench else {})


def _site(site: Site) -> Report:
    entry: Report = {"status": "skipped" if site.refusal else "fused", "location": site.location}
    entry["calls"] = site.before[0].graph.root.call_count if site.before else 1
    if site.rule:
        entry["rule"] = site.rule
    if not (refusal := site.refusal):
        return entry | {
            "op": site.op,
            "nodes": {"before": len(site.before), "after": len(site.after)},
        }
    remedy = refusal.remedy or REMEDIES[refusal.code]
    return entry | {
        "code": refusal.code,
        "reason": f"{refusal.found}; fusing needs {refusal.needed}",
        "found": refusal.found,
        "needed": refusal.needed,
        "remedy": remedy,
        "node": refusal.node and refusal.node.label,
    }


def _drawing(site: Site) -> Report:
    def wiring(nodes: Sequence[Node]) -> list[Report]:
        nodes = [node for node in nodes if node.op != "Constant"]
        index = {name: i for i, node in enumerate(nodes) for name in node.outputs}
        inputs = list(site.boundary.inputs)[: site.boundary.data] if site.boundary else []
        index |= dict.fromkeys(
            inputs or [name for node in nodes[:1] for name in node.inputs[:1]], -1
        )
        return [
            {
                "op": str(node.proto.op_type),
                "inputs": sorted({index[n] for n in node.inputs if n in index}),
            }
            for node in nodes
        ]

    culprit = site.refusal and site.refusal.node
    shown = [node for node in site.before if node.op != "Constant"]
    return {
        "before": wiring(site.before),
        "after": wiring(site.after),
        "stopped_at": shown.index(culprit) if culprit and culprit in shown else None,
    }


def _outcome(outcome: Outcome) -> Report:
    entry = {"status": outcome.status, "reason": outcome.reason}
    values = entry | {"error": outcome.error, "limit": outcome.limit} | outcome.details
    # JSON has no infinity: a difference without a size is null.
    return {k: None if v == math.inf else v for k, v in values.items() if v is not None}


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
