"""Builds small graphs in random spellings, and moves stretches of them into random scopes."""

import itertools

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
COMMUTATIVE = {"Add", "Mul", "Max", "Equal"}
RESPELLED = COMMUTATIVE | {"Sub", "Div", "Pow", "Where", "Clip", "Cast", "Less", "Greater", "Sin"}
RESPELLED |= {"Cos", "Floor", "Log", "Sqrt", "Reciprocal", "Softmax", "LogSoftmax", "BitCast"}


def declare(name, elem_type=FLOAT, shape=None):
    return helper.make_tensor_value_info(name, elem_type, shape)


def subgraphs(node):
    return [a.g for a in node.attribute if a.type == AttributeProto.GRAPH]


def all_nodes(nodes):
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def free_names(nodes):
    """The names that the nodes read from outside, in order."""
    known = {""}
    for node in all_nodes(nodes):
        known.update(node.output)
        known.update(value.name for graph in subgraphs(node) for value in graph.input)
    read = (name for node in all_nodes(nodes) for name in node.input)
    return list(dict.fromkeys(name for name in read if name not in known))


def rename(nodes, names):
    for node in all_nodes(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


class Builder:
    """`g.Add(x, 1.0)` appends a node and gives its output's name. A number becomes a Constant."""

    def __init__(self, rng, opset):
        self.rng, self.opset = rng, opset
        self.nodes, self.functions = [], []
        self.counter = itertools.count()
        self.opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def spell(*operands, **attributes):
            if op in RESPELLED:
                operands = [self.respell(x) if self.chance(0.12) else x for x in operands]
            if op in COMMUTATIVE and self.chance(0.5):
                operands = operands[::-1]
            return self.node(op, *operands, **attributes)

        return spell

    def name(self):
        return f"v{next(self.counter)}"

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.node("Constant", value=numpy_helper.from_array(array))

    def node(self, op, *operands, outputs=None, **attributes):
        names = outputs or [self.name()]
        inputs = [self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, inputs, names, f"{op}_{self.name()}", **attributes))
        return names[0]

    def with_axes(self, op, x, axes, **attributes):
        """A node whose axes are an attribute in old opsets, and an input in new ones."""
        if self.opset < (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.node(op, x, axes=axes, **attributes)
        return self.node(op, x, axes, **attributes)

    def unsqueeze(self, x, *axes):
        return self.with_axes("Unsqueeze", x, list(axes))

    def respell(self, x):
        """The same value, after a few nodes that only move it."""
        if isinstance(x, str) and not x:
            return x
        x = self.constant(x)
        match self.pick("Identity", "Reshape", "Transpose", "Expand", "Concat", "Squeeze"):
            case "Identity":
                return self.Identity(x)
            case "Reshape":
                return self.Reshape(self.Reshape(x, [-1]), self.Shape(x))
            case "Transpose":
                return self.Transpose(self.Transpose(x))
            case "Expand":
                return self.Expand(x, self.Shape(x))
            case "Concat":
                row = self.unsqueeze(x, 0)
                return self.Gather(self.Concat(row, row, axis=0), 1)
        return self.with_axes("Squeeze", self.unsqueeze(x, 0), [0])

    def subgraph(self, build, inputs=(), types=(FLOAT,)):
        """The graph of the nodes that `build` appends. It gets the inputs and gives the outputs."""
        outer, self.nodes = self.nodes, []
        declared = [declare(self.name(), *kind) for kind in inputs]
        results = build(*(value.name for value in declared))
        outputs = [declare(name, kind) for name, kind in zip(results, types, strict=True)]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name(), declared, outputs)

    def model(self, inputs, outputs):
        graph = helper.make_graph(self.nodes, "case", inputs, outputs)
        opsets = self.opsets if self.functions else self.opsets[:1]
        version = max(8, helper.find_min_ir_version_for(opsets[:1]))
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=version
        )

    def make_initializers(self, graph):
        """Turn about half of the Constant nodes into initializers."""
        outputs = {value.name for value in graph.output}
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            for inner in subgraphs(node):
                self.make_initializers(inner)
            if node.op_type == "Constant" and node.output[0] not in outputs and self.chance(0.5):
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
                del graph.node[index]


