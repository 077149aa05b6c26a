"""Compose a norm from random choices of spelling, axes, shape, type and surroundings."""

import math
import random

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from tests.support import feeds, session


class Spelling:
    """One seeded case: its `model`, the `shapes` that it runs on, and whether it is `centred`."""

    def __init__(self, seed, dtypes=(T.FLOAT,) * 5 + (T.FLOAT16,) * 2 + (T.DOUBLE, T.BFLOAT16)):
        self.random = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.nodes, self.tensors, self.inputs = [], [], []
        self.io_type = self.dtype = self.pick(*dtypes)
        self.opset = self.pick(
            *(() if self.dtype == T.BFLOAT16 else (9, 11, 12)), 13, 15, 17, 18, 21
        )
        self.centred = self.chance(0.8)
        self._choose_shape()
        self.model = self._wrap(self._norm())

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def _choose_shape(self):
        self.rank = rank = self.pick(1, 2, 3, 3, 3, 4, 4, 5)
        self.shape = [self.pick(1, 2, 3, 4, 4, 5) for _ in range(rank)]
        every = list(range(rank))
        self.axes = self.pick(
            *[every[-1:]] * 3,
            every[-2:],
            every[2:] or every,
            every[1:-1] or every,
            every[1:2] or every,
            sorted(self.random.sample(every, self.random.randint(1, rank))),
        )
        self.shape[self.pick(*self.axes)] = self.pick(6, 8, 12)
        self.open = self.axes == every[self.axes[0] :] and self.chance(0.1)
        self.dynamic = {axis for axis in every if self.chance(0.25) and self.shape[axis] > 1}
        self.fixed_count = not self.open and not self.dynamic & set(self.axes)
        self.count = math.prod(self.shape[axis] for axis in self.axes)
        self.shapes = {}

    def op(self, kind, *inputs, **attributes):
        inputs = list(inputs)
        if kind in ("Add", "Mul", "Max") and self.chance(0.5):
            inputs.reverse()
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def const(self, value, dtype=None):
        array = np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(dtype or self.dtype))
        if self.chance(0.3):
            name = self.op("Constant", value=numpy_helper.from_array(array))
        else:
            name = f"c{len(self.tensors)}"
            self.tensors.append(numpy_helper.from_array(array, name))
        if self.chance(0.1):
            return self.op("Identity", name)
        return self.op("Cast", name, to=dtype or self.dtype) if self.chance(0.05) else name

    def ints(self, values):
        return self.const(values, T.INT64)

    def signed(self, axes):
        return [
            a - self.rank if self.open or (self.opset >= 11 and self.chance(0.5)) else a
            for a in axes
        ]

    def with_axes(self, kind, x, axes, since, **attributes):
        if self.opset >= since:
            return self.op(kind, x, self.ints(axes), **attributes)
        return self.op(kind, x, axes=axes, **attributes)

    def reduce(self, kind, x):
        since = 13 if kind == "ReduceSum" else 18
        moving = [axis for axis in self.dynamic if axis not in self.axes]
        if self.chance(0.7) or (self.open and self.opset < 11):
            return self.with_axes(kind, x, self.signed(self.axes), since)
        flat = self.with_axes(kind, x, self.signed(self.axes), since, keepdims=0)
        if self.open or len(moving) > 1 or self.chance(0.5):
            return self.with_axes("Unsqueeze", flat, self.signed(self.axes), 13)
        kept = [1 if a in self.axes else -1 if a in moving else n for a, n in enumerate(self.shape)]
        return self.op("Reshape", flat, self.ints(kept))

    def length(self):
        """N, as a constant or from the input's shape."""
        if self.fixed_count and self.chance(0.7):
            return self.const(self.count)
        lengths = self.op("Gather", self.op("Shape", self.x), self.ints(self.signed(self.axes)))
        return self.op("Cast", self.op("ReduceProd", lengths, keepdims=0), to=self.dtype)

    def averaged(self, total):
        if self.fixed_count and self.chance(0.5):
            return self.op("Mul", total, self.const(1 / self.count))
        if self.chance(0.8):
            return self.op("Div", total, self.length())
        return self.op("Mul", total, self.op("Reciprocal", self.length()))

    def mean(self, x):
        spatial = self.rank > 2 and self.axes == list(range(2, self.rank)) and not self.open
        if spatial and self.dtype in (T.FLOAT, T.FLOAT16) and self.chance(0.3):
            return self.op("GlobalAveragePool", x)
        if self.chance(0.3):
            return self.averaged(self.reduce("ReduceSum", x))
        if len(self.axes) > 1 and self.chance(0.2):
            for axis in self.signed(self.axes):
                x = self.with_axes("ReduceMean", x, [axis], 18)
            return x
        return self.reduce("ReduceMean", x)

    def square(self, x):
        if self.chance(0.5):
            return self.op("Mul", x, x)
        return self.op("Pow", self.op("Abs", x) if self.chance(0.1) else x, self.const(2))

    def mean_square(self, x):
        if self.chance(0.15):
            return self.averaged(self.reduce("ReduceSumSquare", x))
        if self.chance(0.05) and self.dtype != T.DOUBLE:
            return self.averaged(self.square(self.reduce("ReduceL2", x)))
        return self.mean(self.square(x))

    def less(self, x, mean):
        if self.chance(0.1) and not self.open:
            mean = self.op("Expand", mean, self.op("Shape", self.x))
        if self.chance(0.8):
            return self.op("Sub", x, mean)
        if self.chance(0.5):
            return self.op("Add", x, self.op("Neg", mean))
        return self.op("Neg", self.op("Sub", mean, x))

    def variance(self, x, mean, centred):
        if not self.centred:
            return self.mean_square(x)
        if self.chance(0.3):
            variance = self.op("Sub", self.mean_square(x), self.square(mean))
            if self.chance(0.4):
                clamp = self.chance(0.5)
                return (
                    self.op("Max", variance, self.const(0)) if clamp else self.op("Abs", variance)
                )
            return variance
        if self.chance(0.05):
            return self.mean(self.op("Mul", x, centred()))
        variance = self.mean_square(centred())
        if self.fixed_count and self.chance(0.15):
            return self.op("Mul", variance, self.const(self.count / (self.count - 1)))
        return variance

    def divider(self, variance):
        """A function that divides a tensor by the root."""
        if self.chance(0.93):
            variance = self.op("Add", variance, self.const(self.pick(1e-3, 1e-5, 1e-6, 1e-12)))
        form = self.random.randrange(8)
        if form < 3:
            root = self.op("Sqrt", variance) if form else self.op("Pow", variance, self.const(0.5))
            return lambda value: self.op("Div", value, root)
        inverse = (
            lambda: self.op("Pow", variance, self.const(-0.5)),
            lambda: self.op("Reciprocal", self.op("Sqrt", variance)),
            lambda: self.op("Div", self.const(1), self.op("Sqrt", variance)),
            lambda: self.op("Pow", self.op("Sqrt", variance), self.const(-1)),
            lambda: self.op("Sqrt", self.op("Reciprocal", variance)),
        )[form - 3]()
        return lambda value: self.op("Mul", value, inverse)

    def parameter(self):
        every = range(self.rank)
        along = self.pick(*[self.axes] * 6, [], [1], [self.rank - 1], [0], self.axes[-1:])
        if self.open:
            along = self.pick(self.axes, [])
        shape = [self.shape[axis] if axis in along else 1 for axis in every]
        while shape and shape[0] == 1 and (self.open or self.chance(0.8)):
            shape.pop(0)
        if self.chance(0.85):
            return self.const(self.values.uniform(0.5, 1.5, shape))
        name = f"p{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, self.dtype, shape))
        self.shapes[name] = shape
        return name

    def _core(self, x):
        self.x = x
        mean = self.mean(x) if self.centred else None
        made = []

        def centred():
            if self.centred and (not made or self.chance(0.2)):
                made.append(self.less(x, self.mean(x) if made and self.chance(0.5) else mean))
            return made[-1] if made else x

        divide = self.divider(self.variance(x, mean, centred))
        form = self.random.randrange(6)
        if form == 0:
            return divide(self.op("Mul", self.parameter(), centred()))
        if form == 1 and self.centred:
            factor = divide(self.parameter())
            shift = self.op("Sub", self.parameter(), self.op("Mul", mean, factor))
            return self.op("Add", self.op("Mul", x, factor), shift)
        if form == 2:
            return self.op("Mul", centred(), divide(self.parameter()))
        if form == 3 and self.centred and self.chance(0.3):
            return self.op("Sub", divide(x), divide(mean))
        return divide(centred())

    def _affine(self, value):
        for kind in self.pick(["Mul", "Add"], ["Mul", "Add"], ["Mul"], ["Add"], [], ["Sub", "Mul"]):
            value = self.op(kind, value, self.parameter())
        return value

    def _norm(self):
        perm = list(range(self.rank))
        if not self.open and self.chance(0.2):
            self.random.shuffle(perm)
        back = np.argsort(perm).tolist()
        declared = [f"n{a}" if a in self.dynamic else n for a, n in enumerate(self.shape)]
        shape = None if self.open else [declared[axis] for axis in back]
        self.inputs.append(helper.make_tensor_value_info("x", self.dtype, shape))
        self.shapes["x"] = [self.shape[axis] for axis in back]
        x = "x" if perm == back == sorted(perm) else self.op("Transpose", "x", perm=perm)
        if self.dtype in (T.FLOAT16, T.BFLOAT16) and self.chance(0.5):
            self.dtype = T.FLOAT
            x = self.op("Cast", x, to=T.FLOAT)
        value = self._core(x)
        early = self.chance(0.5)
        value = self._affine(value) if early else value
        if self.dtype != self.io_type:
            self.dtype = self.io_type
            value = self.op("Cast", value, to=self.dtype)
        value = value if early else self._affine(value)
        if perm != sorted(perm) and self.chance(0.7):
            value = self.op("Transpose", value, perm=back)
        return value

    def _wrap(self, result):
        """In the main graph, an If, a Loop or a function."""
        needed = {result}
        for node in reversed(self.nodes):
            needed |= set(node.input) if node.output[0] in needed else set()
        nodes = [node for node in self.nodes if node.output[0] in needed]
        tensors = [tensor for tensor in self.tensors if tensor.name in needed]
        imports, functions = [helper.make_opsetid("", self.opset)], []

        def value(name, dtype=self.io_type, shape=None):
            return helper.make_tensor_value_info(name, dtype, shape)

        place = self.pick(*["main"] * 6, "unsorted", "if", "loop", "function")
        if place == "unsorted":
            self.random.shuffle(nodes)
        elif place == "if" and self.opset >= 11:
            tensors.append(numpy_helper.from_array(np.array(True), "yes"))
            branch = helper.make_graph(nodes, "then", [], [value(result)])
            other = helper.make_graph(
                [helper.make_node("Identity", ["x"], ["z"])], "else", [], [value("z")]
            )
            nodes = [
                helper.make_node(
                    "If", ["yes"], [result := "y"], then_branch=branch, else_branch=other
                )
            ]
        elif place == "loop" and self.opset >= 11:
            tensors.append(numpy_helper.from_array(np.array(2), "trips"))
            tensors.append(numpy_helper.from_array(np.array(True), "yes"))
            counters = [value("i", T.INT64, []), value("go", T.BOOL, [])]
            nodes.append(helper.make_node("Identity", ["go"], ["on"]))
            body = helper.make_graph(
                nodes, "body", counters, [value("on", T.BOOL, []), value(result)]
            )
            nodes = [helper.make_node("Loop", ["trips", "yes"], [result := "y"], body=body)]
        elif place == "function":
            names = [item.name for item in (*self.inputs, *tensors)]
            functions = [helper.make_function("local", "Norm", names, [result], nodes, imports)]
            nodes = [helper.make_node("Norm", names, [result := "y"], domain="local")]
            imports = [*imports, helper.make_opsetid("local", 1)]
        graph = helper.make_graph(nodes, "spelling", self.inputs, [value(result)], tensors)
        return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


