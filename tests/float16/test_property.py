"""A model converted on mild samples must be right on harsh inputs, or be refused.

The judge is onnx's reference evaluator, which computes in true float16, with a measure that shares
no code with lnfuse. `--cases N` runs more seeds. To run some alone, and see their results:

    python -m tests.float16.test_property 17 42
"""

import re
import sys

import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import lnfuse_onnx
from tests.float16.builder import all_nodes, subgraphs
from tests.float16.ingredients import INGREDIENTS, Case

LIMIT = 0.05  # of an output's scale; rounding alone stays below a fifth of it
MASKED = 5e3  # an element beyond this is a mask's, and is judged on its own scale
MOST_REFUSED = 0.05  # of the cases, or one case
CASES = 4 * len(INGREDIENTS)


# numpy sums these two in float32. A device adds the terms one by one, in their own type.
class GlobalAveragePool(OpRun):
    def _run(self, x):
        total = np.cumsum(x.reshape(*x.shape[:2], -1), axis=-1)[..., -1]
        mean = total / np.float32(x[0, 0].size)
        return (mean.astype(x.dtype).reshape(x.shape[:2] + (1,) * (x.ndim - 2)),)


class Einsum(OpRun):
    def _run(self, *operands, equation):
        left, right = equation.split("->")
        summed = "".join(sorted(set(left) - set(right + ",")))
        terms = np.einsum(f"{left}->{right}{summed}", *operands)
        return (np.cumsum(terms.reshape(*terms.shape[: len(right)], -1), axis=-1)[..., -1],)


# The evaluator's own norms ignore `stash_type`, by which their statistics are float32.
class RMSNormalization(OpRun):
    def _run(self, x, scale, axis, epsilon, stash_type):
        wide = x.astype(onnx.helper.tensor_dtype_to_np_dtype(stash_type))
        power = np.mean(wide * wide, tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
        return ((wide / np.sqrt(power + epsilon)).astype(scale.dtype) * scale,)


class LayerNormalization(OpRun):
    def _run(self, x, scale, bias=0, *, axis, epsilon, stash_type):
        wide = x.astype(onnx.helper.tensor_dtype_to_np_dtype(stash_type))
        axes = tuple(range(axis % x.ndim, x.ndim))
        centred = wide - wide.mean(axes, keepdims=True)
        normal = centred / np.sqrt(wide.var(axes, keepdims=True) + epsilon)
        return (normal.astype(x.dtype) * scale + bias,)


def evaluate(model, inputs):
    """The model's outputs for each of the inputs."""
    operators = [GlobalAveragePool, Einsum, RMSNormalization, LayerNormalization]
    evaluator = ReferenceEvaluator(onnx.inliner.inline_local_functions(model), new_ops=operators)
    with np.errstate(all="ignore"):
        return [evaluator.run(None, feeds) for feeds in inputs]


def scale(array):
    return np.abs(array[np.abs(array) < MASKED]).max(initial=0)


def error(expected, got, usual):
    """The largest difference, over the output's scale here or in its `usual` value, if larger."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind != "f":
        return 0 if np.array_equal(expected, got) else np.inf
    assert not np.isnan(expected).any(), "the original gives NaN"
    size = np.abs(expected)
    size = np.where(size < MASKED, max(scale(expected), scale(usual)), size)
    with np.errstate(all="ignore"):
        errors = np.where(got == expected, 0, np.abs(got - expected) / size)
    return np.where(np.isnan(errors), np.inf, errors).max(initial=0)


def wrong_outputs(case, model, limit=LIMIT):
    usual, *expected = evaluate(case.model, [case.mild[0], *case.harsh.values()])
    results = evaluate(model, case.harsh.values())
    for condition, wanted, got in zip(case.harsh, expected, results, strict=True):
        for name, *arrays in zip(case.outputs, wanted, got, usual, strict=True):
            if (worst := error(*arrays)) > limit:
                yield f"wrong: {name} is {worst:.2g} off on the input '{condition}'"


def wide_weights(case, model):
    nodes = [*all_nodes(model.graph.node), *(n for f in model.functions for n in all_nodes(f.node))]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [a.t for node in nodes for a in node.attribute if a.HasField("t")]
    tensors += [tensor for graph in graphs for tensor in graph.initializer]
    stored = {numpy_helper.to_array(tensor).tobytes() for tensor in tensors}
    for name, weight in case.weights.items():
        if weight.astype(np.float16).tobytes() not in stored:
            yield f"wasteful: the harmless weight {name} is not float16"


def convert(case):
    return lnfuse_onnx.fuse(case.model, float16="convert", inputs=case.mild).model


def faults(case, model):
    onnx.checker.check_model(model, full_check=True)
    return [*wrong_outputs(case, model), *wide_weights(case, model)]


def text(model):
    """The model in ONNX's text format, without the values of its large tensors."""
    return re.sub(r"\{[^{}\n]{100,}\}", "{...}", onnx.printer.to_text(model))


@pytest.mark.parametrize("share", range(4))
def test_a_converted_model_holds_on_harsh_inputs(seeds, share):
    cases, failed, refused = seeds(CASES, share), {}, []
    for seed in cases:
        case = Case(seed)
        try:
            found = faults(case, convert(case))
        except lnfuse_onnx.VerificationError as refusal:
            refused.append(f"{case}\n    {refusal}")
            continue
        except Exception as crash:
            found = [f"crash: {crash!r}"]
        if found:
            failed[seed] = "\n    ".join([str(case), *found])
    if failed:
        heading = f"{len(failed)} of {len(cases)} cases fail. The first one's model is at the end."
        pytest.fail("\n".join([heading, *failed.values(), text(Case(min(failed)).model)]), False)
    assert len(refused) <= max(1, MOST_REFUSED * len(cases)), "\n".join(refused)


@pytest.mark.parametrize("share", range(4))
def test_the_harsh_inputs_are_fair(seeds, share):
    """With only its harmless MatMuls in float16, each model is far within the limit."""
    for seed in seeds(len(INGREDIENTS), share):
        case = Case(seed)
        onnx.checker.check_model(case.model, full_check=True)
        assert not list(wrong_outputs(case, case.with_harmless_in_float16(), LIMIT / 5)), str(case)


@pytest.mark.parametrize(
    ("got", "wrong"),
    [
        ([1.001, -1e9, -np.inf], False),
        ([1.1, -1e9, -np.inf], True),  # the masks do not widen the scale
        ([np.nan, -1e9, -np.inf], True),
        ([1, -32752, -np.inf], True),
        ([1, -np.inf, -np.inf], True),
        ([1, -1e9, -65504], True),
        ([1, -1e9], True),
    ],
)
def test_the_measure(got, wrong):
    expected = np.float32([1, -1e9, -np.inf])
    assert (error(expected, np.float32(got), expected) > LIMIT) == wrong


if __name__ == "__main__":
    for case in map(Case, map(int, sys.argv[1:])):
        print(text(case.model), case, sep="\n")
        result = convert(case)
        print(text(result), case, *faults(case, result) or ["right"], sep="\n")
