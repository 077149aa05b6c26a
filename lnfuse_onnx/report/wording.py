"""The sentences that every rendering shares."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..base.words import counted, first_of
from . import record
from .record import Report


class Line(NamedTuple):
    label: str
    text: str
    tone: str = ""
    """The key of its colour: good, doubt, bad, or none."""


_TONES = {"passed": "good", "failed": "bad", "inconclusive": "doubt", "skipped": "doubt"}
_MOST_NAMES = 8


def printable(text: object) -> str:
    """Text with its control and direction characters written out, so that none takes effect."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def title(report: Report) -> str:
    name = report["input"]["path"] or "the model"
    return f"{name} -> {report['output']['path']}" if report.get("output") else name


def where(sites: Sequence[Report]) -> str:
    return first_of(sites[0]["location"], len(sites))


def code(site: Report) -> str:
    """The code of a site that is left, marked if the user has accepted it."""
    return f"{site['code']} (accepted)" if site.get("accepted") else str(site["code"])


def headline(report: Report) -> str:
    in_memory = not report["input"]["path"]
    return _counts(report, is_done=in_memory or bool(report.get("output")))


def total(report: Report, check: bool = False) -> str:
    """The last line of a run on several models: their number, their sites, and the outcome."""
    models = record.models(report)
    sites = [site for model in models for site in model.get("sites", ())]
    is_written = any(model["output"] for model in models)
    outcomes = []
    if failed := sum("error" in model for model in models):
        outcomes.append(f"{failed:,} failed")
    if check and (unfused := record.with_fusions(report)):
        outcomes.append(f"--check objects to {len(unfused):,}")
    if check:
        outcome = ", ".join(outcomes) or "--check passed"
    else:
        outcome = ", ".join([*outcomes, "all written" if is_written else "none written"])
    return f"{counted(len(models), 'model')}: {_counts({'sites': sites}, is_written)}; {outcome}"


def _counts(report: Report, is_done: bool) -> str:
    fused, left = record.fused(report), record.left(report)
    accepted = sum("accepted" in site for site in left)
    aside = f" ({accepted:,} accepted)" if accepted else ""
    if expanded := sum(site["rule"] == "expand" for site in fused):
        verb = "expanded" if is_done else "to expand"
        return f"{counted(expanded, 'norm')} {verb}, {len(left):,} left{aside}"
    norms = sum("Norm" in site["op"] for site in fused)
    what = counted(norms, "norm")
    if norms < len(fused):
        what += f" and {counted(len(fused) - norms, 'other site')}"
    verb = "fused" if is_done else "to fuse"
    return f"{what} {verb}, {len(left):,} left decomposed{aside}"


def run_overview(report: Report) -> Iterator[Line]:
    """The lines on the run as a whole. A run on one model has its warnings in `overview`."""
    if report.get("settings"):
        yield Line("settings", report["settings"])
    if "models" in report:
        for warning in report["warnings"]:
            yield Line("warning", warning, "doubt")


def overview(report: Report, all_names: bool = True) -> Iterator[Line]:
    """The lines on what changed and what the checks found. Without `all_names`, lists are cut."""
    for key in ("nodes", "opset"):
        before, after = report[key]["before"], report[key]["after"]
        yield Line(key, f"{before:,} -> {after:,}" if before != after else f"{before:,}")
    checks = report["verification"]
    yield _check("site check", checks["sites"])
    yield from _model_check(report)
    if "load" in checks:
        yield _load_check(checks["load"])
    yield from _site_overflows(report)
    if "float16" in report:
        yield from _float16(report["float16"], all_names)
    for sites in record.grouped(site for site in record.fused(report) if "differs" in site):
        yield Line("approximate", f"{where(sites)}: {sites[0]['differs']}", "doubt")
    yield from map(_timing, report.get("bench", ()))
    for warning in report["warnings"]:
        yield Line("warning", warning, "doubt")
    for note in report.get("notes", ()):
        yield Line("note", note)


def _site_overflows(report: Report) -> Iterator[Line]:
    """The lines on the sites that overflow float16, unless --float16 has judged the model."""
    checks = [site.get("verification", {}) for site in report["sites"]]
    overflows = [check["float16"] for check in checks if "float16" in check]
    if not overflows or "float16" in report:
        return
    before = sum(overflow["decomposed_overflows"] for overflow in overflows)
    after = sum(overflow["fused_overflows"] for overflow in overflows)
    share = f"{before} of {counted(len(overflows), 'site')}"
    text = f"on made-up outliers, {share} overflow decomposed, and {after or 'none'} fused"
    yield Line("float16", text, "doubt" if after else "")
    yield Line("", "  That covers the sites alone; --float16 check judges the whole model.")


