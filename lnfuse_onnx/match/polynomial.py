"""Polynomials over an input, its means, powers of polynomials, parameters and lengths.

Two laws do the work: a mean is linear, and a factor that does not vary along its axes moves out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..graph.sizes import Size

_MOST_TERMS = 64
_CANCELLED = 1e-11

Axes = frozenset[int]
Monomial = frozenset[tuple[Any, float]]
Polynomial = dict[Monomial, float]

UNIT: Monomial = frozenset()


class TooLarge(ArithmeticError):
    """No norm has this many terms."""


class Input(NamedTuple):
    """x, which varies along these of its axes."""

    axes: Axes


class Mean(NamedTuple):
    of: Monomial
    axes: Axes


class Power(NamedTuple):
    """A polynomial that is raised to whatever exponent this atom has."""

    terms: frozenset[tuple[Monomial, float]]

    @property
    def base(self) -> Polynomial:
        return dict(self.terms)


class Parameter(NamedTuple):
    """A tensor that is not looked into, with the axes of x that each of its own lies along."""

    name: str
    along: tuple[tuple[int, ...], ...]


class Length(NamedTuple):
    symbol: str


def atom(item: Any) -> Polynomial:
    return {frozenset({(item, 1)}): 1.0}


def number(value: Any) -> Polynomial:
    if isinstance(value, Size):
        return {frozenset((Length(s), p) for s, p in value.powers): float(value.factor)}
    return {UNIT: float(value)} if value else {}


def add(*polynomials: Polynomial) -> Polynomial:
    return _collect(term for polynomial in polynomials for term in polynomial.items())


def scaled(polynomial: Polynomial, factor: float) -> Polynomial:
    return {monomial: value * factor for monomial, value in polynomial.items()}


def multiply(one: Polynomial, other: Polynomial) -> Polynomial:
    return _collect(
        term
        for left, a in one.items()
        for right, b in other.items()
        for term in _expanded(_product(left, right), a * b)
    )


def power(base: Polynomial, exponent: float) -> Polynomial:
    if exponent in (1, 2, 3, 4):
        return base if exponent == 1 else multiply(base, power(base, exponent - 1))
    if not base:
        raise ZeroDivisionError
    if len(base) == 1:
        [(monomial, factor)] = base.items()
        # Only what is positive comes out from under a root: √(x²) is not x.
        free = (Length, Power, Parameter) if exponent % 1 == 0 else (Length, Power)
        if (factor > 0 or exponent % 1 == 0) and all(isinstance(a, free) for a, _ in monomial):
            raised = frozenset((item, times * exponent) for item, times in monomial if exponent)
            return _collect(_expanded(raised, factor**exponent))
    # c·E[x²] + … is kept as c · (E[x²] + …/c), so that equal roots are one atom.
    factor_out = leading_factor(base) or number(1)
    inner = multiply(base, _monomial_power(factor_out, -1))
    terms = frozenset((monomial, float(f"{value:.13g}")) for monomial, value in inner.items())
    return multiply(
        {frozenset({(Power(terms), exponent)}): 1.0}, _monomial_power(factor_out, exponent)
    )


def mean(polynomial: Polynomial, axes: Axes) -> Polynomial:
    def of(monomial: Monomial) -> Monomial:
        inner = frozenset(factor for factor in monomial if varies(factor[0]) & axes)
        if not inner:
            return monomial
        along = axes & frozenset().union(*(varies(item) for item, _ in inner))
        (item, times), *others = inner
        nested = isinstance(item, Mean) and times == 1 and not others
        result = Mean(item.of, item.axes | along) if nested else Mean(inner, along)
        return _product(monomial - inner, frozenset({(result, 1)}))

    return _collect((of(monomial), value) for monomial, value in polynomial.items())


def varies(item: Any) -> Axes:
    """The axes of x along which an atom is not constant."""
    if isinstance(item, Input):
        return item.axes
    if isinstance(item, Parameter):
        return frozenset(axis for axes in item.along for axis in axes)
    if isinstance(item, Mean):
        return frozenset().union(*(varies(inner) for inner, _ in item.of)) - item.axes
    if isinstance(item, Power):
        return frozenset().union(*(varies(a) for monomial, _ in item.terms for a, _ in monomial))
    return frozenset()


def atoms(monomials: Iterable[Monomial]) -> Iterator[Any]:
    """Every atom, those inside means and powers too."""
    for monomial in monomials:
        for item, _ in monomial:
            yield item
            if isinstance(item, Mean):
                yield from atoms([item.of])
            elif isinstance(item, Power):
                yield from atoms(inner for inner, _ in item.terms)


def degree(monomial: Monomial) -> float:
    """The power of x itself, outside any mean."""
    return next((times for item, times in monomial if isinstance(item, Input)), 0)


def moments(monomials: Iterable[Monomial]) -> list[Mean]:
    """The means of x² or a higher power, at any depth."""
    return [item for item in atoms(monomials) if isinstance(item, Mean) and degree(item.of) >= 2]


def leading_factor(polynomial: Polynomial) -> Polynomial | None:
    """c, where the polynomial is c·E[x²] + … with c positive and made of numbers and lengths."""
    for monomial, value in polynomial.items():
        rest = [(item, times) for item, times in monomial if not isinstance(item, Length)]
        if len(rest) == 1 and value > 0:
            [(item, times)] = rest
            if isinstance(item, Mean) and times == 1 and degree(item.of) == 2:
                return {monomial - {(item, times)}: value}
    return None


def equal(one: Polynomial, other: Polynomial) -> bool:
    return not add(one, scaled(other, -1))


def _monomial_power(polynomial: Polynomial, exponent: float) -> Polynomial:
    [(monomial, value)] = polynomial.items()
    return {frozenset((item, times * exponent) for item, times in monomial): value**exponent}


def _product(one: Monomial, other: Monomial) -> Monomial:
    if not one or not other:
        return one or other
    exponents = dict(one)
    for item, times in other:
        exponents[item] = exponents.get(item, 0) + times
    return frozenset(factor for factor in exponents.items() if factor[1])


def _expanded(monomial: Monomial, value: float) -> Iterable[tuple[Monomial, float]]:
    """A root that was squared is its polynomial again."""
    for item, times in monomial:
        if times == 1 and isinstance(item, Power):
            return multiply({monomial - {(item, times)}: value}, item.base).items()
    return ((monomial, value),)


def _collect(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    result: Polynomial = {}
    for monomial, value in terms:
        total = result.get(monomial, 0.0) + value
        if abs(total) <= _CANCELLED * abs(value):
            result.pop(monomial, None)
        else:
            result[monomial] = total
    if len(result) > _MOST_TERMS:
        raise TooLarge
    return result
