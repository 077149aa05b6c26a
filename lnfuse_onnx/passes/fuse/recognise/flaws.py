"""The words for each flaw: a node that the algebra read as harmless, and that forbids fusing."""

from __future__ import annotations

from ....algebra.value import Flaw
from ....graph.site import Refusal

# For each kind of flaw: the reason code, what was found, and what is needed.
_FLAWS = {
    "quantised": ("quantised-inside", "{} rounds a value inside it to integers", "float values"),
    "rounded": ("altered-inside", "{} rounds a value inside it to integers", "float values"),
    "altered": ("altered-inside", "{} changes a value inside it", "the plain mean and variance"),
    "cumulative": (
        "altered-inside",
        "{} makes its statistics cumulative, so that each step also counts those before it",
        "each row to have its own mean and variance",
    ),
    "cancels": (
        "altered-inside",
        "{} takes away a term that has rounded the rest while it was there",
        "no terms that cancel only in exact arithmetic",
    ),
    "range": (
        "altered-inside",
        "{} scales a value inside it beyond the range of its type",
        "values that neither underflow nor overflow",
    ),
    "sign": (
        "altered-inside",
        "{} takes a root or a logarithm of a value that may be negative",
        "one of a square or a variance",
    ),
    "misaligned": (
        "axes-misaligned",
        "{} broadcasts a statistic along other axes than those that it was taken over",
        "each row to meet its own statistic",
    ),
    "axes": ("axes-not-constant", "the axes of {} are known only at run time", "constant axes"),
    "exponent": ("exponent-not-constant", "the exponent of {} is no constant scalar", "a constant"),
    "rank": (
        "shape-unknown",
        "{} counts axes from the front of a tensor of unknown rank",
        "that rank, or negative axes",
    ),
    "split": (
        "unknown-form",
        "its statistics are taken after {} has split an axis, and applied to the unsplit tensor",
        "both on the same tensor",
    ),
    "reshaped": (
        "shape-unknown",
        "{} gives a statistic a shape that cannot be shown to match the input's",
        "each row to meet its own statistic",
    ),
}


def explain_flaw(flaw: Flaw) -> Refusal:
    code, found, needed = _FLAWS[flaw.kind]
    return Refusal(code, found.format(flaw.node), needed, flaw.node)
