"""The opset pass: bring the model to the opset that was asked for, or that the fusions need."""

from __future__ import annotations

from ...base.errors import LnfuseError
from ...execute import support
from ...execute.context import Context
from ...execute.session import version
from ..rewrite import Rewrite
from .change import change_opset
from .lowering import LOWEST


def apply(rewrite: Rewrite, context: Context) -> None:
    if rewrite.is_changed:
        plugins = rewrite.target.plugins
        rewrite.adapted = change_opset(rewrite.model, rewrite.opset, support.loads, plugins)
    rewrite.model.commit()


def check_opset(own: int, asked: int | None) -> None:
    """Raise if a model cannot be taken to the opset that is asked for, or be run in it."""
    if asked is not None and asked < min(own, LOWEST):
        raise LnfuseError(
            f"its opset is {own}, and lnfuse lowers none below {LOWEST}. "
            f"Give --opset {min(own, LOWEST)} or more"
        )
    if (opset := asked or own) > (newest := support.newest_opset()):
        raise LnfuseError(
            f"opset {opset} is newer than the installed onnxruntime {version()} runs "
            f"({newest}). Run `pip install --upgrade onnx onnxruntime`"
            + (", or give a lower --opset" if asked else "")
        )
