"""The site and whole-model checks: the only code that imports onnxruntime."""
