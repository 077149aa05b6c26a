"""Inputs for the whole model: the user's, or made up from its signature."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ..base.dtypes import BOOL, FLOATS, Array, numpy_type
from ..base.errors import LnfuseError
from ..base.limits import MAX_GENERATED, MAX_RANK
from ..graph.folding import CASTS, RESHAPES
from ..graph.graph import Node
from ..graph.model import Model
from ..graph.site import Boundary
from ..graph.sizes import substitute
from ..runtimes.protocol import Feeds, Unrunnable


class _Guess(NamedTuple):
    batch: int
    length: int
    past: int
    """The length of a decoder's cache. When it is empty, masks are as long as the input."""
    plain: bool = False
    """Whether every integer is 1."""


_GUESSES = (
    _Guess(2, 16, 0),
    _Guess(1, 64, 0),
    _Guess(5, 16, 0),
    _Guess(1, 16, 16),
    _Guess(1, 1, 0),
    _Guess(1, 224, 0),
    _Guess(1, 16, 1, plain=True),
    _Guess(1, 16000, 0),
)
_LARGEST_GUESS = 1 << 22
"""Elements that a guessed length may give an input."""


class InputMaker:
    """`given` and `shapes` are the user's. The rest is guessed, within what the `sites` assume."""

    def __init__(
        self,
        model: Model,
        given: Mapping[str, Array],
        shapes: Mapping[str, Sequence[int]],
        sites: Sequence[Boundary],
    ) -> None:
        self._graph = model.main
        self._assumed = {symbol: size for site in sites for symbol, size in site.lengths.items()}
        self._elements = 0
        graph = model.proto.graph
        types = {value.name: value.type for value in graph.input}
        defaults = self._defaults = {tensor.name: tensor for tensor in graph.initializer}
        self._given = {n: _converted(n, given[n], types[n]) for n in given if n in types}
        self._wanted = {n: t for n, t in types.items() if n not in defaults and n not in given}
        self._shapes = {name: tuple(shapes[name]) for name in shapes if name in types}
        self._shapes |= {n: v.shape for n, v in self._given.items() if isinstance(v, np.ndarray)}
        names = {dim.dim_param for kind in types.values() for dim in _dims(kind) or ()}
        self._named = {n: shape[0] for n, shape in shapes.items() if n in names and len(shape) == 1}
        self.unused = [n for n in (*given, *shapes) if n not in types and n not in self._named]
        """What the user named, and this model does not have."""
        for name, shape in self._shapes.items():
            self._adopt(name, shape, _dims(types[name]))
        inner = (_dims(kind) or [] for kind in types.values())
        self._inner = {d.dim_param for dims in inner for d in (dims[1:] if len(dims) > 1 else ())}

    def _adopt(self, name: str, shape: tuple[int, ...], dims: list[Any] | None) -> None:
        if dims is None:
            return
        pairs = list(zip(dims, shape, strict=False))
        if len(dims) != len(shape) or any(0 < dim.dim_value != size for dim, size in pairs):
            declared = [dim.dim_value or dim.dim_param or "?" for dim in dims]
            raise LnfuseError(
                f"input '{name}' is given the shape {list(shape)}, and the model declares "
                f"{declared}. Mend --inputs or --shape"
            )
        self._named |= {dim.dim_param: size for dim, size in pairs if dim.dim_param}

    @property
    def guesses_lengths(self) -> bool:
        """Whether a length of an input is our choice, and neither the model's nor the user's."""
        for name, kind in self._wanted.items():
            dims = _dims(kind)
            known = dims is not None and all(
                d.dim_value or d.dim_param in self._named for d in dims
            )
            if not known and name not in self._shapes:
                return True
        return False

    def may_vary(self, name: str, inputs: Feeds) -> bool:
        """Whether an input is a numeric tensor that the user has not given."""
        value = inputs.get(name)
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return numeric and name not in self._given

    def defaults(self, names: Iterable[str]) -> Feeds:
        """The values that the model has for those of these inputs that a caller may leave out."""
        stored = (self._defaults[name] for name in names if name in self._defaults)
        return {tensor.name: self._graph.model.weights.read(tensor) for tensor in stored}

    def attempts(self, seed: int, lengths: Sequence[int] = ()) -> Iterator[Feeds]:
        """Ever other guesses, for as long as the caller wants them. `lengths` are tried first."""
        seen: list[object] = []
        asked = [_Guess(*sizes) for n in lengths for sizes in ((2, n, 0), (n, 16, 0), (1, 16, n))]
        for guess in (*_GUESSES[:1], *asked, *_GUESSES[1:]):
            rng, self._elements = np.random.default_rng(seed), 0
            try:
                made = {n: self._value(n, kind, guess, rng) for n, kind in self._wanted.items()}
            except Unrunnable:
                if seen:
                    continue
                raise
            key = ([getattr(value, "shape", None) for value in made.values()], guess.plain)
            if key not in seen and not (seen and not made):
                seen.append(key)
                yield made | self._given

    def _value(
        self, name: str, kind: onnx.TypeProto, guess: _Guess, rng: np.random.Generator
    ) -> Any:
        if kind.HasField("optional_type"):
            return self._value(name, kind.optional_type.elem_type, guess, rng)
        if kind.HasField("sequence_type"):
            return [self._value(name, kind.sequence_type.elem_type, guess, rng) for _ in range(2)]
        if not kind.tensor_type.elem_type:
            raise Unrunnable(f"no value can be made up for the input '{name}'")
        shape = self._shapes.get(name)
        if shape is None:
            shape = self._shape(name, _dims(kind), guess)
        guessed = guess.length > _GUESSES[0].length and name not in self._shapes
        self._elements += math.prod(shape)
        if self._elements > MAX_GENERATED or (guessed and math.prod(shape) > _LARGEST_GUESS):
            raise Unrunnable(f"its inputs have more than {MAX_GENERATED:,} elements")
        dtype = kind.tensor_type.elem_type
        try:
            return np.asarray(self._fill(name, dtype, shape, guess, rng)).astype(numpy_type(dtype))
        except (KeyError, ValueError):
            raise Unrunnable(f"no value can be made up for the input '{name}'") from None

    def _shape(self, name: str, dims: list[Any] | None, guess: _Guess) -> tuple[int, ...]:
        if dims is not None:
            return tuple(self._length(name, dims, axis, guess) for axis in range(len(dims)))
        assumed = {
            a: substitute(self._graph.trailing(name, a), self._assumed) for a in range(-MAX_RANK, 0)
        }
        known = {axis: length for axis, length in assumed.items() if isinstance(length, int)}
        # A length of 1 would broadcast where the fusions assume the length of a scale.
        return tuple(known.get(a, max(2, guess.length)) for a in range(min([-3, *known]), 0))

    def _length(self, name: str, dims: list[Any], axis: int, guess: _Guess) -> int:
        label = dims[axis].dim_param
        if dims[axis].dim_value > 0 or label in self._named:
            return int(self._named.get(label, dims[axis].dim_value))
        if shape := self._graph.fact(name).shape:
            if isinstance(assumed := substitute(shape[axis], self._assumed), int):
                return assumed
        for node in self._readers(name, through=CASTS):
            weight = self._graph.fact(node.input(1)).shape or ()
            if len(weight) > 1 and node.inputs[1] != name:
                if node.op == "Conv" and axis == 1 and isinstance(weight[1], int):
                    return weight[1] * int(node.attribute("group", 1))
                if node.op == "MatMul" and axis == len(dims) - 1 and isinstance(weight[-2], int):
                    return weight[-2]
        if "batch" in label.lower() or (axis == 0 and not (label and label in self._inner)):
            return guess.batch
        return sum(self._term(term.strip(), guess) for term in str(label).split("+"))

    def _term(self, label: str, guess: _Guess) -> int:
        if label.isdecimal() or label in self._named:
            return self._named[label] if label in self._named else int(label)
        if "total" in label.lower():
            return guess.length + guess.past
        return guess.past if "past" in label.lower() else guess.length

    def _fill(
        self, name: str, dtype: int, shape: tuple[int, ...], guess: _Guess, rng: np.random.Generator
    ) -> Any:
        words = set(re.findall("[a-z]+", name.lower()))
        if dtype == TensorProto.STRING:
            return rng.choice(["one", "two", "three"], shape)
        if "mask" in words or (guess.plain and dtype not in FLOATS):
            return np.ones(shape)
        if dtype in FLOATS and len(shape) < 2 and math.prod(shape) <= 4:
            return rng.uniform(0.5, 1, shape)  # settings, such as a speed, which are positive
        if dtype in FLOATS:  # embeddings and waveforms have smaller values than images have
            return rng.standard_normal(shape) * (0.1 if len(shape) == 2 else 1)
        if dtype == BOOL:
            return np.full(shape, "cache" not in words)
        if words & {"length", "lengths", "len", "lens"}:
            return np.full(shape, next(iter(self._named.values()), guess.length) or 1)
        if words & {"position", "positions"} and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        return rng.integers(0, 256 if dtype == TensorProto.UINT8 else self._rows(name), shape)

    def _rows(self, name: str) -> int:
        """The rows of the smallest table that an input indexes; 2 if it indexes none."""
        gathers = (n for n in self._readers(name, CASTS | RESHAPES) if n.op == "Gather")
        tables = (self._graph.fact(n.inputs[0]) for n in gathers if n.inputs[0] != name)
        rows = [fact.shape[0] for fact in tables if fact.shape and fact.dtype != TensorProto.INT64]
        return min((count for count in rows if isinstance(count, int) and count), default=2)

    def _readers(self, name: str, through: frozenset[str]) -> Iterator[Node]:
        pending = [name]
        while pending:
            for node in self._graph.readers(pending.pop()):
                if node.op in through or node.op == "Identity":
                    pending += node.outputs
                else:
                    yield node


def _dims(kind: onnx.TypeProto) -> list[Any] | None:
    tensor = kind.tensor_type
    return list(tensor.shape.dim) if tensor.HasField("shape") else None


def _converted(name: str, value: Any, kind: onnx.TypeProto) -> Any:
    if not kind.HasField("tensor_type"):
        return value
    array = np.asarray(value)
    wanted = numpy_type(kind.tensor_type.elem_type) if kind.tensor_type.elem_type else array.dtype
    if (array.dtype.kind in "fSU" and wanted.kind in "iub") or (array.dtype.kind in "SU") != (
        wanted.kind == "O"
    ):
        raise LnfuseError(f"input '{name}' is given as {array.dtype}, not {wanted}. Mend --inputs")
    return array.astype(wanted)
