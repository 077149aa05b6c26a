"""Choose the nodes that must compute in float32. No rule here knows any model."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from onnx import TensorProto

from ...base.dtypes import FLOAT, FLOAT16, FLOATS, LEAST_NORMAL
from ...base.limits import LARGEST_FLOAT16
from ...base.protos import function_key
from ...graph import folding, ops
from ...graph.graph import Graph, Node, Tensor, data_inputs
from ...graph.model import Model
from .calibrate import Ranges
from .operands import tied

_SAFE = LARGEST_FLOAT16 / 4
"""Other inputs than the samples give other peaks, so a tensor must leave this much room."""
_NEAR_THE_LIMIT = LARGEST_FLOAT16 / 2
"""A model that is float16 already is changed only beyond this, so that its own rounding cannot
make a second conversion differ from the first."""
_SMALLEST = LEAST_NORMAL[FLOAT16]
"""Below this float16 loses digits, and an epsilon becomes 0."""

_SUMS = {f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "Sum")}
_SUMS |= {"ReduceSumSquare", "CumSum", "GlobalAveragePool", "GlobalLpPool", "LpNormalization"}
_SUMS |= {ops.INSTANCE_NORM, "MeanVarianceNormalization", *ops.SKIP_NORMS}
"""Operators with no `stash_type`, whose running sums no peak shows."""
_RESAMPLERS = {"GridSample", "Resize", "RoiAlign", "Upsample"}
"""Their kernels may compute coordinates in the data's type, and some have none for float16."""

_NEED_EXACT_NUMBERS = {"Ceil", "Cos", "Floor", "Mod", "Range", "Resize", "Round", "Sin", "Upsample"}
_NO_TENSORS = ("Sequence", "Optional", "ai.onnx.ml::")
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


def nodes_of(model: Model) -> Iterator[Node]:
    """Those that run, in order. lnfuse's own function counts as one operator."""
    for graph in model.graphs:
        if graph.is_editable:
            yield from graph.nodes


def computes_in_float16(model: Model) -> bool:
    """If so, its float32 nodes are as their author wants them."""
    return any(has_result(node, FLOAT16) and tied(node, FLOAT16) for node in nodes_of(model))


def at_risk(model: Model, ranges: Ranges, in_left_norms: Collection[Tensor]) -> list[Node]:
    """The nodes that have a float16 form, and that the samples or their job rule out for it."""
    exact = _index_arithmetic(model)
    found = []
    for node in nodes_of(model):
        if not (tied(node, FLOAT) or tied(node, FLOAT16)):
            continue
        fits = all(_fits(node.graph, name, ranges) for name in (*node.inputs, *node.outputs))
        if not fits or node in exact or _result(node) in in_left_norms:
            found.append(node)
    return found


def _fits(graph: Graph, name: str, ranges: Ranges) -> bool:
    return ranges.peak(graph, name) <= _SAFE and not 0 < ranges.lowest_peak(graph, name) < _SMALLEST


def untyped(model: Model) -> list[Node]:
    """The nodes with a result that may be float, but whose type is unknown."""
    found = []
    for node in nodes_of(model):
        hands_on = node.bodies or node.function or node.op == "Identity"
        if hands_on or any(word in node.op for word in _NO_TENSORS):
            continue
        if any(not node.graph.fact(name).dtype for name in filter(None, node.outputs)):
            found.append(node)
    return found


def everything(model: Model) -> dict[Node, int]:
    """The new type of each node under a converter that knows no ranges."""
    return {node: FLOAT16 for node in nodes_of(model) if tied(node, FLOAT)}


def new_types(model: Model, ranges: Ranges, in_left_norms: Collection[Tensor]) -> dict[Node, int]:
    """The new type of each node that changes."""
    risky = set(at_risk(model, ranges, in_left_norms))
    if computes_in_float16(model):
        halves = [node for node in nodes_of(model) if node in risky and tied(node, FLOAT16)]
        is_urgent = any(
            has_result(node, FLOAT16)
            and (ranges.result_peak(node) > _NEAR_THE_LIMIT or _result(node) in in_left_norms)
            for node in halves
        )
        return dict.fromkeys(halves, FLOAT) if is_urgent else {}
    narrowed = {}
    for node in everything(model):
        stays = node in risky or node.op in _SUMS | _RESAMPLERS or _is_quantised(node)
        if not stays and _has_run(node, ranges):
            narrowed[node] = FLOAT16
    _spare_weights(model, narrowed)
    _spare_comparisons(narrowed)
    return narrowed


