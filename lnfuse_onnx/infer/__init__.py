"""Infer facts: the types, shapes and constant values that hold for every input."""
