"""On random small graphs, a polynomial that is trusted is what onnxruntime computes."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from lnfuse_onnx.algebra import polynomial as poly
from lnfuse_onnx.algebra.evaluate import Algebra
from tests.algebra.support import indexed
from tests.support import model, session

SHAPES = [(3, 3), (2, 3, 4), (3, 3, 3), (2, 1, 3), (2, 2, 3, 2), (4,)]
REDUCTIONS = ["ReduceMean"] * 4 + ["ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"]
UNARY = ["Neg", "Abs", "Sqrt", "Reciprocal", "Identity", "Relu", "Log", "Exp", "Erf", "Tanh"]


class RandomGraph:
    """Nodes on x, as text. Each method adds a few, and returns the name of its result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.shapes = {"x": self.random.choice(SHAPES)}
        self.lines, self.constants = [], {}
        steps = [self.unary, self.binary, self.with_constant, self.reduce] * 3
        steps += [self.root, self.power, self.transpose, self.reshape] * 2
        steps += [self.expand, self.matmul, self.einsum, self.exp_of_log, self.batch_norm]
        while len(self.lines) < 10:
            self.random.choice(steps)(self.random.choice(list(self.shapes)[-3:]))

    def node(self, op, inputs, shape):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op} ({', '.join(inputs)})")
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def unary(self, t):
        return self.node(self.random.choice(UNARY), [t], self.shapes[t])

    def elementwise(self, operands, shapes):
        self.random.shuffle(operands)
        op = self.random.choice(["Add", "Sub", "Mul", "Mul", "Div", "Sum", "Mean"])
        return self.node(op, operands, np.broadcast_shapes(*shapes))

    def binary(self, t):
        def fits(shape):
            pairs = zip(shape[::-1], self.shapes[t][::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs)

        other = self.random.choice([name for name, shape in self.shapes.items() if fits(shape)])
        return self.elementwise([t, other], [self.shapes[t], self.shapes[other]])

    def with_constant(self, t):
        """A number or a parameter, which may widen an axis of length 1 or add one in front."""
        widest = [3 if dim == 1 else dim for dim in (1, *self.shapes[t])]
        shape = [self.random.choice([1, dim]) for dim in widest]
        shape = shape[self.random.randint(0, len(shape)) :]
        number = np.full(shape, self.random.choice([0.5, 2.0, -1.5, 1 / 3]))
        value = self.random.choice([number, self.numbers.uniform(-2, 2, shape)])
        return self.elementwise([t, self.constant(value)], [self.shapes[t], shape])

    def reduce(self, t):
        shape, keep = self.shapes[t], self.random.choice([0, 1, 1])
        if not shape:
            return t
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        result = [1 if a in axes else dim for a, dim in enumerate(shape) if keep or a not in axes]
        named = self.constant([axis - self.random.choice([0, len(shape)]) for axis in axes])
        op = self.random.choice(REDUCTIONS)
        return self.node(f"{op} <keepdims = {keep}>", [t, named], result)

    def positive(self, t):
        square = self.reduce(self.node("Mul", [t, t], self.shapes[t]))
        return self.node("Add", [square, self.constant(0.25)], self.shapes[square])

    def root(self, t):
        base = self.positive(t)
        return self.node("Sqrt", [base], self.shapes[base])

    def exp_of_log(self, t):
        base = self.positive(t)
        shape = self.shapes[base]
        half = self.node("Mul", [self.node("Log", [base], shape), self.constant(-0.5)], shape)
        return self.node("Exp", [half], shape)

    def power(self, t):
        exponent = self.random.choice([2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 1.5])
        return self.node("Pow", [t, self.constant(exponent)], self.shapes[t])

    def transpose(self, t):
        shape = self.shapes[t]
        if shape:
            perm = self.random.sample(range(len(shape)), len(shape))
            self.node(f"Transpose <perm = {perm}>", [t], [shape[axis] for axis in perm])

    def reshape(self, t):
        shape = self.shapes[t]
        at = self.random.randint(0, len(shape))
        merged = (*shape[:at], math.prod(shape[at : at + 2]), *shape[at + 2 :])
        options = [merged, (*shape[:at], 1, *shape[at:]), shape[::-1] or (1,)]
        if math.prod(shape) == math.prod(self.shapes["x"]):
            options.append(self.shapes["x"])
        target = self.random.choice(options)
        self.node("Reshape", [t, self.constant(target)], target)

    def expand(self, t):
        target = [self.random.choice([2, 3]) if dim == 1 else dim for dim in self.shapes[t]] or [1]
        self.node("Expand", [t, self.constant(target)], target)

    def matmul(self, t):
        if shape := self.shapes[t]:
            column = self.constant(np.full((shape[-1], 1), 0.25))
            self.node("MatMul", [t, column], (*shape[:-1], 1))

    def einsum(self, t):
        if len(shape := self.shapes[t]) > 1:
            self.node('Einsum <equation = "...i,...i->...">', [t, t], shape[:-1])

    def batch_norm(self, t):
        if len(shape := self.shapes[t]) > 1:
            operands = [self.constant(self.numbers.uniform(0.5, 2, shape[1])) for _ in range(4)]
            self.node("BatchNormalization", [t, *operands], shape)


class Evaluator:
    """Polynomials as arrays whose axes are those of x, after some that parameters may add."""

    RANK = 12
    FUNCTIONS = (
        ("Erf", np.vectorize(math.erf)),
        ("Tanh", np.tanh),
        ("Exp", np.exp),
        ("Log", np.log),
    )

    def __init__(self, tensors, lengths):
        self.tensors, self.lengths = tensors, lengths
        self.x = tensors["x"].reshape(self.padded(tensors["x"].shape))

    def padded(self, shape):
        return (1,) * (self.RANK - len(shape)) + tuple(shape)

    def polynomial(self, terms):
        total = np.zeros(self.padded(()))
        for monomial, coefficient in terms.items():
            total = total + coefficient * self.monomial(monomial)
        return total

    def monomial(self, monomial):
        return math.prod(self.atom(item) ** float(times) for item, times in monomial)

    def atom(self, item):
        match item:
            case poly.Input():
                return self.x
            case poly.Length():
                return self.lengths[item.symbol]
            case poly.Mean():
                return self.monomial(item.of).mean(tuple(item.axes), keepdims=True)
            case poly.Power():
                return self.polynomial(item.base)
            case poly.Function():
                return dict(self.FUNCTIONS)[item.op](self.polynomial(item.argument))
        return self.along_x(self.tensors[item.name], item.along)

    def along_x(self, array, along):
        """Move each axis of an array to the axes of x that it is said to lie along."""
        order, dims = [], []
        for axes, dim in zip(along, array.shape, strict=True):
            assert axes or dim == 1
            order += axes
            dims += [dim] if len(axes) == 1 else [self.x.shape[axis] for axis in axes]
        return np.moveaxis(array.reshape(self.padded(dims)), range(-len(order), 0), order)

    def error(self, value, tensor):
        """How far a tensor is from what its value says, as a share of its size."""
        actual = self.along_x(tensor, [slot.axes if slot.full else () for slot in value.layout])
        expected = np.broadcast_to(self.polynomial(value.polynomial), actual.shape)
        return np.abs(actual - expected) / (1 + np.abs(actual))


def computed(made, x):
    names = [output.name for output in made.graph.output]
    results = session(made).run(names, {"x": x.astype(np.float32)})
    return {name: array.astype(np.float64) for name, array in zip(names, results, strict=True)}


def check(seed, counts):
    graph = RandomGraph(seed)
    shape, names = graph.shapes["x"], list(graph.shapes)[1:]
    dims = ["N" if seed % 3 == 0 else str(shape[0]), *map(str, shape[1:])]
    outputs = ", ".join(f"float[] {name}" for name in names)
    body = "\n".join(graph.lines)
    made = model(body, f"float[{','.join(dims)}] x", outputs, opset=18, **graph.constants)
    x = graph.numbers.uniform(0.5, 2, shape) * graph.numbers.choice([-1, 1], shape)
    tensors = computed(made, x)
    # Where a nudge to x moves a tensor far, float32 cannot be compared with exact arithmetic.
    nudged = computed(made, x * graph.numbers.uniform(1 - 1e-5, 1 + 1e-5, shape))

    index = indexed(made).main
    for pointwise in (False, True):
        algebra = Algebra(index, "x", pointwise=pointwise)
        lengths = {getattr(algebra.shape[0], "symbol", None): float(shape[0])}
        evaluator = Evaluator({"x": x, **graph.constants, **tensors}, lengths)
        for name in names:
            tensor, value = tensors[name], algebra.value(name)
            if not np.allclose(tensor, nudged[name], 2e-3, 1e-4) or not np.abs(tensor).max() < 1e4:
                break
            counts["tensors"] += 1
            if value is None or value.flaw or value.hazard:
                continue
            counts["trusted"] += 1
            counts.update({type(item).__name__ for item in poly.atoms(value.polynomial)})
            assert evaluator.error(value, tensor).max() < 1e-3, f"seed {seed}, {name}:\n{body}"


@pytest.mark.parametrize("share", range(4))
def test_polynomials_are_what_onnxruntime_computes(seeds, share):
    counts = Counter()
    with np.errstate(all="ignore"):
        for seed in seeds(400, share):
            check(seed, counts)
    assert counts["trusted"] > counts["tensors"] / 2
    assert all(counts[kind] for kind in ("Mean", "Power", "Function", "Parameter", "Length"))
