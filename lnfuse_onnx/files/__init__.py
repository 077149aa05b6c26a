"""Reading and writing models and their weights: the only code that touches model files."""
