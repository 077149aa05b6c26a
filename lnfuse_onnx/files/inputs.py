"""The user's inputs for the model check."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..base.dtypes import Array
from ..base.errors import LnfuseError


def read_inputs(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise LnfuseError(f"{path}: {error.strerror or error}. Check --inputs") from None
    except (ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise LnfuseError(
            f"{path}: it is not a .npz archive of plain arrays. Write it with "
            "numpy.savez(path, input_name=array)"
        ) from None
