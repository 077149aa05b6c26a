"""The sentences on a float16 verdict and a conversion."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from ..base.words import counted, size_of
from .record import Line, Report

_MOST_NAMES = 8


def overview(found: Report, target: str) -> Iterator[Line]:
    """Give the verdict, what was converted, and what stays. Long lists are left to the reports."""
    yield from _errors(found)
    if "converted" in found:
        sizes = " -> ".join(size_of(found["bytes"][when]) for when in ("before", "after"))
        share = f"{found['weights_in_float16']:.1%} of the weights in float16"
        yield Line("converted", f"{sizes}, {share}, {counted(found['casts'], 'Cast')} added")
    if kept := found["kept"]:
        counts = ", ".join(f"{len(nodes):,} {why}" for why, nodes in by_reason(found).items())
        verb = "should stay" if "converted" not in found else "stay" if len(kept) > 1 else "stays"
        yield Line("float32", f"{counted(len(kept), 'node')} {verb}: {counts}")
    if found.get("trials"):
        yield Line("search", f"took {counted(found['trials'], 'trial')}")
    if found["stress"]:
        yield Line("stress", ", ".join(found["stress"]))
    if changed := found.get("changed_decisions"):
        yield Line("decisions", f"{changed:,} would have come out otherwise", "doubt")
    if found["overflows"]:
        yield _overflow(found["overflows"], _effect(found))
    elif found["verdict"] == "cured" and found["overflows_before"]:
        yield _overflow(found["overflows_before"], "in the original")
    if target == "tensorrt" and "converted" not in found:
        yield Line(
            "tensorrt", "--float16 convert gives a model for any version; 11 has no other way"
        )
        if kept:
            flags = trtexec_flags(found) if len(kept) <= _MOST_NAMES else "see --report"
            yield Line("", f"  For trtexec 10 on this model: {flags}")


def by_reason(found: Report) -> dict[str, list[str]]:
    """Give the names of the nodes that stay float32 for each reason, the commonest first."""
    groups: dict[str, list[str]] = {}
    for entry in found["kept"]:
        groups.setdefault(entry["reason"], []).append(entry["node"])
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def trtexec_flags(found: Report) -> str:
    """Give the flags for TensorRT 10, which ignores the list unless it is told to obey it."""
    names = shlex.quote(found["layer_precisions"])
    return f"--fp16 --precisionConstraints=obey --layerPrecisions={names}"


def _errors(found: Report) -> Iterator[Line]:
    """Give each error beside the limit that was applied to it."""
    errors = {name: "not finite" if e is None else f"{e:.1e}" for name, e in found["error"].items()}
    samples = counted(found["samples"], "sample") if found["samples"] else "made-up inputs"
    tone = "bad" if found["verdict"] == "broken" else "good" if found["samples"] else "doubt"
    text = f"{found['verdict']}: error {errors.pop('after')}, limit {found['limit']:.1e}"
    yield Line("float16", f"{text} ({found['worst']}, emulated, on {samples})", tone)
    yield Line("", f"  the original, all in float16: error {errors.pop('before')}")
    for provider, error in errors.items():
        yield Line("", f"  run on {provider}: error {error}, limit {found['limits'][provider]:.1e}")


def _effect(found: Report) -> str:
    if "converted" in found:
        return "these stay float32"
    return "float16 ends at 65,504" if found["verdict"] == "broken" else "the outputs do not suffer"


def _overflow(overflows: Sequence[Report], effect: str) -> Line:
    first, others = overflows[0], len(overflows) - 1
    more = f", and {others:,} more" if others else ""
    text = f"first at {first['node']}, which reaches {first['peak']:,.0f}{more}; {effect}"
    return Line("overflow", text, "doubt")
