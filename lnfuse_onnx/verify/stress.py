"""The shapes and values that one site is run on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ..base.dtypes import BFLOAT16, FLOAT, FLOAT16, FLOATS, Array, numpy_type
from ..graph.facts import Fact
from ..graph.site import Boundary
from ..graph.sizes import Shape, Size, substitute, symbols, unknown
from .compare import ENOUGH_VALUES

ORDINARY, LARGE_MEAN, OUTLIERS, ZEROS = "ordinary", "large mean", "outliers", "zero"
REGIMES = (ORDINARY, "tiny variance", "vanishing variance", LARGE_MEAN, OUTLIERS, ZEROS)

_WORTH_SHORTENING = 4096
_MOST_DRAWN = 1 << 19
"""Elements in all the draws of one case, unless a single draw has more."""
_LENGTHS = ((3, 5, 4, 6, 2, 7), (4, 3, 7, 5, 6, 2))
"""Two sizes for each dynamic axis. Neighbours differ, or a wrong Transpose could pass."""


class Sizing(NamedTuple):
    """Numbers for a site's dynamic lengths, and so shapes for its inputs."""

    shapes: list[tuple[int, ...]]
    lengths: dict[str, Any]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def values(self, fact: Fact) -> Array:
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
            if array.dtype not in map(numpy_type, FLOATS):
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
    ranks = (4, 3, 5, 2, 1) if any(fact.shape is None for fact in facts) else (0,)
    choices: list[Sequence[Sequence[int]]] = [_LENGTHS]
    choices += ([[length]] for length in dict.fromkeys([6, *hints, 1]))
    for sizes, rank in itertools.product(choices, ranks):
        guess = tuple(unknown() for _ in range(rank))
        shapes = [guess if fact.shape is None else fact.shape for fact in facts]
        short = _shortened(shapes, boundary)
        for option in [short, shapes] if short != shapes else [shapes]:
            yield Trial([_sizing(option, boundary, row) for row in sizes], option is not shapes)


def _shortened(shapes: list[Shape], boundary: Boundary) -> list[Shape]:
    data = shapes[: boundary.data]
    if all(math.prod(d for d in s if isinstance(d, int)) <= _WORTH_SHORTENING for s in data):
        return shapes

    def short(shape: Shape) -> Shape:
        return tuple(
            min(dim, 2 - axis) if isinstance(dim, int) and axis not in boundary.fixed else dim
            for axis, dim in enumerate(shape, -len(shape))
        )

    return [*map(short, data), *shapes[boundary.data :]]


def _sizing(shapes: list[Shape], boundary: Boundary, sizes: Sequence[int]) -> Sizing:
    def resolved(dim: Any) -> Any:
        return substitute(substitute(dim, boundary.lengths), boundary.lengths)

    dims = [resolved(dim) for shape in shapes for dim in shape]
    lengths: dict[str, Any] = dict(zip(symbols(dims), itertools.cycle(sizes)))
    for dim in dims:  # what a Reshape divides must be divisible
        if isinstance(dim, Size) and (short := Fraction(substitute(dim, lengths)).denominator) > 1:
            lengths[max(dim.powers, key=lambda factor: factor[1])[0]] *= short
    lengths |= {symbol: _number(resolved(unknown(symbol)), lengths) for symbol in boundary.lengths}
    return Sizing([tuple(int(_number(d, lengths)) for d in shape) for shape in shapes], lengths)


def _number(item: Any, lengths: dict[str, Any]) -> Any:
    value = substitute(item, {symbol: lengths.get(symbol, 3) for symbol in symbols([item])})
    return float(value) if isinstance(value, Fraction) else value


def cases(
    boundary: Boundary, sizing: Sizing, regimes: Sequence[str], rng: np.random.Generator
) -> Iterator[Case]:
    """One case for each regime, with enough draws to show the size of every channel."""
    bases = [_base_values(boundary, sizing, regimes, rng) for _ in range(_draws(sizing, regimes))]
    types = [numpy_type(fact.dtype or FLOAT) for fact in boundary.inputs.values()]
    for regime in regimes:
        draws = [
            [
                np.asarray(make(regime)).astype(dtype)
                for make, dtype in zip(base, types, strict=True)
            ]
            for base in bases
        ]
        if regime == ZEROS:
            data, parameters = draws[0][: boundary.data], draws[0][boundary.data :]
            draws.append([*map(_all_zero, data), *parameters])
        yield Case(regime, sizing, draws)


def _all_zero(array: Array) -> Array:
    return np.zeros_like(array) if array.dtype in map(numpy_type, FLOATS) else array


def _draws(sizing: Sizing, regimes: Sequence[str]) -> int:
    if len(regimes) == 1 or not sizing.shapes or not (size := math.prod(sizing.shapes[0])):
        return 1
    in_thinnest_channel = size // max(sizing.shapes[0], default=1)
    affordable = max(1, _MOST_DRAWN // sizing.elements)
    return min(math.ceil(ENOUGH_VALUES / in_thinnest_channel), affordable)


def _base_values(
    boundary: Boundary, sizing: Sizing, regimes: Sequence[str], rng: np.random.Generator
) -> list[Callable[[str], Array]]:
    """For each input, a function from a regime to its values."""
    makers: list[Callable[[str], Array]] = []
    for fact, shape in zip(boundary.inputs.values(), sizing.shapes, strict=True):
        dtype, stressed = fact.dtype or FLOAT, False
        if fact.value is not None and None not in fact.value.ravel().tolist():
            values = sizing.values(fact)
        elif dtype == TensorProto.STRING:
            values = rng.integers(0, 100, shape).astype(str)
        elif dtype not in FLOATS:
            values = rng.integers(0, 2, shape)
            stressed = dtype != TensorProto.BOOL and len(regimes) > 1
        elif stressed := len(makers) < boundary.data:
            values = rng.standard_normal(shape)
        else:
            values = rng.uniform(1, 2, shape)
        makers.append(partial(_in_regime, np.asarray(values), dtype, rng if stressed else None))
    return makers


def _in_regime(values: Array, dtype: int, rng: np.random.Generator | None, regime: str) -> Array:
    """`rng` is None for an input that is no data, and is the same in every regime."""
    if rng is None or not values.size:
        return values
    if regime == ZEROS:
        return np.where(rng.random(values.shape) < 0.1, 0, values)
    if dtype not in FLOATS:  # 1 suits most nodes
        signs = rng.choice([-1, 1], values.shape) if regime == OUTLIERS else 1
        return (
            np.ones_like(values)
            if regime == ORDINARY
            else np.asarray(signs * rng.integers(1, 9, values.shape))
        )
    if regime == ORDINARY:
        return values
    if regime == "tiny variance":  # where an epsilon of 1e-5 shows
        return values * 3e-3
    if regime == "vanishing variance":  # where one of 1e-12 does, in the types that reach so low
        return values * (1e-4 if dtype == FLOAT16 else 1e-6)
    if regime == LARGE_MEAN:
        return values + (10 if dtype in (FLOAT16, BFLOAT16) else 100)
    values = values.copy()
    places = rng.integers(0, values.size, 1 + values.size // 100)
    values.flat[places] = rng.choice([-1000, 1000], len(places))  # whose squares exceed float16
    return values
