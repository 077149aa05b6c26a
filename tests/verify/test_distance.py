import numpy as np
import pytest

from lnfuse_onnx.compare.distance import batched_errors, pooled_error


@pytest.mark.parametrize("shape", [(13, 12), (3, 5, 16), (2, 3, 4, 5)])
def test_cases_that_are_measured_together_have_their_own_errors(shape):
    rng = np.random.default_rng(0)
    wanted = rng.standard_normal((6, *shape)) * np.logspace(-6, 0, shape[-1])
    got = (wanted + 1e-7 * rng.standard_normal(wanted.shape)).astype(np.float32)
    wanted[4, ..., 0] = 0
    got[5].flat[3] = np.nan
    *plain, dead, not_finite = batched_errors(got, wanted, [1, 2, 1, 1, 1], 0)
    for found, runs in zip(plain, [[0], [1, 2], [3]], strict=True):
        results = [[got[run].astype(np.float64)] for run in runs]
        assert found == pooled_error(results, [[wanted[run]] for run in runs], 0)
    assert np.isnan(dead) and np.isnan(not_finite)