def _is_quantised(node: Node) -> bool:
    """A runtime runs such a node on integers, unless a Cast parts it from its DequantizeLinear."""
    makers = filter(None, (node.graph.producer(name) for name in node.inputs))
    return any(maker.proto.op_type == "DequantizeLinear" for maker in makers)


def _has_run(node: Node, ranges: Ranges) -> bool:
    """Nothing is known of a branch that no sample took."""
    graph = node.graph
    if graph.root is graph and not graph.key:
        return True
    computed = (name for name, maker in graph.producers.items() if maker.op != "Constant")
    return any(ranges.peak(graph, name) for name in computed)


def _spare_weights(model: Model, narrowed: dict[Node, int]) -> None:
    """A weight keeps its precision on the way to a float32 node, as through a Transpose."""
    passed = _weights_passed_to_functions(model)
    on_constants: dict[Node, None] = {}
    for node in nodes_of(model):
        graph = node.graph
        names = [n for n in data_inputs(node) if n and Tensor.seen_from(graph, n) not in passed]
        if node in narrowed and all(_is_constant(graph, name, on_constants) for name in names):
            on_constants[node] = None
    for node in reversed(on_constants):
        readers = [reader for name in node.outputs for reader in node.graph.consumers(name)]
        leaves_its_scope = any(map(node.graph.is_output, node.outputs))
        if leaves_its_scope or any(reader not in narrowed for reader in readers):
            del narrowed[node]


def _weights_passed_to_functions(model: Model) -> set[Tensor]:
    """The inputs of functions to which some call gives a constant."""
    handed_on: dict[Tensor, list[Tensor]] = {}
    pending = []
    for node in nodes_of(model):
        if not (function := node.function):
            continue
        body = model.bodies[function_key(function)]
        for name, formal in zip(node.inputs, body.inputs, strict=False):
            parameter = Tensor(body.key, formal)
            handed_on.setdefault(Tensor.seen_from(node.graph, name), []).append(parameter)
            if name and _is_constant(node.graph, name, ()):
                pending.append(parameter)
    passed = set()
    while pending:
        passed.add(parameter := pending.pop())
        pending += handed_on.pop(parameter, ())
    return passed


def _spare_comparisons(narrowed: dict[Node, int]) -> None:
    """A node with no float result, such as Less or ArgMax, gains nothing by rounding its input."""
    for node in [node for node in narrowed if not has_result(node, FLOAT)]:
        operands = [name for name in node.inputs if node.graph.fact(name).dtype == FLOAT]
        varying = [name for name in operands if not _is_constant(node.graph, name, ())]
        if any(node.graph.producer(name) not in narrowed for name in varying):
            del narrowed[node]


def _index_arithmetic(model: Model) -> set[Node]:
    """Float arithmetic on positions and lengths alone, whose result is an angle or an index.

    float16 has no odd number above 2048.
    """
    on_indexes: dict[Node, None] = {}
    for node in nodes_of(model):
        graph = node.graph
        floats = [name for name in data_inputs(node) if graph.fact(name).dtype in FLOATS]
        varying = [name for name in floats if not _is_constant(graph, name, ())]
        starts = node.op in ops.CASTS and graph.fact(node.input(0)).dtype in _INDEX_TYPES
        if starts or (varying and all(graph.producer(name) in on_indexes for name in varying)):
            on_indexes[node] = None
    exact: set[Node] = set()
    for node in reversed(on_indexes):
        readers = [reader for name in node.outputs for reader in node.graph.consumers(name)]
        if _needs_exact_numbers(node) or any(
            r in exact or _needs_exact_numbers(r) for r in readers
        ):
            exact.add(node)
    return exact


def _needs_exact_numbers(node: Node) -> bool:
    gives_index = node.op in ops.CASTS and node.graph.fact(node.outputs[0]).dtype in _INDEX_TYPES
    return gives_index or node.op in _NEED_EXACT_NUMBERS


def _is_constant(graph: Graph, name: str, on_constants: Collection[Node]) -> bool:
    if graph.fact(name).constant is not None or folding.stored(graph, name) is not None:
        return True
    return graph.producer(name) in on_constants


def _result(node: Node) -> Tensor:
    return Tensor(node.graph.key, node.outputs[0])


def has_result(node: Node, dtype: int) -> bool:
    return any(node.graph.fact(name).dtype == dtype for name in node.outputs)
