"""Change a model's opset, with no node changing its meaning."""
