"""The runner loads a model once, unless a new session is needed for a seed or a profile."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from lnfuse_onnx.execute import runner
from lnfuse_onnx.execute.context import Context
from lnfuse_onnx.execute.runner import Runner
from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.options import Options
from tests.support import model

CONTEXT = Context(Weights(), Options(), print)
SAMPLE = SimpleNamespace(inputs={"x": np.ones((2, 5, 8), np.float32)})


@pytest.fixture
def loads(monkeypatch):
    made, real = [], runner.Session
    monkeypatch.setattr(runner, "Session", lambda *given: made.append(1) or real(*given))
    return made


@pytest.mark.parametrize(("traced", "expected"), [(False, 1), (True, 2)])
def test_a_model_is_loaded_again_only_to_bound_its_profile(traced, expected, loads):
    running = Runner(model("y = Neg (x)"), CONTEXT, traced=traced)
    assert len(list(running.run_each([SAMPLE] * 20))) == 20
    assert len(loads) == expected
    assert [node.op for node in running.profile()] == ["Neg"] * traced


def test_each_run_of_a_random_model_draws_the_same_numbers(loads):
    running = Runner(model("y = RandomNormalLike (x)"), CONTEXT)
    running.load()
    first, second = (result for _, result in running.run_each([SAMPLE] * 2))
    np.testing.assert_array_equal(first, second)
    assert len(loads) == 2


def test_a_random_node_without_an_output_is_the_runtimes_to_refuse():
    made = model("y = Neg (x)")
    made.graph.node.add(op_type="RandomNormalLike", input=["x"])
    assert "output" in str(Runner(made, CONTEXT).attempt(SAMPLE.inputs))


def test_external_data_that_was_not_loaded_is_never_looked_for():
    made = model("y = Mul (x, g)")
    onnx.external_data_helper.set_external_data(made.graph.initializer[0], "weights.bin")
    assert "not loaded; use fuse_file" in str(Runner(made, CONTEXT).attempt(SAMPLE.inputs))
