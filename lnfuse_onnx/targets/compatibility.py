"""What the summary says of the operators that an output holds, given what targets object to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ..base.words import first_of
from ..graph.graph import Node
from ..graph.ops import LAYER_NORM
from .catalogue import BACK_ENDS
from .target import FUSED, Target
from .uses import Use, use_of

_MOST_FORMS = 3


def uses(target: Target, nodes: Sequence[Node]) -> dict[Node, Use]:
    """The use that each node makes of its operator, if that is fused or the target limits it."""
    limited = FUSED.union(*(limit.operators for limit in target.limits))
    return {node: use_of(node) for node in nodes if node.op in limited}


def warnings(
    target: Target, used: Mapping[Node, Use], remedies: Mapping[Node, str]
) -> Iterator[str]:
    """A warning for each objection of the target, with the first node that it is about."""
    concerned: dict[str, list[Node]] = {}
    objection_to = cache(target.objection)
    for node, use in used.items():
        if objection := objection_to(use):
            concerned.setdefault(objection.text, []).append(node)
    for text, (first, *others) in concerned.items():
        remedy = f". {remedies[first]}" if remedies.get(first) else ""
        yield f"the output holds {first_of(first, 1 + len(others))}: {text}{remedy}"


def portability(used: Mapping[Node, Use]) -> Iterator[str]:
    """At most one line for the summary, on the forms that fail in some back end."""
    failing: dict[str, dict[str, None]] = {}
    for use in dict.fromkeys(use for use in used.values() if use.op in FUSED):
        for target in BACK_ENDS:
            # It is no news that one without even the commonest norm lacks an operator.
            if LAYER_NORM in target.lacks and use.op in target.lacks:
                continue
            if objection := target.objection(use):
                failing.setdefault(objection.what, {})[target.name] = None
    forms = [f"{what} fails in {', '.join(names)}" for what, names in failing.items()]
    if len(forms) > _MOST_FORMS:
        forms[_MOST_FORMS:] = [f"and {len(forms) - _MOST_FORMS} more"]
    if forms:
        yield f"{'; '.join(forms)}. Give --target if it ships there"
