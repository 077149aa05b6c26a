"""Random float32 models that float16 gets right on mild inputs and wrong on harsh ones.

An ingredient appends its nodes to a stream of features of the shape [length, WIDTH]. It gives new
features of a size near 1, or None if it made an output of its own. It also asks for the harsh
conditions that bear on it:

    long         thousands of rows, and as many trips
    high         high positions, ids, classes and timesteps
    zeros, quiet rows of zeros; features of 1e-4
    left, right  padding on that side
    other        the branch that no sample took

No decision depends on a rounded feature, so no harsh input is at a tie.
"""

import itertools
import random
from collections import namedtuple

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.float16.builder import BOOL, FLOAT, INT64, Builder, Scopes, all_nodes, declare, subgraphs

WIDTH = 8
LOWEST = float(np.finfo(np.float32).min)
OPSETS = (12, 13, 14, 17, 18, 21, 23, 26)
FREQUENCIES = 0.93 * 0.4 ** np.arange(WIDTH)

Ingredient = namedtuple("Ingredient", "build opset long slow")
INGREDIENTS = {}
# What an input's values are made from: the harsh condition or None, the stream's length, the
# number of the sample, and a generator.
Draw = namedtuple("Draw", "condition length index rng")


def ingredient(opset=12, long=False, slow=False):
    """Register an ingredient. One that is `slow` on long inputs shares no stream with a `long` one."""

    def register(build):
        if opset <= onnx.defs.onnx_opset_version():
            INGREDIENTS[build.__name__] = Ingredient(build, opset, long, slow)
        return build

    return register


class Stream:
    """An input of features, the ingredients chained after it, and the other inputs of its length."""

    def __init__(self, case):
        self.case, self.g = case, case.g
        self.dim, self.long_length, self.chained = f"length{len(case.inputs)}", 0, []
        self.raw = self.input(np.float32, [self.dim, WIDTH], features)
        self.x = case.matmul(self.raw)

    def input(self, dtype, shape, make):
        return self.case.input(dtype, shape, make, self)

    def ask(self, *conditions, length=5003):
        self.case.conditions.update(dict.fromkeys(conditions))
        if "long" in conditions:
            self.long_length = min(self.long_length or length, length)

    def choose(self, *variants):
        """Pick a variant, and note it for the message of a failure."""
        variant = self.g.pick(*variants)
        self.case.recipe[-1].append(str(variant))
        return variant

    def output(self, name):
        self.case.outputs.append(name)

    def length(self):
        return self.g.Gather(self.g.Shape(self.g.pick(self.x, self.raw)), 0)

    def table(self, rows):
        return self.case.numbers.normal(size=(rows, WIDTH))

    def attention_mask(self, dtype, *sides):
        """An input with 1 for a token and 0 for padding. A sample may be padded on the right."""
        self.ask(*sides)
        padded = self.g.chance(0.3)

        def make(draw):
            index = np.arange(draw.length)
            if draw.condition in sides:
                return index >= 4 if draw.condition == "left" else index < 3
            return index < draw.length - 2 * (padded and draw.index == 1)

        return self.input(dtype, [self.dim], make)


