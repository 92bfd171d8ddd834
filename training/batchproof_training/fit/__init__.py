"""A Linear-Norm-ReLU network in numpy: its layers, its fitting, and freezing it as ONNX."""
