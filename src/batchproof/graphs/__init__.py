"""Reading and tracing an ONNX file, for both `verify` and export."""