_SWAPS = [
    ["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"],
    ["Sqrt", "Reciprocal", "Neg", "Abs", "Identity", "Relu", "Exp"],
    ["ReduceMean", "ReduceSumSquare", "ReduceL2", "ReduceL1", "ReduceMax"],
]


def mutate(spelling):
    """Change one operator, constant, axis or edge of the case's model."""
    made, rng = spelling.model, spelling.random
    bodies = [made.graph, *made.functions, *(a.g for n in made.graph.node for a in n.attribute)]
    nodes = [node for body in bodies for node in body.node if node.output[0].startswith("v")]
    while True:
        node, kind = rng.choice(nodes), rng.choice(["operator", "constant", "axis", "edge"])
        family = next((family for family in _SWAPS if node.op_type in family), None)
        lists = [a for a in node.attribute if a.name in ("axes", "perm")]
        if kind == "operator" and family:
            node.op_type = rng.choice([other for other in family if other != node.op_type])
        elif kind == "constant" or (kind == "axis" and not lists):
            held = [a.t for n in nodes for a in n.attribute if a.name == "value"]
            numbers = [
                t for t in (*made.graph.initializer, *held) if t.name not in ("yes", "trips")
            ]
            if not numbers:
                continue
            _change(rng.choice(numbers), rng)
        elif kind == "axis":
            lists[0].ints[rng.randrange(len(lists[0].ints))] = rng.randrange(spelling.rank)
        elif kind == "edge" and len(node.input) == 2 and rng.random() < 0.4:
            node.input.reverse()
        elif kind == "edge" and node.input:
            earlier = [n.output[0] for n in nodes if int(n.output[0][1:]) < int(node.output[0][1:])]
            node.input[rng.randrange(len(node.input))] = rng.choice(["x", *earlier])
        else:
            continue
        return made