class Scopes:
    """Moves a stretch of a builder's nodes into a subgraph or a function that computes the same.

    `values` has an example of each tensor, for its type and rank. `weights` names the constants
    that should become float16: they are never loop-carried, as such a value keeps its type, and
    one leaves the set if both branches of an If share it.
    """

    def __init__(self, g, values, outputs, weights, condition):
        self.g, self.values, self.outputs = g, values, outputs
        self.weights, self.condition = weights, condition

    def wrap(self):
        """Wrap a random stretch, and give the kind of its scope."""
        g, nodes = self.g, self.g.nodes
        start, stop = sorted(g.rng.sample(range(len(nodes) + 1), 2))
        start, stop = (0, len(nodes)) if g.chance(0.15) else (start, stop)
        before, inside, after = nodes[:start], nodes[start:stop], nodes[stop:]
        needed = {*free_names(after), *self.outputs}
        for node in list(inside):
            # A constant stays outside if it is read there too, and at times if it is not.
            if node.op_type == "Constant" and (node.output[0] in needed or g.chance(0.3)):
                inside.remove(node)
                before.append(node)
        results = [name for node in inside for name in node.output if name in needed]
        if not results or not all(name in self.values for name in results):
            return self.wrap()
        self.constants = {node.output[0] for node in before if node.op_type == "Constant"}
        inner = {name: self.twin(name) for name in results}
        rename(inside, inner)
        g.nodes = before
        kind = g.pick("if", "loop", "scan", "function")
        getattr(self, f"in_{kind}")(inside, list(inner.values()), results)
        g.nodes += after
        return kind

    def twin(self, name):
        """A new name for a tensor like the named one."""
        new = self.g.name()
        self.values[new] = self.values[name]
        return new

    def declare(self, names):
        examples = [np.asarray(self.values[name]) for name in names]
        return [
            declare(name, helper.np_dtype_to_tensor_dtype(example.dtype), [None] * example.ndim)
            for name, example in zip(names, examples, strict=True)
        ]

    def pass_in(self, nodes):
        """Choose values that the body takes as inputs, and give their inner names by outer name."""
        names = {
            name: self.twin(name)
            for name in free_names(nodes)
            if name in self.values and name not in self.weights and self.g.chance(0.4)
            if name not in self.constants or self.values[name].dtype == np.float32  # no axes
        }
        rename(nodes, names)
        return names

    def pass_on(self, nodes, names):
        """Make the body give its inputs to the next trip, and give the names of those outputs."""
        outputs = [self.twin(name) for name in names]
        nodes += [
            helper.make_node("Identity", [a], [b]) for a, b in zip(names, outputs, strict=True)
        ]
        return outputs

    def in_if(self, nodes, inner, results):
        g = self.g
        self.weights -= set(free_names(nodes))
        # The untaken branch calls the same functions, with values that nothing has measured.
        if any(node.domain for node in all_nodes(nodes)):
            self.weights -= {name for node in all_nodes(nodes) for name in node.input}
            self.weights -= {n.output[0] for f in g.functions for n in all_nodes(f.node)}
        branches = {}
        for side in ("then_branch", "else_branch"):
            branches[side] = helper.make_graph(nodes, g.name(), [], self.declare(inner))
            for node in all_nodes(branches[side].node):
                node.name = f"{node.op_type}_{g.name()}"
        g.node("If", self.condition(), outputs=results, **branches)

    def in_loop(self, nodes, inner, results):
        g = self.g
        passed = self.pass_in(nodes)
        kept = self.pass_on(nodes, passed.values())
        trip, go, again = g.name(), g.name(), g.name()
        nodes.append(helper.make_node("Identity", [go], [again]))
        carried = [*passed.values(), *map(self.twin, results)]
        body = helper.make_graph(
            nodes,
            g.name(),
            [declare(trip, INT64, []), declare(go, BOOL, []), *self.declare(carried)],
            [declare(again, BOOL, []), *self.declare(kept + inner)],
        )
        unread = [np.zeros([1] * self.values[x].ndim, self.values[x].dtype) for x in results]
        outputs = [g.name() for _ in passed] + results
        g.node("Loop", 1, True, *passed, *unread, outputs=outputs, body=body)

    def in_scan(self, nodes, inner, results):
        g = self.g
        states, scanned = self.pass_in(nodes), {}
        for name in [name for name in states if g.chance(0.5)]:
            scanned[g.unsqueeze(name, 0)] = states.pop(name)
        kept = self.pass_on(nodes, states.values())
        inputs = [
            *self.declare([*states.values(), *scanned.values()]),
            declare(g.name(), INT64, []),
        ]
        body = helper.make_graph(nodes, g.name(), inputs, self.declare(kept + inner))
        stacked = [g.name() for _ in results]
        outputs = [g.name() for _ in states] + stacked
        count = len(scanned) + 1
        g.node("Scan", *states, *scanned, [0], outputs=outputs, body=body, num_scan_inputs=count)
        for stack, result in zip(stacked, results, strict=True):
            g.node("Gather", stack, 0, outputs=[result])

    def in_function(self, nodes, inner, results):
        g = self.g
        names = {name: g.name() for name in free_names(nodes)}
        rename(nodes, names)
        op = f"F{len(g.functions)}"
        g.functions.append(
            helper.make_function("local", op, list(names.values()), inner, nodes, g.opsets)
        )
        g.node(op, *names, outputs=results, domain="local")
