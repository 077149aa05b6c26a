"""The peak of each float tensor: its largest magnitude over all the samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ...base.dtypes import FLOAT, FLOAT16, Array
from ...base.limits import EMULATION_PATIENCE
from ...execute.emulate import WIDENED
from ...execute.protocol import Unrunnable
from ...execute.runner import Runner
from ...files.weights import Weights
from ...graph import folding
from ...graph.graph import Graph, Node, Tensor
from ...graph.model import Model
from ...reference.samples import Reference
from . import masks
from .peak_probes import with_peak_probes


@dataclass
class Ranges:
    peaks: dict[Tensor, float] = field(default_factory=dict)
    """Only finite, unmasked elements count. A tensor that did not run has 0, or no entry."""
    masked_from: dict[Tensor, float] = field(default_factory=dict)
    lowest_peaks: dict[Tensor, float] = field(default_factory=dict)
    """In a function, the least peak above 0 that any one call gives."""

    def lowest_peak(self, graph: Graph, name: str) -> float:
        return self.lowest_peaks.get(Tensor.seen_from(graph, name), self.peak(graph, name))

    def peak(self, graph: Graph, name: str) -> float:
        return self.peaks.get(Tensor.seen_from(graph, name), 0.0)

    def result_peak(self, node: Node) -> float:
        """0 for a result with an infinity that its probe counts, as it does below opset 9."""
        peaks = (self.peak(node.graph, name) for name in node.outputs)
        return max(filter(math.isfinite, peaks), default=0.0)


def calibrate(model: Model, reference: Reference, doing: str) -> Ranges:
    """Run the model in float32. Each run gives only the peaks, so memory does not grow."""
    ranges = of_constants(model, reference.context.weights)
    proto, tensors = with_peak_probes(model, ranges.masked_from, known=set(ranges.peaks))
    runner = Runner(proto, reference.context, precision=WIDENED, slack=EMULATION_PATIENCE)
    highest = np.zeros(len(tensors), np.float32)
    for _, result in runner.run_each(reference.samples(doing)):
        if isinstance(result, Unrunnable):
            raise result
        highest = np.fmax(highest, result[-1])
    for tensor, peak in zip(tensors, highest.tolist(), strict=True):
        if tensor and peak:  # that of a function comes once for each call
            ranges.peaks[tensor] = max(peak, ranges.peaks.get(tensor, 0.0))
            ranges.lowest_peaks[tensor] = min(peak, ranges.lowest_peaks.get(tensor, peak))
    return ranges


def of_constants(model: Model, weights: Weights) -> Ranges:
    """What is known before any run. The weights are read a piece at a time."""
    peaks: dict[Tensor, float] = {}
    with_masks: dict[Tensor, float] = {}  # the peak of each, should its masks be plain numbers
    for graph in model.graphs:
        for name in sorted(graph.defined):
            if graph.fact(name).dtype not in (FLOAT, FLOAT16):
                continue
            tensor = Tensor(graph.key, name)
            for values in _pieces(graph, name, weights):
                peak = float(np.abs(values).max(initial=0))
                if not peak < masks.CLIPPED:
                    is_mask = masks.is_mask(values)
                    peak = _finite_peak(values[~is_mask])
                    if is_mask.any():
                        with_masks[tensor] = max(with_masks.get(tensor, 0.0), _finite_peak(values))
                peaks[tensor] = max(peaks.get(tensor, 0.0), peak)
    plain = masks.reaching_an_output(model, with_masks)
    peaks |= {tensor: max(peaks[tensor], with_masks[tensor]) for tensor in plain}
    return Ranges(peaks, masks.masked_from(model, with_masks.keys() - plain))


def _finite_peak(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _pieces(graph: Graph, name: str, weights: Weights) -> Iterator[Array]:
    """The elements of a constant; nothing for any other tensor."""
    node = graph.producers.get(name)
    if (stored := folding.stored(graph, name)) is not None:
        yield from weights.values(stored)
    elif node and node.op == "ConstantOfShape":
        if not any(attribute.ref_attr_name for attribute in node.proto.attribute):
            yield folding.filler(node).reshape(1)
