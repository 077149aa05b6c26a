"""The scanner against protobuf's own parser."""

import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from lnfuse_onnx.base.protos import tensors
from lnfuse_onnx.files import wire
from tests.files.corrupt import corrupt_bytes
from tests.files.models import heavy, laden

KEY = bytes(range(16, 32))


def round_trip(data):
    skeleton = onnx.ModelProto.FromString(wire.strip(data, KEY))
    pieces = wire.restore(skeleton.SerializeToString(), KEY)
    whole = (p if isinstance(p, bytes) else data[p.offset : p.offset + p.length] for p in pieces)
    return onnx.ModelProto.FromString(b"".join(whole))


def nested():
    made = laden()
    node = made.functions[0].node.add(op_type="Holder")
    node.attribute.add(name="body").g.CopyFrom(heavy().graph)
    node.attribute.add(name="tensors").tensors.extend(heavy().graph.initializer)
    return made


def test_large_payloads_are_stripped_wherever_they_are():
    made = nested()
    skeleton = onnx.ModelProto.FromString(wire.strip(made.SerializeToString(), KEY))
    large = [tensor.name for tensor in tensors(skeleton) if tensor.ByteSize() > wire.LARGE]
    assert large == ["words"]
    assert round_trip(made.SerializeToString()) == made


def test_a_payload_in_several_pieces_is_left_alone():
    tensor = onnx.TensorProto(float_data=range(600)).SerializeToString() * 2
    graph = b"".join(wire._framed(5, [tensor]))
    data = b"".join(wire._framed(7, [graph]))
    assert list(round_trip(data).graph.initializer[0].float_data) == [*range(600)] * 2


@pytest.mark.parametrize("share", range(4))
def test_corrupt_bytes_are_read_as_protobuf_reads_them(seeds, share):
    original, parsed = laden().SerializeToString(), 0
    for seed in seeds(4000, share):
        data = corrupt_bytes(original, random.Random(seed))
        try:
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            with pytest.raises(DecodeError):
                round_trip(data)
        else:
            parsed += 1
            assert round_trip(data).SerializeToString() == expected.SerializeToString(), seed
    assert parsed


def framed(numbers, data):
    """The data inside fields of these numbers, the innermost first."""
    for number in numbers:
        data = b"".join(wire._framed(number, [data]))
    return data


@pytest.mark.parametrize(
    "data",
    [
        onnx.ModelProto(
            graph={"initializer": [{"raw_data": bytes(8), "doc_string": "long" * wire.LARGE}]}
        ).SerializeToString(),
        framed([2046], bytes(wire.LARGE)),
    ],
    ids=["a small payload of a large tensor", "a large unknown field"],
)
def test_what_is_no_large_payload_stays(data):
    assert wire.strip(data, KEY) == data


def test_a_small_message_is_not_scanned():
    data = framed([7], b"\xff")
    assert wire.strip(data, KEY) == data


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (bytes(1000), "no valid number"),
        (b"\x80\x80\x80\x80\x10\x00", "no valid number"),
        (b"\x08" + b"\xff" * 1000 + b"\x01", "a number runs past"),
        (framed([6, 5, 1] * 400 + [7], framed([2], bytes(wire.LARGE))), "nested too deeply"),
    ],
    ids=["field 0", "field 2^29", "a long number", "nesting"],
)
def test_the_scan_stops_at_once_at_what_protobuf_would_refuse(data, said):
    with pytest.raises(DecodeError, match=said):
        wire.strip(data, KEY)
