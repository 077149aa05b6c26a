"""Random spellings must fuse, and their mutants must keep their numbers. `--cases N` runs more."""

import pytest
from onnx import TensorProto

import lnfuse_onnx
from tests.spellings import Spelling, check_numbers, mutate, results
from tests.support import ops, session


def options(case):
    return {} if case.centred else {"opset": 23}


def check_spelling(seed):
    case = Spelling(seed)
    result = lnfuse_onnx.fuse(case.model, **options(case))
    assert [site["status"] for site in result.report["sites"]] == ["fused"], result.report["sites"]
    assert result.report["verification"]["sites"]["status"] == "passed"
    after = ops(result.model)
    assert not [op for op in after if op.startswith(("Reduce", "Global", "Sqrt"))]
    assert ("RMSNormalization" in after) != case.centred
    assert lnfuse_onnx.fuse(result.model, **options(case)).model == result.model
    try:
        expected = results(case, case.model)
    except Exception:  # onnxruntime lacks most bfloat16 kernels, and some float64 ones
        assert case.io_type in (TensorProto.BFLOAT16, TensorProto.DOUBLE)
    else:
        check_numbers(case, expected, result.model)


def check_mutant(seed):
    """Whether the mutant was fused; None if it is no model that runs."""
    case = Spelling(
        seed, dtypes=(TensorProto.FLOAT,) * 3 + (TensorProto.FLOAT16, TensorProto.DOUBLE)
    )
    mutant = mutate(case)
    try:
        expected = results(case, mutant)
    except Exception:
        return None
    # With no verification to save it, recognition itself must be right.
    result = lnfuse_onnx.fuse(mutant, verify="none", opset=23)
    try:
        session(result.model)
    except Exception:  # an axis beyond the rank, which old opsets let pass: that must be caught
        with pytest.raises(lnfuse_onnx.VerificationError):
            lnfuse_onnx.fuse(mutant, opset=23, shape={"x": case.shapes["x"]})
        return None
    check_numbers(case, expected, result.model)
    return any(site["status"] == "fused" for site in result.report["sites"])


def each(check, seeds):
    for seed in seeds:
        try:
            yield check(seed)
        except Exception as error:
            raise AssertionError(f"{check.__name__}({seed})") from error


@pytest.mark.parametrize("share", range(4))
def test_every_spelling_fuses_with_equal_numbers(seeds, share):
    assert list(each(check_spelling, seeds(400, share)))


@pytest.mark.parametrize("share", range(4))
def test_a_mutant_keeps_its_numbers_whether_or_not_it_fuses(seeds, share):
    outcomes = list(each(check_mutant, seeds(800, share)))
    assert outcomes.count(True) > len(outcomes) / 10
    assert outcomes.count(False) > len(outcomes) / 10
