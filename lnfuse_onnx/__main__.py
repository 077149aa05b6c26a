"""The command as a process. Signals are noted from here on, while the rest is being imported."""

import gc
import os

from .base import signals


def start() -> None:
    signals.install(signals.StopHandler())
    # Nothing here uses numpy's matrix library, whose threads would spin as it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # a large graph is millions of objects, and few are garbage
    from .cli import main

    try:
        main(prog_name="lnfuse")
    finally:
        gc.freeze()  # or Python goes through every node of the model once more as it ends


if __name__ == "__main__":
    start()
