"""How far an output in float16 is from the same output in float32.

Each element's difference is a share of its *scale*: the largest magnitude among the elements that
hold the same quantity. Masks, and channels of another quantity, do not count towards that.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..base.dtypes import Array
from .distance import ENOUGH_VALUES, mismatch, numbers

_BULK = 0.999
_WORST_ALLOWANCE, _WORST_ALLOWANCE_OF_SCORES = 10, 3
"""Real networks amplify rounding in a few elements, such as those of an attention sink. So the
limit is for the bulk of an output, and any one element may be this many limits off."""
_NEGLIGIBLE_PROBABILITY = 1e-4
_GAP = 10
"""Magnitudes that are this factor apart, with none between them, are of different quantities."""
_DEAD = 1e-4
"""No channel counts as smaller than this share of the largest. Trained models have dead ones."""
_MASK_THRESHOLDS = (50, 500, 5e3, 5e7)


def float16_error(got: Any, wanted: Any, is_probability: bool = False, floor: float = 0) -> float:
    """Give the error of one output. No scale counts as smaller than `floor`."""
    if mismatch(got, wanted):
        return math.inf
    errors = [
        _float_error(*pair, is_probability, floor) if _is_float(pair[1]) else changed_share(*pair)
        for pair in zip(numbers(got), numbers(wanted), strict=True)
    ]
    return max(errors, default=0.0)


def changed_share(got: Array, wanted: Array) -> float:
    """Give the share of the elements that differ. One among several is taken for a tie."""
    changed = np.count_nonzero(got != wanted)
    return 0.0 if changed == 1 < wanted.size else changed / max(wanted.size, 1)


def finite_error(got: Any, wanted: Any) -> float:
    """Give infinity if an output has NaN or infinity where the original's has none, or else 0."""
    for is_odd in (np.isnan, np.isinf):
        if any(is_odd(a).any() for a in numbers(got)):
            if not any(is_odd(a).any() for a in numbers(wanted)):
                return math.inf
    return 0.0


def overall_scale(output: Any) -> float:
    """Give the largest magnitude in an output, masks aside."""
    sizes = (_magnitudes(array) for array in numbers(output) if _is_float(array))
    return max((float(each[~_is_masked(each)].max(initial=0)) for each in sizes), default=0.0)


def _float_error(got: Array, wanted: Array, is_probability: bool, floor: float) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(np.isfinite(wanted), np.abs(got - wanted), 0)
    if not gaps.any():
        return 0.0
    sizes = _magnitudes(wanted)
    is_masked = _is_masked(sizes)
    scales, is_score = _scales(np.where(is_masked | (sizes == 0), 0, wanted))
    if is_probability and sizes.max() <= 1:
        gaps, is_score = np.where(gaps < _NEGLIGIBLE_PROBABILITY, 0, gaps), np.array(True)
    scales = np.maximum(np.where(is_masked, sizes, scales), floor)
    with np.errstate(over="ignore"):
        errors = gaps / np.maximum(scales, np.finfo(np.float32).tiny)
    allowance = np.where(is_score, _WORST_ALLOWANCE_OF_SCORES, _WORST_ALLOWANCE)
    bulk = _bulk(errors[~is_masked])
    if is_masked.any():  # what looks like a mask may be boxes beside their scores
        bulk = max(bulk, _bulk(gaps) / max(float(sizes.max()), floor))
    return max(bulk, float((errors / allowance).max()))


def _bulk(errors: Array) -> float:
    return float(np.quantile(errors, _BULK, method="higher"))


def _magnitudes(array: Array) -> Array:
    return np.where(np.isfinite(array), np.abs(array), 0)


def _is_masked(sizes: Array) -> Array:
    """Find the elements that are far larger than all the others, as masked logits are."""
    peak = sizes.max(initial=0)
    for threshold in (each for each in _MASK_THRESHOLDS if each <= peak):
        is_large = sizes >= threshold
        if (
            0
            < _GAP * sizes.max(where=~is_large, initial=0)
            < sizes.min(where=is_large, initial=peak)
        ):
            return np.asarray(is_large)
    return np.zeros(sizes.shape, bool)


def _scales(values: Array) -> tuple[Array, Array]:
    """Give each element's scale, and whether it is a score: one of a channel within 0 and 1."""
    scales, is_score = np.abs(values).max(), np.array(False)
    axes = sorted(range(values.ndim), key=values.shape.__getitem__)
    for axis in axes[:-2] if values.ndim > 3 else axes:  # an image's rows are all alike
        others = tuple(other for other in range(values.ndim) if other != axis)
        highest, lowest = values.max(others, keepdims=True), values.min(others, keepdims=True)
        peaks = np.maximum(highest, -lowest)
        if values.size >= ENOUGH_VALUES * peaks.size:
            in_unit_range = (lowest >= 0) & (highest <= 1)
            is_score = is_score | (in_unit_range & (peaks.max() > 1))
            by_group = _group_peaks(
                np.where(in_unit_range, 1, np.maximum(peaks, _DEAD * peaks.max()))
            )
            scales = np.minimum(scales, np.where(in_unit_range, 1, by_group))
        else:  # a channel of a few values may be small by chance
            scales = np.minimum(scales, _group_peaks(np.maximum(peaks, 1)))
    return np.asarray(scales), is_score


def _group_peaks(peaks: Array) -> Array:
    """Give for each channel the largest peak that no gap parts from its own."""
    ordered = np.unique(peaks)
    tops = ordered[np.append(ordered[1:] > _GAP * ordered[:-1], True)]
    return np.asarray(tops[np.searchsorted(tops, peaks)])


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"
