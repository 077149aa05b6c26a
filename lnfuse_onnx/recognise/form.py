"""Decide whether a polynomial is a norm, and if it only looks like one, why it is not.

A · (x − E[x]) · (E[x²] − E[x]² + ε)^(−1/2) + B      or, with no centring,
A · x · (E[x²] + ε)^(−1/2) + B                       with A and B free of x.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..algebra import polynomial as poly
from ..algebra.evaluate import Algebra
from ..algebra.meanings import reduces
from ..algebra.polynomial import Input, Length, Mean, Parameter, Polynomial, Power
from ..algebra.value import Flaw, Value
from ..base.dtypes import FLOAT, rounded
from ..graph import folding
from ..graph.graph import Node
from ..graph.site import Refusal


class Form(NamedTuple):
    axes: frozenset[int]
    epsilon: float
    centred: bool
    scale: Polynomial
    bias: Polynomial


def classify(algebra: Algebra, value: Value, nodes: list[Node]) -> Form | Refusal | None:
    """None, unless the value is x divided by something made from its own second moment.

    `nodes` lead from the moment to the value, and are there for a refusal to point at.
    """
    divisors = (
        (item, exponent)
        for monomial in value.polynomial
        for item, exponent in monomial
        if isinstance(item, Power) and exponent < 0 and poly.degree(monomial)
        if poly.moments(item.base)
    )
    root, exponent = next(divisors, (None, 0))
    if root is None:
        return _reversed(value, nodes[-1])
    if value.summed and _is_l2(value.polynomial, root):
        return None
    if value.flaw:
        return _explain_flaw(value.flaw)
    form = _Check(algebra, nodes).form(value.polynomial, root, exponent)
    if value.doubt and isinstance(form, Form):
        return _explain_flaw(value.doubt)
    return form


def _reversed(value: Value, node: Node) -> Refusal | None:
    for monomial in value.polynomial:
        powers = [(item.base, times) for item, times in monomial if isinstance(item, Power)]
        below = any(times < 0 and any(map(poly.degree, base)) for base, times in powers)
        if below and any(times > 0 and poly.moments(base) for base, times in powers):
            found = "the deviation is divided by the data"
            return Refusal("division-reversed", found, "the data divided by the deviation", node)
    return None


def _is_l2(polynomial: Polynomial, root: Power) -> bool:
    """Whether a root of a plain sum of squares is never made up for by the count."""
    means = [item for item in poly.atoms(root.base) if isinstance(item, Mean)]
    if any(poly.degree(item.of) == 1 for item in means) and not _has(polynomial, Length):
        return False  # centred, and so a LayerNorm with another scale
    factors = (
        value
        for terms in (polynomial, root.base)
        for monomial, value in terms.items()
        if any(isinstance(item, Power) and abs(times) == 0.5 for item, times in monomial)
        if not any(isinstance(item, Length) for item, _ in monomial)
    )
    return not any(math.isclose(abs(factor), 1, rel_tol=1e-2) for factor in factors)


def _has(monomials: Iterable[poly.Monomial], kind: type) -> bool:
    return any(isinstance(item, kind) for item in poly.atoms(monomials))


_FLAWS = {
    "quantised": ("quantised-inside", "{} rounds a value inside it to integers", "float values"),
    "rounded": ("altered-inside", "{} rounds a value inside it to integers", "float values"),
    "altered": ("altered-inside", "{} changes a value inside it", "the plain mean and variance"),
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


def _explain_flaw(flaw: Flaw) -> Refusal:
    code, found, needed = _FLAWS[flaw.kind]
    return Refusal(code, found.format(flaw.node), needed, flaw.node)


class _Check:
    """The parts of the formula, one after another. The first that fails is the reason."""

    def __init__(self, algebra: Algebra, nodes: list[Node]) -> None:
        self.algebra = algebra
        self.nodes = nodes

    def form(self, polynomial: Polynomial, root: Power, exponent: float) -> Form | Refusal:
        base = root.base
        refusal = self.powers(base, exponent) or self.parameters(base) or self.axes(polynomial)
        if refusal:
            return refusal
        axes = poly.moments(base)[0].axes
        x = poly.atom(self.algebra.input)
        mean, square = poly.mean(x, axes), poly.mean(poly.power(x, 2), axes)
        epsilon = base.get(poly.UNIT, 0.0)
        rest = poly.add(base, poly.scaled(square, -1), poly.number(-epsilon))
        centred = bool(rest)
        if centred and not poly.equal(rest, poly.scaled(poly.power(mean, 2), -1)):
            return self.count(rest, axes)
        if epsilon < 0 or abs(float(rounded(epsilon, FLOAT)) - epsilon) > 1e-6 * epsilon:
            needed = "one that is not negative, and that float32 holds"
            return Refusal("epsilon-out-of-range", f"epsilon is {epsilon:g}", needed, self.root())
        factor = (root, exponent)
        above = {m - {factor}: value for m, value in polynomial.items() if factor in m}
        bias = {m: value for m, value in polynomial.items() if factor not in m}
        linear = (self.algebra.input, 1)
        scale = {m - {linear}: value for m, value in above.items() if linear in m}
        data = poly.add(x, poly.scaled(mean, -1)) if centred else x
        if not poly.equal(above, poly.multiply(scale, data)):
            return self.centring(above, centred, axes)
        if _has(scale, Length):
            return self.count(scale, axes)
        if not all(isinstance(item, Parameter) for item in poly.atoms([*scale, *bias])):
            found = "its scale or bias is itself made from the input or its statistics"
            return Refusal("unknown-form", found, "an affine that is free of them", self.nodes[-1])
        return Form(axes, epsilon, centred, scale, bias)

    def powers(self, base: Polynomial, exponent: float) -> Refusal | None:
        highest = max(poly.degree(moment.of) for moment in poly.moments(base))
        if highest != 2:
            found = f"its statistic is the mean of power {highest:g} of the data"
            source = self.nodes[0].graph.producer(self.nodes[0].input(0))
            return Refusal("not-a-square", found, "the mean of squares", source)
        inner = [times for monomial in base for item, times in monomial if isinstance(item, Power)]
        if inner == [0.5] and exponent == -1:
            found = "epsilon is added after the root is taken"
            adds = self.first(lambda node: node.op in ("Add", "Sum", "Sub"), after=self.root())
            return Refusal("epsilon-outside-root", found, "it added to the variance", adds)
        if exponent != -0.5 or inner:
            total = exponent * (inner[0] if inner else 1)
            found = f"the data is multiplied by the variance to the power {total:g}"
            code = "unknown-form" if total == -0.5 else "not-a-root"
            return Refusal(code, found, "(variance + epsilon) to the power -0.5", self.root())
        return None

    def parameters(self, base: Polynomial) -> Refusal | None:
        graph = self.algebra.graph
        names = sorted({item.name for item in poly.atoms(base) if isinstance(item, Parameter)})
        if not names:
            return None
        if all(
            graph.fact(name).constant is None and folding.measures(graph, name) for name in names
        ):
            return self.count(poly.atom(Length(names[0])), poly.moments(base)[0].axes)
        added = all(not _has([m], Input) for m in base if _has([m], Parameter))
        reader = next(iter(graph.readers(names[0])), None)
        reader = self.first(lambda node: names[0] in node.inputs) or reader
        if added and folding.constant(graph, names[0]) is not None:
            shape = list(graph.fact(names[0]).shape or ())
            found = (
                f"epsilon '{names[0]}' has shape {shape}, and differs along it or widens the data"
            )
            return Refusal("epsilon-not-scalar", found, "one finite number", reader)
        if added:
            origin = "is computed at run time"
            if (scope := graph.scope_of(names[0])) and names[0] in scope.inputs:
                origin = "is an input, which a caller can set"
            found = f"epsilon '{names[0]}' {origin}"
            return Refusal("epsilon-not-constant", found, "a constant", reader)
        for name in names:
            node = graph.producer(name)
            if node and reduces(node):
                found = f"'{self.algebra.x}' is centred on a statistic of '{node.input(0)}'"
                return Refusal("mean-of-another-tensor", found, "its own mean", node)
        found = f"'{names[0]}' goes into the statistics, as a weight, a count or an offset"
        return Refusal("weighted-statistics", found, "the plain mean and variance", reader)

    def axes(self, polynomial: Polynomial) -> Refusal | None:
        outer = poly.moments(polynomial)[0].axes
        means = (item.axes for item in poly.atoms(polynomial) if isinstance(item, Mean))
        others = sorted(
            (axes for axes in means if axes != outer), key=lambda a: (len(a), sorted(a))
        )
        if not others:
            return None
        found = f"the mean is over {self.show(others[0])}, the variance over {self.show(outer)}"
        return Refusal("axes-differ", found, "both over the same axes", self.nodes[0])

    def count(self, terms: Polynomial, axes: frozenset[int]) -> Refusal:
        culprit = self.first(lambda node: node.op in ("Mul", "Div")) or self.nodes[0]
        if _has(terms, Length):
            found = f"the length of {self.show(axes)} is dynamic, and the statistics depend on it"
            return Refusal(
                "count-not-proven", found, "the plain mean and variance at every length", culprit
            )
        if set(terms) == set(poly.power(poly.mean(poly.atom(self.algebra.input), axes), 2)):
            [count] = self.algebra.count(axes).values()
            found = f"its sums over {self.show(axes)} are not divided by their {count:g} elements"
            return Refusal("wrong-count", found, "the true mean", culprit)
        found = "what is under its root is neither a variance nor a mean square"
        return Refusal("unknown-form", found, "one of the two, plus epsilon", self.root())

    def centring(self, above: Polynomial, centred: bool, axes: frozenset[int]) -> Refusal:
        if _has(above, Length):
            return self.count(above, axes)
        if _has(above, Mean) == centred:
            found = "what it divides is neither the data nor the data less its mean"
        elif centred:
            found = "the data is divided by its deviation, but its own mean is not subtracted"
        else:
            found = "the data is centred, but divided by its uncentred root mean square"
        return Refusal(
            "centring-differs", found, "the same centring above and below", self.nodes[-1]
        )

    def show(self, axes: frozenset[int]) -> str:
        offset = 0 if self.algebra.open else len(self.algebra.shape)
        numbers = ", ".join(str(axis + offset) for axis in sorted(axes))
        return f"{'axis' if len(axes) == 1 else 'axes'} {numbers}"

    def root(self) -> Node:
        return self.first(lambda node: node.op in ("Sqrt", "Pow", "ReduceL2")) or self.nodes[-1]

    def first(self, accepts: Callable[[Node], Any], after: Node | None = None) -> Node | None:
        start = self.nodes.index(after) + 1 if after else 0
        return next((node for node in self.nodes[start:] if accepts(node)), None)
