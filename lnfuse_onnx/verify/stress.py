"""The shapes and values that one site is run on.

A *sizing* gives every input a shape, and a *trial* is a few sizings that are judged together. A
*regime* is a kind of values, such as those with a large mean. A *draw* is one array for each input,
and a *case* is several draws of one sizing in one regime.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ..base.dtypes import BFLOAT16, FLOAT, FLOAT16, FLOATS, Array, numpy_type
from ..graph.facts import Fact
from ..graph.site import Boundary
from ..graph.sizes import Shape, Size, substitute, symbols, unknown
from .compare import ENOUGH_VALUES

ORDINARY, LARGE_MEAN, OUTLIERS, ZEROS = "ordinary", "large mean", "outliers", "zero"
_TINY_VARIANCE, _VANISHING_VARIANCE = "tiny variance", "vanishing variance"
REGIMES = (ORDINARY, _TINY_VARIANCE, _VANISHING_VARIANCE, LARGE_MEAN, OUTLIERS, ZEROS)

_WORTH_SHORTENING = 4096
"""Data with more elements than this is first tried with shorter axes."""
_MOST_DRAWN = 1 << 19
"""Elements in all the draws of one case, unless a single draw has more."""
_LENGTHS = ((3, 5, 4, 6, 2, 7), (4, 3, 7, 5, 6, 2))
"""Two sizes for each dynamic axis. Neighbours differ, or a wrong Transpose could pass."""
_RANKS = (4, 3, 5, 2, 1)
"""For an input of unknown rank, the likeliest first."""


class Sizing(NamedTuple):
    """Numbers for a site's dynamic lengths, and so shapes for its inputs."""

    shapes: list[tuple[int, ...]]
    lengths: dict[str, Any]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def values(self, fact: Fact) -> Array:
        """The elements of a tensor that is computed from lengths, at this sizing."""
        assert fact.value is not None
        items = [_number(item, self.lengths) for item in fact.value.ravel().tolist()]
        return np.array(items).reshape(fact.value.shape).astype(numpy_type(fact.dtype))


class Case(NamedTuple):
    regime: str
    sizing: Sizing
    draws: list[list[Array]]
    """Several sets of random inputs, each in its own type."""

    def __str__(self) -> str:
        shapes = " ".join(str(list(shape)) for shape in self.sizing.shapes[:2])
        return f"{self.regime} inputs {shapes}"

    def first_draw(self) -> Case:
        return self._replace(draws=self.draws[:1])

    def nudged(self, share: float) -> Case:
        """With each float up or down by this share of itself."""
        rng = np.random.default_rng(0)

        def nudge(array: Array) -> Array:
            if not _is_float(array):
                return array
            signs = rng.choice([-1, 1], array.shape)
            return np.asarray(array.astype(np.float64) * (1 + share * signs))

        return self._replace(draws=[[*map(nudge, draw)] for draw in self.draws])


class Trial(NamedTuple):
    sizings: list[Sizing]
    shortened: bool
    """A failure then proves nothing, as the nodes may hold the true lengths as constants."""


def trials(boundary: Boundary, hints: Sequence[int]) -> Iterator[Trial]:
    """Ways to size the inputs, the best first. `hints` are lengths that the nodes may demand."""
    facts = list(boundary.inputs.values())
    any_rank_unknown = any(fact.shape is None for fact in facts)
    ranks = _RANKS if any_rank_unknown else _RANKS[:1]
    # A choice has one list of lengths for each sizing. After the first, all lengths are alike.
    choices: list[Sequence[Sequence[int]]] = [_LENGTHS]
    for length in dict.fromkeys([6, *hints, 1]):
        choices.append([[length]])

    for choice, rank in itertools.product(choices, ranks):
        guess = tuple(unknown() for _ in range(rank))
        shapes = [guess if fact.shape is None else fact.shape for fact in facts]
        short = _shortened(shapes, boundary)
        if short != shapes:
            yield Trial([_sizing(short, boundary, lengths) for lengths in choice], shortened=True)
        yield Trial([_sizing(shapes, boundary, lengths) for lengths in choice], shortened=False)


def _shortened(shapes: list[Shape], boundary: Boundary) -> list[Shape]:
    """The shapes, with large data cut down along the axes that the site does not depend on."""
    data, parameters = shapes[: boundary.data], shapes[boundary.data :]
    if all(_static_elements(shape) <= _WORTH_SHORTENING for shape in data):
        return shapes
    shortened = []
    for shape in data:
        dims = list(shape)
        for axis, dim in enumerate(shape, start=-len(shape)):
            if isinstance(dim, int) and axis not in boundary.fixed:
                dims[axis] = min(dim, 2 - axis)  # 3, 4, 5, … from the last, so neighbours differ
        shortened.append(tuple(dims))
    return [*shortened, *parameters]


def _static_elements(shape: Shape) -> int:
    return math.prod(dim for dim in shape if isinstance(dim, int))


