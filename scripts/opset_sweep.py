#!/usr/bin/env python3
"""Take each of onnx's node test models to each opset: opset_sweep.py RESULTS.jsonl [OPERATOR ...]

Each model is also raised again from the lowest opset that it reaches, as onnx ships only the newest
form of an operator. lnfuse's own verification is off. A result is right if onnx.checker accepts it
and it gives the shipped outputs: in onnxruntime or, where that cannot judge, in onnx.reference.

A run goes on where RESULTS ends. With operators, it repeats the models that have one of them.
"""

import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import lnfuse_onnx

OPSETS = range(11, onnx.defs.onnx_opset_version() + 1)
ROUNDING = 1e-6
RIGHT, REFUSED, UNRUNNABLE, WRONG = "right", "refused", "original not runnable", "wrong"
Verdict = tuple[str, str]
"""One of those four, and the reason."""


def in_onnxruntime(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def plain(value: Any) -> Any:
    """Give a shipped input or output as an array, a list of them, or None."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(plain, value))
    return None if value is None else np.asarray(value)


def assert_same(found: Any, expected: Any, case: TestCase) -> None:
    if isinstance(expected, list):
        assert len(found) == len(expected), "another number of values"
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, case)
    elif expected is None:
        assert found is None, "a value in the place of none"
    elif expected.dtype.kind in "OSU":
        assert np.asarray(found).tolist() == expected.tolist(), "other text"
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), "other shape or type"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected)
        else:
            wide = found.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=case.rtol, atol=case.atol)


def fault(load: Callable[[Any], Any], model: onnx.ModelProto, case: TestCase) -> Exception | None:
    """Give what keeps a runtime from the shipped outputs: an AssertionError if it gives others."""
    names = [value.name for value in model.graph.input]
    try:
        session = load(model)
        for inputs, outputs in case.data_sets or ():
            found = session.run(None, dict(zip(names, map(plain, inputs), strict=False)))
            assert_same(found, plain(list(outputs)), case)
    except Exception as error:
        return error
    return None


def judged(result: onnx.ModelProto, case: TestCase) -> Verdict:
    """Judge a result's values. A runtime counts against it if it gets the original right."""
    for load in (in_onnxruntime, ReferenceEvaluator):
        if not (found := fault(load, result, case)):
            break
        if not (own := fault(load, case.model, case)):
            return WRONG, f"{load.__name__}: {found}"
    else:
        return UNRUNNABLE, str(own)
    # Where onnxruntime runs the result alone, its kernels may round otherwise, but no more.
    if load is ReferenceEvaluator and not isinstance(own, AssertionError):
        found = fault(in_onnxruntime, result, replace(case, atol=max(case.atol, ROUNDING)))
        if isinstance(found, AssertionError):
            return WRONG, f"in_onnxruntime: {found}"
    return RIGHT, load.__name__


def operators_of(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators_of(attribute.g)


def meaning(model: onnx.ModelProto, opset: int) -> Hashable:
    """Give what two results share if they have the same graph and the same operator versions."""
    versions = []
    for operator in operators_of(model.graph):
        with suppress(onnx.defs.SchemaError):
            versions.append(onnx.defs.get_schema(operator, opset).since_version)
    return model.graph.SerializeToString(), *versions


def sweep(case: TestCase) -> Iterator[tuple[str, Verdict]]:
    """Give the verdict for each opset, and for the way back up from the lowest."""
    known: dict[Hashable, Verdict] = {}
    right = {}

    def convert(model: Any, opset: int) -> Verdict:
        try:
            result = lnfuse_onnx.fuse(model, opset=opset, verify="none").model
            onnx.checker.check_model(result, full_check=True)
        except lnfuse_onnx.LnfuseError as error:
            return REFUSED, str(error)
        except Exception as error:
            return WRONG, repr(error)
        if any(entry.version != opset for entry in result.opset_import if not entry.domain):
            return WRONG, "it has another opset"
        if (key := meaning(result, opset)) not in known:
            known[key] = judged(result, case)
        if known[key][0] == RIGHT:
            right[opset] = result
        return known[key]

    for opset in OPSETS:
        yield str(opset), convert(case.model, opset)
    if len(right) > 1:
        yield f"{min(right)} to {max(right)}", convert(right[min(right)], max(right))


def main(path: Path, operators: set[str]) -> int:
    warnings.simplefilter("ignore")
    results = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    cases: list[Any] = load_model_tests(kind="node")
    for case in sorted(cases, key=lambda case: len(case.model.graph.node)):
        if case.name not in results or operators & set(operators_of(case.model.graph)):
            results[case.name] = dict(sweep(case))
            with path.open("a") as file:
                print(json.dumps([case.name, results[case.name]]), file=file)
    counts = Counter(dict.fromkeys((RIGHT, REFUSED, UNRUNNABLE, WRONG), 0))
    for name, verdicts in results.items():
        for opset, (verdict, reason) in verdicts.items():
            counts[verdict] += 1
            if verdict == WRONG:
                print(f"{name}, opset {opset}: {' '.join(reason.split())[:200]}")
    print(f"{len(results)} models:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), set(sys.argv[2:])) if sys.argv[1:] else __doc__)
