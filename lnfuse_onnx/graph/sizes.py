"""Lengths that are known only at run time, as products of symbols.

A *length* is the number of elements along one axis: a `Dim`, which is an int or a `Size`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from ..base.dtypes import DOUBLE, FLOAT, ULP, rounded

_serial = itertools.count()


@dataclass(frozen=True, slots=True)
class Size:
    """A run-time length, factor · ∏ symbol^power. Arithmetic with no such result gives None."""

    factor: int | Fraction
    powers: tuple[tuple[str, int], ...]

    def __mul__(self, other: Any) -> Any:
        if other is None:
            return None
        if not isinstance(other, Size):
            return _size(self.factor * Fraction(other), dict(self.powers))
        powers = dict(self.powers)
        for symbol, power in other.powers:
            powers[symbol] = powers.get(symbol, 0) + power
        return _size(self.factor * other.factor, powers)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Size) and other.powers == self.powers:
            return _size(self.factor + other.factor, dict(self.powers))
        return self if other == 0 else None

    __rmul__ = __mul__
    __radd__ = __add__

    @property
    def symbol(self) -> str | None:
        """The symbol, if this is one alone."""
        alone = self.factor == 1 and len(self.powers) == 1 and self.powers[0][1] == 1
        return self.powers[0][0] if alone else None


Dim = int | Size
Shape = tuple[Dim, ...]


def _size(factor: int | Fraction, powers: dict[str, int]) -> Any:
    """A Size in its one canonical form, or a plain number if no symbol is left."""
    factor = int(factor) if factor.denominator == 1 else factor
    kept = tuple(sorted(item for item in powers.items() if item[1]))
    return Size(factor, kept) if kept and factor else factor


def unknown(symbol: str | None = None) -> Size:
    """A length that is equal to no other, unless it has the same symbol."""
    return Size(1, ((symbol or f"s{next(_serial)}", 1),))


def serial(symbol: str) -> int:
    """A number that is higher for a symbol that arose later."""
    return int(symbol.removeprefix("s"))


def product(dims: Iterable[Any]) -> Any:
    return math.prod(dims)


def quotient(dividend: Any, divisor: Any) -> Any:
    """The exact quotient of two numbers or lengths. The divisor must not be 0."""
    if isinstance(divisor, Size):
        inverse = tuple((symbol, -power) for symbol, power in divisor.powers)
        return Size(1 / Fraction(divisor.factor), inverse) * dividend
    result = dividend * (1 / Fraction(divisor))
    return int(result) if isinstance(result, Fraction) and result.denominator == 1 else result


def is_integral(dim: Any) -> bool:
    """Whether this is an integer for every value of its symbols."""
    if isinstance(dim, Size):
        return isinstance(dim.factor, int) and all(power > 0 for _, power in dim.powers)
    return isinstance(dim, int)


def is_length(dim: Any) -> bool:
    """Whether an axis can be this long. A malformed model may ask for any number."""
    return 0 <= dim < 2**63 if isinstance(dim, int) else isinstance(dim, Size)


def static(shape: Sequence[Dim] | None) -> tuple[int, ...] | None:
    """The shape, if each of its lengths is a number."""
    if shape is None or any(isinstance(dim, Size) for dim in shape):
        return None
    return tuple(shape)  # type: ignore[arg-type]


def symbols(dims: Iterable[Any]) -> list[str]:
    """The symbols in these lengths, each once, in the order in which they come."""
    found: dict[str, int] = {}
    for dim in dims:
        if isinstance(dim, Size):
            found.update(dim.powers)
    return list(found)


def substitute(dim: Any, lengths: Mapping[str, Any]) -> Any:
    """A length, with those of its symbols that are in `lengths` replaced."""
    if not isinstance(dim, Size) or not lengths:
        return dim
    if alone := dim.symbol:  # by far the commonest, and it needs no arithmetic
        length = lengths.get(alone, dim)
        if isinstance(length, int | Size):
            return length
    result: Any = dim.factor
    for symbol, power in dim.powers:
        length = product([lengths.get(symbol, unknown(symbol))] * abs(power))
        result = result * length if power > 0 else quotient(result, length)
    return quotient(result, 1)  # a Fraction that is an integer becomes an int


def common_factors(one: Shape, other: Shape) -> list[tuple[int, int, Dim]] | None:
    """Split two shapes of the same elements into common factors.

    Each factor has its negative axis in both, and its length. Axes of length 1 have none.
    """
    left, right = long_axes(one), long_axes(other)
    factors: list[tuple[int, int, Dim]] = []
    while left and right:
        (axis, dim), (other_axis, other_dim) = left.pop(), right.pop()
        if dim == 0 or other_dim == 0:
            return None
        if dim == other_dim:
            common = dim
        elif is_integral(rest := quotient(dim, other_dim)):
            common = other_dim
            left.append((axis, rest))
        elif is_integral(rest := quotient(other_dim, dim)):
            common = dim
            right.append((other_axis, rest))
        else:
            return None
        factors.append((axis, other_axis, common))
    return None if left or right else factors[::-1]


def long_axes(shape: Shape) -> list[tuple[int, Dim]]:
    """Each negative axis whose length is not 1, with that length."""
    return [(axis, dim) for axis, dim in enumerate(shape, -len(shape)) if dim != 1]


@lru_cache(maxsize=1024)
def unrounded(value: float, dtype: int, shape: Shape) -> float:
    """N, 1/N or 1/N² exactly, where `value` is its rounding and N counts some axes of `shape`."""
    fixed = [dim for dim in shape if isinstance(dim, int) and dim > 1]
    counts = {1}
    for dim in fixed[-8:]:  # each axis doubles the number of counts
        counts |= {count * dim for count in counts}
    # Exporters pass Python numbers through float32, even in a float64 model.
    stored = FLOAT if dtype == DOUBLE else dtype
    options = [exact for count in counts for exact in (float(count), 1 / count, count**-2.0)]
    nearest = min(options, key=lambda exact: abs(exact - value))
    # A subnormal number has too few digits to stand for another.
    near = stored in ULP and abs(nearest - value) <= nearest * ULP[stored]
    return nearest if near and rounded(nearest, stored) == value else value