def features(draw):
    shape = draw.length, WIDTH
    x = draw.rng.uniform(0.3, 1.5, shape) * draw.rng.choice([-1, 1], shape)
    if draw.condition == "zeros":
        x[draw.length // 2 :] = 0
    return x * 1e-4 if draw.condition == "quiet" else x


# Exact numbers


def positions(s, short=False):
    """Float positions, one for each row. With `short`, they get high in a short sequence."""
    g = s.g
    counted = () if short else ("Range", "float Range", "CumSum", "float CumSum", "ones")
    source = s.choose("int input", "float input", "past", *counted)
    s.ask("long" if source in counted else "high")

    def first(draw):
        return 6001 if draw.condition == "high" else 0

    def numbered(draw):
        return first(draw) + np.arange(draw.length)

    match source:
        case "int input":
            return g.Cast(s.input(g.pick(np.int64, np.int32), [s.dim], numbered), to=FLOAT)
        case "float input":
            return s.input(np.float32, [s.dim], numbered)
        case "past":
            past = s.input(np.int64, [], first)
            if g.chance(0.5):
                return g.Cast(g.Range(past, g.Add(past, s.length()), 1), to=FLOAT)
            return g.Add(g.Cast(g.Range(0, s.length(), 1), to=FLOAT), g.Cast(past, to=FLOAT))
        case "Range":
            return g.Cast(g.Range(0, s.length(), 1), to=FLOAT)
        case "float Range":
            return g.Range(0.0, g.Cast(s.length(), to=FLOAT), 1.0)
        case "CumSum":
            return g.Cast(g.CumSum(s.attention_mask(np.int64, "left"), 0), to=FLOAT)
        case "float CumSum":
            mask = s.attention_mask(g.pick(np.int64, np.bool_, np.float32), "left")
            return g.Sub(g.CumSum(g.Cast(mask, to=FLOAT), 0), 1.0)
    one = numpy_helper.from_array(np.ones(1, np.float32))
    return g.CumSum(g.ConstantOfShape(g.unsqueeze(s.length(), 0), value=one), 0)


def rotate(s, angles):
    g = s.g
    if g.chance(0.5):
        return g.Add(g.Mul(s.x, 0.25), g.Sin(angles) if g.chance(0.5) else g.Cos(angles))
    turned = g.Gather(s.x, np.roll(np.arange(WIDTH), WIDTH // 2), axis=1)
    return g.Add(g.Mul(s.x, g.Cos(angles)), g.Mul(turned, g.Sin(angles)))


def look_up(s, index):
    """The rows of a table at a float index, wrapped as an integer."""
    g = s.g
    return g.Add(s.x, g.Gather(s.table(7), g.Mod(g.Cast(index, to=INT64), 7)))


@ingredient(long=True)
def angles(s):
    g, position = s.g, positions(s)
    column = g.unsqueeze(position, 1)
    match s.choose("Mul", "Div", "MatMul", "Einsum", "expanded"):
        case "Mul":
            return rotate(s, g.Mul(column, FREQUENCIES))
        case "Div":
            return rotate(s, g.Div(column, 1 / FREQUENCIES))
        case "MatMul":
            return rotate(s, g.MatMul(column, FREQUENCIES[None]))
        case "Einsum":
            return rotate(s, g.Einsum(position, FREQUENCIES, equation="i,j->ij"))
    return rotate(s, g.Mul(column, g.Expand(FREQUENCIES, g.Shape(s.x))))


@ingredient(long=True)
def angle_table(s):
    g, table = s.g, np.arange(5100.0)[:, None] * 0.93
    if s.choose("Gather", "Slice") == "Slice":
        s.ask("long")
        return rotate(s, g.Slice(table, [0], g.unsqueeze(s.length(), 0)))
    s.ask("high")
    ids = s.input(np.int64, [s.dim], lambda d: np.arange(d.length) + 5000 * (d.condition == "high"))
    return rotate(s, g.Gather(table, ids))


@ingredient(long=True)
def buckets(s):
    g, position = s.g, positions(s)
    op = s.choose("Cast", "Floor", "Ceil", "Round", "Mod")
    if op == "Mod":
        return g.Add(s.x, g.unsqueeze(g.Mod(position, 4.0, fmod=1), 1))
    if op == "Cast":
        return look_up(s, position)
    return look_up(s, g.node(op, g.Div(g.Add(position, 0.25), 3.0)))


@ingredient(slow=True)
def differences(s):
    g, position = s.g, positions(s, short=True)
    distance = g.Abs(g.Sub(g.unsqueeze(position, 1), g.unsqueeze(position, 0)))
    match s.choose("table", "window", "Cos", "slope"):
        case "table":
            index = g.Cast(g.Min(distance, 7.0), to=INT64)
            bias = g.Gather(2 * s.table(1)[0], index)
        case "window":
            bias = g.Where(g.Less(distance, 1.5), 0.0, -4.0)
        case "Cos":
            bias = g.Mul(g.Cos(distance), 2.0)
        case "slope":
            bias = g.Mul(distance, -0.5)
    return g.MatMul(g.Softmax(g.Add(scores(s), bias), axis=-1), s.x)


@ingredient()
def float_ids(s):
    g = s.g
    s.ask("high")
    ids = s.input(
        np.float32,
        [s.dim],
        lambda d: d.rng.integers(0, 1000, d.length) + 9000 * (d.condition == "high"),
    )
    match s.choose("plain", "shifted", "clipped"):
        case "shifted":
            ids = g.Add(ids, 2.0)
        case "clipped":
            ids = g.Clip(ids, 0.0, 12000.0)
    return look_up(s, ids)


@ingredient()
def timestep(s):
    g = s.g
    s.ask("high")
    kind = s.choose("whole", "fractional", "unit")
    step, scale = {"whole": (4, 1), "fractional": (1.37, 1), "unit": (1.37, 4000)}[kind]
    t = s.input(
        np.float32,
        [1],
        lambda d: [(3001 if d.condition == "high" else step * (1 + d.index)) / scale],
    )
    return rotate(s, g.Mul(g.Mul(t, float(scale)) if scale > 1 else t, FREQUENCIES))


@ingredient(long=True)
def resize_scales(s):
    g = s.g
    s.ask("long")
    if s.choose("input", "ratio") == "input":
        scale = s.input(np.float32, [1], lambda d: [0.3337 if d.condition == "long" else 2])
    else:
        wanted = s.input(np.int64, [1], lambda d: [701 if d.condition == "long" else 2 * d.length])
        scale = g.Div(g.Add(g.Cast(wanted, to=FLOAT), 0.5), g.Cast(s.length(), to=FLOAT))
    column = g.Slice(s.x, [0], [1], [1])
    roi = np.zeros(0, np.float32) if g.opset < 13 else ""
    s.output(g.Resize(column, roi, g.Concat(scale, [1.0], axis=0), mode="nearest"))


@ingredient(long=True)
def length_mask(s):
    g = s.g
    s.ask("long")

    def valid(draw):
        # When long, one more than a multiple of 4, which float16 rounds down.
        return [draw.length // 5 * 4 + 1 if draw.condition == "long" else draw.length - 3]

    match s.choose("int input", "float input", "frames", "share"):
        case "int input":
            length = g.Cast(s.input(np.int64, [1], valid), to=FLOAT)
        case "float input":
            length = s.input(np.float32, [1], valid)
        case "frames":
            count = s.input(np.int64, [1], lambda d: np.multiply(valid(d), 4))
            length = g.Div(g.Cast(count, to=FLOAT), 4.0)
        case "share":
            share = s.input(np.float32, [1], lambda d: np.subtract(valid(d), 0.5) / d.length)
            length = g.Mul(share, g.Cast(s.length(), to=FLOAT))
    index = g.Cast(g.Range(0, s.length(), 1), to=FLOAT)
    keep = g.unsqueeze(g.Less(index, length) if g.chance(0.5) else g.Greater(length, index), 1)
    return g.Where(keep, s.x, 0.0) if g.chance(0.5) else g.Mul(s.x, g.Cast(keep, to=FLOAT))


@ingredient()
def class_offset(s):
    """Boxes in pairs that overlap almost wholly, and far from the other pairs."""
    g = s.g
    s.ask("high")
    corners = np.repeat(np.arange(4) * 150, 2) + np.tile([20, 21], 4)
    boxes = s.input(
        np.float32,
        [8, 4],
        lambda d: (corners[:, None] + [0, 0, 24, 24] + d.rng.random((8, 4))) / 640,
    )
    confidence = s.input(np.float32, [1, 1, 8], lambda d: [[d.rng.permutation(8) / 10 + 0.2]])
    dtype = s.choose("int64", "float32")
    classes = s.input(dtype, [8, 1], lambda d: np.c_[:8] // 4 + 78 * (d.condition == "high"))
    pixels = g.Mul(boxes, 640.0)
    stride = s.choose(1024.0, 4096.0, "largest")
    if stride == "largest":
        stride = g.Add(g.ReduceMax(pixels, keepdims=0), 1.0)
    offset = g.Mul(g.Cast(classes, to=FLOAT) if dtype == "int64" else classes, stride)
    shifted = g.unsqueeze(g.Add(pixels, offset), 0)
    s.output(g.NonMaxSuppression(shifted, confidence, [8], [0.5], [0.1]))


# Guards


def square(g, x):
    return g.Mul(x, x) if g.chance(0.5) else g.Pow(x, 2.0)


def guarded(s, x):
    g = s.g
    s.ask("zeros", "quiet")
    epsilon = s.choose(1e-6, 1e-7, 1e-8, 1e-10, 1e-12, 1e-20)
    match s.choose("Add", "Add", "Max", "Clip", "Where"):
        case "Add":
            return g.Add(x, epsilon)
        case "Max":
            return g.Max(x, epsilon)
        case "Clip":
            return g.Clip(x, epsilon, *g.pick((), (1000.0,)))
    if g.chance(0.5):
        return g.Where(g.Less(x, epsilon), epsilon, x)
    return g.Where(g.Greater(x, epsilon), x, epsilon)


@ingredient()
def guard_log(s):
    g = s.g
    filters = np.abs(s.table(WIDTH)) / WIDTH + 0.02
    match s.choose("power", "magnitude", "filters", "spectrum", "energy"):
        case "power":  # of the input itself: a MatMul's result can be near 0 by chance
            power = square(g, s.raw)
        case "magnitude":
            power = g.Abs(s.raw)
        case "filters":
            power = g.MatMul(square(g, s.x), filters)
        case "spectrum":
            power = g.MatMul(g.Sqrt(g.Add(square(g, s.x), square(g, s.raw))), filters)
        case "energy":
            power = g.with_axes("ReduceMean", square(g, s.x), [1])
    return g.Add(g.Mul(g.Log(guarded(s, power)), 0.1), s.x)


@ingredient()
def guard_divisor(s):
    g, x = s.g, s.x
    size = s.choose("squares", "variance", "root", "ReduceL2", "magnitudes")
    if size == "variance":
        x = g.Sub(x, g.with_axes("ReduceMean", x, [-1]))
    if size == "ReduceL2":
        divisor = g.with_axes("ReduceL2", x, [-1])
    else:
        terms = g.Abs(x) if size == "magnitudes" else square(g, x)
        divisor = g.with_axes(g.pick("ReduceSum", "ReduceMean"), terms, [-1])
    divisor = guarded(s, g.Sqrt(divisor) if size == "root" else divisor)
    squared = size in ("squares", "variance")
    op = s.choose("Div", "Reciprocal", "1/", "Pow")
    if op == "Pow":
        return g.Mul(x, g.Pow(divisor, -0.5 if squared else -1.0))
    if squared:
        divisor = g.Sqrt(divisor) if g.chance(0.7) else g.Pow(divisor, 0.5)
    if op == "Div":
        return g.Div(x, divisor)
    return g.Mul(x, g.Reciprocal(divisor) if op == "Reciprocal" else g.Div(1.0, divisor))


@ingredient()
def guard_count(s):
    """A mean over the tokens of each row, of which a padded row has none."""
    g = s.g
    weight = g.unsqueeze(g.Cast(s.attention_mask(np.int64, "left", "right"), to=FLOAT), 1)
    return g.Div(g.Mul(s.x, weight), guarded(s, weight))


# Masks


def scores(s):
    return s.g.Mul(s.g.MatMul(s.x, s.g.Transpose(s.x)), 0.125)


def mask_value(s, finite=False):
    return s.choose(-1e4, -1e9, LOWEST, *(() if finite else (-np.inf,)))


def padding(s, axis, *sides):
    """Booleans that are true for a token, with a new axis."""
    mask = s.attention_mask(s.g.pick(np.int64, np.float32, np.bool_), *sides)
    return s.g.unsqueeze(s.g.Cast(mask, to=BOOL), axis)


def bias(s, keep, value):
    """Zeros where `keep` is true, and `value` elsewhere."""
    g = s.g
    if np.isinf(value) or s.choose("by Where", "by Mul") == "by Where":
        return g.Where(keep, 0.0, value)
    if g.chance(0.5):
        return g.Mul(g.Sub(1.0, g.Cast(keep, to=FLOAT)), value)
    return g.Mul(g.Sub(g.Cast(keep, to=FLOAT), 1.0), -value)


def masked(s, x, keep, value):
    if s.choose("added", "added", "filled") == "filled":
        return s.g.Where(keep, x, value)
    return s.g.Add(x, bias(s, keep, value))


def causal(s, value):
    g = s.g
    if s.choose("constant", "Range") == "constant":
        size = g.unsqueeze(s.length(), 0)
        return g.Slice(np.triu(np.full((16, 16), value), 1), [0, 0], g.Concat(size, size, axis=0))
    index = g.Range(0, s.length(), 1)
    return bias(s, g.Not(g.Less(g.unsqueeze(index, 1), g.unsqueeze(index, 0))), value)


@ingredient(slow=True)
def mask_softmax(s):
    g = s.g
    kind = s.choose("keys", "causal", "two masks", "rows")
    value = mask_value(s, finite=kind in ("two masks", "rows"))
    if kind == "causal":
        logits = g.Add(scores(s), causal(s, value))
    elif kind == "two masks":  # padding on the left masks the first rows wholly
        both = g.Add(causal(s, value), bias(s, padding(s, 0, "left", "right"), value))
        logits = g.Add(scores(s), both)
    else:
        logits = masked(s, scores(s), padding(s, int(kind == "rows"), "left", "right"), value)
    return g.MatMul(g.Softmax(logits, axis=-1), s.x)


@ingredient()
def mask_threshold(s):
    g, value = s.g, mask_value(s)
    logits = masked(s, s.x, padding(s, 1, "left", "right"), value)
    if s.choose("Greater", "Less") == "Greater":
        return g.Where(g.Greater(logits, max(value / 2, -1e30)), s.x, 0.0)
    return g.Add(s.x, g.Cast(g.Less(logits, max(value / 2, -1e30)), to=FLOAT))


@ingredient()
def mask_product(s):
    g, keep = s.g, padding(s, 1, "left", "right")
    logits = masked(s, s.x, keep, mask_value(s, finite=True))
    if s.choose("logits", "LogSoftmax") == "LogSoftmax":
        logits = g.Transpose(g.LogSoftmax(g.Transpose(logits), axis=-1))
    s.output(g.Mul(logits, g.Cast(keep, to=FLOAT)))


@ingredient(slow=True)
def mask_pool(s):
    g = s.g
    logits = masked(s, s.x, padding(s, 1, "left", "right"), mask_value(s))
    op = s.choose("ReduceMax", "GlobalMaxPool", "MaxPool")
    if op == "ReduceMax":
        return s.output(g.with_axes(op, logits, [0]))
    window = {"kernel_shape": [2], "strides": [2]} if op == "MaxPool" else {}
    return s.output(g.node(op, g.unsqueeze(g.Transpose(logits), 0), **window))


@ingredient()
def mask_output(s):
    g, value = s.g, mask_value(s)
    if s.choose("padding", "constant") == "constant":
        logits = g.Add(s.x, np.where(np.arange(WIDTH) % 3, 0, value))
    else:
        logits = g.Transpose(masked(s, s.x, padding(s, 1, "left", "right"), value))
    s.output(g.LogSoftmax(logits, axis=-1) if s.choose("logits", "Log") == "Log" else logits)


# Running sums


def summands(s):
    """Positive features, whose long sum stalls in float16, or overflows too."""
    gain = s.choose(1.0, 1.0, 128.0)
    return s.g.Mul(s.g.Sigmoid(s.g.Mul(s.x, 0.25)), 0.44 * gain), gain


def with_mean(s, total, gain):
    g = s.g
    mean = g.Div(g.Div(total, g.Cast(s.length(), to=FLOAT)), gain / 8)
    return g.Add(g.Mul(s.x, 0.25), mean)


@ingredient(long=True)
def running_sum(s):
    g = s.g
    s.ask("long", length=3001)
    terms, gain = summands(s)
    op = s.choose("Add", "Sum", "Sub")
    terms = g.Neg(terms) if op == "Sub" else terms
    start, row = np.zeros(WIDTH), (FLOAT, [WIDTH])

    def add(state, term):
        state = g.Identity(state) if g.chance(0.2) else state
        return g.node(op, *((term, state) if op != "Sub" and g.chance(0.5) else (state, term)))

    if s.choose("Loop", "Scan") == "Scan":
        body = g.subgraph(lambda state, term: [add(state, term)], [row, row])
        return with_mean(s, g.Scan(start, terms, body=body, num_scan_inputs=1), gain)
    body = g.subgraph(
        lambda trip, go, state: [g.Identity(go), add(state, g.Gather(terms, trip))],
        [(INT64, []), (BOOL, []), row],
        [BOOL, FLOAT],
    )
    return with_mean(s, g.Loop(s.length(), True, start, body=body), gain)


@ingredient(long=True)
def open_sum(s):
    g = s.g
    s.ask("long")
    terms, gain = summands(s)
    match s.choose("GlobalAveragePool", "Einsum", "weighted Einsum", "ReduceSum", "CumSum"):
        case "GlobalAveragePool":
            mean = g.GlobalAveragePool(g.unsqueeze(g.Transpose(terms), 0))
            return g.Add(g.Mul(s.x, 0.25), g.Div(g.Reshape(mean, [WIDTH]), gain / 8))
        case "Einsum":
            total = g.Einsum(terms, equation="tc->c")
        case "weighted Einsum":
            total = g.Einsum(terms, g.Abs(g.Tanh(s.raw)), equation="tc,tc->c")
        case "ReduceSum":
            total = g.with_axes("ReduceSum", terms, [0])
        case "CumSum":
            total = g.CumSum(terms, 0)
    return with_mean(s, total, gain)


# Nodes that no sample runs


@ingredient()
def untaken(s):
    g = s.g
    s.ask("other")
    hazard = s.choose("square", "large", "filled", "small", "Exp")

    def risky():
        match hazard:
            case "square":
                return g.Div(g.Sqrt(square(g, g.Mul(s.x, 500.0))), 500.0)
            case "large":
                return g.Div(g.MatMul(s.x, s.table(WIDTH) * 1e5), 3e5)
            case "filled":
                value = numpy_helper.from_array(np.float32([1e6]))
                large = g.ConstantOfShape(g.Shape(s.x), value=value)
                return g.Div(g.Mul(s.x, large), large)
            case "small":
                return g.Mul(g.Mul(g.Mul(g.Mul(g.Mul(s.x, 1e-4), 1e-4), 1e3), 1e3), 1e2)
        return g.Sub(g.Log(g.Exp(g.Add(g.Tanh(s.x), 12.0))), 12.0)

    if s.choose("If", "If", "Loop") == "Loop":
        trips = s.input(np.int64, [], lambda d: d.condition == "other")
        body = g.subgraph(
            lambda trip, go, state: [g.Identity(go), risky()],
            [(INT64, []), (BOOL, []), (FLOAT, [s.dim, WIDTH])],
            [BOOL, FLOAT],
        )
        return g.Loop(trips, True, s.x, body=body)
    usual = g.chance(0.5)
    condition = s.input(np.bool_, [], lambda d: usual != (d.condition == "other"))
    branches = g.subgraph(lambda: [g.Tanh(s.x)]), g.subgraph(lambda: [risky()])
    return g.If(condition, then_branch=branches[not usual], else_branch=branches[usual])


# Operators with traps


@ingredient(opset=18, long=True)
def scatter(s):
    g = s.g
    s.ask("long")
    terms, gain = summands(s)
    reduction = s.choose("add", "add", "add", "max")
    index = s.input(np.int64, [s.dim, 1], lambda d: d.rng.random((d.length, 1)) < 0.1)
    op = s.choose("ScatterElements", "ScatterND")
    total = g.node(op, np.zeros((2, 1)), index, g.Slice(terms, [0], [1], [1]), reduction=reduction)
    return with_mean(s, g.Gather(total, 0), gain)


@ingredient(opset=26)
def bitcast(s):
    g = s.g
    match s.choose("abs", "input", "tied"):
        case "abs":
            bits = g.BitwiseAnd(g.BitCast(s.x, to=TensorProto.INT32), np.int32(0x7FFFFFFF))
            return g.BitCast(bits, to=FLOAT)
        case "input":
            bits = s.input(
                np.int32, [s.dim, WIDTH], lambda d: features(d).astype(np.float32).view(np.int32)
            )
            return g.Add(s.x, g.BitCast(bits, to=FLOAT))
    weight = g.constant(s.table(WIDTH) / 3)
    s.output(g.BitCast(weight, to=TensorProto.INT32))
    return g.MatMul(s.x, weight)


@ingredient(opset=23, slow=True)
def attention(s):
    g = s.g
    values = g.unsqueeze(s.x, 0, 1)
    if s.choose("loud scores", "mask") == "mask":
        value = mask_value(s, finite=True)
        mask = g.Add(causal(s, value), bias(s, padding(s, 0, "left", "right"), value))
        result = g.Attention(values, values, values, mask)
    else:  # rows of one norm, so that each attends to its equals and to no other
        keys = g.unsqueeze(g.Mul(g.Sign(s.raw), 200.0), 0, 1)
        result = g.Attention(keys, keys, values, is_causal=g.pick(0, 1))
    return g.Reshape(result, [-1, WIDTH])


class Case:
    """The model of a seed, with `mild` samples to convert it on and `harsh` inputs by condition.

    `weights` are those of the harmless MatMuls, which should become float16.
    """

    def __init__(self, seed):
        self.seed = seed
        self.numbers = np.random.default_rng(seed)
        rng = random.Random(seed)
        # The first ingredient goes round with the seed, so that a short run has them all.
        names = list(INGREDIENTS)
        names = [names[seed % len(names)], *rng.choices(names, k=rng.choice([0, 0, 1, 1, 2]))]
        lowest = max(INGREDIENTS[name].opset for name in names)
        opset = rng.choice([n for n in OPSETS if lowest <= n <= max(lowest, 23)])
        self.g = g = Builder(rng, opset)
        self.inputs, self.makers, self.outputs = [], {}, []
        self.conditions, self.recipe, self.harmless = {}, [], {}
        self.add_ingredients(names)

        values = ReferenceEvaluator(g.model(self.inputs, [])).run(
            None, self.feeds(None, 0), intermediate=True
        )
        required = set(self.harmless)
        scopes = Scopes(g, values, self.outputs, required, self.branch_condition)
        self.scopes = [scopes.wrap() for _ in range(g.pick(0, 1, 1, 2, 3))]
        self.model = g.model(self.inputs, scopes.declare(self.outputs))
        g.make_initializers(self.model.graph)
        self.weights = {name: self.harmless[name] for name in sorted(required)}
        self.mild = [self.feeds(None, index) for index in range(2)]
        self.harsh = {name: self.feeds(name, 2) for name in ["unseen", *self.conditions]}

    def __str__(self):
        parts = "; ".join(f"{name}({', '.join(variants)})" for name, *variants in self.recipe)
        return f"seed {self.seed}: {parts}; scopes {self.scopes}; opset {self.g.opset}"

    def add_ingredients(self, names):
        stream = None
        for name in names:
            new = INGREDIENTS[name]
            chain = [*stream.chained, new] if stream else []
            costly = any(i.long for i in chain) and any(i.slow for i in chain)
            if not chain or costly or self.g.chance(0.35):
                stream = Stream(self)
            stream.chained.append(new)
            self.recipe.append([name])
            result = new.build(stream)
            if result:
                stream.x = self.matmul(result)
                self.outputs.append(stream.x)

    def input(self, dtype, shape, make, stream=None):
        name, dtype = f"input{len(self.inputs)}", np.dtype(dtype)
        self.inputs.append(declare(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
        self.makers[name] = dtype, make, stream
        return name

    def branch_condition(self):
        """A condition that the samples may vary or not. The harsh inputs take both branches."""
        usual, varied = self.g.chance(0.5), self.g.chance(0.25)
        self.conditions["other"] = None

        def make(draw):
            if draw.condition is None:
                return usual != (varied and draw.index == 1)
            return usual != (draw.condition == "other" or draw.rng.random() < 0.2)

        return self.input(np.bool_, [], make)

    def matmul(self, x):
        """A harmless MatMul: a rotation, which keeps the size of each row."""
        g = self.g
        weight = np.linalg.qr(self.numbers.normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)
        name = g.constant(weight)
        self.harmless[name] = weight
        return g.MatMul(x, name, doc_string="harmless")

    def with_harmless_in_float16(self):
        """The most careful conversion that the test accepts."""
        model = onnx.inliner.inline_local_functions(self.model)
        graphs = [graph for node in all_nodes(model.graph.node) for graph in subgraphs(node)]
        g = Builder(None, self.g.opset)
        g.counter = itertools.count(10**6)
        for graph in reversed([model.graph, *graphs]):
            g.nodes = []
            for node in graph.node:
                if node.doc_string == "harmless":
                    narrow = [g.node("Cast", name, to=TensorProto.FLOAT16) for name in node.input]
                    g.node("Cast", g.MatMul(*narrow), outputs=list(node.output), to=FLOAT)
                else:
                    g.nodes.append(node)
            graph.CopyFrom(
                helper.make_graph(g.nodes, graph.name, graph.input, graph.output, graph.initializer)
            )
        return model

    def feeds(self, condition, index):
        feeds = {}
        for number, (name, (dtype, make, stream)) in enumerate(self.makers.items()):
            long = condition == "long" and stream and stream.long_length
            rng = np.random.default_rng([self.seed, index, number])
            feeds[name] = np.array(make(Draw(condition, long or 9 + 2 * index, index, rng)), dtype)
        return feeds
