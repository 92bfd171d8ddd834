"""ONNX graphs in, bundles out: tidy, follow the rows, fold, make exact, check."""
