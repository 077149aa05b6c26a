"""The passes that rewrite a model: fuse, then opset, then float16."""
