"""Measure how far the results of a site are from its reference, which may have a wider type."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.dtypes import FLOAT, FLOAT16, LEAST_NORMAL, Array, numpy_type
from ..execute.emulate import OWN, Precision
from ..execute.protocol import Unrunnable
from .distance import are_alike, batched_errors, mismatch, pooled_error

Results = list[list[Any]]
"""The outputs of each draw of a case."""


class Run(NamedTuple):
    reference: Results
    result: Results | Unrunnable
    is_stress: bool
    """Whether the inputs may lie outside the original's domain, as with 0/0."""


class SiteMeasure:
    """Measures the runs of a site that has these output types, and computes in `dtype`."""

    def __init__(self, output_types: Sequence[int], dtype: int, is_widened: bool) -> None:
        self._output_types = [each or FLOAT for each in output_types]
        self._is_widened = is_widened
        """Whether the reference was run in other types than the site's own."""
        self._floor = LEAST_NORMAL[FLOAT16 if dtype == FLOAT16 else FLOAT]
        """No channel counts as smaller."""

    def error(self, run: Run, precision: Precision = OWN) -> float:
        """Give the error of a run, whose result was computed in `precision`."""
        if isinstance(run.result, Unrunnable):
            return math.inf
        return pooled_error(*self._comparable(run, precision), self._floor)

    def errors(self, runs: Sequence[Run]) -> Iterator[float]:
        """The error of each run. Those of one shape are measured together where they can be."""
        for _, group in itertools.groupby(runs, _shapes):
            alike = list(group)
            for run, found in zip(alike, self._batched_errors(alike).tolist(), strict=True):
                yield self.error(run) if math.isnan(found) else found

    def mismatch(self, run: Run) -> str | None:
        """Give a difference that has no size, such as one of shape."""
        return mismatch(*self._comparable(run, OWN))

    def _batched_errors(self, runs: list[Run]) -> Array:
        """Give the errors at once, with NaN for a mismatch, an overflow or a dead channel."""
        unmeasured = np.full(len(runs), np.nan)
        results, references, counts = [], [], []
        for run in runs:
            if isinstance(run.result, Unrunnable):
                return unmeasured
            results += run.result
            references += run.reference
            counts.append(len(run.reference))
        errors = np.zeros(len(runs))
        for index, dtype in enumerate(self._output_types):
            got = [outputs[index] for outputs in results]
            wanted = [outputs[index] for outputs in references]
            if not are_alike([*got, *wanted]) or not wanted[0].ndim or not wanted[0].size:
                return unmeasured
            own_type = numpy_type(OWN.of(dtype)) if self._is_widened else wanted[0].dtype
            if any(array.dtype != own_type for array in got):
                return unmeasured
            errors = np.maximum(errors, batched_errors(got, wanted, counts, self._floor))
        return errors

    def _comparable(self, run: Run, precision: Precision) -> tuple[Results, Results]:
        """The result and the reference in one type, unless the result has a wrong one."""
        assert not isinstance(run.result, Unrunnable)
        if not self._is_widened:
            return run.result, run.reference
        types = [precision.of(dtype) for dtype in self._output_types]
        results, references = [], []
        for got, wanted in zip(run.result, run.reference, strict=True):
            pairs = [_in_one_type(*each, run) for each in zip(got, wanted, types, strict=True)]
            results.append([pair[0] for pair in pairs])
            references.append([pair[1] for pair in pairs])
        return results, references


def _shapes(run: Run) -> list[object]:
    return [getattr(output, "shape", None) for output in run.reference[0]]


def _in_one_type(got: Any, wanted: Any, dtype: int, run: Run) -> tuple[Array, Array]:
    if not isinstance(wanted, np.ndarray) or wanted.dtype.kind != "f":
        return got, wanted
    with np.errstate(over="ignore"):
        stored = wanted.astype(numpy_type(dtype))
    if not isinstance(got, np.ndarray) or (got.dtype, got.shape) != (stored.dtype, stored.shape):
        return got, stored
    got = got.astype(wanted.dtype)
    if run.is_stress:
        got = np.where(np.isfinite(wanted), got, wanted)
    return got, np.where(np.isinf(stored), stored, wanted)
