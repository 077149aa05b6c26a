"""The estimate of what a device loses by summing in float16, and the search that goes by it."""

from types import SimpleNamespace

import numpy as np
import pytest

from lnfuse_onnx.execute.emulate import ROUNDED, ROUNDED_SUMS, emulated
from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.passes.float16 import device_sums
from lnfuse_onnx.passes.float16.search import Search
from lnfuse_onnx.reference.float16 import EMULATED, SUMMING, Error, Errors, Mode, Run
from tests.float16.support import X, convert, float16_weights, kept, layer, reference_of
from tests.support import model, session

TERMS = 576
PRODUCTS = {
    "MatMul": ("MatMul (x, w)", (32, TERMS), (TERMS, 64)),
    "Gemm": ("Gemm (x, w)", (32, TERMS), (TERMS, 64)),
    "transposed": ("Gemm <transB = 1> (x, w)", (32, TERMS), (64, TERMS)),
    "Conv": ("Conv (x, w)", (1, 64, 10, 10), (32, 64, 3, 3)),
}


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def product(name, lengths=None):
    """Make one float16 product of TERMS terms, and give it with its input and its weight."""
    node, *shapes = PRODUCTS[name]
    x, w = (noise(*shape).astype(np.float16) for shape in shapes)
    inputs, output = f"float16{lengths or list(x.shape)} x", f"float16[{','.join('?' * x.ndim)}] y"
    return model(f"y = {node}", inputs, output, dtype=np.float16, w=w), x, w


def emulate(made, x, precision):
    copy = type(made).FromString(made.SerializeToString())
    return session(emulated(copy, Weights(), precision)).run(None, {"x": x.astype(np.float32)})[0]


def error_of(got, made, x):
    return np.std(got - emulate(made, x, ROUNDED._replace(rounded=False)))


@pytest.mark.parametrize(
    ("name", "lengths"), [*((name, None) for name in PRODUCTS), ("MatMul", "[N,K]")]
)
def test_the_estimate_is_the_error_of_adding_term_by_term_in_float16(name, lengths):
    plain, x, w = product("MatMul")
    total = np.zeros((len(x), w.shape[1]), np.float16)
    for column, row in zip(x.T, w, strict=True):
        total += np.outer(column, row)
    wanted = error_of(total, plain, x)
    made, x, _ = product(name, lengths)
    assert error_of(emulate(made, x, ROUNDED_SUMS), made, x) == pytest.approx(wanted, rel=0.2)
    assert error_of(emulate(made, x, ROUNDED), made, x) < wanted / 10


@pytest.mark.parametrize("name", ["MatMul", "Conv"])
def test_the_estimate_is_near_the_error_on_webgpu(name, webgpu):
    made, x, _ = product(name)
    reference = reference_of(made, inputs=[{"x": x}])
    plain, estimate, measured = (
        reference.run(made, mode, reference.real_samples("")).samples[0].worst.error
        for mode in (EMULATED, SUMMING, Mode("webgpu"))
    )
    assert 5 * plain < measured and measured / 2 < estimate < 2 * measured


def with_a_long_sum(far=300.0, bulk=65_536):
    """Make a model whose Sin amplifies the error of the MatMul `long`.

    A large `far` makes a cancellation, which needs the search. `bulk` is a harmless layer's width.
    """
    tail = """a = Add (x, far); k = Sub (a, far); wide = MatMul (k, up); long = MatMul (wide, down)
        y = Sin (long); z = MatMul (h, bulk)"""
    up, down = noise(8, 16_384) / 3, noise(16_384, 8) / 50
    outputs = f"float[N,8] y, float[N,{bulk}] z"
    return layer(tail, outputs=outputs, far=far, up=up, down=down, bulk=noise(8, bulk))


def test_a_model_that_needs_the_search_keeps_its_long_sum():
    result = convert(with_a_long_sum())
    assert kept(result.report) == {"search": "a k", "device-sums": "long"}
    assert {"w", "up", "bulk"} <= float16_weights(result.model)
    assert result.report["warnings"] == []
    assert convert(result.model).model == result.model


def test_that_model_then_holds_on_webgpu(webgpu):
    before = with_a_long_sum()
    reference = reference_of(before, inputs=[{"x": X[::-1] * np.float32(0.9)}])
    plain, careful = (
        reference.run(made, Mode("webgpu"), reference.real_samples("")).samples[0].worst.score
        for made in (convert(before, keep_float32=keep).model for keep in (["a", "k"], []))
    )
    assert careful < 1 < plain


def test_a_model_that_needs_no_search_pays_nothing():
    report = convert(with_a_long_sum(far=0.0)).report
    assert (kept(report), report["float16"]["trials"], report["warnings"]) == ({}, 0, [])


@pytest.mark.parametrize(("stress", "is_at_risk"), [("", True), ("silence", False)])
def test_only_a_real_sample_shows_that_a_model_amplifies_rounding(stress, is_at_risk):
    run = Run([Errors("", stress, [Error("y", 2, 1)])], set())
    reference = SimpleNamespace(modes=[EMULATED], run_all=lambda model, mode: run)
    assert device_sums.is_at_risk(None, reference) is is_at_risk


def test_a_device_that_is_named_has_the_last_word(fake):
    fake("miscompute run float16:Tanh", "cuda")  # the model has none
    assert kept(convert(with_a_long_sum(), provider="cuda").report) == {"search": "a k"}


def test_an_estimate_does_not_take_a_conversion_below_half_of_the_weights():
    report = convert(with_a_long_sum(bulk=8), keep_float32=["h"]).report
    assert kept(report) == {"search": "a k", "user": "h"}
    [warning] = report["warnings"]
    assert "output 'y' is estimated to be beyond its limit of 3.0e-02" in warning


def test_a_conversion_that_is_below_half_already_goes_by_the_estimate():
    report = convert(with_a_long_sum(), keep_float32=["z"]).report
    assert kept(report)["device-sums"] == "long"
    [warning] = report["warnings"]
    assert "needs 3 nodes in float32, above all MatMul 'long'" in warning


def test_an_estimate_is_dropped_if_a_measured_run_then_fails(monkeypatch):
    answers = iter([True, False])
    monkeypatch.setattr(Search, "is_within_limits", lambda search: next(answers))
    assert kept(convert(with_a_long_sum()).report) == {"search": "a k"}
