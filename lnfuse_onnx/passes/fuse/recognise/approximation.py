"""A norm with a guard: it differs from the operator only on nearly zero or constant rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....algebra.value import Guard
from ....base.dtypes import FLOAT, LEAST_NORMAL
from ....graph.site import Refusal

_LEAST_EPSILON = LEAST_NORMAL[FLOAT]
"""A runtime may take anything smaller for 0."""
_REMEDY = "Run with --approximate to fuse it; it then differs only on nearly zero or constant rows"

# For each kind of guard: the reason code, what was found, and what is needed.
_GUARDS = {
    "floor": ("altered-inside", "{} puts a tiny floor under its divisor", "no floor"),
    "outside": (
        "epsilon-outside-root",
        "{} adds a tiny epsilon after the root is taken",
        "it added to the variance",
    ),
    "zero": ("altered-inside", "{} leaves a row of zeros undivided", "one formula for all rows"),
    "constant": ("altered-inside", "{} sets constant rows apart", "one formula for all rows"),
}


class Approximation(NamedTuple):
    """What keeps a norm from being exactly the operator."""

    refusal: Refusal
    """Why it stays, unless the user allows an approximation."""
    differs: str
    """On which rows the operator differs from it, and by how much."""


def misplaced(guards: Sequence[Guard], axes: frozenset[int], centred: bool) -> Refusal | None:
    """The refusal for a guard that acts on rows which are ordinary ones to this norm."""
    for guard in guards:
        if guard.axes != axes or (guard.kind == "constant" and not centred):
            found = f"{guard.node} changes a value inside it"
            return Refusal("altered-inside", found, "the plain mean and variance", guard.node)
    return None


def approximated(
    guards: Sequence[Guard], epsilon: float, centred: bool
) -> tuple[float, Approximation]:
    """The epsilon that stands in for the guards, so that no row is divided by 0."""
    added = sum(guard.size for guard in guards) ** 2
    new = max(epsilon + added, _LEAST_EPSILON)
    # Below this deviation the two differ by more than 0.1%.
    limit = math.sqrt(500 * (added if epsilon else new))
    limit = max(limit, 1000 * sum(guard.size for guard in guards if guard.kind == "outside"))

    first = guards[0]
    code, found, needed = _GUARDS[first.kind]
    found = found.format(first.node)
    differs = f"{found}, where the operator has an epsilon of {new:.2g}: "
    if limit:
        measure = "standard deviation" if centred else "root mean square"
        differs += f"a row whose {measure} is below {limit:.1e} may differ by over 0.1%"
        differs += ", and any other differs by less"
    else:
        differs += (
            "only a constant row differs, and comes out as the bias, give or take the rounding "
            f"of its mean times {new**-0.5:.2g} times the scale"
        )
    return new, Approximation(Refusal(code, found, needed, first.node, _REMEDY), differs)
