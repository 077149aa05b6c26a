"""Bounds on the work that one file can ask for. `docs/files.md` lists them."""

MAX_NODES = 2_000_000
"""Nodes in a model, with a function's body counted once for each call."""

MAX_NESTING = 24
"""Subgraphs and function calls inside one another."""

MAX_RANK = 32
"""Axes of a tensor. One that declares more counts as of unknown shape."""

MAX_FOLDED = 1 << 22
"""Elements in a constant that is read or computed at fuse time."""

MAX_GENERATED = 1 << 25
"""Elements in all the inputs that verification makes up for one run."""

MAX_COMPUTED = 1 << 28
"""Elements in a tensor that a model is known to compute, if the model is to be run."""

RUN_SECONDS, RUN_SECONDS_PER_MB, MAX_RUN_SECONDS = 5, 5, 1800
"""One run of the original: a start, more for its size, and what `--verify model` allows."""
