"""Stress samples: what a model will meet in use, made from a sample that does not show it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..base.dtypes import Array
from ..execute.protocol import Feeds
from .kinds import Kind


def _half_silent(signal: Array) -> Array:
    quiet = signal.copy()
    along_time = np.moveaxis(quiet, int(np.argmax(signal.shape)), 0)
    along_time[len(along_time) // 2 :] = 0
    return quiet


def _padded_on_the_left(mask: Array) -> Array:
    """Pad half of each row with zeros, or with ones if the mask has none, as ones then hide."""
    padded = mask.copy()
    is_inverted = not mask.any()
    padded[..., : mask.shape[-1] // 2] = is_inverted
    padded[..., mask.shape[-1] // 2 :] = not is_inverted
    return padded


_CHANGES: dict[str, tuple[Kind, Callable[[Array], Array]]] = {
    "silence": (Kind.SIGNAL, np.zeros_like),
    "half silence": (Kind.SIGNAL, _half_silent),
    "louder": (Kind.SIGNAL, lambda signal: signal * 4),
    "quieter": (Kind.SIGNAL, lambda signal: signal / 1000),
    "left padding": (Kind.MASK, _padded_on_the_left),
    "right padding": (Kind.MASK, lambda mask: _padded_on_the_left(mask)[..., ::-1].copy()),
}
_GAINS = ("louder", "quieter")
"""These are for floats, as an image of integers fills its range already."""


def stress_samples(sample: Feeds, kinds: Mapping[str, Kind]) -> Iterator[tuple[str, Feeds]]:
    """Give each kind of stress that applies to some of these inputs, with its name."""
    for stress, (kind, change) in _CHANGES.items():
        changed = {}
        for name in (name for name in kinds if kinds[name] is kind and name in sample):
            array = sample[name]
            if np.ndim(array) and array.size and (array.dtype.kind in "fV" or stress not in _GAINS):
                with np.errstate(over="ignore"):
                    changed[name] = change(array).astype(array.dtype)
        if changed:
            yield stress, sample | changed