def _change(tensor, rng):
    array = numpy_helper.to_array(tensor).copy()
    if tensor.data_type == onnx.TensorProto.INT64:
        array.flat[rng.randrange(array.size)] += rng.choice([-1, 1])
    else:
        array = (array.astype(np.float64) * rng.choice([-1, 0, 0.5, 0.9, 1.1, 2])).astype(
            array.dtype
        )
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


TOLERANCE = {T.FLOAT: 1e-4, T.FLOAT16: 1e-2, T.DOUBLE: 1e-6}


def results(case, made):
    """What onnxruntime gives on ordinary and on small inputs."""
    loaded = session(made)
    ordinary = feeds(case.model, shapes=case.shapes)
    small = ordinary | {"x": ordinary["x"] * ordinary["x"].dtype.type(1 / 256)}
    return [loaded.run(None, values)[0].astype(np.float64) for values in (ordinary, small)]


def check_numbers(case, expected, made):
    tolerance = TOLERANCE[case.io_type]
    for wanted, got in zip(expected, results(case, made), strict=True):
        assert got.shape == wanted.shape
        finite = np.isfinite(wanted)
        scale = np.abs(wanted[finite]).max(initial=0)
        np.testing.assert_allclose(got[finite], wanted[finite], rtol=0, atol=tolerance * scale)
