"""Running a bundle on onnxruntime, on the CPU or a GPU."""
