"""Einsum as sums, Transposes and MatMuls. An axis is known by its label throughout."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from ...graph.errors import Malformed
from .edit import Draft, Stuck


class Term(NamedTuple):
    tensor: str
    labels: str


def einsum(draft: Draft) -> None:
    terms, wanted = _parsed(draft)
    if any(len(set(term.labels)) < len(term.labels) for term in terms):
        raise Stuck("it takes a diagonal")
    _require_equal_sums(draft, terms, wanted)
    result, *rest = terms
    for index, term in enumerate(rest, 1):
        needed = wanted + "".join(later.labels for later in rest[index:])
        result = _product(draft, result, term, needed)
    draft.replace_by(_arranged(draft, _summed(draft, result, wanted), wanted))


def _parsed(draft: Draft) -> tuple[list[Term], str]:
    """The operands and the result's labels, with a label for each axis of an ellipsis."""
    equation = draft.get("equation").decode(errors="replace").replace(" ", "")
    left, arrow, wanted = equation.partition("->")
    written, inputs = left.split(","), draft.node.inputs
    if len(written) != len(inputs):
        raise Malformed("its equation does not fit its inputs")
    terms, most = [], ""
    for index, labels in enumerate(written):
        rank = draft.fact(index).rank
        if "..." in labels:
            if rank is None:
                raise Stuck("the rank of an input is unknown")
            # Counted from the end, as they broadcast, and in letters that no equation has.
            extra = "".join(chr(0x100 + n) for n in reversed(range(rank - len(labels) + 3)))
            labels, most = labels.replace("...", extra), max(most, extra, key=len)
        if rank not in (None, len(labels)):
            raise Malformed("its equation does not fit its inputs")
        terms.append(Term(inputs[index], labels))
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = wanted.replace("...", most)
    if len(set(wanted)) < len(wanted) or set(wanted) - {c for term in terms for c in term.labels}:
        raise Malformed("its equation does not fit its inputs")
    return terms, wanted


def _require_equal_sums(draft: Draft, terms: list[Term], wanted: str) -> None:
    """Einsum broadcasts an axis that it sums over, and MatMul does not."""
    is_one: dict[str, bool] = {}
    for index, term in enumerate(terms):
        for label, length in zip(term.labels, draft.fact(index).shape or (), strict=False):
            if label not in wanted and is_one.setdefault(label, length == 1) != (length == 1):
                raise Stuck("it broadcasts an axis that it sums over")


def _summed(draft: Draft, term: Term, needed: str) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    if draft.node.graph.opset >= 13:
        total = draft.before.op("ReduceSum", term.tensor, draft.ints(axes), keepdims=0)
    else:
        total = draft.before.op("ReduceSum", term.tensor, axes=axes, keepdims=0)
    return Term(total, "".join(label for label in term.labels if label in needed))


def _arranged(draft: Draft, term: Term, order: str) -> str:
    perm = [term.labels.index(label) for label in order]
    if perm == sorted(perm):
        return term.tensor
    return draft.before.op("Transpose", term.tensor, perm=perm)


def _lengths(draft: Draft, term: Term, labels: str) -> list[str]:
    """For each label, a vector of its length alone."""
    shape = draft.before.op("Shape", term.tensor)
    return [draft.before.op("Gather", shape, draft.ints([term.labels.index(c)])) for c in labels]


def _reshaped(draft: Draft, tensor: str, lengths: list[str]) -> str:
    shape = draft.before.op("Concat", *lengths, axis=0) if lengths else draft.ints([])
    return draft.before.op("Reshape", tensor, shape)


def _matrices(draft: Draft, term: Term, batch: str, rows: str, columns: str) -> str:
    """The term as a batch of matrices, whose rows and columns may each merge several axes."""
    tensor = _arranged(draft, term, batch + rows + columns)
    if len(rows) == len(columns) == 1:
        return tensor
    lengths = _lengths(draft, term, batch)
    for group in (rows, columns):
        factors = _lengths(draft, term, group) or [draft.ints([1])]
        lengths.append(reduce(partial(draft.before.op, "Mul"), factors))
    return _reshaped(draft, tensor, lengths)


def _product(draft: Draft, left: Term, right: Term, needed: str) -> Term:
    left = _summed(draft, left, needed + right.labels)
    right = _summed(draft, right, needed + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    batch = "".join(label for label in shared if label in needed)
    inner = "".join(label for label in shared if label not in needed)
    rows = "".join(label for label in left.labels if label not in shared)
    columns = "".join(label for label in right.labels if label not in shared)
    product = draft.before.op(
        "MatMul",
        _matrices(draft, left, batch, rows, inner),
        _matrices(draft, right, batch, inner, columns),
    )
    if not len(rows) == len(columns) == 1:
        lengths = _lengths(draft, Term(product, batch), batch)
        lengths += _lengths(draft, left, rows) + _lengths(draft, right, columns)
        product = _reshaped(draft, product, lengths)
    return Term(product, batch + rows + columns)
