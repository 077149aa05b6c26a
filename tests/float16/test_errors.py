"""What counts as the error of a sample, in each way to run the model."""

import numpy as np
import pytest

from lnfuse_onnx.reference.float16 import EMULATED, Mode, Sample
from tests.float16.support import W, X, layer, reference_of

REAL = Mode("cpu", is_replayed=False)
PLAIN, DECIDING = "y = Relu (h)", "k = Floor (h); y = Neg (k)"
ONES = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("tail", "mode", "stress", "floor", "error"),
    [
        (PLAIN, REAL, "", 0, 1),
        (DECIDING, EMULATED, "", 0, 1),
        (DECIDING, REAL, "", 0, 0),
        (PLAIN, EMULATED, "silence", 4, 0.25),
        (PLAIN, EMULATED, "silence", 0, 0),
    ],
    ids=["no decision", "replayed", "its own decisions", "stress", "stress with no scale"],
)
def test_when_an_output_is_compared(tail, mode, stress, floor, error):
    sample = Sample({}, [ONES], [], stress, [floor])
    assert reference_of(layer(tail)).errors(sample, [2 * ONES], mode).worst.error == error


@pytest.mark.parametrize(("stress", "changed"), [("", 8), ("silence", 0)])
def test_decisions_are_not_judged_under_stress(stress, changed):
    sample = Sample({}, [ONES], [ONES, ONES], stress, [1])
    errors = reference_of(layer(DECIDING)).errors(sample, [ONES, 0 * ONES, ONES], EMULATED)
    assert errors.changed == changed


@pytest.mark.parametrize(("mode", "error"), [(EMULATED, 7), (REAL, 0)])
def test_compare_judges_a_random_model_only_on_the_same_draw(mode, error):
    reference = reference_of(layer("y = RandomNormalLike (h)"), compare=lambda wanted, got: 7)
    assert reference.errors(Sample({}, [ONES], []), [ONES], mode).worst.error == error


@pytest.mark.parametrize(("stress", "runs"), [("", 2), ("silence", 3)])
def test_only_the_refusal_of_a_real_sample_ends_a_run(stress, runs):
    made = layer("y = Identity (h)")
    good, bad = Sample({"x": X}, [X @ W], []), Sample({}, [], [], stress)
    assert len(reference_of(made).run(made, REAL, [good, bad, good]).samples) == runs


def test_the_real_run_makes_its_own_decisions():
    made = layer("k = Floor (h); y = Sqrt (k)")
    sample = Sample({"x": X}, [ONES], [np.ones_like(X), X])
    [errors] = reference_of(made).run(made, REAL, [sample]).samples
    assert errors.worst.mismatch == "it has NaN or infinity"


@pytest.mark.parametrize(("operator", "error"), [("Sigmoid", 0), ("Exp", 1)])
def test_only_a_tiny_probability_may_double(operator, error):
    reference = reference_of(layer(f"p = {operator} (h); y = Max (p, p)"))
    errors = reference.errors(Sample({}, [ONES / 2**17], []), [ONES / 2**16], REAL)
    assert errors.worst.error == error


def test_each_way_to_run_comes_once():
    modes = reference_of(layer(DECIDING), provider=["cpu", "cuda"]).modes
    assert modes == [EMULATED, REAL, Mode("cuda"), Mode("cuda", is_replayed=False)]
