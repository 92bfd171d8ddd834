"""A Linear-Norm-ReLU network in numpy: its layers, its fitting, and freezing it as ONNX.

Every sum, product, exp and log is one of `ir.portable`, so any processor fits the same weights.
"""