def _sizing(shapes: list[Shape], boundary: Boundary, offered: Sequence[int]) -> Sizing:
    """Give the dynamic lengths the `offered` numbers in turn, within what the site requires."""

    def required(dim: Any) -> Any:
        """Twice, as a length can be tied to one that is tied to a third."""
        return substitute(substitute(dim, boundary.lengths), boundary.lengths)

    dims = [required(dim) for shape in shapes for dim in shape]
    lengths: dict[str, Any] = dict(zip(symbols(dims), itertools.cycle(offered)))
    for dim in dims:
        if not isinstance(dim, Size):
            continue
        divisor = Fraction(substitute(dim, lengths)).denominator
        if divisor > 1:  # what a Reshape divides must be divisible
            dividend, _ = max(dim.powers, key=lambda factor: factor[1])
            lengths[dividend] *= divisor
    lengths |= {symbol: _number(required(unknown(symbol)), lengths) for symbol in boundary.lengths}

    numeric = [tuple(int(_number(dim, lengths)) for dim in shape) for shape in shapes]
    return Sizing(numeric, lengths)


def _number(item: Any, lengths: dict[str, Any]) -> Any:
    """A symbolic item as a number. A symbol that `lengths` lacks is 3."""
    value = substitute(item, {symbol: lengths.get(symbol, 3) for symbol in symbols([item])})
    return float(value) if isinstance(value, Fraction) else value


def cases(
    boundary: Boundary,
    sizing: Sizing,
    regimes: Sequence[str],
    rng: np.random.Generator,
    computed_in: int | None = None,
) -> Iterator[Case]:
    """One case for each regime, with enough draws to show the size of every channel.

    `computed_in` is a narrower type than the inputs' own, which must hold their values too.
    """
    count = _draw_count(sizing, regimes)
    bases = [_bases(boundary, sizing, regimes, rng) for _ in range(count)]
    for regime in regimes:
        draws = []
        for inputs in bases:
            draws.append([base.in_regime(regime, rng, computed_in) for base in inputs])
        if regime == ZEROS:
            data, parameters = draws[0][: boundary.data], draws[0][boundary.data :]
            draws.append([*map(_all_zero, data), *parameters])
        yield Case(regime, sizing, draws)


def _is_float(array: Array) -> bool:
    return array.dtype in map(numpy_type, FLOATS)


def _all_zero(array: Array) -> Array:
    return np.zeros_like(array) if _is_float(array) else array


def _draw_count(sizing: Sizing, regimes: Sequence[str]) -> int:
    if len(regimes) == 1 or not sizing.shapes:
        return 1
    shape = sizing.shapes[0]
    if 0 in shape:
        return 1
    in_thinnest_channel = math.prod(shape) // max(shape, default=1)
    affordable = max(1, _MOST_DRAWN // sizing.elements)
    return min(math.ceil(ENOUGH_VALUES / in_thinnest_channel), affordable)


class _Base(NamedTuple):
    """The values of one input in one draw, from which those of each regime are made."""

    values: Array
    dtype: int
    stressed: bool
    """Whether the regime changes them. A parameter is the same in every regime."""

    def in_regime(self, regime: str, rng: np.random.Generator, computed_in: int | None) -> Array:
        if not self.stressed or not self.values.size:
            values = self.values
        elif regime == ZEROS:
            values = np.where(rng.random(self.values.shape) < 0.1, 0, self.values)
        elif self.dtype in FLOATS:
            values = _stressed_floats(self.values, computed_in or self.dtype, regime, rng)
        else:
            values = _stressed_integers(self.values.shape, regime, rng)
        if computed_in and self.dtype in FLOATS:
            values = np.asarray(values).astype(numpy_type(computed_in))
        return np.asarray(values).astype(numpy_type(self.dtype))


def _bases(
    boundary: Boundary, sizing: Sizing, regimes: Sequence[str], rng: np.random.Generator
) -> list[_Base]:
    bases = []
    for index, fact in enumerate(boundary.inputs.values()):
        shape, dtype = sizing.shapes[index], fact.dtype or FLOAT
        stressed = False
        if fact.value is not None and None not in fact.value.ravel().tolist():
            values = sizing.values(fact)
        elif dtype == TensorProto.STRING:
            values = rng.integers(0, 100, shape).astype(str)
        elif dtype not in FLOATS:
            values = rng.integers(0, 2, shape)
            stressed = dtype != TensorProto.BOOL and len(regimes) > 1
        elif index < boundary.data:
            values = rng.standard_normal(shape)
            stressed = True
        else:
            values = rng.uniform(1, 2, shape)
        bases.append(_Base(np.asarray(values), dtype, stressed))
    return bases


def _stressed_integers(shape: tuple[int, ...], regime: str, rng: np.random.Generator) -> Array:
    if regime == ORDINARY:
        return np.ones(shape, np.int64)  # 1 suits most nodes
    signs = rng.choice([-1, 1], shape) if regime == OUTLIERS else 1
    return np.asarray(signs * rng.integers(1, 9, shape))


def _stressed_floats(values: Array, dtype: int, regime: str, rng: np.random.Generator) -> Array:
    if regime == ORDINARY:
        return values
    if regime == _TINY_VARIANCE:  # where an epsilon of 1e-5 shows
        return values * 3e-3
    if regime == _VANISHING_VARIANCE:  # where one of 1e-12 does, in the types that reach so low
        return values * (1e-4 if dtype == FLOAT16 else 1e-6)
    if regime == LARGE_MEAN:
        return values + (10 if dtype in (FLOAT16, BFLOAT16) else 100)
    with_outliers = values.copy()
    places = rng.integers(0, values.size, 1 + values.size // 100)
    with_outliers.flat[places] = rng.choice([-1000, 1000], len(places))  # squares exceed float16
    return with_outliers
