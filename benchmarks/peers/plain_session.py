"""What every peer is given: a port, and the model in onnxruntime with its optimiser on."""

import os

import onnxruntime as ort

PORT = int(os.environ["BENCH_PORT"])
SPARE_PORTS = [int(port) for port in os.environ["BENCH_SPARE_PORTS"].split()]


def open_model():
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(os.environ["BENCH_THREADS"])
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(os.environ["BENCH_MODEL"], options)
    return lambda rows: session.run(None, {"features": rows})[0]
