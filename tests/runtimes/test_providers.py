"""A provider other than the CPU runs the original and the result, and says where they ran."""

import numpy as np
import pytest

import lnfuse_onnx
from lnfuse_onnx import LnfuseError, VerificationError
from lnfuse_onnx.verify import support
from tests.support import CHAIN, CORE, RMS, model, run, weights

WITH_TAIL = model(CHAIN + "z = Softsign (y)", outputs="float[2,5,8] z")


def model_check(before=WITH_TAIL, **options):
    return lnfuse_onnx.fuse(before, provider="cuda", **options).report["verification"]["model"]


def test_both_checks_run_on_the_provider(fake, source):
    fake("nothing never", "cuda")
    report = lnfuse_onnx.fuse(model(), provider="cuda").report
    assert report["sites"][0]["verification"]["provider"] == "cuda"
    assert report["verification"]["model"]["provider"] == "cuda"
    assert "each new node ran on cuda" in run(source, "--provider", "cuda").stdout


@pytest.mark.parametrize("what", ["refuse load", "miscompute run"])
def test_a_result_that_works_where_the_original_does_not_is_a_cure(what, fake):
    fake(f"{what} ReduceMean", "cuda")
    found = model_check()
    assert (found["status"], found["cured"]) == ("passed", True)


@pytest.mark.parametrize("what", ["refuse load", "miscompute run"])
def test_a_model_that_fails_there_before_and_after_is_inconclusive(what, fake):
    fake(f"{what} Softsign", "cuda")
    assert model_check()["status"] == "inconclusive"


@pytest.mark.parametrize(
    ("what", "said"),
    [
        ("refuse load", "does not run"),
        ("miscompute run", "error 5.0e-01"),
        ("fall-back run", "LayerNormalization ran on the CPU, and not on cuda"),
    ],
)
def test_a_new_node_that_fails_there_or_leaves_the_device(what, said, fake):
    fake(f"{what} LayerNormalization", "cuda")
    with pytest.raises(VerificationError, match=said):
        model_check(verify="sites")


def has_cuda():
    try:
        support.require("cuda")
    except LnfuseError:
        return False
    return True


def test_without_cuda_the_provider_is_exit_2(source, out):
    if has_cuda():
        pytest.skip("CUDA is installed")
    result = run(source, out, "--provider", "cpu", "--provider", "cuda")
    assert (result.exit_code, out.exists()) == (2, False)
    assert "CUDAExecutionProvider is not available" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize(
    "body",
    [CHAIN, RMS, CORE.replace("[-1]", "[2, 3]") + "y = Mul (n, c)"],
    ids=["layer", "rms", "instance"],
)
def test_on_cuda(body, kind, dtype):
    if not has_cuda():
        pytest.skip("no CUDA provider")
    ends = (f"{kind}[B,4,S,8] x", f"{kind}[B,4,S,8] y")
    found = model_check(
        model(body, *ends, dtype=dtype, c=weights(4, 1, 1)), verify="model", opset=23
    )
    assert (found["status"], found["provider"]) == ("passed", "cuda")
