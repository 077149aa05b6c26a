"""What the analyses find, with no run of the model."""

import numpy as np
import pytest

from lnfuse_onnx.passes.float16 import masks
from tests.float16.support import flows_of, layer

THROUGH_A_SEQUENCE = "s = SequenceConstruct (k); y = SequenceAt (s, zero)"


@pytest.mark.parametrize(
    ("other", "number"),
    [("Identity (two)", 2), ("Identity (three)", None), ("Identity (x)", None), ("Neg (x)", None)],
)
def test_a_value_is_a_number_only_if_every_source_is_that_number(other, number):
    flows, values = flows_of(layer(f"k = {other}; y = Where (c, two, k)", "bool c", three=3.0))
    assert flows.number(values["y"]) == number


def test_weights_are_followed_through_a_sequence_but_not_through_integers():
    tail = f"i = ArgMax (h); k = Relu (h); {THROUGH_A_SEQUENCE}"
    flows, values = flows_of(layer(tail, zero=0))
    assert values["y"] in flows.learned and values["i"] not in flows.learned


@pytest.mark.parametrize(("dtype", "is_learned"), [(np.int8, True), (np.int64, False)])
def test_a_table_of_indexes_is_no_weight(dtype, is_learned):
    flows, values = flows_of(layer("y = Cast <to = 1> (t)", t=np.ones((8, 8), dtype)))
    assert (values["y"] in flows.learned) == is_learned


def test_a_mask_is_followed_through_a_sequence():
    flows, values = flows_of(layer(f"k = Add (h, low); {THROUGH_A_SEQUENCE}", low=-1e9, zero=0))
    low = values["low"].tensor
    assert values["y"].tensor in masks.masked_from(flows, {low})
    assert masks.reaching_an_output(flows, {low}) == {low}


@pytest.mark.parametrize(
    ("dtype", "masking", "plain"),
    [
        (np.float32, [-1e9, 1e30], [-65504, 1e9, -np.inf, np.nan]),
        (np.float16, [-65504, -32752, 65504], [-1e4, -np.inf, np.nan]),
    ],
)
def test_the_numbers_that_are_masks(dtype, masking, plain):
    assert masks.is_mask(dtype(masking)).all() and not masks.is_mask(dtype(plain)).any()
