"""Put the sites and their checks into the plain data of the record."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .base.codes import REMEDIES
from .graph.graph import Node
from .graph.site import Site
from .report.record import Report
from .verify.checks import Verification
from .verify.outcome import Outcome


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
