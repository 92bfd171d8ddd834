"""Judging what export made against the user's own model, with none of the compiler's code.

So a mistake in the compiler cannot be made twice and cancel. `parity` asks the ONNX file in plain
onnxruntime. `comparison` takes the answers of the library that made the model, or those that the
user gave, and `table_models` finds rows to ask a model of tables. All measure with `distance`.
"""
