"""From a recognised norm to nodes: the only code that knows targets."""
