"""The searchable graph, what is known of its tensors, and its edits."""
