"""The searchable graph, what is known of its tensors, edits, and raising the opset."""