def _float16(found: Report, all_names: bool) -> Iterator[Line]:
    errors = {name: "not finite" if e is None else f"{e:.1e}" for name, e in found["error"].items()}
    change = "converting" if "converted" in found else "fusing"
    text = f"error {errors.pop('before')} before and {errors.pop('after')} after {change}"
    text += "".join(f", {error} on {name}" for name, error in errors.items())
    samples = counted(found["samples"], "sample") if found["samples"] else "made-up inputs"
    tone = "good" if found["samples"] else "doubt"
    if found["verdict"] == "broken":
        tone = "bad"
    text = f"{found['verdict']}: {text}, limit {found['limit']:.1e} (emulated, on {samples})"
    yield Line("float16", text, tone)
    if found.get("stress"):
        yield Line("stress", ", ".join(found["stress"]))
    if changed := found.get("changed_decisions"):
        yield Line("decisions", f"{changed:,} would have come out otherwise, as ties may", "doubt")
    if found.get("trials"):
        searched = sum(node["reason"] == "search" for node in found["kept"])
        yield Line("search", f"kept {counted(searched, 'node')}, in {found['trials']} trials")
    if found["overflows"]:
        yield _overflow(found["overflows"], _effect(found))
    elif found["verdict"] == "cured" and found["overflows_before"]:
        yield _overflow(found["overflows_before"], "in the original")
    if kept := found["keep_float32"]:
        is_shown = all_names or found["verdict"] == "broken" or len(kept) <= _MOST_NAMES
        names = f"--layerPrecisions={shlex.quote(found['layer_precisions'])}"
        names = names if is_shown else "see --report"
        yield Line("keep float32", f"{counted(len(kept), 'node')}: {names}")


def _effect(found: Report) -> str:
    if "converted" in found:
        return "these stay float32"
    return "float16 ends at 65,504" if found["verdict"] == "broken" else "the outputs do not suffer"


def _overflow(overflows: Sequence[Report], effect: str) -> Line:
    first, others = overflows[0], len(overflows) - 1
    more = f", and {others:,} more" if others else ""
    text = f"first at {first['node']}, which reaches {first['peak']:,.0f}{more}; {effect}"
    return Line("overflow", text, "doubt")


def _timing(row: Report) -> Line:
    times = f"{row['before'] * 1e3:.3g} -> {row['after'] * 1e3:.3g} ms"
    how = f"{row['provider']}, optimiser {'on' if row['optimiser'] else 'off'}"
    return Line("bench", f"{times}, {row['speedup']:.2f}x ({how}, median of {row['runs']})")


def _model_check(report: Report) -> Iterator[Line]:
    check, sites = report["verification"]["model"], record.fused(report)
    line = _check("model check", check)
    if "reached" not in check or not sites:
        yield line
        return
    covered = f"reached {check['reached']:,} of {counted(len(sites), 'site')}"
    if "ran_on" in check and check["status"] == "passed":
        is_placed = check["placed"] and report["verification"]["sites"]["status"] == "passed"
        covered += f"; {'each new node' if is_placed else 'it'} ran on {check['ran_on']}"
    if check.get("cured"):
        covered += ", where the original fails"
    yield line._replace(text=f"{line.text} ({covered})")
    if missed := [site for site in sites if not site["reached"]]:
        yield Line("not reached", f"{where(missed)}; --inputs can lead the check there", "doubt")


def _load_check(check: Report) -> Line:
    if check["status"] == "passed":
        return Line("load check", "the result loads with onnxruntime's optimiser on", "good")
    return _check("load check", check)


def _check(label: str, check: Report) -> Line:
    status = check["status"]
    detail = _measurement(check) if status == "passed" else check.get("reason")
    return Line(label, f"{status}: {detail}", _TONES[status])


def _measurement(check: Report) -> str:
    """The error, the limit and the coverage of a check that passed."""
    worst = f"worst error {check.get('error', 0):.1e}, limit {check.get('limit', 0):.1e}"
    if "fusions" not in check:  # only the site check counts them
        return worst
    if "error" not in check:
        return "no node had to change"
    covered = counted(check["fusions"], "fusion")
    if check["raised_nodes"]:
        covered += f", {counted(check['raised_nodes'], 'node')} changed for the new opset"
    return f"{worst} ({covered})"
