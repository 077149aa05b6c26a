"""A model as the algebra sees it."""

from lnfuse_onnx.files.weights import Weights
from lnfuse_onnx.graph.model import Model
from lnfuse_onnx.infer.inference import infer


def indexed(made):
    index = Model(made, Weights())
    infer(index)
    return index
