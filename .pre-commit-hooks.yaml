- id: lnfuse
  name: lnfuse
  description: Fail if an ONNX model has normalisations that lnfuse would fuse
  entry: lnfuse --check
  language: python
  files: (?i)\.onnx$
