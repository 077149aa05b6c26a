"""numpy's .npy and .npz formats, with nothing unpickled."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..base.dtypes import Array

_ARCHIVE_START = b"PK"


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ARCHIVE_START)) == _ARCHIVE_START


def load_arrays(file: BinaryIO) -> Array | dict[str, Array]:
    """The one array of a .npy, or those of a .npz by name. Anything else is a ValueError."""
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and the header's parser each have their own
        raise ValueError(error) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("the archive holds other files")
    return arrays
