"""What a back end that compiles is given. onnxruntime stands in for the compiler."""

import numpy as np
import onnx
import pytest

from lnfuse_onnx.execute.protocol import SessionSettings, Unrunnable
from lnfuse_onnx.execute.providers import cpu
from lnfuse_onnx.execute.providers.fixed import FixedModel, Program
from tests.support import model, weights

SCALED = model("y = Mul (x, k)", "float[N,8] x, float[8] k, float[1] unread", "float[N,8] y")


@pytest.fixture
def given():
    """The models that the compiler has been given."""
    return []


@pytest.fixture
def fixed(given, tmp_path):
    def load(made, alter=lambda result: result, **settings):
        def compiler(proto, settings):
            given.append(proto)
            loaded = cpu.load(proto.SerializeToString(), settings)
            return Program(lambda feeds: [alter(result) for result in loaded.run(feeds)])

        settings = SessionSettings(scratch=str(tmp_path), **settings)
        return FixedModel(made.SerializeToString(), settings, compiler)

    return load


def feeds(rows=2, k=3):
    ones = np.ones((rows, 8), np.float32)
    return {"x": ones, "k": ones[0] * k, "unread": ones[0, :1]}


def lengths(value):
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_shapes_are_fixed_and_constants_are_stored(fixed, given):
    [result] = fixed(SCALED, stored=("k",)).run(feeds())
    [graph] = [proto.graph for proto in given]
    assert (result == 3).all()
    assert [(value.name, lengths(value)) for value in graph.input] == [("x", [2, 8])]
    assert lengths(graph.output[0]) == [2, 8]
    assert [tensor.name for tensor in graph.initializer] == ["k"]


def test_it_is_compiled_again_only_for_other_shapes_or_constants(fixed, given):
    loaded, seen = fixed(SCALED, stored=("k",)), []
    for each in (feeds(), feeds(), feeds(rows=3), feeds(rows=3, k=5)):
        [result] = loaded.run(each)
        seen.append((len(given), result.shape[0], result[0, 0]))
    assert seen == [(1, 2, 3), (1, 2, 3), (2, 3, 3), (3, 3, 5)]


def test_a_default_is_a_constant_unless_it_is_fed(fixed):
    made = model("y = Mul (x, k)", "float[N,8] x, float[8] k", "float[N,8] y", k=np.full(8, 7.0))
    x, k, _ = feeds().values()
    assert (fixed(made).run({"x": x})[0] == 7).all()
    assert (fixed(made).run({"x": x, "k": k})[0] == 3).all()


def test_external_weights_are_read_in(fixed, given, tmp_path):
    made = model("t = Mul (x, g)\n y = Add (t, b)", "float[N,8] x", "float[N,8] y")
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    [result] = fixed(made, folder=str(tmp_path)).run({"x": feeds()["x"]})
    np.testing.assert_allclose(result[0], weights(8) + weights(8, seed=1) - 1, rtol=1e-6)
    assert [len(tensor.raw_data) for tensor in given[0].graph.initializer] == [32, 32]


def test_only_the_type_and_axes_of_length_1_are_restored(fixed):
    [result] = fixed(SCALED, lambda result: result[None].astype(np.float64)).run(feeds())
    assert (result.dtype, result.shape) == (np.float32, (2, 8))
    [result] = fixed(SCALED, np.transpose).run(feeds())
    assert result.shape == (8, 2)


def test_a_refusal_is_not_compiled_twice(tmp_path):
    attempts = []

    def compiler(proto, settings):
        attempts.append(proto)
        raise RuntimeError("no such kernel")

    loaded = FixedModel(
        SCALED.SerializeToString(), SessionSettings(scratch=str(tmp_path)), compiler
    )
    for _ in range(2):
        with pytest.raises(Unrunnable, match="no such kernel"):
            loaded.run(feeds())
    assert len(attempts) == 1
