"""LitServe with dynamic batching."""

import litserve
import numpy as np
from plain_session import PORT, open_model


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = open_model()

    def decode_request(self, request):
        return np.array(request["instances"], np.float32)

    def batch(self, inputs):
        return inputs

    def predict(self, inputs):
        outputs, start = self.model(np.concatenate(inputs)), 0
        return [outputs[start : (start := start + len(rows))] for rows in inputs]

    def unbatch(self, outputs):
        return outputs

    def encode_response(self, output):
        return {"predictions": output.tolist()}


if __name__ == "__main__":
    api = Api(max_batch_size=64, batch_timeout=0.001)
    server = litserve.LitServer(api, accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=PORT, log_level="error", generate_client_file=False)
