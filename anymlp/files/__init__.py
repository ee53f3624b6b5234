"""Networks on disk: the saved format, which docs/files.md describes, and the ONNX export."""
