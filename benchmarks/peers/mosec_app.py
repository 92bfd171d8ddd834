"""Mosec with msgspec, and a second route for raw float32."""

import os
import sys

import msgspec
import numpy as np
from mosec import Runtime, Server, Worker
from plain_session import PORT, open_model


class Request(msgspec.Struct):
    instances: list[list[float]]


class Json(Worker):
    def __init__(self):
        super().__init__()
        self.model = open_model()
        self.decoder = msgspec.json.Decoder(Request)

    def deserialize(self, data):
        return np.array(self.decoder.decode(data).instances, np.float32)

    def forward(self, data):
        outputs, start = self.model(np.concatenate(data)), 0
        return [outputs[start : (start := start + len(rows))] for rows in data]

    def serialize(self, data):
        return msgspec.json.encode({"predictions": data.tolist()})


class Raw(Json):
    resp_mime_type = "application/octet-stream"

    def deserialize(self, data):
        return np.frombuffer(data, np.float32).reshape(-1, int(os.environ["BENCH_WIDTH"]))

    def serialize(self, data):
        return data.tobytes()


if __name__ == "__main__":
    sys.argv += ["--address=127.0.0.1", f"--port={PORT}", "--timeout=120000", "--log-level=error"]
    server = Server()
    server.register_runtime(
        {
            route: [Runtime(worker, max_batch_size=32, max_wait_time=1)]
            for route, worker in (("/predict", Json), ("/raw", Raw))
        }
    )
    server.run()
